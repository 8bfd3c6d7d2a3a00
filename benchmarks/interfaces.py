"""End-to-end jobs, small and large, through Python and the command line, with hardware-specific options."""

import tempfile
from functools import partial

from benchmarks.common import ON_GPU, measure_python_process, measure_time
from miniddpm.all import load_run, train


def format_flags(options):
    return [argument for name, value in options.items() for argument in (f"--{name}", str(value))]


def time_training(command_line, **options):
    with tempfile.TemporaryDirectory() as out:
        if command_line:
            return measure_python_process("-m", "miniddpm", "train", "--out", out, *format_flags(options))
        return measure_time(lambda: train(out=out, **options))


def time_sampling(command_line, n, **options):
    "Time loading a run and writing `n` samples to a .npz. The run has no guide model, so autoguidance is off."
    with tempfile.TemporaryDirectory() as out:
        train(out=out, steps=1, preview_size=1)
        if command_line:
            return measure_python_process(
                "-m", "miniddpm", "sample", out, "--out", f"{out}/x.npz", *format_flags(options | {"n": n})
            )

        def run_job():
            run = load_run(out)
            vars(run).update(options)
            run.save_samples(f"{out}/x.npz", n)

        return measure_time(run_job)


def create_implementations(run_job, **size):
    return {
        "Python": partial(run_job, False, **size),
        "command line": partial(run_job, True, **size),
        **({"Python, without graphs": partial(run_job, False, **size, speed="channels_last")} if ON_GPU else {}),
        "Python, precision float32": partial(run_job, False, **size, precision="float32"),
    }


CASES = {
    "job-short": ("end-to-end training for 20 steps", create_implementations(time_training, steps=20)),
    "job-long": ("end-to-end training for 200 steps", create_implementations(time_training, steps=200)),
    "draw-few": ("10 samples, from a run directory to a file", create_implementations(time_sampling, n=10)),
    "draw-many": ("1,000 samples, from a run directory to a file", create_implementations(time_sampling, n=1000)),
}
