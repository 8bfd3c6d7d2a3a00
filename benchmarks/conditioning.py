"""Training overhead of conditioning, and scaling of image-conditioned sampling."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from benchmarks.common import StepTimer, measure_python_process, measure_time
from miniddpm.all import Callback, ImageSet, load_run, open_data, train


def time_training_step(cond_dim=0, **options):
    "Return the seconds per step of `quick` on the bundled data. `cond_dim=384` matches a caption embedding."
    timer, bundled = StepTimer(40), open_data()
    data = ImageSet(bundled.items, bundled.labels, cond=torch.randn(len(bundled), cond_dim) if cond_dim else None)
    timer_cb = type("TimerCB", (Callback,), {"after_step": lambda self, learn: timer()})()
    with tempfile.TemporaryDirectory() as out:
        train(data, out, steps=timer.steps, cbs=timer_cb, preview_size=1, **options)
    return timer.get_result()[0]


def time_upscaling(image_count, input_size, command_line=False, net="quick"):
    "Return the seconds per output megapixel, including file I/O, without autoguidance."
    with tempfile.TemporaryDirectory() as name:
        run, input_directory, out = (Path(name, part) for part in ("run", "small", "out"))
        data = torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8)
        train(data, run, cond="upscale:4", net=net, steps=1, preview_size=1)
        input_directory.mkdir()
        for i in range(image_count):
            Image.effect_noise((input_size, input_size), 50).save(input_directory / f"{i}.png")
        if command_line:
            seconds = measure_python_process("-m", "miniddpm", "sample", run, "--cond", input_directory, "--out", out)
        else:
            seconds = measure_time(lambda: load_run(run).save_samples(out, cond=input_directory))
    return seconds / (image_count * (4 * input_size) ** 2 / 1e6)


CASES = {
    "train-cond": (
        "a step of `quick` on the bundled Fashion-MNIST subset",
        {
            "classes alone": time_training_step,
            "upscale:4": partial(time_training_step, cond="upscale:4"),
            "384 numbers": partial(time_training_step, 384),
            "classes alone, dit": partial(time_training_step, net="dit"),
        },
    ),
    "upscale": (
        "a megapixel of upscaled output",
        {
            "64 of 64 px, Python": partial(time_upscaling, 64, 16),
            "64 of 64 px, command line": partial(time_upscaling, 64, 16, True),
            "one of 1,024 px, Python": partial(time_upscaling, 1, 256),
            "one of 1,024 px, command line": partial(time_upscaling, 1, 256, True),
            "one of 512 px, Python, dit": partial(time_upscaling, 1, 128, net="dit"),
        },
    ),
}
