"""`fit(resume=True)` from memory, against an uninterrupted fit."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch
from helpers import assert_same_weights, create_batches, create_callback, create_dls, create_mlp, create_sigint_callback
from test_multiple_optimizers import AdversarialCB, AveragingSGD
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from miniddpm.all import *
from miniddpm.learner.events import EVENTS


@pytest.fixture(autouse=True)
def default_sigint_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    yield
    signal.signal(signal.SIGINT, previous)


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def send_two_sigints():
    send_sigint()
    send_sigint()


def raise_interrupt():
    raise KeyboardInterrupt


def call_once(action, call_number):
    "Return a function that calls `action` on its call number `call_number`."
    counter = iter(range(1, 1000))
    return lambda *args: action() if next(counter) == call_number else None


def create_learner(*cbs, is_random=True, opt_func=torch.optim.Adam, scheduler=None):
    "Three batches of training and two of validation, in windows of two."
    train, valid = (DataLoader(TensorDataset(*create_batches([n])[0]), 4, shuffle=True) for n in (10, 6))
    layers = [nn.BatchNorm1d(8), nn.Dropout()] if is_random else []
    scheduler = scheduler or BatchSchedCB(partial(OneCycleLR, max_lr=0.1, total_steps=6, cycle_momentum=False))
    recorder = RecorderCB(lr=lambda cb: cb.pg["lr"])
    cbs = [recorder, MetricsCB(), ProgressCB(), EMACB(), GradAccumCB(2), scheduler, *cbs]
    return Learner(create_mlp(*layers), DataLoaders(train, valid), cbs=cbs, opt_func=opt_func)


def get_results(learn):
    return {
        "weights": learn.modules.state_dict(),
        "average": best_model(learn).state_dict(),
        "optimizer": learn.opt.state_dict()["state"],
        "history": [[row[key] for key in ("epoch", "step", "loss")] for row in learn.metrics.history],
        "plot": [learn.progress.losses, learn.progress.val_losses],
        "learning_rates": learn.cbs[0].recs["lr"],
    }


@cache
def get_uninterrupted_results(*cbs, **options):
    learn = create_learner(*cbs, **options)
    learn.fit(3)
    return get_results(learn)


def assert_same_as_uninterrupted(learn, *cbs, **options):
    torch.testing.assert_close(get_results(learn), get_uninterrupted_results(*cbs, **options), atol=0, rtol=0)


def fit_until_interrupt(learn, *args, **kwargs):
    with pytest.raises(KeyboardInterrupt):
        learn.fit(*args, **kwargs)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("interrupt", [send_sigint, raise_interrupt])
@pytest.mark.parametrize("event", EVENTS[2:-1])
def test_interrupt_in_any_event_resumes_exactly(event, interrupt, capsys):
    learn = create_learner()
    fit_until_interrupt(
        learn, 3, cbs=create_callback(event, call_once(interrupt, 1 if event == "after_fit" else 4), order=-50)
    )
    learn.fit(resume=True)
    assert "not be exact" not in capsys.readouterr().out
    assert_same_as_uninterrupted(learn)


def test_interrupt_at_every_batch_and_epoch_boundary_resumes_exactly():
    def create_scheduler():
        return EpochSchedCB(partial(ReduceLROnPlateau, patience=0, threshold=0.9))

    learn = create_learner(create_callback("at_rest", lambda learn: send_sigint()), scheduler=create_scheduler())
    fit_until_interrupt(learn, 3)
    for _ in range(3 * 6 - 1):
        fit_until_interrupt(learn, resume=True)
    learn.fit(resume=True)
    assert_same_as_uninterrupted(learn, scheduler=create_scheduler())


@pytest.mark.parametrize("interrupt", [send_two_sigints, raise_interrupt])
@pytest.mark.parametrize("batch_number", [1, 6, 7, 8, 10])  # 6 starts an epoch, 7 ends a window, 10 validates
def test_immediate_interrupt_repeats_its_batch(batch_number, interrupt, capsys):
    learn = create_learner(is_random=False)
    interrupt_once, forward = call_once(interrupt, batch_number), learn.model.forward
    learn.model.forward = lambda x: interrupt_once() or forward(x)
    fit_until_interrupt(learn, 3)
    learn.fit(3, resume=True)
    assert "interrupted in the middle of a batch" in capsys.readouterr().out
    assert_same_as_uninterrupted(learn, is_random=False)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError("DataLoader worker exited unexpectedly")])
@pytest.mark.parametrize("item_number", [11, 16])
def test_loader_that_fails_on_interrupt_resumes(item_number, error):
    def fail():
        send_sigint()
        raise error

    learn, fail_once = create_learner(), call_once(fail, item_number)
    collate = learn.dls.train.collate_fn
    learn.dls.train.collate_fn = lambda items: collate([fail_once() or item for item in items])
    fit_until_interrupt(learn, 3)
    learn.fit(resume=True)
    assert_same_as_uninterrupted(learn)


def test_auxiliary_optimizer_and_modes_resume_exactly():
    learn = create_learner(AdversarialCB(), opt_func=AveragingSGD)
    fit_until_interrupt(learn, 3, cbs=create_sigint_callback(5))
    assert not learn.opt.param_groups[0]["is_training"]
    learn.fit(3, resume=True)
    assert_same_as_uninterrupted(learn, AdversarialCB(), opt_func=AveragingSGD)


def test_inspection_between_interrupt_and_resume_has_no_effect():
    learn = create_learner()
    fit_until_interrupt(learn, 3, cbs=create_sigint_callback(5))
    learn.model(torch.randn(4, 3)), learn.capture_preds(), learn.lr_find(gamma=10, plot=False)
    recorder = learn.cbs.pop(0)  # every fit resets it
    learn.fit(train=False)
    learn.cbs.insert(0, recorder)
    learn.fit(3, resume=True)
    assert_same_as_uninterrupted(learn)


def test_omitted_arguments_are_those_of_interrupted_fit():
    def get_arguments():
        return {"n_epochs": 4, "valid": False, "lr": 0.02, "max_batches": 10, "cbs": [GradClipCB(0.1), MetricsCB()]}

    expected, learn = (
        Learner(create_mlp(), create_dls()),
        Learner(create_mlp(), create_dls(), cbs=create_sigint_callback(2)),
    )
    expected.fit(**get_arguments())
    fit_until_interrupt(learn, **get_arguments())
    learn.fit(resume=True)
    assert_same_weights(learn.model, expected.model)
    assert learn.cursor.steps == 10 and [row["train"] for row in learn.metrics.history] == ["train"] * 4


@pytest.mark.parametrize("options, message", [({"lr": 0.5}, "lr was 0.1"), ({"cbs": GradClipCB()}, "max_norm")])
def test_changed_settings_are_rejected_and_state_is_kept(options, message):
    learn = create_learner()
    fit_until_interrupt(learn, 3, cbs=create_sigint_callback(5))
    with pytest.raises(ValueError, match=message):
        learn.fit(3, resume=True, **options)
    learn.fit(3, resume=True)
    assert_same_as_uninterrupted(learn)


def test_new_fit_discards_interrupted_state():
    learn = Learner(create_mlp(), create_dls())
    fit_until_interrupt(learn, 3, cbs=create_sigint_callback(5))
    learn.fit()
    assert learn.cursor.steps == 3
    with pytest.raises(ValueError, match="needs an interrupted fit"):
        learn.fit(resume=True)


def test_checkpoint_callback_and_dry_run_keep_no_state_in_memory():
    learn = Learner(create_mlp(), create_dls(), cbs=create_sigint_callback(2))
    fit_until_interrupt(learn, 3, cbs=SaveModelCallback())
    with pytest.raises(KeyboardInterrupt):
        learn.lr_find(plot=False)
    assert learn.interrupted_fit is None and learn.last_checkpoint.name.endswith("step2.pt")


def test_custom_signal_handler_is_kept_and_other_threads_can_fit():
    received = []
    signal.signal(signal.SIGINT, lambda *args: received.append(args))
    Learner(create_mlp(), create_dls(), cbs=create_sigint_callback(2)).fit()
    assert len(received) == 1
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor() as executor:
        executor.submit(Learner(create_mlp(), create_dls()).fit).result()
