import json
import math
from dataclasses import dataclass
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from miniddpm.all import *

SINGULAR_COMBINATIONS = [("zero-snr", "noise"), ("zero-snr", "edm")]
VALID_COMBINATIONS = [pair for pair in product(SCHEDULES, TARGETS) if pair not in SINGULAR_COMBINATIONS]


def compute_posterior_means(x, a, s, means, deviation, weights):
    "Return the closed-form E[x0 | x] and E[eps | x] for a mixture of one or two Gaussians, elementwise."
    variance = (a * deviation) ** 2 + s**2
    mean = means[0]  # the posterior expectation of the component's mean
    if len(means) > 1:
        low, high = means
        log_odds = math.log(weights[1] / weights[0]) + a * (high - low) / variance * (x - a * (low + high) / 2)
        mean = low + (high - low) * log_odds.sigmoid()
    negative_score = (x - a * mean) / variance
    return mean + a * deviation**2 * negative_score, s * negative_score


def compute_edm_target(x0, x, sigma):
    skip = 0.25 / (0.25 + sigma**2)
    return (x0 - skip * x) * math.sqrt(sigma**2 + 0.25) / (0.5 * sigma)


class OptimalDenoiser(nn.Module):
    "The optimal denoiser for a Gaussian mixture. Each prediction target is computed from its definition."

    def __init__(self, process, means=(1.0,), deviation=0.5, weights=(1.0,)):
        super().__init__()
        self.process = process
        self.mixture = means, deviation, weights
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        x, a, s = self.process.read_inputs((inputs[0].double(), inputs[1][:1].double()))
        a, s = a.item(), s.item()  # arithmetic on floats is much faster than on one-element tensors
        x0, eps = compute_posterior_means(x, a, s, *self.mixture)
        outputs = {
            "noise": lambda: eps,
            "clean": lambda: x0,
            "v": lambda: (a * eps - s * x0) / math.hypot(a, s),
            "flow": lambda: eps - x0,
            "edm": lambda: compute_edm_target(x0, x / a, s / a),
        }
        return outputs[self.process.target]()


def create_quantile_noise(n):
    return 2**0.5 * (2 * (torch.arange(n)[:, None] + 0.5) / n - 1).erfinv()


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("schedule, target", [("linear", "noise"), ("cosine", "noise"), ("flow", "flow")])
def test_gaussian_is_recovered_within_3_percent(name, schedule, target):
    # Seeded noise is generated in blocks of 16 rows, so a single row would cost as much as 16.
    x = generate(OptimalDenoiser(Process(schedule, target)), (16, 2500), Sampler(name, 1000), seed=0)
    assert x.mean() == pytest.approx(1, rel=0.03) and x.var() == pytest.approx(0.25, rel=0.03)


@pytest.mark.parametrize("schedule, target", VALID_COMBINATIONS)
def test_every_combination_recovers_a_mixture(schedule, target):
    model = OptimalDenoiser(Process(schedule, target), (-1.0, 1.0), 0.25, (0.3, 0.7))
    noise = create_quantile_noise(3000).view(15, 200)
    # A step function receives only x0 and eps, so each schedule partitions the samplers among its targets.
    targets = [name for other_schedule, name in VALID_COMBINATIONS if other_schedule == schedule]
    for step in [*SAMPLERS, lambda *args: ddim_step(*args)][targets.index(target) :: len(targets)]:
        x = generate(model, noise.shape, Sampler(step, 160, eta=0.5 * callable(step)), noise=noise, seed=0)
        low, high = x[x < 0], x[x > 0]
        assert len(low) / 3000 == pytest.approx(0.3, abs=0.03), step
        assert (low.mean(), high.mean()) == pytest.approx((-1, 1), abs=0.03), step
        assert (low.std(), high.std()) == pytest.approx((0.25, 0.25), rel=0.12), step


@pytest.mark.parametrize("schedule, target", SINGULAR_COMBINATIONS)
def test_singular_combinations_are_rejected_with_reason(schedule, target):
    with pytest.raises(ValueError, match="singular"):
        Process(schedule, target)


@pytest.mark.parametrize("schedule", SCHEDULES.values())
@pytest.mark.parametrize("name, order", [("euler", 1), ("heun", 2), ("dpm++", 2), ("ab2", 2)])
def test_order_of_convergence(schedule, name, order):
    def compute_error(steps):
        levels = [schedule.get_level(t) for t in torch.linspace(0.84, 0.2, steps + 1, dtype=torch.float64).tolist()]
        start, end = (
            level.a + math.hypot(0.5 * level.a, level.s) * create_quantile_noise(9).double()
            for level in levels[::steps]
        )
        trajectory = iterate_trajectory(
            lambda x, now: compute_posterior_means(x, now.a, now.s, (1.0,), 0.5, (1.0,)), start, levels, SAMPLERS[name]
        )
        return (list(trajectory)[-1][1] - end).abs().max()  # the probability flow ODE of a Gaussian preserves quantiles

    assert math.log2(compute_error(160) / compute_error(320)) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("schedule, target", VALID_COMBINATIONS)
