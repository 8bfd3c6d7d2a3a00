"""CUDA, macOS and Windows behaviour, simulated with mocks."""

import os
import sys
from pathlib import Path

import pytest
import torch
from forked_python import run_forked_python
from helpers import ROOT, TINY_OPTIONS, create_image_set, run_python, write_images

from miniddpm import hardware
from miniddpm.all import *
from miniddpm.cli import main


@pytest.mark.parametrize(
    "capability, keyword_filter", [((8, 0), ""), ((7, 5), "eager or quick or waits or commands")], ids=["A100", "T4"]
)
def test_cuda_tests_pass_on_mock_gpu(capability, keyword_filter, shared, monkeypatch):
    monkeypatch.syspath_prepend(shared / "pretend_gpu")
    code = f"import mock_gpu; mock_gpu.install({capability}); import pytest, sys; sys.exit(pytest.main())"
    arguments = ["-q", "-p", "no:cacheprovider", "--basetemp=tmp", ROOT / "tests/test_cuda.py", "-k", keyword_filter]
    output = run_forked_python("-c", code, *arguments, timeout=900)
    skipped = [line for line in output.splitlines() if line.startswith("SKIPPED")]
    assert " passed" in output and all("has no allocator" in line for line in skipped)


def test_non_utf8_console_and_spawned_workers():
    write_images("photos", classes=("розы", "チューリップ"))
    Path("script.py").write_text("""
import multiprocessing
from torchvision import datasets, transforms
from miniddpm.all import *
from miniddpm.cli import main

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    data = TorchImages(datasets.ImageFolder("photos", transforms.ToTensor()), workers=1)
    train(data, "a", steps=1, preview_size=1, sampler=Sampler(steps=1))
    main("train photos --out b --steps 1 --size 8".split())
    main("sample b --out b.png --n 2 --steps 1".split())
""")
    output = run_python("script.py", env=os.environ | {"PYTHONIOENCODING": "cp1251"}, encoding="cp1251")
    assert "розы" in output and Path("a/model.safetensors").exists() and Path("b.png").exists()


def test_locked_memmap_file_is_deleted_on_next_update(monkeypatch):
    open_data(write_images("photos", 4), 8, cache="cache")
    unlink = Path.unlink

    def unlink_with_windows_locking(path, **options):
        if path.name.startswith("pixels-"):
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_with_windows_locking)
        assert len(open_data(write_images("photos", 5), 8, cache="cache")) == 5
    assert len(open_data("photos", 8, cache="cache")) == 5 and len(list(Path("cache").glob("pixels-*"))) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not fsync directories")
def test_training_succeeds_without_directory_fsync(monkeypatch):
    original_fsync = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: os.close(-1) if os.path.isdir(descriptor) else original_fsync(descriptor)
    )
    train(create_image_set(), "run", steps=1, **TINY_OPTIONS)
    assert load_run("run").classes == ["cat", "dog"]


def test_vae_halves_batch_size_on_oom(tiny_vae):
    def raise_oom_on_large_batch(layer, inputs):
        if len(inputs[0]) > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 8.0 GiB)")

    vae, photos = VAE(tiny_vae), create_image_set(7, (3, 8, 8)).items
    latents = vae.encode(photos)
    pixels = vae.decode(latents)
    for module in (vae.model.encoder, vae.model.decoder):
        module.register_forward_pre_hook(raise_oom_on_large_batch)
    torch.testing.assert_close(vae.encode(photos), latents, atol=0.05, rtol=0)
    assert (vae.decode(latents).int() - pixels).abs().max() <= 4


def test_device_and_precision_are_selected_by_name(capsys):
    main("train --out run --steps 1 --size 4 --device cpu --precision bf16".split())
    assert "Using the CPU in bfloat16." in capsys.readouterr().out
    for flags, message in (
        ("--device cuda:99", "device='cuda:99' is not available. Choose from: cpu"),
        ("--precision 8", "Unknown precision"),
    ):
        for command in ("train --out other", "sample run --out a.png", "evaluate run --extractor classifier --n 4"):
            if "--device" in flags or "evaluate" not in command:
                with pytest.raises(SystemExit, match=message):
                    main(f"{command} {flags}".split())


def test_unused_nvidia_gpu_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware.shutil, "which", lambda name: name)
    train(create_image_set(), "run", steps=1, device="cpu", **TINY_OPTIONS)
    assert "get a CUDA build" in capsys.readouterr().out
