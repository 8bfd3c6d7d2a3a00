"""Conditioning on nested tensors (pytrees): the core API, numeric conditions, networks and non-image data."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from forked_python import run_forked_python
from helpers import (
    TINY_OPTIONS,
    assert_same_weights,
    create_callback,
    create_image_set,
    create_sigint_callback,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from miniddpm.all import *
from miniddpm.cli import main
from miniddpm.models.layers import TiledAttention
from miniddpm.tensors import iterate_tensors, map_tensors

SMALL_DIT = {"net_args": {"width": 32, "depth": 2, "n_cond": 32}, "precision": torch.float32, "preview_size": 1}


def create_nested_condition(n):
    return {"image": torch.rand(n, 2, 8, 8) + 1, "vectors": (torch.rand(n, 3) + 1, torch.rand(n, 2, 5) + 1)}


class PointMassModel(nn.Module):
    "The optimal flow-matching network for a point mass at `cond['mean']`, or at 0 if the condition is dropped."

    process = Process("flow", "flow", cond_drop=0.1)

    def forward(self, inputs):
        x, t, cond = inputs
        return (x - cond["mean"][0]) / t.view(-1, *[1] * (x.ndim - 1))


@given(st.integers(1, 9), st.sampled_from([(3,), (2, 5), (1, 4, 4), (9,)]), st.integers(0, 99))
def test_dropout_masks_same_rows_in_every_tensor(n, shape, seed):
    torch.manual_seed(seed)
    cond = {"a": torch.rand(n, *shape) + 1, "b": (torch.rand(n) + 1, torch.full((n,), 2))}
    process = Process(n_classes=5, label_drop=0.5)
    conditioning = process.noisify(torch.randn(n, 1, 4, 4), cond)[0][2]
    dropped = conditioning["b"][1] == 5
    for masked, original in zip(iterate_tensors(conditioning), iterate_tensors(cond)):
        assert masked.shape == original.shape and torch.equal(masked[~dropped], original[~dropped])
    assert not conditioning["a"][dropped].any() and not conditioning["b"][0][dropped].any()


def test_label_and_condition_dropout_are_independent():
    process = Process(n_classes=3, label_drop=0.5, cond_drop=0.1)
    (_, _, labels, cond), _ = process.noisify(torch.randn(4000, 2), torch.ones(4000).long(), cond=torch.ones(4000, 2))
    drop_masks = [labels == 3, cond[:, 0] == 0, (labels == 3) & (cond[:, 0] == 0)]
    assert [mask.float().mean() for mask in drop_masks] == pytest.approx([0.5, 0.1, 0.05], abs=0.02)


@pytest.mark.parametrize(
    "build_batch, condition_count",
    [
        (lambda x, c, cond: (x, cond), 1),
        (lambda x, c, cond: (x, c, cond), 2),
        (lambda x, c, cond: (x, c, cond, ["a.png"] * 4), 2),
        (lambda x, c, cond: {"image": x, "label": c, "cond": cond}, 2),
    ],
)
def test_noise_cb_passes_nested_condition_to_network(build_batch, condition_count):
    cond, labels = create_nested_condition(4), torch.tensor([0, 1, 0, 1])
    model = QuickUNet(1, 2 * (condition_count - 1), [8], [1], cond_channels=2, cond_size=13)
    learn = Learner(model, DataLoaders([build_batch(torch.randn(4, 1, 8, 8), labels, cond)]), cbs=NoiseCB(Process()))
    learn.fit()
    assert len(learn.batch[0]) == 2 + condition_count
    torch.testing.assert_close(learn.batch[0][-1], cond)


@pytest.mark.parametrize("batch_size", [None, 1, 3])
@pytest.mark.parametrize("guidance", [1, 2.5])
def test_each_sample_uses_its_condition_row_and_guidance_extrapolates(batch_size, guidance):
    target = torch.randn(7, 2, 3)
    generated = generate(
        PointMassModel(),
        target.shape,
        Sampler(steps=3, guidance=guidance),
        cond={"mean": (target,)},
        batch_size=batch_size,
    )
    torch.testing.assert_close(generated, guidance * target)


def test_editing_accepts_condition():
    target, known = torch.randn(1, 1, 4, 4), torch.zeros(3, 1, 4, 4)
    generated = inpaint(
        PointMassModel(), known, torch.arange(4) > 1, Sampler(steps=3), cond={"mean": (target,)}, batch_size=2
    )
    torch.testing.assert_close(generated, (target * (torch.arange(4) > 1)).expand(3, 1, 4, 4))
    torch.testing.assert_close(
        interpolate(PointMassModel(), known.shape, cond={"mean": (target,)}), target.expand(3, 1, 4, 4)
    )


@pytest.mark.parametrize("cond", [torch.ones(3, 2), "red", {"a": torch.ones(4), "b": torch.tensor(1.0)}])
def test_generate_rejects_condition_without_one_row_per_image(cond):
    with pytest.raises(ValueError, match="one for each of the 4 images"):
        generate(PointMassModel(), (4, 2), cond=cond)


def create_conditioned_dataset(cond, n=40):
    data = create_image_set(n)
    return ImageSet(data.items, data.labels, data.classes, cond=cond)


@pytest.mark.parametrize("net", ["quick", "dit"])
@pytest.mark.figures
def test_nested_condition_trains_resumes_samples_and_evaluates(net):
    data, options = (
        create_conditioned_dataset(create_nested_condition(40)),
        (TINY_OPTIONS if net == "quick" else SMALL_DIT) | {"net": net, "steps": 6},
    )
    uninterrupted = train(data, "uninterrupted", **options)
    with pytest.raises(KeyboardInterrupt):
        train(data, "resumed", cbs=create_sigint_callback(3), **options)
    with pytest.raises(ValueError, match="Cannot resume"):
        train(create_conditioned_dataset(create_nested_condition(40)), "resumed", resume=True)
    assert_same_weights(train(data, "resumed", resume=True).model, uninterrupted.model)
    run, cond = load_run("resumed"), create_nested_condition(3)
    images = run.sample(cond=cond, seed=0, guidance=2).images
    assert images.shape == (3, 1, 8, 8) and Path("resumed/samples.png").exists()
    assert torch.equal(images, run.sample(cond=dict(reversed(cond.items())), seed=0, guidance=2).images)
    with pytest.raises(ValueError, match="condition is .*N×2×8×8"):
        run.sample(cond=map_tensors(lambda x: x[:, :1], cond))
    report = evaluate(run, data, extractor=Extractor("pixels", lambda x: x.flatten(1) / 255), steps=1)
    assert 0 <= report.scores["faithful"] <= 1 and len(compute_loss_by_noise(run, data, 2)[1]) == 2


def test_image_and_condition_share_random_transform():
    class MaskDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, i):
            image = torch.randint(256, (1, 8, 8), dtype=torch.uint8)
            return image, 255 - image

    batches = []
    recorder = create_callback("before_batch", lambda learn: batches.append(learn.batch), order=4)
    run = train(MaskDataset(), "run", steps=2, cbs=recorder, **TINY_OPTIONS)
    assert len(batches) >= 2 and all(torch.allclose(x, -cond, atol=1e-6) for x, cond in batches)
    assert run.sample(cond=torch.zeros(2, 1, 6, 10, dtype=torch.uint8), steps=1).images.shape == (2, 1, 6, 10)
    assert_same_weights(train(MaskDataset(), "run", resume=True).model, run.model)


@pytest.mark.figures
def test_numeric_condition_uses_original_units(capsys):
    pascals = 101_000 + 600 * torch.rand(400, dtype=torch.float64)
    images = ((pascals - 101_000) / 3 + 25).byte().view(-1, 1, 1, 1).expand(-1, 1, 4, 4)
    np.savez("data.npz", images=images, cond=pascals)
    net_args = {"widths": [16], "blocks": [1], "n_cond": 32}
    run = train("data.npz", "run", steps=400, net_args=net_args, augment="none", precision="float32")
    mean_value = run.metadata.cond["shift"][0]  # normalised to 0, which must differ from the null condition
    requested = np.array([101_100, mean_value, 101_500]).repeat(8)
    generated = load_run("run").sample(cond=requested, seed=0).images.float().mean((1, 2, 3))
    assert generated.tolist() == pytest.approx((requested - 101_000) / 3 + 25, abs=15)
    main(["sample", "run", "--cond", "101100,101500", "--out", "two.npz", "--n", "4"])
    assert np.load("two.npz")["images"].mean((1, 2, 3)) == pytest.approx([58, 192] * 2, abs=15)
    assert "outside the training range" not in capsys.readouterr().out
    run.sample(cond=1013, steps=1)
    assert "outside the training range" in capsys.readouterr().out


@pytest.mark.parametrize(
    "sample_options, message",
    [
        ({}, "takes numbers"),
        ({"cond": [1, 2, 3]}, "takes 2 numbers"),
        ({"cond": torch.ones(3, 1, 8, 8)}, "takes 2 numbers"),
        ({"cond": [[1, float("nan")]]}, "NaN"),
        ({"cond": "big"}, "commas"),
        ({"prompt": "a cat"}, "cannot read a prompt"),
        ({"cond": [1, 2], "size": 16}, "requires an image-conditioned model"),
    ],
)
def test_invalid_condition_is_rejected(sample_options, message):
    run = Training(create_conditioned_dataset(torch.rand(40, 2)), "run", **TINY_OPTIONS).run
    with pytest.raises(ValueError, match=message):
        run.save_samples("out", **sample_options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "cond, options, message",
    [
        (torch.rand(39, 2), {}, "a row for each of the 40"),
        (torch.rand(40, 2).index_fill(0, torch.tensor(17), float("nan")), {}, "NaN"),
        ([None] * 40, {}, "numbers only"),
        (torch.rand(40), {"net": "ddpm"}, "takes no condition"),
        (torch.rand(40), {"cond": "upscale:2"}, "condition of its own"),
        (None, {"cond": "captions"}, "pass the image directory"),
        (None, {"cond": "upscale"}, "Unknown condition"),
        (None, {"cond": "upscale:3"}, "multiple of 3"),
        (None, {"cond": torch.rand(40)}, "ImageSet"),
    ],
)
def test_invalid_data_is_rejected_before_training(cond, options, message):
    with pytest.raises(ValueError, match=message):
        train(create_conditioned_dataset(cond), "run", steps=1, **options)
    assert not Path("run").exists()


def test_unconditional_model_rejects_condition():
    run = Training(create_image_set(), "run", **TINY_OPTIONS).run
    for sample_options, message in (
        ({"cond": [1]}, "without a condition"),
        ({"prompt": "a cat"}, "cannot read a prompt"),
    ):
        with pytest.raises(ValueError, match=message):
            run.sample(**sample_options)


def test_fine_tuning_keeps_condition_scale_and_can_add_condition():
    unconditional = train(create_image_set(), "unconditional", steps=2, **TINY_OPTIONS)
    job = Training(
        create_conditioned_dataset(torch.rand(40)),
        "conditional",
        start="unconditional",
        steps=2,
        batch_size=8,
        preview_size=1,
    )
    inputs = torch.randn(2, 1, 8, 8), torch.rand(2), torch.tensor([0, 1])
    torch.testing.assert_close(job.learn.model((*inputs, torch.randn(2, 1))), unconditional.model(inputs))
    conditional = job.fit()
    assert (
        Training(create_conditioned_dataset(100 * torch.rand(40)), "tuned", start="conditional").metadata.cond
        == conditional.metadata.cond
    )
    for cond, message in ((None, "condition is 'numbers'"), (torch.rand(40, 2), "another shape")):
        with pytest.raises(ValueError, match=message):
            Training(create_conditioned_dataset(cond), "other", start="conditional")


def test_diffusers_conditional_unet_trains_and_matches_direct_call():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "attention_head_dim": 2, "layers_per_block": 1}
    unet = UNet2DConditionModel(in_channels=1, out_channels=1, cross_attention_dim=6, **blocks, **sizes)
    model, x, tokens = (
        DiffusersUNet(unet, Process("linear", cond_drop=0.1)),
        torch.randn(2, 1, 4, 4),
        torch.randn(2, 3, 6),
    )
    torch.testing.assert_close(model((x, torch.full((2,), 0.5), tokens)), unet(x, 500, tokens).sample)
    before = unet.conv_in.weight.clone()
    Learner(model, DataLoaders([(x, tokens)]), lr=0.01, cbs=NoiseCB()).fit()
    assert not torch.equal(before, unet.conv_in.weight)
    assert generate(model, x.shape, Sampler(steps=2, guidance=2), cond=tokens).isfinite().all()
    run = train(ImageSet(create_image_set().items, cond=torch.rand(40, 6)), "run", net=model, steps=1, preview_size=1)
    assert run.sample(cond=torch.rand(3, 6), steps=1).images.shape == (3, 1, 8, 8)


def test_muon_optimizes_transformer_matrices():
    job = Training(create_image_set(), "run", net="dit", steps=1, preview_size=1)
    job.fit()
    muon_parameter_ids = {id(p) for group in job.learn.opt.param_groups if group["muon"] for p in group["params"]}
    hidden = [p for name, p in job.learn.model.blocks.named_parameters() if p.ndim == 2]
    assert len(hidden) == 20 and {id(p) for p in hidden} <= muon_parameter_ids
    assert load_run("run").sample(2, steps=1).images.shape == (2, 1, 8, 8)


CUSTOM_NETWORK_SOURCE = """
from pathlib import Path
from torch import nn
Path("imported").touch()

