from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from forked_python import run_forked_python
from helpers import create_image_set, require_hub_model

from miniddpm.all import *
from miniddpm.recipes.networks import build_net, get_denoiser_spec
from miniddpm.recipes.pipelines import to_scheduler

PREDICTIONS = {"noise": "epsilon", "v": "v_prediction", "clean": "sample"}


def create_unet(process):
    model = build_net(get_denoiser_spec("diffusers", (1, 4, 4), 0, 0, block_out_channels=[8, 8, 8])).eval()
    model.process = process
    return model


@torch.no_grad()
def compute_diffusers_trajectory(model, scheduler, x, **options):
    path = []
    for t in scheduler.timesteps:
        scaled = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
        x = scheduler.step(model.unet(scaled, t.expand(len(x))).sample, t, x, **options).prev_sample
        path.append(x)
    return torch.stack(path)


@torch.no_grad()
def compute_miniddpm_trajectory(model, sampler, x, seed=1):
    generator = torch.Generator().manual_seed(seed)
    trajectory = sampler.iterate_steps(
        model, x, sampler.levels(model.process), None, lambda: torch.randn(x.shape, generator=generator)
    )
    return torch.stack([x for _, x in trajectory])


@pytest.mark.parametrize("target", PREDICTIONS)
@pytest.mark.parametrize("schedule", ["linear", "scaled-linear"])
@pytest.mark.parametrize("step, eta", [("ddim", 0.0), ("ddim", 0.6), ("ddpm", 1.0), ("dpm++", 0.0)])
def test_trajectories_agree(target, schedule, step, eta):
    clip = step != "dpm++"
    model = create_unet(Process(schedule, target, data_range=(-1, 1) if clip else None))
    settings = {"prediction_type": PREDICTIONS[target], "timestep_spacing": "trailing"}
    if schedule == "scaled-linear":
        settings |= {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    scheduler_name = {"ddim": "DDIMScheduler", "ddpm": "DDPMScheduler", "dpm++": "DPMSolverMultistepScheduler"}[step]
    scheduler = getattr(diffusers, scheduler_name)(**settings)
    scheduler.set_timesteps(20)
    options = {"generator": torch.Generator().manual_seed(1)}
    options |= {"eta": eta, "use_clipped_model_output": True} if step == "ddim" else {}
    x = torch.randn(2, 1, 4, 4)
    expected = compute_diffusers_trajectory(model, scheduler, x, **options)
    scale = max(1, expected.abs().max())  # an untrained network without clamping produces values far outside [-1, 1]
    torch.testing.assert_close(
        compute_miniddpm_trajectory(model, Sampler(step, 20, eta), x) / scale, expected / scale, atol=1e-4, rtol=0
    )


def test_zero_terminal_snr_matches_diffusers():
    expected = diffusers.DDIMScheduler(rescale_betas_zero_snr=True).alphas_cumprod
    torch.testing.assert_close(SCHEDULES["zero-snr"].coeffs(torch.arange(1, 1001) / 1000)[0] ** 2, expected)


@pytest.mark.parametrize("name", ["flow", "edm"])
def test_exported_continuous_schedulers_match_trajectory(name):
    model = create_unet(Process(name, name))
    scheduler = to_scheduler(model.process)
    scheduler.set_timesteps(10, **({"sigmas": np.linspace(1, 0.1, 10)} if name == "flow" else {}))
    x = torch.randn(2, 1, 4, 4) * model.process.schedule.get_level(1.0).s
    torch.testing.assert_close(
        compute_miniddpm_trajectory(model, Sampler("euler", 10), x),
        compute_diffusers_trajectory(model, scheduler, x),
        atol=1e-3,
        rtol=1e-4,
    )


DIFFUSERS_ONLY_SCRIPT = """
import sys, numpy, torch
from diffusers import DDIMPipeline
pipeline = DDIMPipeline.from_pretrained("exported")
options = dict(num_inference_steps=10, use_clipped_model_output=True, output_type="np")
numpy.save("diffusers.npy", pipeline(2, torch.Generator().manual_seed(0), **options).images)
assert "miniddpm" not in sys.modules
"""


@pytest.mark.usefixtures("narrow_networks")
def test_exported_pipeline_matches_samples_and_can_be_fine_tuned():
    data = create_image_set(shape=(3, 8, 8))
    run = train(data, "run", net="diffusers", labels=False, steps=5)
    assert export("run", "exported")
    run_forked_python("-c", DIFFUSERS_ONLY_SCRIPT)
    noise = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for model in (run.model, load_pipeline("exported").model):
        actual = generate(model, noise.shape, Sampler("ddim", 10), noise=noise)
        np.testing.assert_allclose(np.load("diffusers.npy"), (actual.permute(0, 2, 3, 1) + 1) / 2, atol=1e-3)
    train(data, "tuned", net="exported", steps=2)
    tuned = load_run("tuned")
    assert 0 < (tuned.model.unet.conv_in.weight - run.model.unet.conv_in.weight).abs().max() < 1e-3
    assert tuned.model.process.target == "v"
    with pytest.raises(FileExistsError):
        export("run", "exported")


def test_other_runs_export_as_components_or_are_rejected():
    train(create_image_set(), "classes", net="diffusers", steps=1)
    assert not export("classes", "components")
    assert sorted(path.name for path in Path("components").iterdir()) == ["miniddpm.json", "scheduler", "unet"]
    assert diffusers.UNet2DModel.from_pretrained("components/unet").config.num_class_embeds == 3
    with pytest.raises(ValueError, match="--net diffusers"):
        export(train(create_image_set(), "quick", steps=1), "rejected")
    assert not Path("rejected").exists()


def test_hub_pipeline_samples_match_diffusers():
    run = load_pipeline(require_hub_model("google/ddpm-cifar10-32"), "cpu")
    scheduler = diffusers.DPMSolverMultistepScheduler(timestep_spacing="trailing")
    scheduler.set_timesteps(20)
    x = torch.randn(1, 3, 8, 8)
    actual = compute_miniddpm_trajectory(run.model, Sampler("dpm++", 20, clamp=False), x)
    torch.testing.assert_close(actual, compute_diffusers_trajectory(run.model, scheduler, x), atol=1e-4, rtol=0)


def test_export_rejects_unet_with_replaced_layer():
    options = {"net": "diffusers", "net_args": {"block_out_channels": [8] * 3}, "labels": False}
    run = Training(ImageSet(torch.zeros(8, 1, 8, 8, dtype=torch.uint8)), "run", **options).run
    run.model.unet.conv_in = torch.nn.Sequential(run.model.unet.conv_in)
    with pytest.raises(ValueError, match="other layers than its config"):
        export(run, "pipeline")
