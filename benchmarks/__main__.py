"""Time miniddpm against the alternatives: `python -m benchmarks [CASE ...]`. Requires an idle machine."""

import argparse
import platform
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks import conditioning, files, interfaces, sampling, stable_diffusion, startup, training
from benchmarks.common import run_silently
from miniddpm.hardware import get_fast_dtype
from miniddpm.tensors import def_device

CASES = startup.CASES | training.CASES | sampling.CASES | files.CASES | conditioning.CASES | interfaces.CASES
CASES |= stable_diffusion.CASES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    names = parser.parse_args().cases or list(CASES)
    if unknown_names := set(names) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown_names)}")
    device = torch.cuda.get_device_name() if def_device == "cuda" else f"{platform.machine()} {def_device}"
    print(f"{device}, {torch.get_num_threads()} threads, {get_fast_dtype(def_device)}, torch {torch.__version__}")
    for name in names:
        title, implementations = CASES[name]
        print(f"\n{name}: {title}")
        baseline_seconds = None
        for label, implementation in implementations.items():
            # One process per implementation, so that allocator settings and caches are not shared.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                seconds, note = pool.submit(run_silently, implementation).result()
            baseline_seconds = baseline_seconds or seconds
            print(
                f"  {label:<34}{seconds * 1000:>11.4g} ms {seconds / baseline_seconds:>7.2f}x baseline  {note}",
                flush=True,
            )


if __name__ == "__main__":
    main()
