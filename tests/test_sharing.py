"""Sharing a run, and loading a shared run or a diffusers pipeline."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from forked_python import run_forked_python
from helpers import (
    FORMAT_1_DIRECTORY,
    TINY_OPTIONS,
    assert_same_weights,
    create_image_set,
    create_sigint_callback,
    run_cli,
    write_images,
)

from miniddpm.all import *
from miniddpm.recipes import scoring
from miniddpm.recipes.networks import build_net, get_denoiser_spec


def save_tiny_pipeline(directory):
    from diffusers import DDPMPipeline, DDPMScheduler

    unet = build_net(get_denoiser_spec("diffusers", (3, 8, 8), 0, 0, block_out_channels=[8] * 3)).unet
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(directory)


def test_pipeline_can_be_sampled_and_fine_tuned():
    save_tiny_pipeline("pipeline")
    run_cli("sample pipeline --out a.npz --n 2 --seed 0 --steps 2")
    assert np.array_equal(np.load("a.npz")["images"], load_pipeline("pipeline").sample(2, seed=0, steps=2).images)
    run_cli(f"train {write_images('photos')} --out tuned --from pipeline --steps 1")
    longer = train(out="longer", start="tuned", steps=1)
    assert longer.metadata.recipe["lr"] == 2e-5 and longer.shape == (3, 8, 8)


@pytest.mark.figures
def test_shared_run_is_self_contained_and_has_no_local_paths(tiny_vae, tmp_path):
    write_images("photos", classes=("<b>roses", "a|b"))
    vae = shutil.copytree(tiny_vae, "vae")
    train_classifier("photos", "classifier", vae=vae, size=16, steps=1)
    train("photos", "first", vae=vae, size=16, steps=1, **TINY_OPTIONS)
    run = train("photos", "run", start="first", steps=2, loss="perceptual", classifier="classifier")
    with open("run/README.md", "a") as card:
        card.write("Licence: CC0")
    run_cli("share run --out public")
    expected = load_run("run").sample(2, seed=0).images
    for path in [*Path("public").rglob("*.*"), Path("run/model.json"), Path("run/README.md")]:
        assert tmp_path.name.encode() not in path.read_bytes(), path
    names = {path.name for path in Path("public").iterdir()}
    assert names == {"README.md", "model.json", "model.safetensors", "samples.png", "own-vae"}
    card = Path("public/README.md").read_text()
    assert card.endswith("CC0") and "<b>" not in card and "a|b" not in card
    with pytest.raises(FileExistsError):
        share(run, "public")
    for directory in ("run", "first", "classifier", "vae"):
        shutil.rmtree(directory)
    assert torch.equal(load_run(shutil.move("public", "downloaded")).sample(2, seed=0).images, expected)
    train("photos", "tuned", start="downloaded", steps=1)
    shutil.rmtree("downloaded")
    assert load_run("tuned").sample(1, steps=1).names == run.classes[:1]


def test_model_card_keeps_user_text_and_shared_directory_gets_no_training_images(monkeypatch):
    train(write_images("photos", 20), "run", steps=1, size=8, **TINY_OPTIONS)
    with open("run/README.md", "a") as card:
        card.write("Licence: CC0")
    with pytest.raises(KeyboardInterrupt):
        train("photos", "run", steps=7, size=8, overwrite=True, cbs=create_sigint_callback(2), **TINY_OPTIONS)
    share("run", "public")
    card = Path("public/README.md").read_text()
    assert card.endswith("CC0") and "| 7 steps |" in card and "| Finished | no |" in card
    monkeypatch.setattr(
        scoring, "train_classifier_extractor", lambda *_, **__: Extractor("corner", lambda x: x[:, 0, 0] / 255)
    )
    run_cli("evaluate public photos --n 4 --steps 1")
    assert not Path("public/nearest.png").exists()


def test_user_readme_is_not_modified_or_shared():
    Path("run").mkdir()
    Path("run/README.md").write_text("my notes")
    share(train(create_image_set(), "run", steps=1, **TINY_OPTIONS), "public")
    assert Path("run/README.md").read_text() == "my notes" and "miniddpm" in Path("public/README.md").read_text()


def test_format_1_run_can_be_shared():
    share(FORMAT_1_DIRECTORY / "run", "public")
    assert_same_weights(load_run("public").model, load_run(FORMAT_1_DIRECTORY / "run").model)
    assert json.loads(Path("public/model.json").read_text())["origin"] is None


def test_hub_name_loads_run_or_pipeline(tmp_path):
    run = train(create_image_set(), "run", steps=2, **TINY_OPTIONS)
    for name, write in (("run", partial(share, run)), ("pipeline", save_tiny_pipeline)):
        repository = tmp_path / f"hub/models--someone--{name}"
        write(repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
    code = """
from miniddpm.cli import main
for name in ("run", "pipeline", "absent"):
    try:
        main(f"sample someone/{name} --out {name}.npz --n 2 --seed 0 --steps 2".split())
    except SystemExit as error:
        print(error)
"""
    output = run_forked_python(
        "-c", code, env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    )
    assert np.array_equal(np.load("run.npz")["images"], load_run("run").sample(2, seed=0, steps=2).images)
    assert Path("pipeline.npz").exists() and "someone/absent is not a run here, and cannot be fetched" in output
