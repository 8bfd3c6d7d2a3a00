import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from miniddpm.all import Callback, DataLoaders, ImageSet
from miniddpm.cli import main

ROOT = Path(__file__).parents[1]
FORMAT_1_DIRECTORY = ROOT / "tests/stored/format1"
TINY_OPTIONS = {
    "net_args": {"widths": [8], "blocks": [1], "n_cond": 8},
    "batch_size": 8,
    "preview_size": 1,
    "precision": torch.float32,
}


def create_callback(event, action, order=0):
    "Return a callback that calls `action(learn)` at `event`."
    return type("LambdaCB", (Callback,), {event: lambda self, learn: action(learn), "order": order})()


def create_sigint_callback(batch_index):
    "Return a callback that raises SIGINT during the training batch `batch_index`."
    return create_callback(
        "after_loss",
        lambda learn: learn.training and learn.cursor.batches == batch_index and signal.raise_signal(signal.SIGINT),
    )


def create_raising_callback(event, error, predicate=lambda learn: True, order=0):
    def action(learn):
        if predicate(learn):
            raise error()

    return create_callback(event, action, order)


def create_batches(sizes=(4, 4, 4), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(n, 3, generator=generator), torch.randn(n, 1, generator=generator)) for n in sizes]


def create_dls(sizes=(4, 4, 4)):
    return DataLoaders(create_batches(sizes), create_batches((4,), seed=1))


def create_mlp(*hidden_layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), *hidden_layers, nn.Tanh(), nn.Linear(8, 1))


def assert_same_weights(a, b, tolerance=0.0):
    a, b = (x.state_dict() if isinstance(x, nn.Module) else x for x in (a, b))
    torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance)


def create_image_set(count=40, shape=(1, 8, 8)):
    images = torch.randint(256, (count, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return ImageSet(images, torch.arange(count) % 2, ["cat", "dog"])


def write_images(root, count=12, classes=("roses", "tulips")):
    root = Path(root)
    for i in range(count):
        path = root / classes[i % len(classes)] / f"{i:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(i).integers(256, size=(20, 24, 3), dtype=np.uint8)).save(path)
    return root


def run_cli(command_line):
    main(command_line.split())


def run_python(*args, timeout=300, **kwargs):
    result = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, timeout=timeout, **kwargs
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require_hub_model(name):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(name, "config.json")
    except LocalEntryNotFoundError:  # no connection, and no cached copy
        pytest.skip(f"the Hub cannot be reached for {name}")
    return name
