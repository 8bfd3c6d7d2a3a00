"""Options that change one thing, quiet sweeps, and comparing their runs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_OPTIONS, create_image_set

from miniddpm.all import *
from miniddpm.cli import main


def get_settings(data, **options):
    job = Training(data, "run", **options)
    return job.learn.model.process.to_dict() | {"sampler": job.run.sampler, "steps": job.recipe.steps}


@pytest.mark.parametrize("is_fine_tuning", [False, True])
def test_min_snr_and_times_change_nothing_else(is_fine_tuning):
    data, options = (
        create_image_set(shape=(1, 52, 52)),
        {"net_args": TINY_OPTIONS["net_args"]},
    )  # large images shift the default times
    if is_fine_tuning:
        options = {"start": train(data, "source", steps=1, min_snr=2, times="log-normal", **TINY_OPTIONS)}
    baseline, times = get_settings(data, **options), LogitNormal(0.1, 0.5)
    assert get_settings(data, min_snr=5, **options) == baseline | {"min_snr": 5}
    assert get_settings(data, times=times, **options) == baseline | {"times": times.to_dict()}
    expected = baseline | {"times": times.to_dict(), "min_snr": None}
    assert get_settings(data, times="logit-normal:0.1,0.5", min_snr=None, **options) == expected
    preset = PRESETS["quick"].but(min_snr=7)
    assert get_settings(data, preset=preset, **options)["min_snr"] == 7


def test_times_survive_a_schedule_in_either_order():
    quick, times = PRESETS["quick"], LogitNormal(1, 1)
    for preset in (quick.but(times=times).but(schedule="cosine"), quick.but(schedule="cosine").but(times=times)):
        assert (preset.process.times, type(preset.process.schedule)) == (times, Cosine)


def test_command_line_options_are_stored_and_checked_on_resume():
    command = "train --out run --size 4 --steps 1 --resume --min-snr 5 --times logit-normal:-1,2"
    main(command.split())
    main(command.split())
    process = load_run("run").model.process
    assert (process.min_snr, process.times) == (5, LogitNormal(-1, 2))
    with pytest.raises(ValueError, match="min_snr was 5.0, is now 3"):
        train(out="run", resume=True, min_snr=3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"min_snr": 0}, "min_snr must be above 0"),
        ({"times": "normal"}, "Unknown distribution of times"),
        ({"times": "logit-normal:0,nan"}, "invalid parameters"),
        ({"times": "uniform:1"}, "invalid parameters"),
        ({"times": [1, 0]}, "distribution of training times"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        Training(create_image_set(), "run", **options)
    assert not Path("run").exists()


@pytest.mark.figures
def test_quiet_sweep_prints_nothing_and_can_be_compared(capsys):
    runs = [
        train(create_image_set(), f"{i}/run", lr=lr, steps=8, quiet=True, **TINY_OPTIONS)
        for i, lr in enumerate(np.logspace(-3, -2, 2))
    ]
    assert capsys.readouterr() == ("", "")
    figure = compare_runs(["0/run", runs[1]], "train_loss", n=2, seed=3, steps=2)
    curves, *sample_axes = figure.axes
    for run, line, ax in zip(runs, curves.lines, sample_axes, strict=True):
        assert line.get_xydata().tolist() == [[row["step"], row["train_loss"]] for row in run.metrics]
        assert np.array_equal(ax.images[0].get_array()[:, :8], run.sample(2, seed=3, steps=2).images[0, 0])
    assert [ax.get_title() for ax in sample_axes] == ["0: run", "1: run"] and runs[0].metrics[-1]["step"] == 8
    with pytest.raises(ValueError, match="valid_loss"):
        compare_runs(runs, "val_loss")


@pytest.mark.parametrize("cond", [None, "upscale:2"])
def test_run_sample_takes_noise_times_and_wrapper(cond, monkeypatch):
    monkeypatch.setattr("miniddpm.recipes.conditions._MAX_GROUP_PIXELS", 128)  # groups of two samples
    run, noise, inputs_by_time = (
        Training(create_image_set(), "run", cond=cond, **TINY_OPTIONS).run,
        torch.randn(5, 1, 8, 8),
        {},
    )
    run.sampler = Sampler()

    def record_inputs(denoise, batch):
        def denoise_and_record(x, level):
            inputs_by_time.setdefault(level.t, {}).update(zip(batch.indices.tolist(), x))
            return denoise(x, level)

        return denoise_and_record

    options = {"cond": create_image_set().items[:1, :, :4, :4]} if cond else {}
    assert len(run.sample(noise=noise, times=[1, 0.25, 0], wrap_denoiser=record_inputs, batch_size=3, **options)) == 5
    assert list(inputs_by_time) == [1, 0.25] and torch.equal(
        torch.stack([inputs_by_time[1][i] for i in range(5)]), noise
    )
    with pytest.raises(ValueError, match="noise must have the shape"):
        run.sample(4, noise=noise, **options)
