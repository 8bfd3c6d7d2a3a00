import pickle
from contextlib import closing
from copy import deepcopy

import pytest
import torch
from helpers import create_callback
from safetensors.torch import load_file
from torch import nn

from miniddpm.acceleration import Accelerated
from miniddpm.all import *
from miniddpm.hardware import autocast, patch_cpu_convolutions
from miniddpm.recipes.networks import build_net, get_denoiser_spec


def test_unet_matches_reference_output(shared):
    reference = load_file(shared / "reference/emb_unet.safetensors")
    model = EmbUNetModel(4, 4, nfs=(8, 16, 24), num_layers=2, attn_chans=8, attn_start=1).eval()
    model.load_state_dict({key[6:]: value for key, value in reference.items() if key.startswith("state.")}, strict=True)
    torch.testing.assert_close(model((reference["x"], reference["t"])), reference["out"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "preset, shape, n_classes, parameter_count",
    [("ddpm", (1, 28, 28), 10, 417_825), ("church", (4, 32, 32), 0, 160_808_832)],
)
def test_reference_preset_parameter_counts(preset, shape, n_classes, parameter_count):
    with torch.device("meta"):
        model = build_net(
            get_denoiser_spec(PRESETS[preset].net, shape, n_classes, n_classes, **PRESETS[preset].net_args)
        )
    assert sum(p.numel() for p in model.parameters()) == parameter_count


@pytest.mark.parametrize("name", NETS)
def test_network_accepts_any_size_and_copies_are_independent(name):
    model = build_net(get_denoiser_spec(name, (3, 32, 32), 2, 3)).eval()
    for p in model.parameters():
        p.data.normal_(std=0.05)
    for size in ((1, 1), (5, 3), (27, 30)):
        inputs = (torch.randn(2, 3, *size), torch.rand(2), torch.tensor([0, 2]))
        expected = model(inputs)
        assert expected.shape == inputs[0].shape
    copies = [deepcopy(model), pickle.loads(pickle.dumps(model))]
    for p in model.parameters():
        p.data.zero_()
    for copy in copies:
        torch.testing.assert_close(copy(inputs), expected)


@pytest.mark.parametrize("name", ["wide", "ddpm", "emb"])
def test_network_compiles_without_graph_breaks(name):
    model = build_net(get_denoiser_spec(name, (1, 8, 8), 0, 0)).eval()
    inputs = (torch.randn(2, 1, 7, 8), torch.rand(2))
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(inputs), model(inputs))


@pytest.mark.parametrize(
    "layer, size",
    [
        *((nn.Conv2d(64, 64, 3, 2, 1), size) for size in [(1, 1), (1, 6), (6, 1), (2, 2), (3, 3), (8, 8)]),
        (nn.Conv1d(64, 16, 4, 4, 2), (1,)),
        (nn.Conv2d(32, 64, 7, 4, 3), (1, 2)),
        (nn.Conv2d(16, 16, 3, 1, (1, 2), 2, groups=16), (8, 33)),
        (nn.ConvTranspose2d(64, 64, (1, 7), 2, (0, 3)), (4, 14)),
        (nn.Conv3d(3, 64, 3, 3, 1), (4, 1, 4)),
    ],
)
def test_bfloat16_convolution_gradient_matches_float32(layer, size):
    x = torch.randn(18, layer.in_channels, *size)
    batches = [(x, torch.randn_like(layer(x)))] * 5
    gradients = []
    fill_nan_cb = create_callback(
        "before_batch", lambda learn: torch.full((2**18,), torch.nan)
    )  # exposes uninitialised memory
    record_gradient_cb = create_callback("after_backward", lambda learn: gradients.append(layer.weight.grad.clone()))
    for cbs in ([], [MixedPrecision(dtype=torch.bfloat16)]):
        Learner(layer, DataLoaders(batches), lr=0.0, cbs=[fill_nan_cb, record_gradient_cb, *cbs]).fit()
    assert all((grad - gradients[0]).norm() < 0.02 * gradients[0].norm() for grad in gradients)


@pytest.mark.parametrize("name", NETS)
def test_network_exports_with_dynamic_batch_size(name):
    model = build_net(get_denoiser_spec(name, (1, 8, 8), 2, 3)).eval()
    export_inputs, larger_inputs = ((torch.randn(n, 1, 8, 8), torch.rand(n), torch.arange(n) % 2) for n in (2, 5))
    program = torch.export.export(model, (export_inputs,), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},) * 3,))
    torch.testing.assert_close(program.module()(larger_inputs), model(larger_inputs))


