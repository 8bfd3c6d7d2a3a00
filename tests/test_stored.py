"""Backward compatibility: files from released versions must load completely. Never regenerate those in stored/."""

import shutil
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from helpers import FORMAT_1_DIRECTORY, assert_same_weights, create_mlp
from safetensors.torch import load_file
from stored_jobs import (
    ALL_JOBS,
    JOBS,
    SINCE_FORMAT_2,
    SINCE_FORMAT_3,
    SINCE_FORMAT_4,
    SINCE_FORMAT_5,
    TINY_OPTIONS,
    write_images,
)
from torch import nn

from miniddpm.all import *


def create_stored_learner(directory):
    "Return the Learner that wrote the stored checkpoint after 4 of its 9 batches."
    sched = BatchSchedCB(partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=6))
    cbs = [
        MetricsCB(),
        ProgressCB(),
        MixedPrecision(dtype=torch.float32),
        GradAccumCB(2),
        EMACB(),
        DivergenceCB(),
        sched,
    ]
    x, y = torch.arange(36.0).view(12, 3) / 32, torch.arange(12.0).view(12, 1) / 8
    dls = DataLoaders(TensorLoader(x, y, batch_size=4, shuffle=True), TensorLoader(x, y, batch_size=8))
    return Learner(create_mlp(nn.Dropout()), dls, cbs=[*cbs, SaveModelCallback(directory)], opt_func=torch.optim.AdamW)


def test_checkpoint_resumes_to_original_release_weights():
    learn = create_stored_learner("models")
    learn.fit(3, resume=FORMAT_1_DIRECTORY / "checkpoint.pt")
    expected = load_file(FORMAT_1_DIRECTORY / "expected.safetensors")
    assert_same_weights(
        [learn.model[0].weight, best_model(learn)[0].weight], [expected["weight"], expected["ema"]], 1e-4
    )
    assert [row["step"] for row in learn.metrics.history] == [2, 2, 4, 4, 6, 6]


def test_run_generates_expected_images():
    run, expected = load_run(FORMAT_1_DIRECTORY / "run", "cpu"), load_file(FORMAT_1_DIRECTORY / "expected.safetensors")
    images = generate(run.model, (2, *run.shape), Sampler("dpm++", 4, guidance=2), labels=1, noise=expected["noise"])
    torch.testing.assert_close(images, expected["images"], atol=1e-3, rtol=0)
    assert run.classes == ["dark", "light"] and run.sampler.steps == 16


def test_unfinished_run_resumes_from_cache():
    shutil.copytree(FORMAT_1_DIRECTORY / "run", "run", ignore=shutil.ignore_patterns("model.safetensors"))
    options = {"steps": 3, "net_args": {"widths": [4, 4], "n_cond": 4}, "precision": torch.float32}
    resumed = train(FORMAT_1_DIRECTORY / "cache", "run", resume=True, **options)
    assert_same_weights(resumed.model.cpu(), load_run(FORMAT_1_DIRECTORY / "run", "cpu").model, 1e-3)


