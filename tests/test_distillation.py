"""Distilling a run into a student that samples in a few network calls."""

import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from helpers import TINY_OPTIONS, assert_same_weights, create_image_set, write_images

from miniddpm.all import *
from miniddpm.cli import main
from miniddpm.diffusion.distillation import get_student_times, record_trajectories, sample_posterior
from miniddpm.recipes.moment_matching import MomentMatchingCB

SHORT = {"steps": 3, "batch_size": 4, "precision": "float32", "quiet": True}


class GaussianDenoiser(torch.nn.Module):
    "The exact denoiser of data with a standard deviation of 0.5."

    def __init__(self, schedule):
        super().__init__()
        self.process = Process(schedule, "clean")

    def forward(self, inputs):
        x, a, s = self.process.read_inputs(inputs)
        return x * a / (a**2 + 4 * s**2)


@pytest.mark.parametrize("schedule", ["flow", "cosine", "linear", "edm"])
def test_regression_targets_follow_the_exact_trajectory(schedule):
    model = GaussianDenoiser(schedule)
    times = get_student_times(model.process, 4)
    x, x0 = record_trajectories(model, Sampler(), (5, 1), times)
    levels = [model.process.schedule.get_level(t) for t in times]
    stds = [(level.a**2 / 4 + level.s**2) ** 0.5 for level in levels]
    for i, (now, to) in enumerate(zip(levels, levels[1:])):
        after_ddim_step = to.a * x0[i] + to.s * (x[i] - now.a * x0[i]) / now.s
        torch.testing.assert_close(after_ddim_step, x[i] * stds[i + 1] / stds[i], rtol=0.04, atol=0)


@pytest.mark.parametrize("schedule, target", [("flow", "flow"), ("cosine", "noise"), ("linear", "v"), ("edm", "edm")])
def test_student_times_are_valid_for_every_call_count(schedule, target):
    process = Process(schedule, target)
    for calls in (1, 4, 16):
        assert len(Sampler(times=get_student_times(process, calls)).levels(process)) == calls + 1


def test_posterior_keeps_the_marginal_distribution():
    now, to, x0 = Flow().get_level(0.8), Flow().get_level(0.3), torch.full((50_000,), 2.0)
    x = sample_posterior(now.a * x0 + now.s * torch.randn_like(x0), x0, now, to)
    assert (x.mean().item(), x.std().item()) == pytest.approx((2 * to.a, to.s), abs=0.01)


@pytest.mark.parametrize("kind", ["classes", "latents", "upscale", "numbers", "points"])
@pytest.mark.figures
def test_student_is_an_ordinary_run_with_few_calls(kind, tiny_vae):
    data, options, request = {
        "classes": (create_image_set(), {}, {"label": "dog"}),
        "latents": (ImageSet(torch.randn(40, 4, 4, 4), vae=tiny_vae), {}, {}),
        "upscale": (create_image_set(), {"cond": "upscale:2"}, {"cond": create_image_set().items[:1, :, :4, :4]}),
        "numbers": (ImageSet(create_image_set().items, cond=torch.rand(40)), {}, {"cond": [0.5]}),
        "points": (ImageSet(torch.randn(40, 2)), {"net_args": {"width": 32, "depth": 1}}, {}),
    }[kind]
    teacher = train(data, "teacher", steps=2, **TINY_OPTIONS | options)
    expected = teacher.sample(2, seed=0, steps=2, **request).images
    distill(teacher, "fast", 2, data, **SHORT)
    student, calls = load_run("fast"), []
    student.model.register_forward_hook(lambda *args: calls.append(1))
    assert student.sample(2, **request).images.shape == expected.shape and len(calls) == 2
    assert torch.equal(teacher.sample(2, seed=0, steps=2, **request).images, expected)
    assert student.metrics[-1]["step"] == 3 and Path("fast/samples.png").exists()
    is_class_optional = bool(student.classes and student.condition)
    with nullcontext() if is_class_optional else pytest.raises(ValueError, match="Set guidance=1"):
        student.sample(1, guidance=2, **request)


@pytest.fixture(scope="module")
def teacher_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher")
    train(write_images(directory / "images", 24), directory / "run", size=8, steps=2, **TINY_OPTIONS)
    return directory / "run"


def test_interrupted_distillation_resumes_exactly(teacher_directory, monkeypatch):
    options = SHORT | {"steps": 25}
    expected = distill(teacher_directory, "whole", **options)

    def interrupt(self, learn):
        if learn.cursor.steps == 7:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MomentMatchingCB, "after_step", interrupt, raising=False)
        distill(teacher_directory, "part", **options)
    with pytest.raises(ValueError, match="Cannot resume.*calls"):
        distill(teacher_directory, "part", calls=2, **options)
    assert_same_weights(distill(teacher_directory, "part", **options).model, expected.model)
    assert_same_weights(distill(teacher_directory, "part", resume=True).model, expected.model)


def test_command_line_distills_samples_shares_and_fine_tunes(teacher_directory):
    main(f"distill {teacher_directory} --out fast --calls 2 --steps 2 --batch-size 4".split())
    main("share fast --out public".split())
    main("sample public --out grid.png --n 2".split())
    assert load_run("public").sampler.steps == 2
    assert Training(out="tuned", start="fast", steps=1).run.sampler.times is None
    with pytest.raises(SystemExit, match="already holds a run"):
        main(f"distill {teacher_directory} --out fast".split())
    with pytest.raises(SystemExit, match="Distill its teacher"):
        main("distill fast --out faster".split())


@pytest.mark.parametrize(
    "options, message",
    [
        ({"calls": 0}, "calls"),
        ({"calls": 17}, "calls"),
        ({"lr": 0}, "lr"),
        ({"data": create_image_set(shape=(3, 8, 8))}, "The data is"),
    ],
)
def test_invalid_request_is_rejected_before_any_work(teacher_directory, options, message):
    with pytest.raises(ValueError, match=message):
        distill(teacher_directory, "fast", **options)
    assert not Path("fast").exists()


@pytest.mark.parametrize("name", ["metrics.csv", "samples.png", "model.json", "model.safetensors", "early.safetensors"])
def test_users_files_in_output_directory_are_not_overwritten(teacher_directory, name):
    Path("fast").mkdir()
    Path("fast", name).write_text("mine")
    with pytest.raises(FileExistsError, match=f"holds {name}"):
        distill(teacher_directory, "fast", **SHORT)
    assert [path.read_text() for path in Path("fast").iterdir()] == ["mine"]


def test_teacher_is_not_overwritten(teacher_directory):
    with pytest.raises(FileExistsError, match="run from `train`"):
        distill(teacher_directory, teacher_directory, resume=True, **SHORT)


def test_student_of_a_diffusers_network_is_not_exported():
    data, net_args = create_image_set(), {"block_out_channels": [8] * 3}
    teacher = Training(data, "teacher", net="diffusers", net_args=net_args, labels=False).run
    with pytest.raises(ValueError, match="fixed times"):
        export(distill(teacher, "fast", 8, data, **SHORT | {"steps": 1}), "pipeline")
