import csv
import os
import random
import signal
import time
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from forked_python import fork_python
from helpers import assert_same_weights, create_callback, create_image_set, run_cli, write_images
from PIL import Image

from miniddpm.all import *
from miniddpm.cli import main


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.usefixtures("narrow_networks")
def test_model_learns_to_sample_each_class():
    images = torch.zeros(64, 1, 8, 8, dtype=torch.uint8)
    images[0::2, :, :4] = images[1::2, :, :, :4] = 200
    train(ImageSet(images, torch.arange(64) % 2, ["top", "left"]), "run", steps=150, batch_size=16)
    samples = load_run("run").sample(8, seed=0, guidance=1.0)
    assert samples.names == ["top", "left"] * 4
    assert (samples.images.float() - images[:8]).abs().mean() < 10


@pytest.mark.figures
@pytest.mark.usefixtures("narrow_networks")
def test_cli_trains_and_samples():
    run_cli("train --out run --steps 3")
    files = {path.name for path in Path("run").glob("[!.]*")}
    assert files - {"README.md"} == {
        "model.safetensors",
        "model.json",
        "checkpoints",
        "metrics.csv",
        "loss.png",
        "samples.png",
    }
    run_cli("sample run --out all.npz --n 20 --seed 1 --steps 2")
    stored = np.load("all.npz")
    assert stored["images"].shape == (20, 1, 28, 28) and stored["images"].dtype == np.uint8
    assert np.bincount(stored["labels"]).tolist() == [2] * 10
    assert np.array_equal(stored["images"], load_run("run").sample(20, seed=1, steps=2).images)
    run_cli("sample run --out files --n 20 --seed 1 --steps 2")
    assert np.array_equal(np.asarray(Image.open("files/00010_T-shirt-top.png")), stored["images"][10, 0])
    run_cli("sample run --out coats.npz --n 2 --label coat --sampler heun --guidance 1 --steps 2")
    assert np.load("coats.npz")["labels"].tolist() == [4, 4]
    run_cli("sample run --out new/grid.png --steps 1")
    assert Image.open("new/grid.png").height > 280


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    main(f"train --out {directory} --steps 2 --size 8".split())
    return directory


@pytest.mark.parametrize(
    "command_line, message",
    [
        ("train missing --out new", "no directory or file missing"),
        ("train RUN/loss.png --out new", "is one file"),
        ("train --out RUN --preset ddpm --resume", "preset was quick, is now ddpm"),
        ("train . --out new", "contains no images"),
        ("train --out new --preset quik", "Choose from: quick"),
        ("train --out new --net unet", "Unknown network"),
        ("train --out new --steps 0", "at least 1"),
        ("train --out new --steps 1 --epochs 1", "not both"),
        ("train --out new --size 0", "size"),
        ("train --out new --lr nan", "lr"),
        ("train --out new --speed fast", "Unknown speed"),
        ("train --out new --schedule zero-snr --target noise", "singular"),
        ("train --out new --loss perceptual", "--classifier"),
        ("train --out new --preset classifier --loss perceptual", "loss"),
        ("train --out new --preset classifier --net vit_tiny_patch16_224", "cannot take"),
        ("train --out new --loss self-perceptual --loss-weight -5", "loss_weight"),
        ("train --out new --resume --overwrite", "not both"),
        ("train --out RUN/model.json/under --steps 1", "Cannot write"),
        ("train --out RUN --steps 2 --size 8", "already holds a run"),
        ("train --out RUN --steps 3 --size 8 --resume", "steps was 2, is now 3"),
        ("train --out RUN --steps 2 --size 8 --net emb --resume", "net was quick, is now emb"),
        ("train missing --out RUN --overwrite", "no directory"),
        ("train --out RUN --overwrite --speed fast", "Unknown speed"),
        ("sample missing --out a.png", "not a run"),
        ("sample RUN --out a.png --label hat", "Unknown class 'hat'. Choose from: T-shirt/top"),
        ("sample RUN --out a.png --n 0", "at least 1"),
        ("sample RUN --out a.png --n 5000", "at most 1,024"),
        ("sample RUN --out a.npz --n 99999999999", "at most"),
        ("sample RUN --out a.png --steps 0", "at least 1"),
        ("sample RUN --out a.png --sampler fast", "Unknown sampler"),
        ("sample RUN --out a.jpg", "Name a .png"),
        ("sample RUN --out a.npz --guidance nan", "guidance"),
        ("export RUN --out new", "--net diffusers"),
        ("encode missing --out new", "no directory"),
    ],
)
def test_invalid_usage_prints_one_line_and_preserves_files(command_line, message, finished_run):
    before = read_files(finished_run)
    with pytest.raises(SystemExit, match=message) as exc_info:
        run_cli(command_line.replace("RUN", str(finished_run)))
    assert "\n" not in exc_info.value.code
    assert read_files(finished_run) == before and not read_files(".")