@pytest.mark.parametrize("steps", [1, 10, 13, 30])
def test_step_count_is_exact_and_final_sample_is_noise_free(schedule, target, steps):
    for step in [*SAMPLERS, ddim_step]:
        model = OptimalDenoiser(Process(schedule, target), deviation=0.0)  # a point mass at 1 exposes residual noise
        trajectory = sample(step, model, (4, 3), steps, seed=0)
        assert len(trajectory) == steps and model.calls == (2 * steps - 1 if step == "heun" else steps)
        torch.testing.assert_close(trajectory[-1], torch.ones(4, 3), atol=2e-3, rtol=0)


@settings(max_examples=60)
@given(st.sampled_from(["linear", "zero-snr", "cosine", "edm"]), st.integers(1, 1500), st.floats(0.5, 3))
def test_time_grid_decreases_strictly_from_one_to_zero(name, steps, spacing):
    times = SCHEDULES[name].grid(steps, 1.0, spacing)
    assert len(times) == steps + 1 and times[0] == pytest.approx(1) and times[-1] == 0
    assert all(a > b for a, b in zip(times, times[1:]))


@pytest.mark.parametrize("schedule, target", VALID_COMBINATIONS)
def test_noising_is_invertible_and_loss_weights_match_min_snr(schedule, target):
    process = Process.from_dict(json.loads(json.dumps(Process(schedule, target, min_snr=5).to_dict())))
    x0 = torch.randn(500, 4)
    inputs, y, weights = process.noisify(x0)
    assert y.isfinite().all() and weights.isfinite().all()
    x, a, s = process.read_inputs(inputs)
    torch.testing.assert_close(process.invert(x, y, a, s)[0], x0, atol=5e-3, rtol=0)
    x0_error = process.invert(x, y + 1, a, s)[0] - process.invert(x, y, a, s)[0]
    mid_snr = ((s / a > 0.05) & (s / a < 20)).flatten()
    torch.testing.assert_close(
        weights.expand_as(y)[mid_snr], (x0_error**2 * (a / s).square().clamp(max=5))[mid_snr], atol=1e-3, rtol=1e-2
    )


def test_default_noisify_matches_miniai():
    x0 = torch.randn(2000, 2)
    (xt, t), eps = noisify(x0)
    assert 0 <= t.min() and t.max() < 1 and t.mean() == pytest.approx(0.5, abs=0.01)
    alpha_bar = (t[:, None].double() * math.pi / 2).cos() ** 2
    torch.testing.assert_close(xt, (alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * eps).float())
    torch.testing.assert_close(abar(t), alpha_bar[:, 0].float())


def test_collating_in_spawned_workers():
    model = nn.Identity()
    model.process = Process("flow", "flow", n_classes=3, label_drop=0.25)
    items = [(torch.zeros(1, 2, 2), 1)] * 800
    dl = DataLoader(items, 400, num_workers=1, multiprocessing_context="spawn", collate_fn=collate_for(model))
    ((_, _, labels), first), (_, second) = dl
    assert labels.unique().tolist() == [1, 3] and (labels == 3).float().mean() == pytest.approx(0.25, abs=0.07)
    assert not torch.equal(first, second)


class ClassIndicatorModel(nn.Module):
    "Predicts x0=1 for class 0 and x0=0 for the null class."

    process = Process("flow", "clean", n_classes=1, label_drop=0.1)

    def forward(self, inputs):
        return (inputs[2] == 0).float()[:, None].expand_as(inputs[0])


def test_guidance_extrapolates_only_within_guide_levels():
    assert cond_sample(0, "ddim", ClassIndicatorModel(), (2, 1), 4, guidance=3.0)[-1].tolist() == [[3], [3]]
    sampler = Sampler("ddim", 4, guidance=3.0, guide_levels=(0.4, 0.8))
    levels = sampler.levels(ClassIndicatorModel.process)
    trajectory = sampler.iterate_steps(ClassIndicatorModel(), torch.zeros(1, 1), levels, torch.tensor([0]))
    assert [hop.x0.item() for hop, _ in trajectory] == [1, 3, 3, 1]


