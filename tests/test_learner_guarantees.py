"""Invariants of RNG state, best-weight selection, schedulers, metrics and logs under arbitrary callbacks."""

import random
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_weights,
    create_batches,
    create_callback,
    create_dls,
    create_mlp,
    create_raising_callback,
)
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

from miniddpm.all import *
from miniddpm.learner.events import EVENTS
from miniddpm.randomness import get_global_rng_state, set_rng_state

EPOCH_EVENTS = EVENTS[EVENTS.index("before_epoch") : EVENTS.index("after_fit")]
GENERATORS = {"torch": lambda: torch.rand(()).item(), "numpy": np.random.rand, "python": random.random}


class RandomLoader:
    "Samples from each global RNG for each batch, as a dataset's transforms do."

    def __init__(self):
        self.random_values = []

    def __iter__(self):
        for batch in create_batches():
            self.random_values += [generate_value() for generate_value in GENERATORS.values()]
            yield batch


def fit_random_loader(cbs):
    model, loader = create_mlp(nn.Dropout()), RandomLoader()
    set_seed(0)
    Learner(model, DataLoaders(loader, create_batches()), cbs=cbs).fit(4)
    return model, loader.random_values


@pytest.mark.parametrize("event", EPOCH_EVENTS)
@pytest.mark.parametrize("seed", [0, 5])
def test_seeding_callback_does_not_repeat_random_values(event, seed):
    random_values = fit_random_loader(create_callback(event, lambda learn: set_seed(seed)))[1]
    assert len(set(random_values)) == len(random_values) == 36


@pytest.mark.parametrize("event", ["before_epoch", "after_step", "after_batch", "at_rest", "after_epoch"])
def test_seeded_preview_does_not_change_weights(event):
    preview = create_callback(event, lambda learn: torch.randn(3, generator=torch.manual_seed(0)))
    assert_same_weights(fit_random_loader(preview)[0], fit_random_loader([])[0])
    assert torch.initial_seed() == 0


def test_seeding_transform_does_not_repeat_random_values():
    random_values = fit_random_loader(BatchTransformCB(lambda batch: set_seed(5) or batch))[1]
    assert len(set(random_values)) == len(random_values)


@pytest.mark.parametrize("event", ["after_loss", "after_batch", "after_epoch"])
@pytest.mark.parametrize("seed_generator", [np.random.seed, random.seed])
def test_seeding_one_generator_does_not_repeat_random_values(event, seed_generator):
    random_values = fit_random_loader(create_callback(event, lambda learn: seed_generator(5)))[1]
    assert len(set(random_values)) == len(random_values)


@pytest.mark.parametrize("event", ["before_batch", "after_batch"])
@pytest.mark.parametrize("generator", GENERATORS)
def test_callback_random_values_are_distinct(event, generator):
    random_values = []
    Learner(
        create_mlp(),
        create_dls(),
        cbs=create_callback(event, lambda learn: random_values.append(GENERATORS[generator]())),
    ).fit(3, valid=False)
    assert len(set(random_values)) == 9


@pytest.mark.parametrize("generator", GENERATORS)
def test_random_values_in_batch_match_reference_loop(generator):
    random_values, model = [], create_mlp()
    set_seed(3)
    Learner(
        model,
        create_dls(),
        cbs=create_callback("before_batch", lambda learn: random_values.append(GENERATORS[generator]())),
    ).fit(2, valid=False)
    set_seed(3)
    assert random_values == [GENERATORS[generator]() for _ in range(6)]


def test_paired_transform_samples_distinct_seeds():
    seeds = []

    def seed_transform(learn):
        seeds.append(int(torch.randint(2**30, ())))
        torch.manual_seed(seeds[-1])

    Learner(create_mlp(), create_dls(), cbs=create_callback("before_batch", seed_transform)).fit(3, valid=False)
    assert len(set(seeds)) == 9


def test_seed_in_before_fit_applies():
    random_values = []
    cbs = [
        create_callback("before_fit", lambda learn: set_seed(9)),
        create_callback("before_batch", lambda learn: random_values.append(torch.rand(()))),
    ]
    Learner(create_mlp(), create_dls(), cbs=cbs).fit()
    assert random_values[0] == torch.rand((), generator=torch.Generator().manual_seed(9))


def test_rng_state_covers_every_gpu(monkeypatch):
    states = {0: "first", 1: "second"}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device=0: states[device])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device=0: states.update({device: state}))
    saved = get_global_rng_state()
    states.update({0: "seeded", 1: "seeded"})
    set_rng_state(saved)
    assert states == {0: "first", 1: "second"}


def fit_scalar(cbs, epoch_count, valid_target):
    "Train one weight from 0 toward 10, with an irreducible loss of 400, and return it."
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    x, offsets = torch.ones(2, 1), torch.tensor([[-1.0], [1.0]])
    dls = DataLoaders([(x, 10 + 20 * offsets)], [(x, valid_target + offsets)])
    Learner(model, dls, lr=0.1, cbs=[MetricsCB(), KeepBestCB(), *cbs]).fit(epoch_count)
    return model.weight.item()


def add_late_term(learn, start_step):
    if learn.cursor.steps >= start_step:
        learn.loss += 500


def compute_loss_with_late_term(learn):
    Learner.get_loss(learn)
    add_late_term(learn, 30)


