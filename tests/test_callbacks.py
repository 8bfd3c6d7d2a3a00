import csv
import os
import pty
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from forked_python import fork_python, run_forked_python
from helpers import (
    assert_same_weights,
    create_batches,
    create_callback,
    create_dls,
    create_mlp,
    create_raising_callback,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from miniddpm.all import *
from miniddpm.learner.events import EVENTS
from miniddpm.optimisers import orthogonalise


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_callbacks_receive_unscaled_gradients(dtype):
    gradients = []
    for cbs in ([], [MixedPrecision(dtype=dtype)]):
        recorder = create_callback("after_backward", lambda learn: gradients.append(learn.model[0].weight.grad.clone()))
        scaled_loss = lambda preds, y: F.mse_loss(preds, y) / 100  # noqa: E731
        learn = Learner(create_mlp(), DataLoaders(create_batches((4,))), scaled_loss, cbs=[recorder, *cbs])
        learn.fit()
    assert learn.preds.dtype == dtype
    torch.testing.assert_close(gradients[1], gradients[0], atol=1e-4, rtol=0.05)


def test_overflow_skips_optimizer_and_scheduler_steps():
    precision, sched = MixedPrecision(dtype=torch.float16), BatchSchedCB(partial(ExponentialLR, gamma=0.5))
    learn = Learner(
        create_mlp(),
        DataLoaders(create_batches([4] * 12)),
        lambda p, y: 20 * F.mse_loss(p, y),
        1e-3,
        [precision, sched],
    )
    learn.fit()
    assert 0 < learn.cursor.steps < 12 and sched.schedo.last_epoch == learn.cursor.steps
    assert precision.scaler.get_scale() == 2 ** (16 - (12 - learn.cursor.steps))
    assert all(p.isfinite().all() for p in learn.model.parameters())


def test_miniai_subclass_can_call_scaler_directly():
    class Custom(MixedPrecision):
        def backward(self, learn):
            self.scaler.scale(learn.loss).backward()

        def step(self, learn):
            self.scaler.step(learn.opt)
            self.scaler.update()

    expected, actual = create_mlp(), create_mlp()
    for model, callback_class in ((expected, MixedPrecision), (actual, Custom)):
        Learner(model, create_dls([4] * 8), cbs=callback_class(dtype=torch.float16)).fit()
    assert_same_weights(expected, actual)


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=8), st.integers(1, 4), st.sampled_from([list, Stream]))
def test_accumulation_equals_larger_batches(sizes, accumulation_steps, loader_type):
    micro_batches = create_batches(sizes)
    merged_batches = [
        tuple(map(torch.cat, zip(*micro_batches[i : i + accumulation_steps])))
        for i in range(0, len(micro_batches), accumulation_steps)
    ]
    actual, expected = (
        Learner(create_mlp(), DataLoaders(loader_type(micro_batches))),
        Learner(create_mlp(), DataLoaders(merged_batches)),
    )
    actual.fit(2, cbs=[GradAccumCB(accumulation_steps), GradClipCB(0.5), MetricsCB()])
    expected.fit(2, cbs=[GradClipCB(0.5), MetricsCB()])
    assert_same_weights(actual.model, expected.model, 1e-5)
    assert actual.metrics.latest("loss") == pytest.approx(expected.metrics.latest("loss"), abs=1e-5)


def skip_step(learn):
    learn.should_step = False


def set_nan_loss(learn):
    learn.loss = learn.loss * torch.nan


def cancel_batch(learn):
    raise CancelBatchException()


@settings(max_examples=60)
@given(
    st.sets(st.integers(0, 3), max_size=3),
    st.sampled_from(
        [("after_backward", skip_step), ("after_loss", set_nan_loss), *((e, cancel_batch) for e in EVENTS[3:7])]
    ),
    st.sampled_from([list, Stream]),
    st.sampled_from([1, 50]),
)
def test_skipped_batch_does_not_affect_accumulated_gradients(skipped_indices, skip_handler, loader_type, check_every):
    micro_batches = create_batches((1, 2, 3, 4))
    skip_callback = create_callback(
        skip_handler[0], lambda learn: learn.iter in skipped_indices and skip_handler[1](learn)
    )
    actual = Learner(
        create_mlp(),
        DataLoaders(loader_type(micro_batches)),
        cbs=[GradAccumCB(4), DivergenceCB(check_every=check_every), skip_callback],
    )
    expected = Learner(
        create_mlp(),
        DataLoaders(
            [tuple(map(torch.cat, zip(*(b for i, b in enumerate(micro_batches) if i not in skipped_indices))))]
        ),
    )
    for learn in (actual, expected):
        learn.fit(2)
    assert_same_weights(actual.model, expected.model, 1e-5)


@pytest.mark.parametrize("event, accumulated_count", [("before_batch", 2), ("after_backward", 2), ("after_batch", 3)])
def test_cancelled_epoch_applies_accumulated_gradients(event, accumulated_count):
    stop = create_raising_callback(event, CancelEpochException, lambda learn: learn.iter == 2)
    actual, expected = (
        Learner(create_mlp(), DataLoaders(create_batches([4] * n)), cbs=GradAccumCB(5)) for n in (6, accumulated_count)
    )
    actual.fit(2, cbs=stop)
    expected.fit(2)
    assert_same_weights(actual.model, expected.model)


