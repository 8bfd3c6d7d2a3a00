"""Winograd's convolution, against torch's direct convolution in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from miniddpm import winograd
from miniddpm.acceleration import Accelerated
from miniddpm.all import DataLoaders, Learner, SpeedCB
from miniddpm.winograd import convolve_winograd


def assert_relative_error_is_small(actual, expected):
    assert actual.shape == expected.shape and (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.fixture
def winograd_calls(monkeypatch):
    "Select the kernels of a CPU without bfloat16, and return the input shapes that reach `convolve_winograd`."
    shapes = []
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(
        winograd, "convolve_winograd", lambda x, *args: shapes.append(x.shape) or convolve_winograd(x, *args)
    )
    return shapes


@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(1, 32), st.integers(1, 32))
def test_output_and_gradients_match_conv2d(batch_size, height, width):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((batch_size, 6, height, width), (5, 6, 3, 3), (5,))]
    actual, expected = convolve_winograd(*inputs), F.conv2d(*(x.double() for x in inputs), padding=1)
    gradient = torch.randn_like(actual)
    assert_relative_error_is_small(actual, expected)
    for pair in zip(*(torch.autograd.grad(y, inputs, gradient) for y in (actual, expected))):
        assert_relative_error_is_small(*pair)


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 100), st.integers(1, 100))
@example(1, 3, 1100)
def test_large_maps_without_gradients_match_conv2d(batch_size, height, width):
    x, weight = torch.randn(batch_size, 40, height, width), torch.randn(5, 40, 3, 3)
    with torch.no_grad():
        assert_relative_error_is_small(convolve_winograd(x, weight), F.conv2d(x.double(), weight.double(), padding=1))


@pytest.mark.parametrize(
    "arguments, call_count",
    [({}, 1), ({"stride": 2}, 0), ({"groups": 2}, 0), ({"dilation": 2}, 0), ({"padding_mode": "circular"}, 0)],
)
def test_auto_speed_replaces_only_equivalent_convolutions(winograd_calls, arguments, call_count):
    layer, x = nn.Conv2d(96, 96, 3, padding=1, **arguments), torch.randn(32, 96, 8, 8)
    assert_relative_error_is_small(Accelerated(layer)(x), layer(x))
    assert torch.equal(Accelerated(layer, "plain")(x), layer(x)) and len(winograd_calls) == call_count


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_gives_same_gradients(winograd_calls, use_reentrant):
    layer, x = nn.Conv2d(48, 48, 3, padding=1), torch.randn(16, 48, 8, 8, requires_grad=True)
    with winograd.WinogradMode():
        y = checkpoint(layer, x, use_reentrant=use_reentrant)
    y.square().sum().backward()
    (expected,) = torch.autograd.grad(F.conv2d(x, layer.weight, layer.bias, padding=1).square().sum(), layer.weight)
    assert_relative_error_is_small(layer.weight.grad, expected)


def test_wide_layer_on_small_batch_trains_without_retaining_transformed_kernels(winograd_calls):
    layer, x = Accelerated(nn.Conv2d(128, 128, 3, padding=1)), torch.randn(1, 128, 32, 32)
    layer(x)
    assert not winograd_calls
    with torch.no_grad():
        layer(x)
    assert winograd_calls


def test_autocast_keeps_direct_convolution(winograd_calls):
    layer, x = nn.Conv2d(48, 48, 3, padding=1), torch.randn(16, 48, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert Accelerated(layer)(x).dtype == torch.bfloat16
    assert not winograd_calls


def test_compiled_submodule_gives_same_output(winograd_calls):
    layer, x = nn.Conv2d(48, 48, 3, padding=1), torch.randn(16, 48, 8, 8)
    model = nn.Sequential(torch.compile(layer, backend="eager", fullgraph=True))
    assert_relative_error_is_small(Accelerated(model)(x), layer(x))


def test_backward_succeeds_after_inference_mode_call():
    winograd._get_transforms.cache_clear()
    x, weight = torch.ones(1, 1, 5, 5, requires_grad=True), torch.ones(1, 1, 3, 3)
    with torch.inference_mode():
        convolve_winograd(x, weight)
    convolve_winograd(x, weight).sum().backward()
    assert x.grad[0, 0, 2].tolist() == pytest.approx([6, 9, 9, 9, 6], rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_and_tracers_keep_direct_convolution(winograd_calls):
    layer, x = nn.Conv2d(48, 48, 3, padding=1, bias=False).requires_grad_(False), torch.randn(16, 48, 8, 8)
    expected = layer(x)
    with winograd.WinogradMode():
        assert_relative_error_is_small(torch.func.jvp(layer, (torch.randn_like(x),), (x,))[1], expected)
        assert_relative_error_is_small(torch.vmap(layer)(x[None])[0], expected)
        assert_relative_error_is_small(torch.jit.trace(layer, x, check_trace=False)(x), expected)
        with FlopCounterMode(display=False) as counter:
            layer(x)
        assert F.conv2d(x.to("meta"), layer.weight.to("meta"), None, (1, 1), (1, 1), (1, 1), 1).is_meta
    assert counter.get_total_flops() == 2 * 9 * 48 * x.numel() and not winograd_calls


def test_custom_layer_keeps_exact_zeros(winograd_calls):
    class MaskConv(nn.Conv2d):
        pass

    mask = torch.ones(16, 48, 8, 8)
    mask[..., :4] = 0
    assert not Accelerated(MaskConv(48, 48, 3, padding=1, bias=False))(mask)[..., :3].any()


def test_every_validation_batch_uses_same_kernel(winograd_calls):
    batches = [(torch.ones(16, 48, 8, 8), torch.ones(16, 48, 8, 8))] * 3
    Learner(nn.Conv2d(48, 48, 3, padding=1), DataLoaders(batches, batches), cbs=[SpeedCB()]).fit(1)
    assert len(winograd_calls) == 6
