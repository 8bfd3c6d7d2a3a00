"""Run the tutorials and documentation examples on small stubs named after the real datasets and models."""

import gzip
import itertools
import json
import re
import runpy
import shlex
import shutil
import struct
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest
from helpers import ROOT, write_images
from PIL import Image
from tiny_pipelines import write_stable_diffusion

from miniddpm.all import PRESETS, Extractor, ImageSet
from miniddpm.callbacks import timing
from miniddpm.cli import main
from miniddpm.data import idx
from miniddpm.recipes import classifier, scoring
from miniddpm.recipes.networks import build_net, get_denoiser_spec

PARAMETER_OVERRIDES = {
    "0_from_scratch": {"spiral_steps": 5, "clothes_steps": 2},
    "1_start": {"steps": 5},
    "2_callbacks": {"epochs": 1},
    "3_ddpm": {"epochs": 2, "n_images": 150, "sampling_steps": 3},
    "4_latents": {"size": 32, "widths": (8, 16, 16), "epochs": 1, "classifier_steps": 3, "quick_steps": 3},
    "5_samplers": {"steps": 5},
    "6_long_runs": {"epochs": 2},
    "7_implement_a_paper": {
        "image_count": 100,
        "diffusion_epochs": 1,
        "epochs": 1,
        "sample_count": 10,
        "assert_effects": False,
    },
}


@pytest.fixture(scope="module")
def small_sample_directory(tmp_path_factory):
    "Return a directory of IDX files with the first 2,000 images of the bundled sample."
    directory = tmp_path_factory.mktemp("fashion-mnist")
    for path in idx.get_sample_directory().glob("*.gz"):
        values = idx.read_idx(path)[:2000]
        header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
        (directory / path.name).write_bytes(gzip.compress(header + values.tobytes(), compresslevel=0))
    return directory


@pytest.fixture(autouse=True)
def install_stubs(monkeypatch, tiny_encoder, small_sample_directory, narrow_networks):
    from diffusers import AutoencoderKL, DDPMPipeline, DDPMScheduler

    monkeypatch.setattr(
        scoring, "load_timm_extractor", lambda *name: Extractor("corner", lambda x: x[:, 0, 0, :4] / 255)
    )
    write_images("photos", 20)
    write_images("sketches", 20)
    write_images("small-photos", 2)
    for path in Path("photos").rglob("*.png"):
        path.with_suffix(".txt").write_text(f"a {path.parent.name[:-1]}")
    shutil.copytree(tiny_encoder, "sentence-transformers/all-MiniLM-L6-v2")
    Image.linear_gradient("L").resize((24, 20)).save("mask.png")
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=itertools.count(0, 100).__next__))
    Path("flower_photos").symlink_to("photos")
    Path("fashion-mnist").symlink_to(small_sample_directory)
    monkeypatch.setattr(idx, "get_sample_directory", lambda: small_sample_directory)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, **blocks).save_pretrained("stabilityai/sd-vae-ft-ema")
    unet = build_net(get_denoiser_spec("diffusers", (3, 4, 4), 0, 0, block_out_channels=[8] * 3)).unet
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained("google/ddpm-cifar10-32")
    create_dls = ImageSet.dls

    def create_small_batch_dls(data, batch_size, *args, **kwargs):
        return create_dls(data, min(batch_size, 16), *args, **kwargs)

    monkeypatch.setattr(ImageSet, "dls", create_small_batch_dls)
    small_batches = {"batch_size": 8, "max_valid": 16}
    quick = replace(PRESETS["quick"], **small_batches)
    monkeypatch.setitem(PRESETS, "quick", quick.but(steps=2, sampler=replace(quick.sampler, steps=2)))
    monkeypatch.setattr("miniddpm.recipes.distillation.MIN_DEFAULT_STEPS", 2)
    monkeypatch.setattr(
        classifier, "CLASSIFIER_PRESET", replace(classifier.CLASSIFIER_PRESET, **small_batches).but(steps=2)
    )
    monkeypatch.setattr(scoring.train_classifier_extractor, "__defaults__", (5, "cpu"))
    yield
    plt.close("all")


@pytest.mark.parametrize("path", sorted(ROOT.glob("nbs/tutorials/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.figures
def test_tutorial_runs_end_to_end(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    namespace = {}
    exec("".join(cells[0]["source"]), namespace)
    assert PARAMETER_OVERRIDES[path.stem].keys() <= namespace.keys()
    namespace |= PARAMETER_OVERRIDES[path.stem]
    for cell in cells[1:]:
        exec("".join(cell["source"]), namespace)
    assert not [output for cell in cells for output in cell["outputs"] if output["output_type"] == "error"]


STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_page_examples_run_and_links_resolve(path, monkeypatch):
    text, namespace = path.read_text(encoding="utf-8"), {}
    if STABLE_DIFFUSION in text:
        write_stable_diffusion(STABLE_DIFFUSION)
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", code)):
            Path(file[1]).write_text(code)
            monkeypatch.syspath_prepend(Path.cwd())
        elif language == "python":
            exec(code, namespace)
        for line in code.splitlines() if language == "sh" else []:
            if line.startswith("miniddpm "):
                main(shlex.split(line, comments=True)[1:])
    for link in re.findall(r"\]\((?!https:|#)([^)#]+)", text):
        assert (path.parent / link).exists(), link


def test_option_tables_are_up_to_date():
    tool = runpy.run_path(ROOT / "tools/write_option_tables.py")
    page = tool["PAGE"].read_text(encoding="utf-8")
    assert tool["update_tables"](page) == page
