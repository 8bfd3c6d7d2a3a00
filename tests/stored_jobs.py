"""The unfinished jobs in stored/. Each format's release wrote them with `python stored_jobs.py DIRECTORY [JOB...]`."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from helpers import create_sigint_callback
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from miniddpm.all import *

TINY_OPTIONS = {
    "net_args": {"widths": [4, 4], "n_cond": 4},
    "precision": torch.float32,
    "batch_size": 4,
    "preview_size": 1,
}


def create_array_dataset():
    "Return a dataset with each image twice, so that a repaired split differs from a plain seeded one."
    images = (torch.arange(20 * 16).view(20, 1, 4, 4) * 7 % 251).byte().repeat(2, 1, 1, 1)
    return ImageSet(images, torch.arange(40) % 2)


def write_images(directory):
    for i in range(24):
        # BMP, because the bytes of a PNG depend on the CPU
        path = Path(directory, "test" if i < 3 else "train", ("2", "10", "1")[i % 3], f"{i}.bmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.arange(48).reshape(4, 4, 3) * (i + 1) % 256).astype(np.uint8)).save(path)


def train_on_arrays(out, cbs=()):
    return train(
        create_array_dataset(), out, steps=6, accumulate=2, ema=0.9, resume=True, cbs=cbs, **TINY_OPTIONS
    ).model


def train_on_images(out, cbs=()):
    return train("photos", out, epochs=2, resume=True, cbs=cbs, **TINY_OPTIONS).model


def train_with_augmentations(out, cbs=()):
    options = {"augment": "all", "steps": 6, "size": "4x2"}
    return train("photos", out, resume=True, cbs=cbs, **options, **TINY_OPTIONS).model


def train_on_pairs(out, cbs=()):
    shutil.copytree("photos", "pairs", dirs_exist_ok=True)
    return train("photos", out, cond="pairs", augment="all", steps=6, resume=True, cbs=cbs, **TINY_OPTIONS).model


def train_on_signals(out, cbs=()):
    data = ImageSet(torch.arange(20 * 9.0).view(20, 1, 9) % 7, cond=torch.arange(40.0).view(20, 2))
    options = TINY_OPTIONS | {"net_args": {"width": 32, "depth": 1, "n_cond": 4}}
    return train(data, out, steps=6, resume=True, cbs=cbs, **options).model


def train_lean_network(out, cbs=()):
    options = TINY_OPTIONS | {"net_args": {"widths": [4, 4], "n_cond": 4, "lean": True}}
    return train(create_array_dataset(), out, steps=6, resume=True, cbs=cbs, **options).model


def train_on_large_images(out, cbs=()):
    stripes = ImageSet(((torch.arange(40).view(40, 1, 1, 1) + torch.arange(52)) % 8 * 32).byte().repeat(1, 1, 4, 1))
    return train(stripes, out, steps=6, resume=True, cbs=cbs, **TINY_OPTIONS).model


def train_array_classifier(out, cbs=()):
    options = TINY_OPTIONS | {"net_args": {"widths": [4, 4], "blocks": [1]}}
    return train_classifier(create_array_dataset(), out, steps=6, resume=True, cbs=cbs, **options).model


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(24, 24), nn.Unflatten(1, (24, 1, 1)), nn.Conv2d(24, 24, 1), nn.Flatten())

    def forward(self, inputs):
        return self.layers(inputs[0])


def fit_with_muon(out, cbs=()):
    set_seed(0)
    dls = DataLoaders(TensorLoader(torch.arange(24 * 24.0).view(24, 24) / 512, batch_size=2, shuffle=True))
    default_cbs = [NoiseCB(Process("flow", "flow")), GradAccumCB(2), BatchSchedCB(partial(trapezoid, total_steps=12))]
    default_cbs += [AccelerateCB()] if "RANK" in os.environ else []
    learn = Learner(Net(), dls, lr=0.01, cbs=[*default_cbs, SaveModelCallback(out), *cbs], opt_func=Muon)
    learn.fit(2, resume=True)
    return learn.model


JOBS = {
    "arrays": train_on_arrays,
    "photos": train_on_images,
    "classifier": train_array_classifier,
    "muon": fit_with_muon,
}
SINCE_FORMAT_2 = {"views": train_with_augmentations}
SINCE_FORMAT_3 = {"pairs": train_on_pairs, "signals": train_on_signals}
SINCE_FORMAT_4 = {"lean": train_lean_network}
SINCE_FORMAT_5 = {"large": train_on_large_images}
ALL_JOBS = JOBS | SINCE_FORMAT_2 | SINCE_FORMAT_3 | SINCE_FORMAT_4 | SINCE_FORMAT_5


def main(output_directory, *names):
    write_images("photos")
    jobs = {"two": fit_with_muon} if "RANK" in os.environ else {name: ALL_JOBS[name] for name in names or ALL_JOBS}
    for name, job in jobs.items():
        try:
            job(f"{name}-interrupted", [create_sigint_callback(3)])
        except KeyboardInterrupt:
            pass
        weights = {key: value.contiguous() for key, value in job(f"{name}-uninterrupted").state_dict().items()}
        if os.environ.get("RANK", "0") == "0":
            shutil.copytree(
                f"{name}-interrupted", Path(output_directory, name), ignore=shutil.ignore_patterns(".*", "*.png")
            )
            save_file(weights, Path(output_directory, f"{name}.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
