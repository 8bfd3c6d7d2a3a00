"""A run writes only its own files, tolerates logging and plotting failures, and resumes from its stored recipe."""

import json
import os
import resource
import shutil
import stat
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from helpers import (
    TINY_OPTIONS,
    assert_same_weights,
    create_callback,
    create_image_set,
    create_raising_callback,
    run_cli,
    write_images,
)
from safetensors.torch import load_file

from miniddpm.all import *
from miniddpm.files import lock_directory

pytestmark = pytest.mark.usefixtures("narrow_networks")


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def train_until_interrupt(*args, **options):
    stop = create_raising_callback("after_loss", KeyboardInterrupt, lambda learn: learn.cursor.batches == 3)
    with pytest.raises(KeyboardInterrupt):
        train(*args, **{"steps": 4, "batch_size": 4, "save_every": 1, "preview_size": 1, "cbs": [stop]} | options)


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "metrics.csv", "checkpoints/fit01_0001_a.pt"])
@pytest.mark.parametrize("flag", ["", "--resume", "--overwrite"])
def test_non_run_directory_is_not_modified(name, flag):
    Path("custom/checkpoints").mkdir(parents=True)
    Path("custom", name).write_text("{}")
    before = read_files("custom")
    with pytest.raises(SystemExit, match="is not a run, but holds"):
        run_cli(f"train --out custom --size 8 --steps 1 {flag}")
    assert read_files("custom") == before


def test_overwrite_deletes_only_run_files():
    write_images("photos")
    run_cli("train photos --out run --size 8 --steps 1")
    user_files = [Path("run/checkpoints/fitted.pt"), Path("run/cache/latents-custom.npy")]
    for path in user_files:
        path.write_text("custom")
    run_cli("train photos --out run --size 4 --steps 1 --overwrite")
    assert LatentCache("run/cache").shape == (3, 4, 4) and len(list(Path("run/cache").glob("pixels*"))) == 1
    run_cli("train run/cache --out run --steps 1 --overwrite")
    assert len(LatentCache("run/cache")) == 12
    run_cli("train --out run --size 4 --steps 1 --overwrite")
    assert all(path.exists() for path in user_files) and list(read_files("run/cache")) == user_files[1:]


@pytest.mark.parametrize(
    "invalid_options", [{"loss": "self-perceptual", "loss_layers": "missing"}, {"net": torch.nn.Linear(1, 1)}]
)
def test_rejected_overwrite_leaves_run_resumable(invalid_options):
    train_until_interrupt(write_images("photos"), "run", size=8)
    before = read_files("run")
    with pytest.raises(ValueError):
        train("photos", "run", size=4, overwrite=True, **invalid_options)
    assert read_files("run").items() >= before.items()
    assert train("photos", "run", resume=True).shape == (3, 8, 8)


def test_locked_run_is_not_modified():
    train_until_interrupt(write_images("photos"), "run", size=8)
    before = read_files("run")
    with lock_directory("run"), pytest.raises(OSError, match="Another job"):
        train("photos", "run", size=4, overwrite=True)
    assert read_files("run") == before


def test_commands_preserve_caches_they_do_not_own(tiny_vae):
    train_until_interrupt(write_images("photos"), "run", size=8)
    with pytest.raises(ValueError, match="belongs to a run"):
        encode("photos", "run/cache", tiny_vae, 8)
    encode("photos", "project/cache", tiny_vae, 8)
    train("project/cache", "project", steps=1)
    before = read_files("project/cache")
    with pytest.raises(FileExistsError, match="a cache of its own"):
        train("photos", "project", size=4, overwrite=True)
    train(create_image_set(), "project", steps=1, overwrite=True)
    assert read_files("project/cache") == before and len(encode("photos", "project/cache")) == 12


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_stdout_write_failure_does_not_abort_training():
    command = [sys.executable, "-m", "miniddpm", *"train --out run --size 8 --steps 3".split()]
    with open("/dev/full", "w") as file:
        assert subprocess.run(command, stdout=file).returncode == 0
    assert Path("run/model.safetensors").exists()


def test_ascii_stdout_does_not_abort_training():
    with open("log", "w", encoding="ascii") as file, redirect_stdout(file):
        run_cli("train --out run --size 8 --steps 3")
    assert "Training" in Path("log").read_text()
    assert Path("run/model.safetensors").exists()


@pytest.mark.figures
def test_preview_plot_and_csv_failures_do_not_affect_training(monkeypatch, capsys):
    def raise_error(*args, **kwargs):
        raise RuntimeError("no fonts")

    expected = train(create_image_set(), "uninterrupted", steps=3).model
    for name in ("matplotlib.figure.Figure.savefig", "csv.DictWriter"):
        monkeypatch.setattr(name, raise_error)
    assert_same_weights(train(create_image_set(), "run", steps=3, preview_every=1).model, expected)
    output = capsys.readouterr().out
    assert all(f"without {artifact}" in output for artifact in ("the preview", "metrics.csv", "loss.png"))
    assert_same_weights(load_run("run").model, expected)