def test_gradient_modification_applies_to_last_step_of_stream():
    model = create_mlp()
    zero_bias_grad = create_callback("after_backward", lambda learn: model[2].bias.grad.zero_())
    Learner(model, DataLoaders(Stream(create_batches())), cbs=[GradAccumCB(2), zero_bias_grad]).fit()
    assert torch.equal(model[2].bias, create_mlp()[2].bias)


def test_clipping():
    model = create_mlp()
    weights = [nn.utils.parameters_to_vector(model.parameters())]
    recorder = create_callback(
        "after_step", lambda learn: weights.append(nn.utils.parameters_to_vector(model.parameters()))
    )
    Learner(model, create_dls(), lr=1.0, cbs=[GradClipCB(0.01), recorder]).fit()
    norms = torch.stack(weights).diff(dim=0).norm(dim=1).tolist()
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


def test_epoch_schedule():
    learning_rates = []
    recorder = create_callback(
        "before_batch", lambda learn: learn.training and learning_rates.append(learn.opt.param_groups[0]["lr"])
    )
    Learner(
        create_mlp(), create_dls((4, 4)), lr=0.4, cbs=[EpochSchedCB(partial(ExponentialLR, gamma=0.5)), recorder]
    ).fit(3)
    assert learning_rates == [0.4, 0.4, 0.2, 0.2, 0.1, 0.1]


def test_ema_matches_closed_form():
    model, ema = create_mlp(nn.BatchNorm1d(8)), EMACB(0.3)
    states = [deepcopy(model.state_dict())]
    Learner(
        model,
        create_dls(),
        cbs=[ema, create_callback("after_step", lambda _: states.append(deepcopy(model.state_dict())))],
    ).fit(2)
    for key in ("0.weight", "1.running_mean"):
        expected = states[0][key]
        for n, state in enumerate(states[1:], 1):
            decay = min(0.3, (1 + n) / (10 + n))
            expected = decay * expected + (1 - decay) * state[key]
        torch.testing.assert_close(ema.model.state_dict()[key], expected)


def test_validation_only_fit_preserves_ema_and_csv_log():
    learn = Learner(create_mlp(), create_dls(), cbs=[EMACB(), MetricsCB(), CSVLogCB()])
    learn.fit(2)
    ema_model, log = deepcopy(best_model(learn)), open("metrics.csv").read()
    learn.fit(1, train=False)
    assert_same_weights(best_model(learn), ema_model)
    assert open("metrics.csv").read() == log


def test_early_stopping_ignores_epochs_without_validation():
    skip = create_raising_callback(
        "before_epoch", CancelEpochException, lambda learn: not learn.training and learn.epoch % 2
    )
    learn = Learner(create_mlp(), create_dls(), lr=0.0, cbs=[MetricsCB(), skip, EarlyStoppingCB(2)])
    learn.fit(10)
    assert list(learn.metrics.get_values_by_epoch("loss")) == [0, 2, 4] and learn.epoch == 4


def test_metrics_are_weighted_by_actual_batch_size():
    from torcheval.metrics import MulticlassAccuracy

    class TupleInputLinear(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs[0])

    x, y, model = torch.randn(11, 3), torch.randint(4, (11,)), TupleInputLinear(3, 4)
    dl = [((chunk, chunk[:, 0]), target) for chunk, target in zip(x.split(5), y.split(5))]
    learn = Learner(model, DataLoaders(dl, dl), F.cross_entropy, cbs=MetricsCB(accuracy=MulticlassAccuracy()))
    learn.fit(train=False)
    assert learn.metrics.latest("loss") == pytest.approx(F.cross_entropy(model((x,)), y).item())
    assert learn.metrics.latest("accuracy") == pytest.approx((model((x,)).argmax(1) == y).float().mean().item())


def test_validation_noise_is_fixed():
    images = [torch.randn(1, 8, 8) for _ in range(8)]
    dls = DataLoaders(*get_dls(images, images, 4, collate_fn=collate_ddpm))
    learn = Learner(QuickUNet(), dls, lr=0.0, cbs=MetricsCB())
    learn.fit(3)
    losses = {
        phase: {row["loss"] for row in learn.metrics.history if row["train"] == phase} for phase in ("train", "eval")
    }
    assert (len(losses["train"]), len(losses["eval"])) == (3, 1)


def test_slow_first_redraw_does_not_block_progress_updates(monkeypatch):
    from miniddpm.display import Throttle

    clock = [0.0]
    monkeypatch.setattr("miniddpm.display.time.monotonic", lambda: clock[0])
    throttle, delays = Throttle(time_fraction=0.01, min_interval=0.5), []
    for duration in (2.0, 0.001, 0.1):
        with throttle:
            clock[0] += duration
        delays.append(throttle.next_due_time - clock[0])
    assert delays == pytest.approx([0.5, 0.5, 10])