class Custom(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 1)

    def forward(self, inputs):
        x, t, cond = inputs
        return super().forward(x + cond)
"""


def test_cli_imports_custom_network_only_with_net_flag(monkeypatch):
    Path("code").mkdir()
    Path("code/my_nets.py").write_text(CUSTOM_NETWORK_SOURCE)
    np.save("data.npy", create_image_set().items)
    options = "--cond upscale:2 --steps 2 --net code/my_nets.py:Custom"
    run_forked_python("-m", "miniddpm", "train", "data.npy", "--out", "run", *options.split())
    Path("imported").unlink()
    sample = ["sample", "run", "--cond", "data.npy", "--out", "out.npz", "--steps", "1"]
    monkeypatch.syspath_prepend("code")
    with pytest.raises(SystemExit, match="your own Custom.*--net"):
        main(sample)
    assert not Path("imported").exists()
    with pytest.raises(SystemExit, match="Cannot make a network"):
        main([*sample, "--net", "my_nets:Other"])
    main([*sample, "--net", "my_nets"])
    assert np.load("out.npz")["images"].shape == (40, 1, 16, 16)
    for _ in range(2):
        main("train --from run --out tuned --net my_nets --steps 1 --resume".split())
    main("train --out tuned --net my_nets --resume".split())
    assert load_run("tuned", net="my_nets").condition.kind == "upscale:2"
    del sys.modules["my_nets"]


@pytest.mark.figures
def test_points_train_without_reshaping():
    labels = torch.arange(2000) % 2
    points = torch.tensor([[-30.0, 1000], [30, 1001]])[labels] + torch.randn(2000, 2) * torch.tensor([3, 0.05])
    train(ImageSet(points, labels), "run", steps=400, batch_size=128, **SMALL_DIT)
    run = load_run("run")
    generated = run.sample(500, label=1, seed=0).images
    assert generated.shape == (500, 2) and Path("run/samples.png").exists()
    assert ((generated.mean(0) - torch.tensor([30, 1001])).abs() < torch.tensor([1.5, 0.03])).all()
    assert (generated.std(0) / torch.tensor([3, 0.05])).tolist() == pytest.approx([1, 1], abs=0.3)
    assert evaluate(run, ImageSet(points, labels), n=200).scores["agreement"] > 0.95
    with pytest.raises(ValueError, match="not images"):
        run.save_samples("samples")


@pytest.mark.figures
def test_signals_train_from_the_command_line():
    np.save("waves.npy", np.sin(np.arange(50) / 3 + np.random.default_rng(0).random((30, 3, 1))).astype(np.float32))
    main("train waves.npy --out run --steps 2".split())
    main("train --out run --resume".split())
    for out in ("out.npz", "out.png"):
        main(["sample", "run", "--out", out, "--n", "4", "--steps", "2"])
    assert np.load("out.npz")["images"].shape == (4, 3, 50) and Path("out.png").exists()


@pytest.mark.parametrize(
    "shape, signals, item_shape", [((8, 8), None, (1, 8, 8)), ((2, 64), None, (2, 64)), ((32, 64), True, (32, 64))]
)
def test_rank_3_arrays_are_images_unless_aspect_ratio_is_extreme(shape, signals, item_shape):
    assert ImageSet(torch.rand(5, *shape), signals=signals).shape == item_shape


def test_custom_network_receives_points_without_reshaping():
    class MLP(nn.Linear):
        def forward(self, inputs):
            assert inputs[0].ndim == 2
            return super().forward(inputs[0])

    run = train(torch.utils.data.TensorDataset(torch.randn(50, 3)), "run", net=MLP(3, 3), steps=2)
    assert run.sample(5).images.shape == (5, 3)


def create_solid_image(i, size=8):
    return Image.new("RGB", (size, size), (i, 2 * i, 0))


@pytest.mark.parametrize(
    "create_item, options, kind, class_count",
    [
        (lambda i: (create_solid_image(i), i % 2, i / 7), {}, "numbers", 2),
        (lambda i: (create_solid_image(i), i % 2, [i, 0.5]), {"labels": False}, "numbers", 0),
        (lambda i: (create_solid_image(i), torch.tensor(i / 7)), {}, "numbers", 0),
        (lambda i: (create_solid_image(i), create_solid_image(i, 4).convert("L")), {}, "pairs", 0),
        (lambda i: (create_solid_image(i), "ab"[i % 2], create_solid_image(i)), {}, "pairs", 2),
        (lambda i: {"image": create_solid_image(i), "cond": {"size": i}}, {}, "nest", 0),
        (lambda i: (create_solid_image(i), i % 2, f"{i}.png"), {}, None, 2),
        (lambda i: (create_solid_image(i), create_solid_image(i)), {"labels": False}, None, 0),
    ],
)
def test_dataset_condition_is_not_discarded_or_parsed_as_label(create_item, options, kind, class_count):
    dataset = [create_item(i) for i in range(24)]
    run = train(dataset, "run", steps=1, **TINY_OPTIONS, **options)
    assert (run.condition and run.condition.kind, len(run.classes)) == (kind, class_count)
    assert Training(dataset, "run", resume=True).data.cond_kind == kind
    if kind == "pairs":
        assert run.sample(cond=dataset[0][-1], steps=1).images.shape == (1, 3, 8, 8)


def test_dataset_captions_are_not_parsed_as_classes():
    with pytest.raises(ValueError, match="If those are captions"):
        train([(create_solid_image(i), f"shade number {i}") for i in range(24)], "run")


def test_dropout_zeroes_integer_condition_when_labels_are_present():
    process, ones = Process(n_classes=2, label_drop=0.5), torch.ones(50).long()
    (_, _, labels, cond), _ = process.noisify(torch.randn(50, 2), ones, cond={"count": ones})
    assert set(labels.tolist()) == {1, 2} and set(cond["count"].tolist()) == {0, 1}


def test_run_with_inherited_labels_false_resumes():
    np.savez("data.npz", images=create_image_set().items, labels=create_image_set().labels)
    train("data.npz", "first", cond="upscale:2", labels=False, steps=1, **TINY_OPTIONS)
    for _ in range(2):
        main("train --from first --out second --steps 1 --resume".split())
    assert not load_run("second").classes


def test_run_preserves_image_interpretation_of_rank_3_floats():
    flat = torch.rand(40, 4, 12)
    run = train(flat[:, None], "run", steps=1, **TINY_OPTIONS)
    assert Training(flat, "run", resume=True).data.shape == Training(flat, "tuned", start=run).data.shape == (1, 4, 12)
    assert evaluate(run, flat, extractor=Extractor("pixels", lambda x: x.flatten(1) / 255), steps=1).n == 18


def test_attention_on_large_feature_map_is_tiled():
    tiled, untiled, x = TiledAttention(8, 4), SelfAttention(8, 4), torch.randn(1, 8, 40, 66)
    untiled.load_state_dict(tiled.state_dict())
    torch.testing.assert_close(tiled(x)[..., 20:, 22:44], untiled(x[..., 20:, 22:44]))