def test_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_cli("train --steps many")
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.figures
@pytest.mark.usefixtures("narrow_networks")
def test_resume_is_idempotent_and_overwrite_preserves_unrelated_files():
    run_cli("train --out run --steps 2 --size 8 --resume")
    Path("run/notes.txt").write_text("custom")
    before = read_files("run")
    run_cli("train --out run --steps 2 --size 8 --resume")
    assert read_files("run") == before
    run_cli("train --out run --steps 1 --size 8 --overwrite")
    assert Path("run/notes.txt").read_text() == "custom" and len(list(Path("run/checkpoints").glob("*.pt"))) == 1


@pytest.mark.parametrize("name", ["roses/000.png", "roses/new.png"])
def test_resume_with_changed_images_raises_and_preserves_cache(name):
    write_images("photos")
    run_cli("train photos --out run --steps 2")
    before = read_files("run")
    Image.new("RGB", (20, 20)).save(f"photos/{name}")
    with pytest.raises(SystemExit, match=f"1 images differ, such as {name}"):
        run_cli("train photos --out run --steps 2 --resume")
    assert read_files("run") == before


def test_resume_with_changed_arrays_raises():
    train(create_image_set().items, "run", steps=1)
    with pytest.raises(ValueError, match="data.fingerprint was"):
        train(create_image_set().items // 2, "run", steps=1, resume=True)


def test_sampling_with_nonfinite_weights_raises(finished_run):
    run = load_run(finished_run)
    run.model.out.bias.data.fill_(torch.inf)
    with pytest.raises(FloatingPointError):
        run.save_samples("a.npz")
    assert not list(Path().iterdir())


def test_corrupt_run_error_names_file():
    train(create_image_set(), "run", steps=1)
    for name in ("model.safetensors", "model.json"):
        Path("run", name).write_bytes(Path("run", name).read_bytes()[:200])
        with pytest.raises(ValueError, match=f"{name} is corrupt"):
            load_run("run")


@pytest.mark.figures
@pytest.mark.usefixtures("narrow_networks")
def test_training_resumes_in_process_after_interrupt_and_sampling():
    options = {"steps": 9, "batch_size": 8, "accumulate": 2, "ema": 0.9, "loss": "self-perceptual"}
    job = Training(create_image_set(), "resumed", **options)
    job.learn.cbs.append(
        create_callback("after_loss", lambda learn: learn.cursor.batches == 7 and signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        job.fit()
    assert len(job.run.sample(2).images) == 2
    assert_same_weights(job.fit().model, train(create_image_set(), "uninterrupted", **options).model)
    assert job.learn.cursor.steps == 9


def test_resume_is_exact_after_random_sigkill():
    command = "train --steps 50 --size 8 --batch-size 8 --resume --out".split()
    main([*command, "uninterrupted"])
    generator, directory = random.Random(0), Path("resumed/checkpoints")
    for kill_index in range(4):
        existing_checkpoints = set(directory.glob("*.pt"))
        with fork_python("-m", "miniddpm", *command, "resumed", "--save-every", 1) as process:
            while process.is_alive() and not {p for p in directory.glob("fit*.pt")} - existing_checkpoints:
                time.sleep(0.002)
            time.sleep(generator.random() * 0.1)
            while (
                kill_index % 2 and process.is_alive() and not any(directory.glob(".partial*"))
            ):  # kill during a checkpoint write
                pass
            process.kill()
        assert process.exitcode == -signal.SIGKILL and not Path("resumed/model.safetensors").exists()
    run_cli("train --resume --out resumed --save-every 40")
    assert Path("resumed/model.safetensors").read_bytes() == Path("uninterrupted/model.safetensors").read_bytes()
    tables = [
        [row | {"seconds": 0} for row in csv.DictReader(open(f"{run}/metrics.csv"))]
        for run in ("resumed", "uninterrupted")
    ]
    assert tables[0] == tables[1]


def test_process_group_sigterm_saves_checkpoint_despite_worker_exit():
    script = """
import os, signal, torch
from miniddpm.all import *
os.setsid()
class Stop(Callback):
    def after_loss(self, learn):
        if learn.iter == 3:
            os.killpg(0, signal.SIGTERM)
data = [(torch.ones(2), torch.ones(1))] * 100
dls = DataLoaders(*get_dls(data, None, 4, num_workers=2))
Learner(torch.nn.Linear(2, 1), dls, cbs=[Stop(), SaveModelCallback()]).fit()
"""
    with fork_python("-c", script) as process:
        process.join(120)
    assert sorted(os.listdir("models"))[-1] == "fit01_0001_epoch0_step4.pt"


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "ddpm", "sampler": Sampler("ddpm", 3)},
        {"preset": "best"},
        {"preset": "church", "net_args": {"nfs": [16, 16]}, "sampler": Sampler(steps=3)},
        *({"net": net} for net in ("ddpm", "emb")),
        *({"schedule": s, "target": t} for s, t in zip(SCHEDULES, ["noise", "clean", "v", "flow", "v", "edm"])),
        {"process": Process("cosine", "v", min_snr=5)},
    ],
)
@pytest.mark.usefixtures("narrow_networks")
def test_component_overrides_persist_in_run(options):
    run = train(create_image_set(), "run", steps=2, **options)
    loaded = load_run("run")
    assert loaded.model.process.to_dict() == run.model.process.to_dict()
    assert loaded.sampler == run.sampler
    assert torch.equal(loaded.sample(2, seed=0, steps=3).images, run.sample(2, seed=0, steps=3).images)