SCRIPT = """
import torch
from miniddpm.all import *
dl = [(torch.ones(4, 2), torch.ones(4, 1))] * 5
Learner(torch.nn.Linear(2, 1), DataLoaders(dl, dl), cbs=[ProgressCB(plot=True), MetricsCB()]).fit(2)
"""


def test_non_tty_output_is_plain_text():
    lines = run_forked_python("-c", SCRIPT).split("\n")
    assert lines[0].split() == ["epoch", "step", "train_loss", "valid_loss", "seconds"]
    assert [line.split()[:2] for line in lines[1:-1]] == [["0", "5"], ["1", "10"]]


def test_tty_output_has_progress_bar_and_table():
    master_fd, slave_fd = pty.openpty()
    with fork_python("-c", SCRIPT, stdout_path=os.ttyname(slave_fd)) as process:
        process.join(120)
    assert process.exitcode == 0
    output = os.read(master_fd, 100_000).decode()
    assert "epoch 1/2" in output and "|" in output and "valid_loss" in output


def test_notebook_output_has_one_table_and_one_plot():
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SCRIPT)])
    outputs = [output["data"] for output in nbclient.execute(notebook).cells[0].outputs]
    html = "".join(output.get("text/html", "") for output in outputs)
    assert html.count("<table") == 1 and html.count("<tr>") == 3 and "<progress" not in html
    assert sum("image/png" in output for output in outputs) == 1


def test_csv_and_tensorboard(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    preview = PreviewCB(lambda model: torch.rand(4, 1, 8, 8), every=1)
    learn = Learner(create_mlp(), create_dls(), cbs=[MetricsCB(), CSVLogCB(), preview, TrackerCB(), ProgressCB()])
    log_index = create_callback("after_loss", lambda learn: learn.log("index", torch.tensor(learn.iter + learn.epoch)))
    learn.fit(2, cbs=[log_index, create_callback("after_epoch", lambda learn: learn.log("once", 7))])
    assert "train_index  train_once" in capsys.readouterr().out
    rows = list(csv.DictReader(open("metrics.csv")))
    assert [(row["train_index"], row["valid_once"]) for row in rows] == [("1.0", "7.0"), ("2.0", "7.0")]
    expected = [row["loss"] for row in learn.metrics.history[1::2]]
    assert [float(row["valid_loss"]) for row in csv.DictReader(open("metrics.csv"))] == expected
    events = EventAccumulator(str(next(Path("logs/miniddpm").iterdir()))).Reload()
    assert [event.value for event in events.Scalars("valid_loss")] == pytest.approx(expected)
    assert [event.value for event in events.Scalars("train_index")] == [1, 2]
    assert [event.step for event in events.Images("preview")] == [3, 6]


def test_early_stopping_persists_after_resume():
    def create_learner():
        return Learner(create_mlp(), create_dls(), lr=0.0, cbs=[MetricsCB(), EarlyStoppingCB(2), SaveModelCallback()])

    for learn in (create_learner(), create_learner()):
        learn.fit(10, resume=True)
        assert learn.cursor.steps == 9


def test_cancel_after_step_still_advances_scheduler():
    sched = BatchSchedCB(partial(ExponentialLR, gamma=0.5))
    Learner(create_mlp(), create_dls(), cbs=[create_raising_callback("after_step", CancelBatchException), sched]).fit()
    assert sched.schedo.last_epoch == 3


@pytest.mark.parametrize("shape", [(32, 288), (288, 32), (32, 48)])
@pytest.mark.parametrize("smallest_exponent", [0, -3, -12])
def test_orthogonalise_applies_quintic_to_singular_values(shape, smallest_exponent, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    left, _, right = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    values = torch.logspace(0, smallest_exponent, 32).double()
    actual, values = orthogonalise((left * values @ right).float()[None])[0], values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert torch.linalg.matrix_norm(actual - left * values @ right, 2) < 0.01


@pytest.mark.parametrize("iterations, uses_autocast", [(5, True), (12, False)])
def test_orthogonalise_is_stable_on_low_rank_matrix(iterations, uses_autocast):
    matrices = torch.randn(1, 64, 4) @ torch.randn(1, 4, 576)
    with torch.autocast("cpu", torch.bfloat16, enabled=uses_autocast):
        actual = orthogonalise(matrices, iterations)
    assert 0.6 < torch.linalg.matrix_norm(actual[0], 2) < 1.3


def test_muon_matches_torch_on_convolution_weights():
    weight = torch.randn(32, 32, 3, 3)
    actual, expected = nn.Parameter(weight.clone()), nn.Parameter(weight.flatten(1).clone())
    optimizers = Muon([actual], 0.02, weight_decay=0.1), torch.optim.Muon([expected], 0.02, weight_decay=0.1)
    for _ in range(3):
        actual.grad = torch.randn_like(actual)
        expected.grad = actual.grad.flatten(1).clone()
        for opt in optimizers:
            opt.step()
    update = expected - weight.flatten(1)
    assert (actual.flatten(1) - expected).norm() < 0.03 * update.norm()
