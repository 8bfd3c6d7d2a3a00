"""Import time, `--help` time, and the overhead of the Learner and its live view."""

import tempfile
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.common import measure_python_startup, measure_time
from miniddpm.all import DataLoaders, DeviceCB, Learner, MetricsCB, ProgressCB, def_device


def time_startup(*args):
    return measure_python_startup([args], repeats=5)[0]


def time_import():
    "Return the time to import miniddpm, and a note that compares it with interleaved imports of torch."
    commands = [("-c", "from miniddpm.all import *"), ("-c", "import torch")]
    seconds, torch_seconds = measure_python_startup(commands, repeats=11)
    return seconds, f"{seconds / torch_seconds:.2f}x interleaved `import torch` ({torch_seconds * 1000:.0f} ms)"


def create_linear_problem():
    return torch.nn.Linear(16, 1).to(def_device), [(torch.randn(32, 16), torch.randn(32, 1))] * 5000


def time_plain_loop():
    model, batches = create_linear_problem()
    opt = torch.optim.SGD(model.parameters(), 0.01)

    def fit():
        for x, y in batches:
            F.mse_loss(model(x.to(def_device)), y.to(def_device)).backward()
            opt.step()
            opt.zero_grad()

    return measure_time(fit, 7) / len(batches)


def time_learner():
    model, batches = create_linear_problem()
    learn = Learner(model, DataLoaders(batches), lr=0.01, cbs=[DeviceCB(), MetricsCB(), ProgressCB()])
    return measure_time(learn.fit, 7) / len(batches)


LIVE_VIEW_SOURCE = """
import time
from miniddpm.all import *
from miniddpm.display import Throttle
durations, original_exit = [], Throttle.__exit__
Throttle.__exit__ = lambda self, *exc_info: (durations.append(time.monotonic() - self.start), original_exit(self))[1]
job = Training(out="run")
start = time.monotonic()
job.fit()
print("seconds", time.monotonic() - start, sum(durations))
"""


def time_live_view():
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(LIVE_VIEW_SOURCE)])
    with tempfile.TemporaryDirectory() as directory:
        nbclient.execute(notebook, cwd=directory)
    total_seconds, plot_seconds = map(float, notebook.cells[0].outputs[-1]["text"].split()[-2:])
    return total_seconds, f"of which plotting {plot_seconds / total_seconds:.1%}, first and last redraws included"


CASES = {
    "import": (
        "a new process",
        {
            "import torch": partial(time_startup, "-c", "import torch"),
            "from miniddpm.all import *": time_import,
            "miniddpm --help": partial(time_startup, "-m", "miniddpm", "--help"),
        },
    ),
    "overhead": (
        "a batch of a one-layer model",
        {"plain loop": time_plain_loop, "Learner, device, metrics, progress": time_learner},
    ),
    "live": ("`quick` in a Jupyter kernel", {"bars, table, curve and grid": time_live_view}),
}
