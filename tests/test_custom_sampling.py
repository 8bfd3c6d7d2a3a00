"""`noise`, `times`, `wrap_denoiser`, `hop.batch`, lazy estimates and guidance wrappers."""

import json
import math
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from forked_python import run_forked_python
from helpers import ROOT
from torch import nn

from miniddpm.all import *
from miniddpm.diffusion.denoisers import make_model_denoiser
from miniddpm.diffusion.editing import edit_chunks
from miniddpm.diffusion.guidance import Autoguidance, ClassifierFreeGuidance, Guidance, QuarterGuidance
from miniddpm.diffusion.sampling import generate_chunks, join_chunks
from miniddpm.diffusion.schedules import Level


class GaussianModel(nn.Module):
    "The optimal x0-prediction for standard normal pairs with the `correlation`. It records its calls."

    def __init__(self, correlation=0.0, max_rows=math.inf):
        super().__init__()
        self.process = Process("flow", "clean")
        self.covariance = nn.Parameter(torch.tensor([[1, correlation], [correlation, 1]]))
        self.max_rows = max_rows
        self.times = []

    def forward(self, inputs):
        x, t = inputs[0], inputs[1][0]
        self.times.append(t.item())
        if len(x) > self.max_rows and t < 0.5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x @ torch.linalg.solve((1 - t) ** 2 * self.covariance + t**2 * torch.eye(2), (1 - t) * self.covariance)


def create_guidable_network():
    model, guide_model = (QuickUNet(1, 2, (8,), n_cond=8, cond_size=1) for _ in range(2))
    model.process = Process("flow", "flow", n_classes=2, label_drop=0.1, data_range=(-1, 1))
    model.early = guide_model
    for parameter in model.parameters():
        parameter.data.normal_(std=0.15)
    return model


CONDITIONING = {"labels": torch.tensor([0, 1, 1]), "cond": torch.tensor([[0.5], [1.0], [-1.0]])}


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_and_times_match_a_plain_euler_loop(batch_size, dtype):
    model, noise, times = GaussianModel(0.5), torch.randn(5, 2, dtype=dtype), [1, 0.7, 0.15, 0]
    original, x = noise.clone(), noise.float()
    actual = generate(model, (5, 2), Sampler("euler", 9, spacing=3), noise=noise, times=times, batch_size=batch_size)
    for now, to in zip(times, times[1:]):
        x = x + (to - now) * (x - model((x, torch.full((5,), now)))) / now
    torch.testing.assert_close(actual, x)
    assert torch.equal(noise, original)


def test_sampler_stores_its_times_only_if_they_are_set():
    sampler, model = Sampler(times=torch.tensor([1, 0.25, 0])), GaussianModel()
    assert Sampler.from_dict(json.loads(json.dumps(sampler.to_dict()))) == sampler and sampler.steps == 2
    assert "times" not in Sampler().to_dict()
    invert(model, generate(model, (1, 2), sampler), sampler)
    assert model.times == [1, 0.25, 0.25, 0.25]


def test_in_place_step_changes_neither_noise_nor_estimates():
    model, noise = GaussianModel(), torch.ones(3, 2)
    actual = generate(model, (3, 2), Sampler(lambda hop: hop.x.zero_().add_(hop.x0)), noise=noise, times=[0.5, 0])
    torch.testing.assert_close(actual, torch.full((3, 2), 0.5**0.5))
    assert noise.eq(1).all()


@pytest.mark.parametrize("times", [[1, 0.75, 0.25, 0], np.array([1, 0.75, 0.25, 0]), torch.tensor([1, 0.75, 0.25, 0])])
def test_editing_takes_noise_and_skips_times_above_strength(times):
    model, images, noise, inputs = GaussianModel(), torch.randn(3, 2), torch.randn(3, 2), []
    model.register_forward_pre_hook(lambda module, args: inputs.append(args[0][0]))
    img2img(model, images, 0.5, noise=noise, times=times)
    assert model.times == [0.5, 0.25]
    torch.testing.assert_close(inputs[0], (images + noise) / 2)


