"""Test on a GPU, compare candidates for the preset `best`, and train the reference recipes in full. Print one table.

python -m benchmarks.gpu_recipes --data DIRECTORY --photos DIRECTORY [--judge SCRIPT] [--photo-judge SCRIPT] [--tiny]

`--photos` has the subdirectories `small` (300 photos) and `large` (2,662). Finished rows are kept in `--out`, so
that an interrupted command can be repeated.
"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu_check import reduce_workloads, run_module, score_fashion_mnist, train_and_score
from miniddpm.all import encode, train
from miniddpm.display import silence_output, summarize_error


class Row(NamedTuple):
    dataset: str
    preset: str
    variant: str
    options: dict
    reference: str


# Dropout and augmentation grow with the network, which would otherwise memorise the data.
CANDIDATES = {
    "as it is": {},
    "width 96, dropout 0.1": {"net_args": {"widths": [96, 192, 192], "dropout": 0.1}},
    "width 128, dropout 0.1": {"net_args": {"widths": [128, 256, 256], "dropout": 0.1}},
    "width 192, dropout 0.25, augmented": {"net_args": {"widths": [192, 384, 384], "dropout": 0.25}, "augment": "all"},
}
# Dataset: (training minutes, target on an H100).
BEST_TARGETS = {"clothes": (1, "FD 0.045"), "small": (2, "Copies 0.03"), "large": (2, "KID 70, copies 0.03")}
ROWS = [
    *(
        row
        for dataset, (minutes, target) in BEST_TARGETS.items()
        for row in (
            Row(dataset, "quick", "", {}, "What `best` must beat"),
            *(Row(dataset, "best", name, {"minutes": minutes} | x, target) for name, x in CANDIDATES.items()),
        )
    ),
    Row("clothes", "ddpm", "250 epochs", {}, "The original loop: 2,240 s, FD 0.326, agreement 0.90"),
    Row("large", "church", "30 epochs", {}, "The original loop: 86.9 ms a step"),
]


def shrink_options(options):
    "Return `options` for a run of a few steps, with a sixteenth of any width."
    tiny = {"minutes": None, "steps": 4, "batch_size": 2, "preview_size": 1, "max_valid": 2}
    if net_args := options.get("net_args"):
        tiny["net_args"] = net_args | {"widths": [width // 16 for width in net_args["widths"]], "attention": False}
    return options | tiny


def get_data(dataset, arguments):
    if dataset == "clothes":
        return arguments.data
    size = 16 if arguments.tiny else 256
    return encode(Path(arguments.photos, dataset), arguments.out / f"{dataset}-cache", arguments.vae, size)


def measure_row(row, directory, arguments):
    options = shrink_options(row.options) if arguments.tiny else row.options
    train_run = partial(train, get_data(row.dataset, arguments), directory, row.preset, overwrite=True, **options)
    if row.dataset == "clothes":
        return score_fashion_mnist(train_run, arguments)
    judge = arguments.photo_judge
    return train_and_score(train_run, 500, arguments.tiny, judge and (lambda path: [judge, "score", path, row.dataset]))


def get_row_result(row, arguments):
    "Return the measured cells of `row`, from an earlier invocation if it finished that row."
    directory = arguments.out / f"{row.dataset} {row.preset} {row.variant}".strip()
    if not (path := directory / "result.txt").exists():
        try:
            with silence_output():
                result = measure_row(row, directory, arguments)
        except Exception as error:
            return f"FAILED: {summarize_error(error)}"
        path.write_text(result)
    return path.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="the full Fashion-MNIST as IDX files")
    parser.add_argument("--photos", required=True, help="a directory with the flower sets `small` and `large`")
    parser.add_argument("--judge", help="a script that scores a .npz of clothes and prints JSON (`evaluate`)")
    parser.add_argument("--photo-judge", help="the same for photos")
    parser.add_argument("--vae", default="stabilityai/sd-vae-ft-ema")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-recipes"))
    parser.add_argument("--tiny", action="store_true", help="smoke test: run every row at a minimal size")
    arguments = parser.parse_args()
    if arguments.tiny:  # a full run must not reuse these results
        arguments.out /= "tiny"
    if not torch.cuda.is_available():
        sys.exit("A CUDA device is required, but torch.cuda.is_available() is False.")
    check = ["benchmarks.gpu_check", "--data", arguments.data, *["--tiny"] * arguments.tiny]
    check += ["--judge", arguments.judge] if arguments.judge else []
    has_failed = subprocess.run([sys.executable, "-m", *check]).returncode != 0
    tests = ["tests/test_loaders.py"] if arguments.tiny else ["tests"]
    results = [run_module(["pytest", "-q", "-p", "no:cacheprovider", *tests], 3600)]
    print(f"\nAll tests, with CUDA visible: {results[0]}\n")
    print(
        "| Data | Preset | Training and sampling times; scores | Reference or target on an H100 |\n" + "|---" * 4 + "|"
    )
    if arguments.tiny:
        reduce_workloads()
    for row in ROWS:
        results.append(get_row_result(row, arguments))
        print(f"| {row.dataset} | `{row.preset}` {row.variant} | {results[-1]} | {row.reference} |", flush=True)
    sys.exit(has_failed or any(result.startswith("FAILED") for result in results))


if __name__ == "__main__":
    main()
