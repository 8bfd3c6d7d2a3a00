"""Training on small datasets: augmentation, autoguidance, overfitting, image sizes and grayscale images."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    TINY_OPTIONS,
    assert_same_weights,
    create_callback,
    create_image_set,
    create_sigint_callback,
    write_images,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch import nn

from miniddpm.all import *
from miniddpm.cli import main
from miniddpm.data.views import AUGMENTATIONS, apply_augmentation, crop_randomly
from miniddpm.diffusion.denoisers import make_model_denoiser


@settings(max_examples=40)
@given(
    st.integers(1, 12),
    st.integers(1, 12),
    st.sampled_from([view for views in AUGMENTATIONS.values() for view in views]),
)
def test_augmentation_conditioning_encodes_exact_crop_offset(height, width, view):
    augmented = apply_augmentation(torch.randn(5, 2, height, width), view)
    crops, conditioning = crop_randomly(augmented, view, (height, width))
    for item, crop, (mirror, zoom, y_offset, x_offset) in zip(augmented, crops, conditioning.tolist()):
        top = round((item.shape[1] - height) / 2 + y_offset * height / 8)
        left = round((item.shape[2] - width) / 2 + x_offset * width / 8)
        assert torch.equal(crop, item[:, top : top + height, left : left + width])
        assert (mirror, 1 + zoom / 4) == view


def test_mirror_augmentation_does_not_leak_into_samples():
    images = (torch.linspace(230, 20, 8) + 20 * torch.rand(60, 1, 8, 8)).byte()
    is_left_brighter = []
    recorder = create_callback(
        "before_batch", lambda learn: is_left_brighter.append(learn.batch[0][:, 0, 0, 0] > learn.batch[0][:, 0, 0, -1])
    )
    net_args = {"widths": [24], "blocks": [1], "n_cond": 16}
    run = train(images, "run", steps=500, cbs=recorder, **TINY_OPTIONS | {"net_args": net_args, "batch_size": 16})
    assert 0.4 < torch.cat(is_left_brighter).float().mean() < 0.65
    generated = run.sample(200, seed=0).images.float().mean((1, 2))
    assert (generated[:, 0] > generated[:, -1] + 100).all()


def test_callbacks_see_standard_batch_and_validation_is_unaugmented():
    training_flags = []
    job = Training(
        create_image_set(),
        "run",
        steps=2,
        augment="all",
        cbs=create_callback("after_predict", lambda learn: len(learn.batch[0]) == 3 or 1 / 0),
        **TINY_OPTIONS,
    )
    job.learn.model.view.register_forward_hook(lambda layer, *_: training_flags.append(layer.training))
    job.fit()
    assert training_flags == [True, True] and not job.learn.model._forward_pre_hooks


@pytest.mark.parametrize("name, count", [("none", 1), ("mirror", 2), ("crop", 3), ("all", 4), ("auto", 1)])
@pytest.mark.usefixtures("narrow_networks")
def test_augment_flag_selects_augmentations(name, count):
    main(["train", str(write_images("photos")), "--out", "run", "--steps", "2", "--size", "8", "--augment", name])
    run = load_run("run")
    assert len(run.metadata.views) == count and run.model.takes_view == (count > 1)


def test_network_without_augmentation_conditioning_is_augmented_only_on_request(capsys):
    assert any(isinstance(cb, AugmentCB) for cb in Training(create_image_set(), "a").learn.cbs)
    assert not any(isinstance(cb, AugmentCB) for cb in Training(create_image_set(), "a", net="ddpm").learn.cbs)
    assert not any(isinstance(cb, AugmentCB) for cb in Training(create_image_set(5000, (1, 2, 2)), "b").learn.cbs)
    train(create_image_set(), "c", net="ddpm", augment="mirror", steps=1, preview_size=1)
    assert "is not conditioned on augmentations" in capsys.readouterr().out
    with pytest.raises(ValueError, match="Unknown augment 'flip'"):
        train(create_image_set(), "d", augment="flip")


def test_cached_augmentations_match_latents_of_augmented_images(tiny_vae, monkeypatch):
    write_images("photos", 6)
    cache = encode("photos", "cache", tiny_vae, size="16x8")
    assert list(cache.views) == AUGMENTATIONS["all"][1:]
    for (mirror, zoom), rows in cache.views.items():
        size = {1.125: (18, 10), 1.3125: (20, 10)}[zoom]
        image = ImageOps.fit(Image.open(Path("photos", cache.get_names()[2])), size, Image.Resampling.BICUBIC)
        pixels = torch.tensor(np.array(ImageOps.mirror(image) if mirror else image)).permute(2, 0, 1)
        torch.testing.assert_close(
            torch.tensor(rows[2]).float(), VAE(tiny_vae).encode(pixels[None])[0], atol=0.05, rtol=0
        )
    batch_sizes, original_encode = [], VAE.encode
    monkeypatch.setattr(VAE, "encode", lambda self, x: batch_sizes.append(len(x)) or original_encode(self, x))
    write_images("photos", 7)
    assert len(encode("photos", "cache", augment="none").views) == 3 and batch_sizes == [1] * 4
    assert len(list(Path("cache").glob("view-*"))) == 3


def test_training_reads_cached_augmentations_and_resumes_exactly(tiny_vae):
    write_images("photos", 20)
    options = TINY_OPTIONS | {"vae": tiny_vae, "size": 16, "steps": 6, "augment": "all"}
    uninterrupted = train("photos", "uninterrupted", **options)
    with pytest.raises(KeyboardInterrupt):
        train("photos", "resumed", cbs=create_sigint_callback(3), **options)
    shutil.rmtree("photos")
    shutil.copytree("resumed", "copy")
    assert_same_weights(train(out="resumed", resume=True).model, uninterrupted.model)
    job = Training(out="copy", resume=True)
    batch = next(iter(job.learn.dls.train))
    assert [x.shape[-1] for x in batch[2:]] == [9, 10, 10] and len(next(iter(job.learn.dls.valid))) == 2


def test_small_dataset_defaults_to_fewer_steps():
    steps = [Training(create_image_set(n, (1, 2, 2)), "run").max_batches for n in (50, 300, 3000)]
    assert steps[0] < steps[1] < steps[2] == PRESETS["quick"].steps
    assert Training(create_image_set(50), "run", steps=5000).max_batches == 5000


def test_autoguidance_model_is_applied_saved_and_resumed(capsys):
    data = ImageSet(create_image_set(200, (1, 4, 4)).items)
    run = train(data, "run", steps=500, **TINY_OPTIONS)
    assert run.sampler.autoguidance > 1 and run.sampler.guidance == 1
    assert torch.equal(load_run("run").sample(4, seed=0).images, run.sample(4, seed=0).images)
    assert not torch.equal(run.sample(4, seed=0, autoguidance=1).images, run.sample(4, seed=0).images)
    main("sample run --out a.npz --n 4 --seed 0 --autoguidance 1".split())
    assert np.array_equal(np.load("a.npz")["images"], run.sample(4, seed=0, autoguidance=1).images)
    for step, has_autoguidance in ((30, False), (300, True)):
        with pytest.raises(KeyboardInterrupt):
            train(data, "resumed", steps=500, resume=True, cbs=create_sigint_callback(step), **TINY_OPTIONS)
        assert (load_run("resumed").sampler.autoguidance > 1) == has_autoguidance
    assert_same_weights(train(data, "resumed", resume=True).model.early, run.model.early)


def test_classifier_free_guidance_and_autoguidance_are_additive():
    model, guide_model = (QuickUNet(n_classes=2, widths=[8], blocks=[1]) for _ in range(2))
    for net in (model, guide_model):
        nn.init.normal_(net.out.weight)
        nn.init.normal_(net.body.first[0].conv2.weight)
        net.process = Process("flow", "flow", n_classes=2, label_drop=0.1)
    with pytest.raises(ValueError, match="needs a guide model"):
        Sampler(autoguidance=2).make_denoiser(model, None)
    vars(model)["early"] = guide_model
    x, level, labels = torch.randn(2, 1, 4, 4), Flow().get_level(0.4), torch.tensor([0, 1])
    conditional, unconditional, guide_prediction = (
        make_model_denoiser(net, c)(x, level)[0]
        for net, c in ((model, labels), (model, labels * 0 + 2), (guide_model, labels))
    )
    actual = Sampler(guidance=3, autoguidance=1.5).make_denoiser(model, labels)(x, level)[0]
    torch.testing.assert_close(
        actual,
        conditional + 2 * (conditional - unconditional) + 0.5 * (conditional - guide_prediction),
        atol=1e-4,
        rtol=1e-4,
    )


def create_random_unet(**args):
    net = QuickUNet(widths=[8], blocks=[1], **args)
    for layer in (net.out, net.body.first[0].conv2):
        nn.init.normal_(layer.weight, std=0.2)
    net.process = Process("flow", "flow", n_classes=args.get("n_classes", 0))
    return net


@pytest.mark.parametrize("size, quadrant_size", [((8, 8), (4, 4)), ((7, 10), (4, 6)), ((1, 5), (1, 4))])
def test_quarter_guidance_extrapolates_from_quadrant_predictions(size, quadrant_size):
    model = create_random_unet(n_classes=2, cond_channels=2, cond_size=3)
    x, level, labels = torch.randn(3, 1, *size), Flow().get_level(0.7), torch.tensor([0, 1, 1])
    cond_image, cond_vector = torch.randn(3, 2, *size), torch.randn(3, 3)
    full_prediction = make_model_denoiser(model, labels, (cond_image, cond_vector))(x, level)[0]
    quadrant_prediction, (height, width) = torch.zeros_like(x), quadrant_size
    for top in (0, size[0] - height):
        for left in (0, size[1] - width):
            region = np.s_[:, :, top : top + height, left : left + width]
            quadrant_prediction[region] = make_model_denoiser(model, labels, (cond_image[region], cond_vector))(
                x[region], level
            )[0]
    denoise = Sampler(quarter_guidance=3).make_denoiser(model, labels, (cond_image, cond_vector))
    x0, eps = denoise(x, level)
    torch.testing.assert_close(x0, full_prediction + 2 * (full_prediction - quadrant_prediction), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(level.a * x0 + level.s * eps, x, atol=1e-4, rtol=1e-4)
    low_level = Flow().get_level(0.3)
    assert torch.equal(
        denoise(x, low_level)[0], make_model_denoiser(model, labels, (cond_image, cond_vector))(x, low_level)[0]
    )


def test_quarter_guidance_rejects_non_image_shape_and_nan():
    with pytest.raises(ValueError, match="quarter_guidance requires"):
        generate(lambda inputs: inputs[0], (2, 1, 8), Sampler(steps=4, quarter_guidance=2))
    with pytest.raises(ValueError, match="quarter_guidance must be a finite number"):
        Sampler(quarter_guidance=float("nan"))


def test_quarter_guidance_is_default_only_for_large_unaligned_pixels_in_quick_network():
    def get_quarter_guidance(size=52, **options):
        return Training(create_image_set(40, (1, size, size)), "run", steps=2, **options).run.sampler.quarter_guidance

    assert (
        get_quarter_guidance() > 1
        and get_quarter_guidance(labels=False) > 1
        and get_quarter_guidance(sampler="heun") > 1
    )
    assert (
        get_quarter_guidance(48)
        == get_quarter_guidance(net="ddpm")
        == get_quarter_guidance(cond="upscale:2")
        == get_quarter_guidance(sampler=Sampler())
        == 1
    )
    assert (
        get_quarter_guidance(net="wide") == get_quarter_guidance(net=type("Custom", (QuickUNet,), {})(n_classes=2)) == 1
    )
    for data in (torch.randn(40, 1, 52, 52), open_data(size=52), torch.zeros(40, 1, 52, 52, dtype=torch.uint8)):
        assert Training(data, "run", steps=2).run.sampler.quarter_guidance == 1
    assert get_quarter_guidance(net="dit", sampler=Sampler(quarter_guidance=1.5)) == 1.5


def test_quarter_guidance_is_saved_and_overridable_in_cli():
    run = train(create_image_set(40, (1, 52, 52)), "run", steps=3, **TINY_OPTIONS)
    guided, unguided = (run.sample(2, seed=0, quarter_guidance=weight).images for weight in (None, 1))
    assert torch.equal(load_run("run").sample(2, seed=0).images, guided) and not torch.equal(guided, unguided)
    main("sample run --out a.npz --n 2 --seed 0 --quarter-guidance 1".split())
    assert np.array_equal(np.load("a.npz")["images"], unguided)


@pytest.mark.figures
def test_overfitted_run_uses_weights_before_overfitting_and_warns(capsys):
    history = {}
    recorder = create_callback(
        "after_epoch", lambda learn: history.update({learn.cursor.steps: learn.model.out.weight.clone()})
    )
    options = TINY_OPTIONS | {"net_args": {"widths": [48], "blocks": [1]}, "augment": "none", "steps": 400}
    job = Training(
        create_image_set(10, (1, 4, 4)), "run", cbs=recorder, preview_every=1, sampler=Sampler(steps=1), **options
    )
    run = job.fit()
    run.precision = torch.float32
    assert (job.learn.cbs[-1].images[0].int() - run.sample(2, seed=0).images[0]).abs().max() <= 3
    rows = [row for row in job.learn.metrics.history if row["train"] == "eval"]
    min_loss = min(row["loss"] for row in rows)
    step = max(row["step"] for row in rows if row["loss"] <= 1.2 * min_loss)
    assert step < 400 and f"Using the weights of step {step}" in capsys.readouterr().out
    assert torch.equal(load_run("run").model.out.weight, history[step])
    Path("run/model.safetensors").unlink()
    assert torch.equal(load_run("run").model.out.weight, history[step]) and "overfitted" in capsys.readouterr().out
    assert torch.equal(train(create_image_set(10, (1, 4, 4)), "run", resume=True).model.out.weight, history[step])


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.usefixtures("narrow_networks")
def test_non_square_size_trains_samples_and_evaluates(latent, tiny_vae):
    write_images("photos", 20)
    main("train photos --out run --size 24x8 --steps 2".split() + ["--vae", tiny_vae] * latent)
    main("train photos --out run --size 24X8 --resume".split())
    run = load_run("run")
    assert run.sample(2, steps=1).images.shape == (2, 3, 8, 24) and run.size == "24x8"
    write_images("others", 30)
    assert evaluate(run, "others", 4, Extractor("corner", lambda x: x[:, 0, 0] / 255), steps=1).n == 4


def test_non_square_size_crops_without_stretching():
    stripes = np.repeat(np.uint8([0, 100, 200]), 8)[:, None].repeat(24, 1)
    assert abs(load_image(Image.fromarray(stripes), "12x4")[:, 1:3].mean() - 100) < 3
    assert open_data(stripes[None], size="12x4").take([0]).unique().tolist() == [100]


@pytest.mark.parametrize("size", ["12x", "x", "1x2x3", "-4", "0x8", "8x5000", "1.5", (8, 4), 2.5])
def test_invalid_size_raises(size):
    with pytest.raises(ValueError, match="size"):
        train(create_image_set(), "run", size=size)


def test_dataset_is_single_channel_until_colour_image_is_added():
    Path("photos").mkdir()
    for i in range(30):
        grayscale = Image.fromarray(np.random.default_rng(i).integers(256, size=(8, 8), dtype=np.uint8))
        (grayscale.convert("RGB") if i % 2 else grayscale).save(f"photos/{i:02}.{'jpg' if i % 3 else 'png'}")
    before = open_data("photos", cache="cache")
    rows, held_out = np.array(before.items), np.array(before.held_out)
    assert before.shape == (1, 8, 8) and np.array_equal(rows[0, 0], Image.open("photos/00.png"))
    main("train photos --out run --steps 2".split())
    assert json.loads(Path("run/model.json").read_text())["shape"] == [1, 8, 8]
    Image.new("RGB", (8, 8), "red").save("photos/99.png")
    after = open_data("photos", cache="cache")
    assert np.array_equal(after.items[:30], rows.repeat(3, 1)) and np.array_equal(after.held_out[:30], held_out)


def test_large_images_enable_gating_and_shift_timesteps_once():
    def get_settings(job):
        return job.metadata.net.args.get("gated"), job.learn.model.process.times.mean, job.run.sampler.spacing

    large = create_image_set(12, (1, 50, 50))
    assert get_settings(Training(create_image_set(12), "small")) == (None, -0.4, 1)
    assert get_settings(Training(large, "conditional", cond="upscale:2")) == (True, -0.4, 1)
    assert get_settings(Training(large, "custom", process=PRESETS["quick"].process)) == (True, -0.4, 0.6)
    run = train(large, "run", steps=1, **TINY_OPTIONS)
    assert (
        get_settings(Training(large, "run", resume=True))
        == get_settings(Training(large, "tuned", start="run"))
        == (True, 0.3, 0.6)
    )
    assert torch.equal(load_run("run").sample(1, seed=0, steps=2).images, run.sample(1, seed=0, steps=2).images)


@pytest.mark.parametrize(
    "image_count, options, expected_decay",
    [(440, {}, 0.4), (40, {}, 0.8), (2000, {}, 0.1), (440, {"opt_func": partial(Muon, weight_decay=0.05)}, 0.05)],
)
@pytest.mark.usefixtures("narrow_networks")
def test_default_weight_decay_depends_on_dataset_size(image_count, options, expected_decay):
    data = ImageSet(torch.randint(256, (image_count, 1, 4, 4), dtype=torch.uint8), valid_from=image_count * 10 // 11)
    job = Training(data, "run", steps=2, preview_size=1, **options)
    job.fit()
    assert {group["weight_decay"] for group in job.learn.opt.param_groups} == {expected_decay}
    tuned = Training(data, "longer", start="run", steps=1, preview_size=1)
    tuned.fit()
    assert {group["weight_decay"] for group in tuned.learn.opt.param_groups} == {expected_decay}  # not increased again


@pytest.mark.parametrize("count, steps, expected", [(270, None, 4500), (2420, None, 13_200), (2420, 70, 70)])
def test_latents_default_to_more_steps(count, steps, expected, tiny_vae):
    latents = ImageSet(torch.randn(count + 1, 4, 4, 4), vae=tiny_vae, valid_from=count)
    assert Training(latents, "run", steps=steps).recipe.steps == expected