@pytest.mark.parametrize("batch_size, max_rows", [(1, 9), (3, 9), (7, 9), (7, 2)])
@pytest.mark.parametrize("is_edit", [False, True])
def test_batch_identifies_the_rows_of_each_chunk(batch_size, max_rows, is_edit):
    def add_index(denoise, batch):
        assert torch.equal(batch.labels, batch.indices - 100) and torch.equal(batch.cond["id"], -batch.labels)
        return lambda x, level: (0 * denoise(x, level)[0] + batch.indices[:, None], x)

    def add_label(hop):
        return hop.x0 + 1000 * hop.batch.labels[:, None]

    model, sampler, labels = GaussianModel(max_rows=max_rows), Sampler(add_label, 3), torch.arange(7)
    options = {"labels": labels, "cond": {"id": -labels}, "first": 100, "batch_size": batch_size}
    if is_edit:
        chunks = edit_chunks(model, torch.zeros(7, 2), 0.9, sampler, None, wrap_denoiser=add_index, **options)
    else:
        chunks = generate_chunks(model, (7, 2), sampler, wrap_denoiser=add_index, **options)
    assert join_chunks(chunks)[0][:, 0].tolist() == [100 + 1001 * index for index in range(7)]


def test_repaint_samples_the_conditional_distribution_at_any_chunk_size():
    known, mask = torch.randn(700, 2), torch.tensor([False, True])

    def repaint(hop):
        now, to, x = hop.now, hop.to, hop.x
        for jump in range(5):
            if jump:
                ratio = now.a / to.a
                x = ratio * x + math.sqrt(now.s**2 - (ratio * to.s) ** 2) * hop.noise()
            x = SAMPLERS["ddpm"](replace(hop, x=x, x0=None, eps=None))
            x = torch.where(mask, x, to.a * known[hop.batch.indices] + to.s * hop.noise())
        return x

    model, sampler = GaussianModel(0.9), Sampler(repaint, 12)
    samples = generate(model, known.shape, sampler, seed=0)
    assert len(model.times) == 5 * 12 and torch.equal(samples[:, 0], known[:, 0])
    assert (samples[:, 1] * known[:, 0]).sum() / known[:, 0].square().sum() == pytest.approx(0.9, abs=0.08)
    after_retry = generate(GaussianModel(0.9, max_rows=400), known.shape, sampler, seed=0, batch_size=600)
    torch.testing.assert_close(after_retry, samples)


@pytest.mark.parametrize("in_step", [False, True])
def test_gradient_guidance_samples_the_gaussian_posterior(in_step):
    "An observation `y = x0 + unit noise` of standard normal data has the posterior N(y / 2, 1 / 2)."
    observed = torch.tensor([[2.0], [-2.0]]).repeat(1000, 2)

    def add_likelihood_gradient(denoise, batch):
        @torch.enable_grad()
        def denoise_with_gradient(x, level):
            x = x.detach().requires_grad_()
            x0 = denoise(x, level)[0]
            variance = 1 + level.s**2 / (level.a**2 + level.s**2)
            (score,) = torch.autograd.grad(-(observed[batch.indices] - x0).square().sum() / (2 * variance), x)
            x0 = x0 + level.s**2 / level.a * score
            return x0, (x - level.a * x0) / level.s

        return denoise_with_gradient

    @torch.enable_grad()
    def guided_step(hop):
        x0, eps = add_likelihood_gradient(hop.denoise, hop.batch)(hop.x, hop.now)
        return SAMPLERS["euler"](replace(hop, x0=x0, eps=eps))

    options = {"sampler": Sampler(guided_step)} if in_step else {"wrap_denoiser": add_likelihood_gradient}
    model = GaussianModel()
    samples = generate(model, observed.shape, times=torch.linspace(0.99, 0, 60), seed=0, batch_size=701, **options)
    residual = samples - observed / 2
    assert (residual * observed.sign()).mean().abs() < 0.04 and residual.var() == pytest.approx(0.5, abs=0.06)
    assert not samples.requires_grad and model.covariance.grad is None and len(model.times) == 3 * 59