def test_weights_are_saved_when_final_checkpoint_write_fails():
    train(create_image_set(), "unlimited", steps=1)
    max_bytes = Path("unlimited/model.safetensors").stat().st_size * 3 // 2  # a checkpoint has optimiser state too
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit_file_size = create_callback(
        "before_fit", lambda learn: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    )
    try:
        run = train(create_image_set(), "run", steps=2, cbs=[limit_file_size])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not read_files("run/checkpoints")
    assert_same_weights(load_run("run").model, run.model)


def test_diverged_run_saves_no_final_weights():
    with pytest.raises(DivergenceError):
        train(create_image_set(), "run", steps=60, lr=30.0)
    assert not Path("run/model.safetensors").exists()


def test_project_is_relocatable_and_vae_is_identified_by_content(tiny_vae):
    shutil.copytree(tiny_vae, "old/vae")
    encode(write_images("old/photos"), "old/latents", "old/vae", 8)
    train_until_interrupt("old/photos", "old/runs/a", vae="old/vae", size=8)
    train_until_interrupt("old/latents", "old/runs/b")
    Path("old").rename("new")
    run_cli("train new/photos --vae new/vae --out new/runs/a --resume")
    run_cli("train --out new/runs/b --resume")
    expected = load_run("new/runs/b").sample(1, seed=0).images

    Path("new/vae").rename("elsewhere")
    assert torch.equal(load_run("new/runs/b", vae="elsewhere").sample(1, seed=0).images, expected)
    modified_vae = VAE("elsewhere").model
    modified_vae.decoder.conv_out.bias.data += 1
    modified_vae.save_pretrained("new/vae")
    for command_line in (
        "sample new/runs/a --out a.png",
        "train new/latents --out c",
        "train --out new/runs/a --vae new/vae --resume",
    ):
        with pytest.raises(SystemExit, match="weights"):
            run_cli(command_line)


@pytest.mark.parametrize("umask", [0o022, 0o007])
@pytest.mark.figures
def test_file_permissions_follow_umask(umask):
    previous_umask = os.umask(umask)
    try:
        export(train(write_images("photos"), "out/run", net="diffusers", size=4, steps=1), "out/exported")
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in read_files("out")} == {0o666 & ~umask}


@pytest.mark.parametrize("change", [{"widths": [48_000, 96_000]}, {"blocks": [10**7, 1]}])
def test_oversized_network_config_is_rejected_before_construction(change):
    train(None, "run", size=4, steps=1, net_args={"widths": [96, 96]})  # wide blocks reach the limit sooner
    info = json.loads(Path("run/model.json").read_text())
    info["net"]["args"] |= change
    Path("run/model.json").write_text(json.dumps(info))
    for command_line in ("sample run --out a.png", "train --out run --resume"):
        with pytest.raises(SystemExit, match="model.json is corrupt|Out of memory"):
            run_cli(command_line)


def test_out_of_memory_error_is_one_line(monkeypatch):
    monkeypatch.setattr(QuickUNet, "forward", lambda self, inputs: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="Out of memory. Lower --batch-size"):
        run_cli("train --out run --size 8")


def test_class_embedding_without_null_row_raises():
    with pytest.raises(ValueError, match="3 rows, or train with label_drop=0"):
        train(create_image_set(), "run", net=CondUNetModel(2, 1, 1, nfs=(8, 8)))
    assert train(create_image_set(), "run", net=CondUNetModel(2, 1, 1, nfs=(8, 8)), label_drop=0, steps=1).sample(
        1
    ).names == ["cat"]


def test_class_without_training_images_is_not_sampled():
    run = train(ImageSet(create_image_set().items, 1 + torch.arange(40) % 2), "run", steps=1)
    assert run.sample(3, steps=1).names == ["1", "2", "1"]
    with pytest.raises(ValueError, match="'0' had no training images"):
        load_run("run").sample(1, label=0)


@pytest.mark.parametrize("preset", ["quick", "ddpm"])
def test_resume_uses_stored_recipe_after_preset_changes(preset, monkeypatch):
    options = {"size": 8, "sampler": Sampler(steps=1), "accumulate": 2, "ema": 0.9, "seed": 5, "schedule": "cosine"}
    options["max_valid"] = 8
    uninterrupted = train(None, "uninterrupted", preset, steps=4, batch_size=4, **options)
    for out in "ab":
        train_until_interrupt(None, out, preset, **options)
    monkeypatch.setitem(PRESETS, preset, PRESETS[preset].but(lr=1.0, net="emb", opt_func=torch.optim.SGD))
    run_cli("train --out a --resume")
    run_cli(f"train --out b --resume --preset {preset} --size 8 --schedule cosine")
    for out in "ab":
        assert_same_weights(load_run(out).model, uninterrupted.model)


