"""Correctness of evaluation reports, model cards, plots and exports."""

import json
import shutil
import warnings
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from helpers import TINY_OPTIONS, create_image_set, write_images

from miniddpm.all import *
from miniddpm.cli import main
from miniddpm.evaluation.report import Report
from miniddpm.plots import plot_curves, to_png

pytestmark = pytest.mark.usefixtures("narrow_networks")


@pytest.mark.parametrize(
    "copies, held_out_copies, has_training_data, expected",
    [
        (0.01, 0.0, True, "not copies"),
        (0.01, 0.0, False, "is unknown"),
        (0.84, 0.0, True, "84% of them copy"),
        (0.84, 0.9, True, "84% of them nearly repeat"),
        (0.1, 0.05, True, "10% of them nearly repeat"),
    ],
)
def test_verdict_agrees_with_the_copies_score(copies, held_out_copies, has_training_data, expected):
    scores, held_out_scores = ({"kernel": 0, "recall": 1, "copies": fraction} for fraction in (copies, held_out_copies))
    verdict = Report("pixels", 100, scores, held_out_scores, has_training_data=has_training_data).verdict
    assert expected in verdict and ("not copies" in verdict) == (expected == "not copies")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.figures
def test_model_card_updates_on_overwrite_and_preserves_user_text(newline):
    card = Path("run/README.md")
    train(create_image_set(), "run", steps=1, **TINY_OPTIONS)
    unconditional = card.read_text() + "Licence: CC0\n"
    card.write_text(unconditional, newline=newline)
    train(create_image_set(), "run", steps=1, cond="upscale:2", overwrite=True, **TINY_OPTIONS)
    train(create_image_set(), "fresh", steps=1, cond="upscale:2", **TINY_OPTIONS)
    assert card.read_text() == Path("fresh/README.md").read_text() + "Licence: CC0\n"
    train(create_image_set(), "run", steps=1, overwrite=True, **TINY_OPTIONS)
    assert card.read_text() == unconditional and "(samples.png)" in unconditional
    card.write_text(unconditional.replace("seed=0", "guidance=3"))
    Path("run/samples.png").unlink()
    share("run", "public")
    assert "guidance=3" in (published := Path("public/README.md").read_text()) and "samples.png" not in published


@pytest.mark.figures
def test_share_accepts_moved_components_and_leaks_no_local_path(tiny_vae, tiny_encoder):
    for path in write_images("photos").rglob("*.png"):
        path.with_suffix(".txt").write_text(f"a {path.parent.name[:-1]}")
    for source, name in ((tiny_vae, "vae"), (tiny_encoder, "encoder")):
        shutil.copytree(source, f"parts/{name}")
    train(
        "photos", "run", vae="parts/vae", size=8, cond="captions", text_encoder="parts/encoder", steps=1, **TINY_OPTIONS
    )
    Path("parts").rename("acme")
    main("share run --out first --vae acme/vae --text-encoder acme/encoder".split())
    share(load_run("run", vae=Path("acme/vae"), text_encoder=Path("acme/encoder")), "second")
    files = [path for name in ("first", "second") for path in Path(name).rglob("*.*")]
    assert not any(b"acme" in path.read_bytes() for path in files)
    assert "text_encoder=YOUR_ENCODER" in Path("first/README.md").read_text()
    assert load_run("first", text_encoder="acme/encoder").sample(1, prompt="a rose", steps=1).names == ["a rose"]
    with pytest.raises(OSError, match="Cannot load a text encoder"):
        load_run("run", text_encoder="acme/mistyped/encoder")


def test_export_includes_a_local_vae(tiny_vae):
    shutil.copytree(tiny_vae, "vae")
    train(write_images("photos"), "run", vae="vae", size=8, net="diffusers", steps=1, preview_size=1)
    Path("vae").rename("moved")
    main("export run --out exported --vae moved".split())
    name = json.loads(Path("exported/miniddpm.json").read_text())["codec"]["vae"]["name"]
    assert VAE(Path("exported", name)).identity == VAE(tiny_vae).identity


def save_pipeline(scheduler, **unet_options):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 8), norm_num_groups=4, **blocks, **unet_options)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained("source")


def sample_pipeline(directory):
    pipeline = diffusers.DDPMPipeline.from_pretrained(directory)
    return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=4, output_type="np").images


@pytest.mark.parametrize(
    "scheduler, unet_options",
    [
        (diffusers.DDPMScheduler(variance_type="fixed_large", clip_sample_range=0.7), {}),
        (diffusers.DDPMScheduler(thresholding=True, steps_offset=1, beta_schedule="scaled_linear"), {}),
        (diffusers.DDIMScheduler(set_alpha_to_one=False, steps_offset=1), {}),
        (diffusers.DDPMScheduler(variance_type="learned_range"), {"out_channels": 6}),
        (diffusers.DDPMScheduler(), {"time_embedding_type": "learned", "num_train_timesteps": 1000}),
    ],
    ids=["variance", "thresholding", "ddim", "learned variance", "learned time"],
)
def test_pipeline_round_trips_through_load_fine_tuning_and_export(scheduler, unet_options):
    save_pipeline(scheduler, **unet_options)
    source = load_pipeline("source")
    assert source.sample(1, steps=3).images.shape == (1, 3, 8, 8)
    export(source, "exported")
    np.testing.assert_allclose(sample_pipeline("exported"), sample_pipeline("source"), atol=2e-3)
    tuned = train(
        create_image_set(shape=(3, 8, 8)),
        "run",
        net="source",
        steps=1,
        lr=1e-9,
        preview_size=1,
        sampler=Sampler(steps=1),
    )
    torch.testing.assert_close(tuned.model.state_dict(), source.model.state_dict(), atol=1e-6, rtol=0)
    export("run", "tuned")
    if "out_channels" in unet_options:
        assert np.isfinite(sample_pipeline("tuned")).all()
    else:
        np.testing.assert_allclose(sample_pipeline("tuned"), sample_pipeline("source"), atol=2e-3)
    assert not any(str(Path.cwd()) in path.read_text() for path in Path("exported").rglob("*.json"))


def test_plots_render_every_label_distinctly():
    names = ["猫", "犬", "_background", "$5 or $6", "ᚠ"]
    figures = [
        image_grid(torch.rand(5, 1, 4, 4), names),
        image_grid(torch.rand(5, 2), names),
        plot_curves({name: ([0, 1], [0, 1]) for name in names}),
        show_image(torch.rand(1, 4, 4), title="猫\n犬").figure,
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        for figure in figures:
            to_png(figure)
    for labels in (figures[0].axes[0].get_yticklabels(), *(x.axes[0].get_legend().get_texts() for x in figures[1:3])):
        texts = [label.get_text() for label in labels]
        assert len(set(texts)) == 5 and texts[2:4] == names[2:4] and not any(x.get_parse_math() for x in labels)
