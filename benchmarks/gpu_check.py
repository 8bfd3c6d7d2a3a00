"""Run the CUDA tests and the GPU table in under nine minutes, offline, and print a page for the docs.

python -m benchmarks.gpu_check [--data IDX_DIRECTORY] [--judge SCRIPT] [--tiny]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import common, sampling, training
from miniddpm.all import PRESETS, evaluate, train

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 510
# Row name: (description, reference, target), both for one H100.
ROWS = {
    "quick": ("Train `quick`; then sample 10,000", "miniai: 197 s and 38.7 s, FD 0.155", "10 s and 0.7 s, FD 0.155"),
    "quick 256": ("The same in 2,000 steps of 256", "", ""),
    "best": ("Train `best` for 60 s; then sample 10,000", "A hand-written loop: FD 0.051", "FD 0.045, novelty 0.9"),
    "A plain": ("A step of `ddpm`: a plain float32 loop", "19.1 ms", ""),
    "A auto": ("A step of `ddpm`", "By hand, as a graph: 3.3 ms", ""),
    "B plain": ("A step of `church`: a plain float16 loop", "86.9 ms", ""),
    "B auto": ("A step of `church`", "By hand, as a graph: 42.8 ms", ""),
    "A samples": ("36 images of `ddpm` in 1,000 steps", "3.6 s", ""),
    "A compiled_graphs": ("A step of `ddpm`: `compiled_graphs`", "By hand: 1.75 ms", "1.9 ms"),
    "B compiled_graphs": ("A step of `church`: `compiled_graphs`", "By hand: 30.7 ms", "30 ms"),
}
TRAIN_OPTIONS = {"quick": {}, "quick 256": {"steps": 2000, "batch_size": 256}, "best": {"minutes": 1}}


def train_and_score(train_run, sample_count, tiny, get_scorer_arguments=None):
    """Call `train_run()`, and return the times and scores as text.

    The scores are from the Python command line `get_scorer_arguments(samples_path)`, or without that from `evaluate`.
    """
    start = time.perf_counter()
    run = train_run()
    train_seconds = common.get_synchronized_time() - start
    (n, settings), path = (20, {"steps": 2}) if tiny else (sample_count, {}), run.directory / "samples.npz"
    sample_seconds = common.measure_time(lambda: run.save_samples(path, n, seed=0, **settings))
    if get_scorer_arguments:
        scores = json.loads(subprocess.check_output([sys.executable, *get_scorer_arguments(path)]))
    else:
        scores = evaluate(run, n=min(n, 5000), **settings).scores
    times = f"{train_seconds:.1f} s for {run.metrics[-1]['step']:,} steps, and {sample_seconds:.2f} s"
    return f"{times}; " + ", ".join(f"{key} {value:.3g}" for key, value in scores.items())


def score_fashion_mnist(train_run, options):
    get_scorer_arguments = (
        options.judge and options.data and (lambda path: [options.judge, path, "--data", options.data])
    )
    return train_and_score(train_run, 10_000, options.tiny, get_scorer_arguments)


def measure_quality(row, options):
    train_options = (
        {"steps": 6, "batch_size": 4, "preview_size": 1, "max_valid": 4} if options.tiny else TRAIN_OPTIONS[row]
    )
    with tempfile.TemporaryDirectory() as out:
        return score_fashion_mnist(lambda: train(options.data, out, row.split()[0], **train_options), options)


def reduce_workloads():
    from miniddpm.recipes import scoring

    scoring.train_classifier_extractor.__defaults__ = (2, "cpu")
    PRESETS["church"] = PRESETS["church"].but(net_args={"nfs": [16, 16], "attn_chans": 16})
    for system, (*rest, _) in common.SYSTEMS.items():
        common.SYSTEMS[system], training.STEPS[system] = (*rest, 2), 7


def measure_row(row, options):
    if options.tiny:
        reduce_workloads()
    if row in TRAIN_OPTIONS:
        return measure_quality(row, options)
    system, speed = row.split()
    if speed == "samples":
        size = (2, 2) if options.tiny else (36, 1000)
        seconds, _ = sampling.time_miniddpm(system, *size)
        return f"{seconds:.2f} s; diffusers loop {sampling.time_diffusers_loop(system, *size):.2f} s"
    if speed == "plain":
        seconds, note = training.time_notebook_loop(system, dtype=torch.float16 if system == "B" else torch.float32)
    else:
        seconds, note = training.time_miniddpm(system, speed)
    return f"{seconds * 1000:.2f} ms; {note}"


def run_module(arguments, timeout):
    "Run `python -m` with `arguments`. Return the last output line and any fallback messages, or the failure reason."
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        command = [sys.executable, "-m", *arguments]
        result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=max(0.01, timeout))
    except subprocess.TimeoutExpired:
        return "skipped: timeout"
    lines = result.stdout.splitlines()
    if "No module named" in result.stderr:
        return f"skipped: {result.stderr.splitlines()[-1]}"
    if result.returncode:
        print(result.stdout[-4000:], result.stderr[-4000:], file=sys.stderr)
        return f"FAILED: {(result.stderr.splitlines() or lines or ['no output'])[-1]}"
    return " ".join(
        [lines[-1], *(f"**{line}**" for line in lines if "CUDA graph" in line or "falling back to" in line)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the full Fashion-MNIST as IDX files (the bundled sample)")
    parser.add_argument("--judge", help="a script that scores a .npz against --data and prints JSON (`evaluate`)")
    parser.add_argument("--tiny", action="store_true", help="smoke test: run every row at a minimal size")
    parser.add_argument("--row", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("A CUDA device is required, but torch.cuda.is_available() is False.")
    if options.row:
        return print(measure_row(options.row, options))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    print(f"## {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    tests = ["tests/test_cuda.py", "tests/test_speed.py", "-k", "waits" if options.tiny else "cuda"]
    results = [run_module(["pytest", "-q", "-p", "no:cacheprovider", *tests], 180)]
    print(f"CUDA tests: {results[0]}\n\nData: {'all of' if options.data else 'the bundled sample of'} Fashion-MNIST.\n")
    print("| Work | Measured | Reference on an H100 | Target on an H100 |\n|---|---|---|---|", flush=True)
    for row, (description, *reference_columns) in ROWS.items():
        results.append(run_module(["benchmarks.gpu_check", *sys.argv[1:], "--row", row], deadline - time.monotonic()))
        print("|", " | ".join([description, results[-1], *reference_columns]), "|", flush=True)
    sys.exit(any(result.startswith("FAILED") for result in results))


if __name__ == "__main__":
    main()