def test_ddpm_standardises_with_dataset_statistics():
    job = Training(None, "run", "ddpm")
    x = torch.cat([x for x, _ in job.learn.dls.train])
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=0.01)
    assert job.learn.model.process.data_range == pytest.approx((x.min().item(), x.max().item()))


@pytest.mark.parametrize("image_count, shape", list(product([1, 3], [(1, 5, 7), (3, 66, 66)])))
@pytest.mark.figures
@pytest.mark.usefixtures("narrow_networks")
def test_tiny_datasets_and_odd_shapes_train(image_count, shape):
    assert train(create_image_set(image_count, shape).items, "run", steps=2, preview_size=1).sample(1).images.shape == (
        1,
        *shape,
    )


def test_custom_network_loads_only_with_net_argument():
    run = train(create_image_set(), "run", net=QuickUNet(n_classes=2, widths=(8, 8)), steps=2)
    with pytest.raises(ValueError, match="net="):
        load_run("run")
    assert_same_weights(load_run("run", net=QuickUNet(n_classes=2, widths=(8, 8))).model, run.model)


@pytest.mark.figures
@pytest.mark.usefixtures("narrow_networks")
def test_class_names_are_sanitized_in_file_names():
    data = create_image_set()
    data.classes = ["../$\\bad$", "<b>\n"]
    train(data, "run", steps=1).save_samples("files", 2)
    assert sorted(os.listdir("files")) == ["00000_bad.png", "00001_b.png"]