@pytest.mark.parametrize(
    "step, call_count",
    [
        (lambda hop: hop.x + hop.noise(), 0),
        (lambda hop: hop.denoise(hop.x, hop.now)[0], 4),
        (lambda hop: hop.x0 + hop.eps + replace(hop, eta=1).x0, 4),
        (lambda hop: hop.last.x0 if hop.last else hop.x0, 3),
        ("dpm++", 4),
        ("heun", 7),
    ],
)
def test_network_is_called_only_for_estimates_that_are_read(step, call_count):
    model = GaussianModel()
    generate(model, (2, 2), Sampler(step, 4))
    assert len(model.times) == call_count


def test_hop_is_a_documented_dataclass():
    one, now, to = torch.ones(1), Level(0.5, 0.5, 0.5), Level(0.25, 0.75, 0.25)
    hop = Hop(one, 2 * one, 3 * one, now, to, 0.0, lambda: one)
    changed = replace(hop, x=0 * one, eps=4 * one)
    assert (changed.x, changed.x0, changed.eps, hop.eps) == (0, 2, 4, 3) and not hasattr(hop, "x1")
    with pytest.raises(ValueError, match="both x0 and eps"):
        replace(hop, x0=None)
    page = (ROOT / "docs/diffusion.md").read_text(encoding="utf-8")
    assert all(f" {field.name}: " in Hop.__doc__ and f"`hop.{field.name}`" in page for field in fields(Hop))


def test_guidance_wrappers_equal_the_samplers_weights_in_any_split():
    model, options = create_guidable_network(), CONDITIONING | {"seed": 0, "times": [1, 0.6, 0.3, 0]}
    wrappers = [ClassifierFreeGuidance(3, (0.2, 0.7)), Autoguidance(1.5), QuarterGuidance(2)]
    guided = Sampler(guidance=3, guide_levels=(0.2, 0.7))
    expected = generate(model, (3, 1, 4, 4), replace(guided, autoguidance=1.5, quarter_guidance=2), **options)
    assert torch.equal(generate(model, (3, 1, 4, 4), wrap_denoiser=wrappers, **options), expected)
    assert torch.equal(generate(model, (3, 1, 4, 4), guided, wrap_denoiser=wrappers[1:], **options), expected)
    torch.testing.assert_close(generate(model, (3, 1, 4, 4), wrap_denoiser=wrappers[::-1], **options), expected)


def test_custom_guidance_adds_its_term_with_one_network_call():
    class OtherClassGuidance(Guidance):
        def make_weak_denoiser(self, batch):
            return make_model_denoiser(batch.model, 1 - batch.labels, batch.cond)

    model, noise, (labels, cond) = create_guidable_network(), torch.randn(3, 1, 4, 4), CONDITIONING.values()
    inputs = [(labels, cond), (torch.full_like(labels, 2), 0 * cond), (1 - labels, cond)]
    main, unconditional, other = (noise - model((noise, torch.ones(3), *values)) for values in inputs)
    calls = []
    model.register_forward_hook(lambda *args: calls.append(None))
    sampler = Sampler(steps=1, guidance=3, clamp=False)
    actual = generate(model, noise.shape, sampler, noise=noise, wrap_denoiser=OtherClassGuidance(5), **CONDITIONING)
    torch.testing.assert_close(actual, main + 2 * (main - unconditional) + 4 * (main - other))
    assert len(calls) == 3