@pytest.mark.parametrize(
    "cb",
    [
        create_callback("after_loss", partial(add_late_term, start_step=30)),
        create_callback("after_loss", partial(add_late_term, start_step=40)),
        create_callback("get_loss", compute_loss_with_late_term),
    ],
    ids=["after_loss", "last validation only", "get_loss"],
)
def test_late_loss_term_is_not_overfitting(cb, capsys):
    assert fit_scalar([cb], 40, valid_target=10) == pytest.approx(10 * (1 - 0.8**40), abs=1e-4)
    assert "overfitted" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "cbs",
    [
        [],
        [EarlyStoppingCB(3)],
        [create_callback("after_loss", partial(add_late_term, start_step=3))],
        [create_raising_callback("after_batch", CancelFitException, lambda learn: learn.epoch == 5)],
    ],
    ids=["end", "early stopping", "late term", "cancel"],
)
def test_best_weights_are_restored_and_previewed_on_every_exit_path(cbs):
    preview = PreviewCB(lambda model: model.weight.view(1, 1, 1, 1).clone())
    assert fit_scalar([SaveModelCallback(), preview, *cbs], 20, valid_target=2) == pytest.approx(2)
    assert preview.images.item() == pytest.approx(2)
    assert read_checkpoint(max(Path("models").glob("*.pt")))["model_state_dict"]["weight"] > 5


@pytest.mark.parametrize("strategy", ["linear", "cos"])
def test_one_cycle_stays_at_final_learning_rate(strategy):
    learning_rates = []
    scheduler = BatchSchedCB(partial(OneCycleLR, max_lr=0.01, total_steps=6, anneal_strategy=strategy))
    record_cb = create_callback("after_backward", lambda learn: learning_rates.append(learn.opt.param_groups[0]["lr"]))
    Learner(create_mlp(), create_dls(), cbs=[scheduler, record_cb]).fit(3)
    assert learning_rates[5:] == pytest.approx([0.01 / 25 / 1e4] * 4)


@pytest.mark.parametrize("dampening", [0, 0.5])
def test_fused_sgd_handles_skipped_first_step(dampening):
    data, models = create_batches(), [create_mlp(), create_mlp()]
    opt_func = partial(torch.optim.SGD, momentum=0.9, dampening=dampening, fused=True)
    nan_batch = (data[0][0] * torch.nan, data[0][1])
    Learner(models[0], DataLoaders([nan_batch, *data]), cbs=DivergenceCB(check_every=50), opt_func=opt_func).fit()
    Learner(models[1], DataLoaders(data), opt_func=opt_func).fit()
    assert_same_weights(*models)


def test_metrics_may_return_tuples_and_ragged_lists():
    from torcheval.metrics import MulticlassBinnedAUROC, MulticlassPrecisionRecallCurve

    x = torch.randn(32, 4)
    y = (x[:, 0] > 0).long()
    metrics = MetricsCB(auroc=MulticlassBinnedAUROC(num_classes=2), curve=MulticlassPrecisionRecallCurve(num_classes=2))
    cbs = [metrics, ProgressCB(), CSVLogCB(), SaveModelCallback(best="auroc", maximise=True)]
    learn = Learner(nn.Linear(4, 2), DataLoaders([(x, y)], [(x, y)]), nn.functional.cross_entropy, cbs=cbs)
    learn.fit()
    expected, thresholds = MulticlassBinnedAUROC(num_classes=2).update(learn.model(x).detach(), y).compute()
    assert metrics.latest("auroc") == expected.item() and metrics.latest("auroc_2") == thresholds.tolist()
    with pytest.raises(ValueError, match="several values"):
        metrics.get_values_by_epoch("curve")


def test_each_fit_is_one_tensorboard_run_and_resume_appends_to_it():
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    def fit_or_resume(directory, *cbs):
        logging_cbs = [MetricsCB(), TrackerCB(), SaveModelCallback(directory, every=2)]
        Learner(create_mlp(), create_dls(), cbs=[*logging_cbs, *cbs]).fit(4, resume=True)

    fit_or_resume("first")
    with pytest.raises(TimeoutError):
        fit_or_resume("second", create_raising_callback("before_epoch", TimeoutError, lambda learn: learn.epoch == 3))
    time.sleep(1.1)  # TensorBoard orders event files by name, and the timestamp has 1 s resolution
    fit_or_resume("second")
    events = EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    assert [[row.step for row in events.Scalars(run, "train_loss")] for run in events.Runs()] == [[3, 6, 9, 12]] * 2


def test_tilde_in_paths_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    preview = PreviewCB(lambda model: torch.rand(1, 1, 2, 2), path="~/preview.png")
    cbs = [MetricsCB(), CSVLogCB("~/metrics.csv"), TrackerCB(folder="~/logs"), preview, SaveModelCallback("~/models")]
    learn = Learner(create_mlp(), create_dls(), cbs=cbs)
    learn.fit()
    animate_path([torch.rand(1, 1, 2, 2)] * 2, "~/path.gif")
    assert read_checkpoint(f"~/models/{learn.last_checkpoint.name}")["epoch"] == 0
    assert {path.name for path in Path("home").iterdir()} == {
        "metrics.csv",
        "logs",
        "preview.png",
        "models",
        "path.gif",
    }
    assert not Path("~").exists()
