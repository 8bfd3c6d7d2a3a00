"""Time `miniddpm train` in units of reference steps, and generate 10,000 samples for external scoring.

python -m benchmarks.quality DATA OUT [options of `miniddpm train`]
"""

import sys
from functools import partial

from benchmarks.common import measure_python_process
from benchmarks.training import time_notebook_loop


def main(data, out, *options):
    time_command = partial(measure_python_process, "-m", "miniddpm")
    reference_seconds, _ = time_notebook_loop("A")
    train_seconds = time_command("train", data, "--out", out, *options)
    sample_seconds = time_command("sample", out, "--out", f"{out}/samples.npz", "--n", "10000", "--seed", "0")
    print(
        f"train {train_seconds:.0f} s = {train_seconds / reference_seconds:,.0f} reference steps "
        f"of {reference_seconds * 1000:.0f} ms"
    )
    print(f"sample {sample_seconds:.1f} s, in {out}/samples.npz")


if __name__ == "__main__":
    main(*sys.argv[1:])
