"""Options are declared once, explicit values override defaults, and a run stores its effective configuration."""

import inspect
import shutil
from dataclasses import replace
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import torch
from helpers import TINY_OPTIONS, create_image_set, create_sigint_callback, write_images

from miniddpm.all import *
from miniddpm.recipes.run import Run

SHORT_RUN_OPTIONS = TINY_OPTIONS | {"steps": 2}


@pytest.mark.parametrize(
    "func, names",
    [
        (train, ["steps", "lr", "vae", "cond", "resume", "cbs"]),
        (Training.__init__, ["steps", "opt_func"]),
        (train_classifier, ["steps", "net"]),
        (Run.sample, ["guidance", "prompt", "mask", "sampler"]),
        (generate, ["labels", "seed", "batch_size"]),
        (evaluate, ["extractor", "guidance"]),
        (encode, ["size", "vae"]),
    ],
)
def test_signature_and_docstring_show_options(func, names):
    parameters = inspect.signature(func).parameters
    assert not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    assert all(name in parameters and f"    {name}: " in func.__doc__ for name in names)


def test_misspelled_option_suggests_closest_match():
    with pytest.raises(ValueError, match="Did you mean 'batch_size'"):
        train(create_image_set(), "run", batchsize=4)
    run = train(create_image_set(), "run", **SHORT_RUN_OPTIONS)
    with pytest.raises(ValueError, match="Did you mean 'guidance'"):
        run.sample(1, guidence=2)
    with pytest.raises(ValueError, match="steps"):
        run.sample(1, step=2)


def test_order_of_options_does_not_matter():
    options = [{"net": "dit"}, {"net_args": {"depth": 1}}, {"schedule": "cosine"}, {"sampler": "heun"}]
    for order in permutations(options):
        preset = PRESETS["church"]
        for option in order:
            preset = preset.but(**option)
        assert (preset.net, preset.net_args, preset.sampler.step) == ("dit", {"depth": 1}, "heun")


def test_explicit_options_override_data_dependent_defaults():
    data = ImageSet(torch.randint(256, (30, 3, 52, 52), dtype=torch.uint8), torch.arange(30) % 2)
    sampler, times = Sampler("ddim", 7, guidance=3), LogitNormal(0.1, 1.0)
    options = {"sampler": sampler, "process": Process("flow", "flow", times=times), "steps": 9000, "label_drop": 0.2}
    job = Training(data, "run", cond="colourise", opt_func=partial(Muon, weight_decay=0.1), **options)
    assert (job.recipe.sampler, job.recipe.steps) == (sampler, 9000)
    assert (job.learn.model.process.times, job.learn.model.process.label_drop) == (times, 0.2)
    assert job.learn.opt_func.keywords["weight_decay"] == 0.1


def test_learner_modifications_are_stored_and_resumed():
    def create_edited_job(output_directory, cbs=()):
        job = Training(create_image_set(), output_directory, cbs=cbs, **SHORT_RUN_OPTIONS | {"steps": 6})
        job.learn.model.process = job.learn.model.process.but(target="clean")
        job.learn.lr, job.learn.opt_func = 0.003, torch.optim.Adam
        return job

    expected = create_edited_job("uninterrupted").fit()
    with pytest.raises(KeyboardInterrupt):
        create_edited_job("interrupted", [create_sigint_callback(3)]).fit()
    train(create_image_set(), "interrupted", resume=True)
    actual = load_run("interrupted")
    assert actual.model.process.target == "clean"
    assert torch.equal(*(run.sample(2, seed=0, steps=2).images for run in (actual, expected)))


def test_replaced_training_loader_is_rejected_before_training(tmp_path):
    job = Training(create_image_set(), "run", **SHORT_RUN_OPTIONS)
    job.learn.dls.train = create_image_set(20).dls(4).train
    with pytest.raises(ValueError, match="replaced learn.dls.train"):
        job.fit()
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_second_fit_leaves_the_run_unchanged(tmp_path):
    job = Training(create_image_set(), "run", **SHORT_RUN_OPTIONS)
    job.fit()
    expected = (tmp_path / "run/metrics.csv").read_text()
    with pytest.raises(ValueError, match="would overwrite"):
        job.learn.fit(1)
    assert (tmp_path / "run/metrics.csv").read_text() == expected


def test_samples_have_a_length_and_a_notebook_representation():
    samples = train(create_image_set(), "run", **SHORT_RUN_OPTIONS).sample(5, steps=1)
    assert len(samples) == len(samples.images) == 5
    assert samples._repr_png_().startswith(b"\x89PNG")


class ConvNet(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 1)

    def forward(self, inputs):
        return super().forward(inputs[0])


def interrupt_and_repeat(data, **options):
    with pytest.raises(KeyboardInterrupt):
        train(data, "run", resume=True, cbs=[create_sigint_callback(1)], **options)
    return train(data, "run", resume=True, **options)


def test_resume_disables_guidance_when_cond_drop_is_zero():
    options = {"cond": "upscale:2", "cond_drop": 0, "labels": False, "sampler": Sampler("ddim", 2, guidance=3)}
    interrupt_and_repeat(create_image_set(), **options, **SHORT_RUN_OPTIONS)
    assert load_run("run").sampler.guidance == 1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"preset": replace(PRESETS["quick"], lr=0.5)}, "lr was 0.01"),
        ({"process": Process("cosine", "v", cond_drop=0.7)}, "cond_drop was 0.2"),
    ],
)
def test_resume_rejects_a_change_inside_a_preset_or_process(options, message):
    original = SHORT_RUN_OPTIONS | {"cond": "upscale:2", "process": Process("cosine", "v", cond_drop=0.2)}
    train(create_image_set(), "run", **original)
    with pytest.raises(ValueError, match=message):
        train(create_image_set(), "run", resume=True, **original | options)


@pytest.mark.parametrize("case", ["network in preset", "custom source", "schedule in preset"])
def test_repeated_command_resumes(case):
    common = {"steps": 3, "preview_size": 1, "precision": "float32"}
    if case == "network in preset":
        options = {"preset": replace(PRESETS["quick"], net=ConvNet())}
    elif case == "custom source":
        options = {"start": train(create_image_set(), "source", net=ConvNet(), **common)}
    else:
        options = {
            "start": train(create_image_set(), "source", **SHORT_RUN_OPTIONS),
            "preset": PRESETS["quick"].but(schedule="cosine"),
        }
    assert (interrupt_and_repeat(create_image_set(), **options, **common).directory / "model.safetensors").exists()


def test_resume_rebuilds_a_deleted_cache_with_its_augmentations(tiny_vae):
    options = TINY_OPTIONS | {"preset": "best", "net": "quick", "vae": tiny_vae, "size": 16}
    with pytest.raises(KeyboardInterrupt):
        train(write_images("photos"), "run", cbs=[create_sigint_callback(1)], **options)
    shutil.rmtree("run/cache")
    job = Training("photos", "run", resume=True, **options)
    assert job.recipe.steps < 500 and job.data.views


def test_resume_accepts_original_data_size():
    train(create_image_set(), "run", steps=1, **TINY_OPTIONS)
    assert train(create_image_set(), "run", size=8, resume=True).size == 8
    with pytest.raises(ValueError, match="Cannot resume: shape"):
        train(create_image_set(), "run", size=4, resume=True)


def test_numpy_scalars_are_stored_as_numbers():
    train(create_image_set(), "run", steps=np.int64(1), lr=np.float64(0.25), **TINY_OPTIONS)
    assert load_run("run").metadata.recipe["lr"] == 0.25