def test_scalar_timestep_broadcasts_over_batch():
    model, x = EmbUNetModel(1, 1, nfs=(8, 16)).eval(), torch.randn(3, 1, 8, 8)
    for t in (torch.tensor(0.3), torch.tensor([0.3])):
        torch.testing.assert_close(model((x, t)), model((x, torch.full((3,), 0.3))))


def test_init_ddpm_zeroes_the_down_and_up_blocks_only():
    model = EmbUNetModel(1, 1, nfs=(8, 16))
    init_ddpm(model)
    zeroed = {name for name, p in model.named_parameters() if p.ndim == 4 and not p.any()}
    blocks = ["downs.0.resnets.0", "downs.1.resnets.0", *(f"ups.{i}.resnets.{j}" for i in (0, 1) for j in (0, 1))]
    assert zeroed == {f"{block}.conv2.2.weight" for block in blocks}


def test_each_lean_block_has_separate_scale_and_shift():
    net = QuickUNet(widths=(4, 6, 8), blocks=(1, 2, 1), n_cond=4, lean=True)
    for name, p in net.named_parameters():
        if "conv2" in name or name.startswith("out"):
            torch.nn.init.normal_(p, std=0.3)
    net((torch.randn(2, 1, 13, 18), torch.rand(2))).square().sum().backward()
    gradients = net.modulation.layer.bias.grad.split(net.modulation.sizes)
    assert len(gradients) == 2 * 8 and all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("args", [{"blocks": [2, 1]}, {"widths": [4, 4]}, {"widths": [4] * 4}])
def test_widths_or_blocks_alone_set_level_count(args):
    spec = get_denoiser_spec("quick", (1, 28, 28), 0, 0, **args)
    assert len(spec.args["widths"]) == len(spec.args["blocks"]) == len(*args.values())
    assert build_net(spec)((torch.zeros(1, 1, 28, 28), torch.ones(1))).shape == (1, 1, 28, 28)
    with pytest.raises(ValueError, match="a count for each of the 3 widths"):
        QuickUNet(widths=(4, 4, 4), blocks=(1, 1))


JVP_NETWORKS = {
    "quick": lambda: QuickUNet(1, 2, (8, 8), n_cond=8, lean=True, gated=True),
    "wide": lambda: QuickUNet(1, 2, (8, 32), n_cond=8, attention=True),
    "dit": lambda: DiT(1, 2, width=32, depth=1, patch=2, n_cond=8),
    "ddpm": lambda: DDPMUNet(1, 2, ((1, 8, 3), (1, 16, 3))),
    "emb": lambda: EmbUNetModel(1, 1, (8, 16), n_classes=2),
}


@pytest.mark.parametrize("name", JVP_NETWORKS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("x_scale, t_scale", [(1, 0), (0, 1)], ids=["x", "t"])
def test_jvp_matches_finite_differences(name, training, x_scale, t_scale):
    model = JVP_NETWORKS[name]().train(training)
    for parameter in model.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    reference = deepcopy(model).double()
    x, t, labels = torch.randn(4, 1, 5, 6), torch.tensor([0.125, 0.25, 0.5, 0.75]), torch.tensor([0, 1, 1, 0])
    dx, dt = x_scale * torch.randn_like(x), t_scale * torch.ones(4)
    after, before = (reference((x + h * dx.double(), t + h * dt.double(), labels)) for h in (1e-7, -1e-7))
    expected = (after - before) / 2e-7
    for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 0.1)):
        with closing(Accelerated(model)) as forward, patch_cpu_convolutions(), autocast("cpu", dtype):
            y, tangent = torch.func.jvp(lambda x, t: forward((x, t, labels)), (x, t), (dx, dt))
            (y.float() + tangent.float()).square().mean().backward()
        assert (tangent - expected).norm() < tolerance * expected.norm()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_jvp_updates_batch_statistics_as_a_forward_pass_does():
    model, x, t = EmbUNetModel(1, 1, (8,)), torch.randn(4, 1, 4, 4), torch.rand(4)
    reference = deepcopy(model)
    y, _ = torch.func.jvp(lambda t: model((x, t)), (t,), (torch.ones(4),))
    torch.testing.assert_close(y, reference((x, t)))
    torch.testing.assert_close(model.eval()((x, t)), reference.eval()((x, t)))


def test_quick_unet_dropout_applies_only_in_training():
    net, inputs = QuickUNet(widths=[8, 8], dropout=0.5), (torch.randn(2, 1, 8, 8), torch.rand(2))
    for p in net.parameters():
        torch.nn.init.normal_(p, std=0.1)
    plain = QuickUNet(widths=[8, 8])
    plain.load_state_dict(net.state_dict())
    assert not torch.allclose(net(inputs), plain(inputs)) and torch.equal(net.eval()(inputs), plain(inputs))