def test_result_of_wrapper_is_clamped():
    samples = generate(
        GaussianModel(), (1, 2), Sampler(steps=2, clamp=True), wrap_denoiser=lambda *args: lambda x, level: (x + 99, x)
    )
    assert samples.eq(1).all()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"noise": torch.zeros(2, 2)}, r"shape \(3, 2\)"),
        ({"noise": torch.zeros(3, 2, dtype=torch.uint8)}, "floating-point tensor, not torch.uint8"),
        ({"noise": np.zeros((3, 2))}, "not ndarray"),
        ({"noise": torch.full((3, 2), math.inf)}, "finite"),
        ({"times": [0, 0.5, 1]}, "end at 0"),
        ({"times": [1, 0.5]}, "end at 0"),
        ({"times": [999, 500, 0]}, "at most at 1"),
        ({"times": []}, "end at 0"),
        ({"times": [0]}, "above 0"),
        ({"times": [1, 0.5, 0.5, 0]}, "0.5 is followed by 0.5"),
        ({"times": [1, math.nan, 0]}, "fall strictly"),
        ({"times": 4}, "sequence of numbers"),
        ({"wrap_denoiser": 2}, "must be a function"),
        ({"wrap_denoiser": lambda denoise, batch: None}, "must return a function.*not NoneType"),
        ({"wrap_denoiser": lambda denoise, batch: lambda x, level: x}, r"must return \(x0, eps\)"),
        ({"wrap_denoiser": lambda denoise, batch: lambda x, level: (x, x[:1])}, r"each of shape \(3, 2\)"),
        ({"wrap_denoiser": Autoguidance(2)}, "model.early"),
        ({"sampler": Sampler(lambda hop: None)}, "must return the next x"),
    ],
)
def test_invalid_input_is_rejected_before_any_network_call(options, message):
    model = GaussianModel()
    with pytest.raises(ValueError, match=message):
        generate(model, (3, 2), **options)
    with pytest.raises(ValueError, match=message):
        img2img(model, torch.zeros(3, 2), **options)
    assert not model.times


def test_singular_time_and_invalid_guidance_are_rejected():
    with pytest.raises(ValueError, match="start below 1"):
        generate(lambda inputs: inputs[0], (1, 2), times=[1, 0])
    with pytest.raises(ValueError, match="levels must"):
        QuarterGuidance(2, (0.9, 0.1))


def check_graphs_match_eager_sampling(mock_log):
    model, known = create_guidable_network().cuda(), torch.randn(3, 1, 4, 4).cuda()

    def move_to_known(denoise, batch):
        def denoise_with_derivatives(x, level):
            x0 = denoise(x, level)[0].lerp(known[batch.indices], 0.3)
            if level.t < 0.2:
                with torch.enable_grad():
                    leaf = x.detach().requires_grad_()
                    x0 = x0 - torch.autograd.grad(denoise(leaf, level)[0].square().sum(), leaf)[0]
            return x0, (x - level.a * x0) / level.s

        return denoise_with_derivatives

    def add_index(hop):
        return SAMPLERS["dpm++"](hop) + hop.batch.indices.to(hop.x).view(-1, 1, 1, 1) / 10

    for wrappers in (None, [Autoguidance(1.5), move_to_known]):
        options = CONDITIONING | {"noise": known.cpu().flip(0), "wrap_denoiser": wrappers}
        sampler = Sampler(add_index, 6, guidance=2)
        expected = generate(model, known.shape, sampler, **options)
        mock_log.clear()
        actual = generate(model, known.shape, sampler, graphs=True, batch_size=2, **options)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        assert "replay" in mock_log


def test_graphs_match_eager_sampling_on_mock_gpu(shared, monkeypatch):
    monkeypatch.syspath_prepend(shared / "pretend_gpu")
    code = "import mock_gpu, pretend_cuda; mock_gpu.install(); import test_custom_sampling as tests; "
    run_forked_python("-c", code + "tests.check_graphs_match_eager_sampling(pretend_cuda.log)")