def test_classifier_resumes_without_flags():
    run_cli("train --out run --preset classifier --size 8 --steps 2")
    expected = load_file("run/model.safetensors")
    Path("run/model.safetensors").unlink()
    run_cli("train --out run --resume")
    assert_same_weights(load_file("run/model.safetensors"), expected)


def test_resume_requires_custom_opt_func():
    def AdamW(params, lr):
        return torch.optim.SGD(params, lr)

    train_until_interrupt(None, "run", size=8, opt_func=AdamW)
    with pytest.raises(SystemExit, match="your own.*opt_func="):
        run_cli("train --out run --resume")
    assert Training(out="run", resume=True, opt_func=AdamW).fit().shape == (1, 8, 8)


@pytest.mark.parametrize(
    "name, options",
    [("quick", {"net": "diffusers"}), ("church", {"loss": "self-perceptual", "net_args": {"nfs": [8, 8]}})],
)
def test_preset_by_name_and_by_value_give_same_recipe(name, options):
    loss_options = {key: value for key, value in options.items() if key == "loss"}
    changed = PRESETS[name].but(**{key: value for key, value in options.items() if key not in loss_options})
    variants = [(name, options), (PRESETS[name], options), (changed, loss_options)]
    recipes = [
        Training(create_image_set(), "run", preset, **overrides).recipe.to_dict() | {"preset": 0}
        for preset, overrides in variants
    ]
    assert recipes[0] == recipes[1] == recipes[2]
    assert (recipes[0]["process"]["target"], recipes[0]["lr"]) in (("v", 0.01), ("noise", 1e-3))


def test_training_run_has_checkpoint_weights_before_fit(capsys):
    train_until_interrupt(create_image_set(), "run", ema=0.5)
    saved = read_checkpoint(max(Path("run/checkpoints").glob("*.pt")))["callbacks"]["EMACB"]["model"]
    for run in (Training(create_image_set(), "run", resume=True).run, load_run("run")):
        assert_same_weights(run.model.cpu(), saved)
    assert capsys.readouterr().out.count("has not finished training") == 2
    finished = train(create_image_set(), "run", resume=True)
    assert_same_weights(Training(create_image_set(), "run", resume=True).run.model, finished.model)


def test_resume_reopens_images_loaded_outside_run():
    train_until_interrupt(open_data(write_images("photos"), size=8), "run")
    assert train(out="run", resume=True).shape == (3, 8, 8) and not Path("run/cache").exists()


def test_resume_requires_net_argument_until_first_checkpoint():
    train_until_interrupt(create_image_set(), "b", net=train(create_image_set(), "a", steps=1).model, save_every=100)
    with pytest.raises(ValueError, match="no checkpoint yet"):
        train(create_image_set(), "b", resume=True)
    tuned = train(create_image_set(), "a", net=load_run("a").model, steps=1, overwrite=True)
    assert_same_weights(load_run("a").model, tuned.model)


def test_fine_tuning_inherits_process_and_scale_and_preserves_source_model():
    source = train(create_image_set(), "a", "ddpm", steps=1, sampler=Sampler(steps=1))
    darker = ImageSet(create_image_set().items // 2, create_image_set().labels, create_image_set().classes)
    tuned = train(darker, "b", net=source.model, steps=2, opt_func=torch.optim.SGD)
    assert_same_weights(source.model, load_run("a").model)
    assert repr(load_run("b").model.process) == repr(source.model.process) and tuned.codec.shift == source.codec.shift


def test_preset_by_value_resumes_image_directory_run():
    write_images("photos", 4)
    preset = PRESETS["quick"].but(steps=2, **TINY_OPTIONS)
    first = train("photos", "run", preset, seed=3)
    assert_same_weights(train("photos", "run", preset, resume=True).model, first.model)
    with pytest.raises(ValueError, match="steps was 2, is now 4.*--from"):
        train("photos", "run", preset.but(steps=4), resume=True)


def test_run_can_be_sampled_and_evaluated_during_training(capsys):
    def sample_and_evaluate(learn):
        if learn.cursor.steps == 3 and learn.training:
            run_cli("sample run --out now.png --steps 1")
            assert (
                evaluate("run", create_image_set(), 4, Extractor("corner", lambda x: x[:, 0, 0] / 255), steps=1).n == 4
            )

    train(
        create_image_set(),
        "run",
        steps=4,
        save_every=2,
        cbs=create_callback("after_batch", sample_and_evaluate),
        **TINY_OPTIONS,
    )
    assert capsys.readouterr().out.count("Using its weights of step 2") == 2
