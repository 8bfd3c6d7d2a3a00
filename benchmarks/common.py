"""Networks and timers shared by the benchmark cases."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from statistics import median

import torch

from miniddpm.all import PRESETS, def_device
from miniddpm.recipes.networks import build_net, get_denoiser_spec

ON_GPU = def_device == "cuda"
# preset, item shape, classes, batch size. On a CPU, a step of system B at batch size 128 takes 30 s.
SYSTEMS = {"A": ("ddpm", (1, 28, 28), 10, 128), "B": ("church", (4, 32, 32), 0, 128 if ON_GPU else 4)}


def build_network(system):
    preset, shape, n_classes, _ = SYSTEMS[system]
    preset = PRESETS[preset]
    torch.manual_seed(0)
    model = build_net(get_denoiser_spec(preset.net, shape, n_classes, n_classes, **preset.net_args))
    model.process = preset.process.but(n_classes=n_classes)
    return model.to(def_device)


def get_synchronized_time():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_time(func, repeats=1):
    "Return the median duration in seconds of `repeats` calls of `func`."
    durations = []
    for _ in range(repeats):
        start = get_synchronized_time()
        func()
        durations.append(get_synchronized_time() - start)
    return median(durations)


def measure_python_process(*args, repeats=1):
    "Return the median duration in seconds of `repeats` Python subprocesses with the arguments `args`."
    return measure_time(lambda: subprocess.run([sys.executable, *args], check=True, capture_output=True), repeats)


def measure_python_startup(commands, repeats):
    """Return the median duration in seconds of a Python subprocess for each argument list in `commands`.

    An untimed first round caches bytecode, as pip does on installation. The commands alternate, so drift affects all.
    """
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    runners = [
        partial(subprocess.run, [sys.executable, *args], env=env, check=True, capture_output=True) for args in commands
    ]
    rounds = [[measure_time(runner) for runner in runners] for _ in range(1 + repeats)]
    return [median(durations) for durations in zip(*rounds[1:])]


def run_silently(implementation):
    "Call `implementation` with stdout and stderr suppressed, and return its duration in seconds and a note."
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = implementation()
    result = result if isinstance(result, tuple) else (result, "")
    memory_note = f" peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if torch.cuda.is_initialized() else ""
    return result[0], result[1] + memory_note


def create_empty_compile_cache():
    "Point TorchInductor at an empty cache, and return its `TemporaryDirectory`."
    directory = tempfile.TemporaryDirectory()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = directory.name
    return directory


class StepTimer:
    "Measures the time per step. Call the instance after each of `steps` steps."

    def __init__(self, steps):
        self.warmup_steps = max(2, steps // 5)
        self.steps = steps
        self.step_count = 0
        self.timestamps = [get_synchronized_time()]

    def __call__(self):
        self.step_count += 1
        if self.step_count in (self.warmup_steps, self.steps):
            self.timestamps.append(get_synchronized_time())

    def get_result(self):
        "Return the seconds per step after the warmup, and a note with the start-up overhead."
        start, warmup_end, end = self.timestamps
        step_seconds = (end - warmup_end) / (self.steps - self.warmup_steps)
        return step_seconds, f"start-up {max(0, warmup_end - start - self.warmup_steps * step_seconds):.1f} s"
