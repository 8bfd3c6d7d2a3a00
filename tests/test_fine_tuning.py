"""Fine-tuning initialises from the source run's weights and adapts autoguidance to the new data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FORMAT_1_DIRECTORY,
    TINY_OPTIONS,
    assert_same_weights,
    create_callback,
    create_image_set,
    create_sigint_callback,
    run_cli,
    write_images,
)
from PIL import Image
from torch import nn

from miniddpm.all import *
from miniddpm.recipes import fine_tuning

pytestmark = pytest.mark.usefixtures("narrow_networks")
OPTIONS = {"batch_size": 16, "preview_size": 1, "augment": "none", "precision": "float32"}


def create_images(mean):
    generator = torch.Generator().manual_seed(mean)
    return (mean + 12 * torch.randn(400, 1, 1, 1, generator=generator)).expand(-1, 1, 4, 4).round().byte()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    train(create_images(70), directory, steps=500, net_args={"widths": [24], "n_cond": 16}, **OPTIONS)
    return directory


@pytest.mark.parametrize("mean, as_module", [(160, False), (160, True), (80, False)])
def test_default_samples_have_the_mean_of_the_new_data(source, mean, as_module):
    options = {"net": load_run(source).model} if as_module else {"start": source}
    run = train(create_images(mean), "tuned", steps=150, **options, **OPTIONS)
    assert run.sampler.autoguidance > 1
    assert run.sample(200, seed=0).images.float().mean() == pytest.approx(mean, abs=8)


def test_same_data_keeps_the_guide_model(source):
    run = train(create_images(70), "longer", start=source, steps=2, **OPTIONS)
    assert_same_weights(run.model.early, load_run(source).model.early)


def test_zero_early_steps_drops_guide_model_trained_on_other_data(source):
    run = train(create_images(160), "tuned", start=source, steps=2, early_steps=0, **OPTIONS)
    assert load_run("tuned").sampler.autoguidance == 1 and len(run.sample(1, steps=1).images) == 1


def test_adapted_guide_model_resumes_exactly_and_is_hidden_from_loggers(source):
    steps = []
    logger = create_callback("after_step", lambda learn: steps.append(learn.cursor.steps))
    expected = train(create_images(160), "uninterrupted", start=source, steps=6, cbs=logger, **OPTIONS).model
    with pytest.raises(KeyboardInterrupt):
        train(create_images(160), "resumed", start=source, steps=6, cbs=create_sigint_callback(3), **OPTIONS)
    actual = train(create_images(160), "resumed", resume=True).model
    assert steps == [1, 2, 3, 4, 5, 6]
    assert_same_weights(
        [actual.state_dict(), actual.early.state_dict()], [expected.state_dict(), expected.early.state_dict()]
    )


def test_guide_adaptation_supports_callbacks_that_log_and_count(source):
    class CountingCB(Callback):
        count = 0

        def before_batch(self, learn):
            self.count += learn.training
            learn.log("scale", learn.parts["scale"].weight.sum())

    job = Training(create_images(160), "tuned", start=source, steps=2, cbs=(counter := CountingCB()), **OPTIONS)
    job.learn.parts["scale"] = nn.Linear(1, 1)
    job.fit()
    assert counter.count == 2


def test_renamed_or_added_weights_are_an_error(source):
    with pytest.raises(ValueError, match="body.*exist in only one"):
        Training(create_images(70), "tuned", start=source, net_args={"blocks": [2]})
    run = load_run(source)
    nn.utils.parametrizations.weight_norm(run.model.stem)
    with pytest.raises(ValueError, match="stem.*exist in only one"):
        Training(create_images(70), "tuned", start=run)


@pytest.mark.parametrize("ema", [None, 0.9])
def test_frozen_parameters_stay_frozen(ema):
    run = train(create_image_set(), "source", steps=2, ema=ema, **TINY_OPTIONS)
    run.model.stem.requires_grad_(False)
    with pytest.raises(KeyboardInterrupt):
        train(create_image_set(), "tuned", start=run, steps=4, cbs=create_sigint_callback(2), preview_size=1)
    for path in Path("tuned/checkpoints").glob("*.pt"):
        path.unlink()
    tuned = train(create_image_set(), "tuned", resume=True).model
    assert torch.equal(tuned.stem.weight, run.model.stem.weight)
    assert not torch.equal(tuned.out.weight, run.model.out.weight)
    run.model.requires_grad_(False)
    with pytest.raises(ValueError, match="Every parameter"):
        Training(create_image_set(), "other", start=run)


def test_class_names_are_normalised_a_bounded_number_of_times(monkeypatch):
    data = ImageSet(create_image_set(400).items, torch.arange(400) % 200)
    run, calls = train(data, "source", steps=1, **TINY_OPTIONS), []
    monkeypatch.setattr(fine_tuning, "normalize_class_name", lambda name: calls.append(name) or name)
    Training(data, "tuned", start=run)
    assert len(calls) <= 10 * 200


def compute_outputs(model, label=None):
    x = torch.linspace(-1, 1, 64).view(1, 1, 8, 8)
    with evaluating(model.cpu()):
        return model((x, torch.tensor([0.5]), *([] if label is None else [torch.tensor([label])])))


@pytest.mark.parametrize("net", ["quick", "ddpm", "emb", "diffusers"])
def test_fine_tuning_matches_classes_by_name(net, capsys):
    source = train(create_image_set(), "a", net=net, steps=3, preview_size=1, augment="none", standardise=True)
    extended_data = ImageSet(create_image_set(60).items // 2, torch.arange(60) % 3, ["hen", "Dog", "cat"])
    job = Training(extended_data, "b", start="a", steps=2, preview_size=1, augment="all" if net == "quick" else "auto")
    for old, new in ((0, 2), (1, 1), (2, 0), (2, 3)):
        torch.testing.assert_close(compute_outputs(job.run.model, new), compute_outputs(source.model, old))
    assert (
        job.codec.to_spec() == source.codec.to_spec()
        and job.run.model.process.signature == source.model.process.signature
    )
    assert job.fit().sample(1, "hen", steps=1).names == ["hen"] and "New classes: hen." in capsys.readouterr().out


def test_fine_tuning_can_add_or_remove_classes():
    unlabelled = train(ImageSet(create_image_set().items), "a", steps=3, **TINY_OPTIONS)
    torch.testing.assert_close(
        compute_outputs(Training(create_image_set(), "b", start=unlabelled).run.model, 1),
        compute_outputs(unlabelled.model),
    )
    labelled = train(create_image_set(), "b", start=unlabelled, steps=9)
    job = Training(create_image_set(), "c", start="b", labels=False)
    torch.testing.assert_close(compute_outputs(job.run.model), compute_outputs(labelled.model, 2))


def test_fine_tuning_keeps_architecture_and_reloads_images_at_new_size():
    write_images("photos")
    train("photos", "a", "church", size=8, steps=1, net_args={"nfs": [8, 8]}, sampler=Sampler(steps=1))
    with pytest.raises(KeyboardInterrupt):
        train(out="b", start="a", size=16, steps=3, sampler=Sampler(steps=1), cbs=create_sigint_callback(1))
    assert np.array_equal(LatentCache("b/cache").items[0], load_image("photos/roses/000.png", 16))
    assert train(out="b", resume=True).shape == (3, 16, 16)


def test_extended_training_needs_no_images_and_resumes_without_source_run(tiny_vae, monkeypatch):
    write_images("photos", 20)
    run_cli(f"train photos --out a --vae {tiny_vae} --size 16x8 --steps 2 --augment all")
    before = {path: path.read_bytes() for path in Path("a").rglob("*.*")}
    monkeypatch.setattr(VAE, "encode", None)
    run_cli("train photos --out again --from a --steps 2 --augment all")
    shutil.rmtree("photos")
    run_cli("train --out b --from a --steps 4")
    with pytest.raises(KeyboardInterrupt):
        train(out="c", start="a", steps=4, cbs=create_sigint_callback(2))
    assert before == {path: path.read_bytes() for path in Path("a").rglob("*.*")}
    shutil.rmtree("a")
    run_cli("train --out c --from a --steps 4 --resume")
    assert_same_weights(load_run("c").model, load_run("b").model)
    assert load_run("c").size == "16x8" and len(compute_loss_by_noise(load_run("c"), n_levels=2)[1]) == 2


def test_fine_tuning_adapts_guide_model_and_accepts_grayscale_images():
    source = train(create_image_set(40, (3, 4, 4)), "a", steps=500, **TINY_OPTIONS)
    Path("grayscale").mkdir()
    for i in range(12):
        Image.new("L", (9, 9), i).save(f"grayscale/{i}.png")
    run_cli("train grayscale --out b --from a --steps 2")
    shutil.rmtree("grayscale")
    run_cli("train --out b --resume")
    run = load_run("b")
    assert (
        run.shape == (3, 4, 4) and 0 < (run.model.early.out.weight - source.model.early.out.weight).abs().max() < 0.02
    )
    assert len(compute_loss_by_noise(run, n_levels=2)[1]) == 2


def test_format_1_run_can_be_fine_tuned():
    run = train(FORMAT_1_DIRECTORY / "cache", "run", start=FORMAT_1_DIRECTORY / "run", steps=2, augment="all")
    assert run.classes == ["dark", "light"] and run.model.takes_view


def test_invalid_start_is_rejected():
    train(create_image_set(), "a", steps=1, **TINY_OPTIONS)
    train_classifier(create_image_set(), "classifier", steps=1)
    for options, message in (
        ({"out": "a", "overwrite": True}, "both"),
        ({"net": "ddpm"}, "Omit net"),
        ({"start": "classifier"}, "classifier's"),
        ({"start": "missing"}, "not a run"),
        ({"data": create_image_set(20, (3, 8, 8))}, "1 channels"),
        ({"data": None}, "does not record its data path"),
        ({"net_args": {"widths": [16]}}, "another shape"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            train(**{"data": create_image_set(), "out": "b", "start": "a"} | options)
    assert not Path("b/model.json").exists() and load_run("a")