@pytest.mark.parametrize("step", [ddim_step, "dpm++", lambda *args: ddim_step(*args)])
def test_clamping_defaults_to_data_range(step):
    def sample_max_value(data_range, **options):
        return (
            sample(step, OptimalDenoiser(Process(data_range=data_range), means=(3.0,)), (50, 2), 10, **options)[-1]
            .max()
            .item()
        )

    assert sample_max_value(None) > 3 and sample_max_value((-1, 1), clamp=False) > 3
    assert [sample_max_value((-1, 1)), sample_max_value(None, clamp=True), sample_max_value((0, 2))] == pytest.approx(
        [1, 1, 2]
    )


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 2**40))
def test_sample_depends_only_on_seed_and_index(n, batch_size, seed):
    model, sampler = OptimalDenoiser(Process()), Sampler("ddpm", 3)
    state = torch.get_rng_state()
    single_batch = generate(model, (40, 3), sampler, seed=seed)
    torch.testing.assert_close(generate(model, (n, 3), sampler, seed=seed, batch_size=batch_size), single_batch[:n])
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.isin(generate(model, (40, 3), sampler, seed=seed + 1), single_batch).all()


def test_sampling_uses_eval_mode_and_does_not_mutate_inputs():
    model = CondUNetModel(2, 1, 1, nfs=(8, 8))
    noise = torch.randn(2, 1, 4, 4)
    before = noise.clone()
    cond_sample(1, ddim_step, model, noise.shape, 2, noise=noise)
    assert model.training and model.conv_out[0].num_batches_tracked == 0 and torch.equal(noise, before)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("step", [ddim_step, lambda *args: ddim_step(*args)])
def test_nan_is_an_error_even_when_clamping(value, step):
    with pytest.raises(FloatingPointError):
        sample(step, lambda inputs: inputs[0] * value, (2, 3), 3, clamp=True)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: sample(ddim_step, ClassIndicatorModel(), (1, 1), 0), "steps"),
        (lambda: sample(ddim_step, ClassIndicatorModel(), (1, 1), 2), "Pass labels"),
        (lambda: cond_sample(7, ddim_step, ClassIndicatorModel(), (1, 1), 2), "Unknown class"),
        (lambda: sample("ddmi", ClassIndicatorModel(), (1, 1), 2), "Unknown sampler"),
        (lambda: sample(ddim_step, OptimalDenoiser(Process()), (1, 1), 2, guidance=2), "label_drop"),
        (lambda: noisify(torch.zeros(1, 2, dtype=torch.uint8)), "floats"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_custom_schedule_and_step_function():
    @dataclass(frozen=True)
    class SqrtSchedule(Schedule):
        def coeffs(self, t):
            return (1 - t).sqrt(), t.sqrt()

    def deterministic_step(hop):
        return hop.to.a * hop.x0 + hop.to.s * hop.eps

    process = Process.from_dict(Process(SqrtSchedule(), "v").to_dict())
    x = generate(OptimalDenoiser(process), (1, 5000), Sampler(deterministic_step, 300, spacing=2), seed=0)
    assert (x.mean(), x.std()) == pytest.approx((1, 0.5), abs=0.03)


@pytest.mark.parametrize("schedule, target", [("cosine", "noise"), ("flow", "flow"), ("linear", "v"), ("edm", "edm")])
def test_editing(schedule, target):
    model = OptimalDenoiser(Process(schedule, target))
    images, mask = 1 + 0.5 * torch.randn(50, 1, 4, 4), torch.arange(4) >= 2
    inpainted = inpaint(model, images.masked_fill(mask, 99), mask, Sampler("ddpm", 200))
    assert torch.equal(inpainted[..., :2], images[..., :2])
    assert (inpainted[..., 2:].mean(), inpainted[..., 2:].std()) == pytest.approx((1, 0.5), abs=0.08)
    weak_edit_error, strong_edit_error = (
        (img2img(model, images, strength) - images).abs().mean() for strength in (0.05, 0.8)
    )
    assert weak_edit_error < strong_edit_error / 3
    heun = Sampler("heun", 100)
    torch.testing.assert_close(
        generate(model, images.shape, heun, noise=invert(model, images, heun)), images, atol=0.02, rtol=0
    )
    interpolated = interpolate(model, (5, 1, 16, 16), (3, 4))
    for end, seed in ((0, 3), (-1, 4)):
        torch.testing.assert_close(interpolated[end], generate(model, (1, 1, 16, 16), seed=seed)[0], atol=1e-3, rtol=0)
    assert interpolated[2].std() == pytest.approx(interpolated[0].std().item(), rel=0.15)
