"""Resolved configurations and seeded samples, for each preset and kind of data.

After an intended change of a default, update regression.json with `UPDATE_RECORD=1 pytest tests/test_regression.py`.
"""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch

from miniddpm.all import *

RECORD_PATH = Path(__file__).with_name("regression.json")
TINY_NETWORKS = {"quick": {"widths": [8]}, "best": {"widths": [32]}, "ddpm": {"levels": [[1, 8, 3]]}}
TINY_NETWORKS["church"] = {"nfs": [16, 16], "attn_chans": 16}


def create_values(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def create_data(kind, vae, encoder):
    "Return the data of this `kind`, and the training options that it requires."
    count = 2000 if kind == "many" else 300
    labels, images = torch.arange(count) % 2, create_values(count, 3, 8, 8)
    large = create_values(count, 3, 52, 52)
    return {
        "classes": (ImageSet(images[:, :1], labels), {}),
        "many": (ImageSet(images, labels), {}),
        "unlabelled": (ImageSet(images), {}),
        "large": (ImageSet(large, labels), {}),
        "large unlabelled": (ImageSet(large), {}),
        "aligned": (ImageSet(large // 2 + large[0] // 2), {}),
        "latents": (ImageSet(create_values(count, 4, 4, 4) / 99, labels, vae=vae), {}),
        "upscale": (ImageSet(images, labels), {"cond": "upscale:2"}),
        "colourise": (ImageSet(large), {"cond": "colourise"}),
        "numbers": (ImageSet(images, cond=torch.arange(count) / 7), {}),
        "captions": (ImageSet(images, cond=["a rose", "a tulip"] * (count // 2)), {"text_encoder": encoder}),
        "points": (ImageSet(create_values(count, 2) / 99, labels), {}),
        "stream": (StreamImages(list(zip(images, labels))), {}),
    }[kind]


UNCONDITIONED = ["classes", "many", "unlabelled", "large", "large unlabelled", "aligned", "latents"]
KINDS = [*UNCONDITIONED, "upscale", "colourise", "numbers", "captions", "points", "stream"]
OPTIONS = {
    "steps": {"steps": 700},
    "epochs": {"epochs": 3},
    "minutes": {"minutes": 1},
    "optimizer": {"opt_func": partial(torch.optim.AdamW, weight_decay=0.2)},
    "process": {"process": Process("flow", "clean", times=LogitNormal(0.1, 1.0))},
    "schedule": {"schedule": "cosine", "target": "v"},
    "target": {"target": "clean"},
    "sampler name": {"sampler": "heun"},
    "sampler": {"sampler": Sampler("ddim", 7, guidance=3)},
    "dit": {"net": "dit", "net_args": {"width": 32, "depth": 1}},
    "diffusers": {"net": "diffusers", "net_args": {"block_out_channels": [8, 8, 8]}},
    "perceptual": {"loss": "self-perceptual"},
    "averaging": {"ema": 0.9, "clip": 2.0, "accumulate": 2, "overfit": None, "label_drop": 0.2},
}
CASES = [(preset, kind, "") for preset in ("quick", "best") for kind in KINDS]
CASES += [(preset, kind, "") for preset in ("ddpm", "church") for kind in UNCONDITIONED]
CASES += [("quick", kind, name) for kind in ("large", "latents") for name in OPTIONS]
CASES += [("church", "classes", "perceptual"), ("quick", "points", "optimizer")]


def describe_job(job):
    learn = job.learn
    groups = learn.opt_func(learn.model.parameters(), learn.lr).param_groups
    return {key: job.metadata.to_dict()[key] for key in ("net", "process", "sampler", "views", "steps")} | {
        "optimizer": [[len(group["params"]), group["lr"], group["weight_decay"]] for group in groups],
        "batches": [learn.dls.train.batch_size, len(learn.dls.train), job.n_epochs, job.max_batches],
        "callbacks": " ".join(type(cb).__name__ for cb in learn.cbs if type(cb).__name__[0] != "_"),
    }


def check_record(key, actual, tolerance=None):
    actual, record = json.loads(json.dumps(actual)), json.loads(RECORD_PATH.read_text())
    if os.environ.get("UPDATE_RECORD"):
        record[key] = actual
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
        RECORD_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert actual == (pytest.approx(record[key], abs=tolerance) if tolerance else record[key])


@pytest.mark.parametrize("preset, kind, option", CASES)
def test_configuration(preset, kind, option, tiny_vae, tiny_encoder):
    data, options = create_data(kind, tiny_vae, tiny_encoder)
    options |= ({"net_args": TINY_NETWORKS[preset]} if preset == "church" else {}) | OPTIONS.get(option, {})
    check_record(f"{preset}, {kind}, {option}", describe_job(Training(data, "run", preset, **options)))


SHORT_RUN_OPTIONS = {"batch_size": 4, "steps": 3, "preview_size": 1, "max_valid": 2, "precision": "float32"}


@pytest.mark.parametrize(
    "preset, source_options, kind, options",
    [
        ("quick", {}, "large", {}),
        ("quick", {"lr": 0.002, "clip": 3.0}, "many", {}),
        ("quick", {"opt_func": partial(Muon, weight_decay=0.2)}, "unlabelled", {"lr": 0.001}),
        ("quick", {"schedule": "cosine"}, "upscale", {"preset": "best"}),
        ("ddpm", {}, "many", {}),
    ],
)
def test_fine_tuning_configuration(preset, source_options, kind, options, tiny_vae, tiny_encoder):
    source_options = (
        SHORT_RUN_OPTIONS | {"net_args": TINY_NETWORKS[preset], "sampler": Sampler(steps=1)} | source_options
    )
    train(create_data("unlabelled", None, None)[0], "source", preset, **source_options)
    data, data_options = create_data(kind, tiny_vae, tiny_encoder)
    job = Training(data, "run", start="source", **options, **data_options)
    check_record(f"fine-tuning, {preset}, {kind}", describe_job(job))


@pytest.mark.parametrize(
    "preset, kind",
    [*(("quick", kind) for kind in KINDS), *((preset, "classes") for preset in ("best", "ddpm", "church"))],
)
def test_seeded_samples(preset, kind, tiny_vae, tiny_encoder, monkeypatch):
    monkeypatch.setattr(PreviewCB, "after_fit", None)
    data, options = create_data(kind, tiny_vae, tiny_encoder)
    net_args = {"width": 32, "depth": 1} if kind == "points" else TINY_NETWORKS[preset]
    run = train(data, "run", preset, net_args=net_args, **SHORT_RUN_OPTIONS, **options)
    run.precision = "float32"
    cond = run.condition and run.condition.get_network_inputs(open_data(data, **options), [0, 1])
    samples, _ = next(run.iterate_raw_chunks(2, seed=0, steps=3, cond=cond))
    check_record(f"samples, {preset}, {kind}", [round(x, 4) for x in samples.flatten()[:8].tolist()], tolerance=0.02)