@pytest.mark.parametrize(
    "name, version",
    [
        *product(JOBS, [1, 2]),
        *product(SINCE_FORMAT_2, [2]),
        *product(SINCE_FORMAT_3, [3]),
        *product(SINCE_FORMAT_4, [4]),
        *product(SINCE_FORMAT_5, [5]),
        *product(["pairs", "muon"], [6, 7]),
    ],
)
def test_unfinished_job_resumes_to_original_release_weights(name, version):
    stored_directory = FORMAT_1_DIRECTORY.with_name(f"format{version}") / "unfinished"
    write_images("photos")
    shutil.copytree(stored_directory / name, "run")
    assert_same_weights(ALL_JOBS[name]("run").cpu(), load_file(stored_directory / f"{name}.safetensors"), 2e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_unfinished_run_resumes_without_options_or_source_images(version):
    stored_directory = FORMAT_1_DIRECTORY.with_name(f"format{version}") / "unfinished"
    shutil.copytree(stored_directory / "photos", "run")
    run = train(out="run", resume=True, precision=torch.float32)
    assert_same_weights(run.model.cpu(), load_file(stored_directory / "photos.safetensors"), 2e-3)
    assert load_run("run").sample(1, label=2, steps=1).names == ["2"]


def test_preset_by_value_does_not_add_newer_settings_to_old_run():
    stored_directory = FORMAT_1_DIRECTORY.with_name("format2") / "unfinished"
    shutil.copytree(stored_directory / "photos", "run")
    preset = PRESETS["quick"].but(lr=0.008, epochs=2, **TINY_OPTIONS)
    assert_same_weights(
        train(None, "run", preset, resume=True).model.cpu(), load_file(stored_directory / "photos.safetensors"), 2e-3
    )


def test_updating_old_cache_preserves_rows(capsys):
    write_images("photos")
    shutil.copytree(FORMAT_1_DIRECTORY / "unfinished/photos/cache", "cache")
    assert len(open_data("photos", cache="cache").split()[1]) == 3 and "0 newly" in capsys.readouterr().out


def test_cache_loads_expected_rows():
    cache = LatentCache(FORMAT_1_DIRECTORY / "cache")
    assert cache.get_names() == ["dark/10.png", "dark/20.png", "light/200.png"] and cache.labels.tolist() == [0, 0, 1]
    assert np.array_equal(cache.items, np.broadcast_to(np.reshape([10, 20, 200], (3, 1, 1, 1)), (3, 3, 4, 4)))


def test_latent_cache_loads_expected_rows_and_vae():
    cache = LatentCache(FORMAT_1_DIRECTORY / "latents")
    assert cache.vae["name"] == "stabilityai/sd-vae-ft-ema" and Codec.for_data(cache).scale == pytest.approx(0.18215)
    assert torch.equal(cache.take(range(3)), load_file(FORMAT_1_DIRECTORY / "expected.safetensors")["latents"])


def test_format_2_cache_loads_augmentations():
    cache = LatentCache(FORMAT_1_DIRECTORY.with_name("format2") / "latents")
    assert [(*view, rows.shape[2:]) for view, rows in cache.views.items()] == [
        (True, 1.125, (3, 3)),
        (False, 1.3125, (3, 3)),
        (True, 1.3125, (3, 3)),
    ]
    assert all(len(rows) == len(cache) == 3 and np.isfinite(rows).all() for rows in cache.views.values())


def test_format_2_shared_run_generates_expected_images():
    stored_directory = FORMAT_1_DIRECTORY.with_name("format2")
    run, expected = load_run(stored_directory / "shared", "cpu"), load_file(stored_directory / "expected.safetensors")
    sampler = Sampler("dpm++", 4, guidance=2, autoguidance=1.5)
    images = generate(run.model, (2, *run.shape), sampler, labels=1, noise=expected["noise"])
    torch.testing.assert_close(images, expected["images"], atol=1e-3, rtol=0)


def test_format_3_run_loads_captions_and_text_encoder():
    stored_directory = FORMAT_1_DIRECTORY.with_name("format3")
    run, expected = load_run(stored_directory / "captions", "cpu"), load_file(stored_directory / "expected.safetensors")
    cache = LatentCache(stored_directory / "captions/cache")
    assert cache.captions()[:3] == ["a red rose", "a tulip", "a red rose"] and cache.cond.shape == (24, 384)
    assert run.condition.encoder.name == "sentence-transformers/all-MiniLM-L6-v2"
    cond, noise = run.condition.get_network_inputs(cache, [0, 1]), expected["noise"]
    images = generate(run.model, noise.shape, Sampler("dpm++", 4, guidance=2), cond=cond, noise=noise)
    torch.testing.assert_close(images, expected["images"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("path, weight", [("format4/unfinished/lean", 1), ("format5/unfinished/large", 1.8)])
def test_run_preserves_stored_quarter_guidance(path, weight):
    assert load_run(FORMAT_1_DIRECTORY.parent / path, "cpu").sampler.quarter_guidance == weight


def test_format_7_student_generates_expected_images():
    stored_directory = FORMAT_1_DIRECTORY.with_name("format7")
    run, expected = load_run(stored_directory / "student", "cpu"), load_file(stored_directory / "expected.safetensors")
    images = generate(run.model, (2, *run.shape), replace(run.sampler, step="ddim"), labels=1, noise=expected["noise"])
    torch.testing.assert_close(images, expected["images"], atol=1e-3, rtol=0)
    assert run.sampler.times == (1, 0.354, 0) and run.metadata.recipe is None


def test_format_8_adapter_resumes_on_its_base_and_generates_expected_images():
    stored_directory = FORMAT_1_DIRECTORY.with_name("format8")
    shutil.copytree(stored_directory / "lora", "run")
    train(out="run", start=stored_directory / "base", resume=True, quiet=True)
    run, expected = load_run("run", "cpu"), load_file(stored_directory / "expected.safetensors")
    cond = run.condition.get_network_inputs(LatentCache("run/cache"), [0, 1])
    images = generate(run.model, (2, *run.shape), Sampler("ddim", 2, guidance=3), cond=cond, noise=expected["noise"])
    torch.testing.assert_close(images, expected["images"], atol=2e-3, rtol=2e-3)
