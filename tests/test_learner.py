from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_weights,
    create_batches,
    create_callback,
    create_dls,
    create_mlp,
    create_raising_callback,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from miniddpm.all import *
from miniddpm.learner.events import EVENTS, STEPS


def create_event_recorders(events):
    return [create_callback(event, lambda learn, event=event: events.append(event), order=-5000) for event in EVENTS]


def test_event_order():
    events = []
    Learner(create_mlp(), create_dls((4,)), cbs=create_event_recorders(events)).fit()
    assert " ".join(events) == (
        "setup_fit before_fit before_epoch before_batch after_predict after_loss after_backward after_step after_batch "
        "cleanup_batch at_rest after_epoch cleanup_epoch before_epoch before_batch after_predict after_loss "
        "after_batch cleanup_batch at_rest after_epoch cleanup_epoch at_rest after_fit cleanup_fit"
    )


@pytest.mark.parametrize(
    "learner_class, extra_cbs", [(Learner, []), (TrainLearner, []), (Learner, [TrainCB(), SpeedCB()])]
)
def test_classifier_matches_reference_loop(learner_class, extra_cbs):
    data = TensorDataset(torch.randn(50, 3), torch.randint(4, (50,)))
    reference_model = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 4))
    model = deepcopy(reference_model)

    def create_scheduler(opt):
        return torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, total_steps=12)

    torch.manual_seed(1)
    opt = torch.optim.AdamW(reference_model.parameters())
    scheduler = create_scheduler(opt)
    for _ in range(3):
        for x, y in DataLoader(data, 16, shuffle=True):
            F.cross_entropy(reference_model(x), y).backward()
            opt.step()
            scheduler.step()
            opt.zero_grad()

    torch.manual_seed(1)
    cbs = [DeviceCB("cpu"), MetricsCB(), ProgressCB(), BatchSchedCB(create_scheduler), DivergenceCB(), *extra_cbs]
    learner_class(
        model, DataLoaders(*get_dls(data, data, 16)), F.cross_entropy, cbs=cbs, opt_func=torch.optim.AdamW
    ).fit(3)
    assert_same_weights(model, reference_model)


@pytest.mark.parametrize(
    "cancel_exception, expected_events",
    [
        (CancelBatchException, "cleanup_batch at_rest after_epoch cleanup_epoch at_rest after_fit cleanup_fit"),
        (CancelEpochException, "cleanup_batch cleanup_epoch at_rest after_fit cleanup_fit"),
        (CancelFitException, "cleanup_batch cleanup_epoch cleanup_fit"),
    ],
)
def test_cancel_skips_remaining_events_except_cleanup(cancel_exception, expected_events):
    events = []
    Learner(
        create_mlp(),
        create_dls((4,)),
        cbs=[*create_event_recorders(events), create_raising_callback("after_predict", cancel_exception)],
    ).fit(valid=False)
    assert events[events.index("after_predict") + 1 :] == expected_events.split()


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("error", [CancelFitException, ZeroDivisionError, KeyboardInterrupt])
def test_exception_in_any_event_leaks_no_state(event, error):
    model = create_mlp()
    builtin_cbs = [
        MixedPrecision(dtype=torch.bfloat16),
        SpeedCB(),
        ActivationStats(),
        MetricsCB(),
        ProgressCB(),
        DivergenceCB(),
    ]
    learn = Learner(model, create_dls(), cbs=[*builtin_cbs, SaveModelCallback()])
    is_caught = error is CancelFitException and event not in ("setup_fit", "cleanup_fit")
    with nullcontext() if is_caught else pytest.raises(error):
        learn.fit(cbs=create_raising_callback(event, error, order=20 if event == "before_batch" else -50))
    assert not torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    assert all(p.grad is None for p in model.parameters())
    assert not any(layer._forward_hooks for layer in model.modules()) and "forward" not in vars(model)
    assert len(learn.cbs) == len(builtin_cbs) + 1
    learn.fit()  # the checkpoint directory's lock was also released


def test_cancelled_batch_leaves_no_gradient():
    cancelled, expected = create_mlp(), create_mlp()
    cancel_cb = create_raising_callback("after_backward", CancelBatchException, lambda learn: learn.iter == 1)
    Learner(cancelled, DataLoaders(create_batches()), cbs=cancel_cb).fit()
    Learner(expected, DataLoaders(create_batches()[::2])).fit()
    assert_same_weights(cancelled, expected)


def test_order_ties_and_callbacks_added_mid_fit():
    events = []
    late_cb = create_callback("after_batch", lambda learn: events.append("late"), order=5)
    cbs = [
        create_callback("after_batch", lambda learn, n=n: events.append(n), order) for n, order in zip("abc", (1, 0, 1))
    ]
    append_cb = create_callback("cleanup_batch", lambda learn: learn.iter == 0 and learn.cbs.append(late_cb))
    Learner(create_mlp(), DataLoaders(create_batches((4, 4))), cbs=[*cbs, append_cb]).fit()
    assert events == ["b", "a", "c", "b", "a", "c", "late"]


@pytest.mark.parametrize("event", ["before_batch", "after_batch", "after_loss"])
def test_eval_call_in_callback_does_not_disable_train_mode(event):
    modes = []
    model = create_mlp()
    model.register_forward_pre_hook(lambda module, args: modes.append(module.training))
    learn = Learner(model, create_dls(), cbs=create_callback(event, lambda learn: learn.model.eval()))
    learn.fit()
    assert modes == [True, True, True, False] and learn.cursor.steps == 3


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("base", [TrainCB, MixedPrecision, Learner])
def test_each_step_can_be_overridden_and_runs_once(name, base):
    calls = []

    def record_step(self, *learn):
        calls.append(name)
        getattr(base, name)(self, *learn)

    subclass = type("Custom", (base,), {name: record_step})
    cbs = [TrainCB(), MixedPrecision()] if base is not MixedPrecision else [TrainCB()]
    dls = DataLoaders(create_batches())
    learn = (
        subclass(create_mlp(), dls, cbs=cbs) if base is Learner else Learner(create_mlp(), dls, cbs=[*cbs, subclass()])
    )
    learn.fit()
    assert len(calls) == 3 == learn.cursor.steps


def test_override_conflict_error_names_both_classes():
    first, second = (type(name, (TrainCB,), {"predict": lambda self, learn: None})() for name in ("First", "Second"))
    with pytest.raises(ValueError, match="First and Second both replace `predict`"):
        Learner(create_mlp(), create_dls(), cbs=[first, second]).fit()
    learner_subclass = type("Custom", (Learner,), {"backward": lambda self: None})
    with pytest.raises(ValueError, match="Custom and MixedPrecision both replace `backward`"):
        learner_subclass(create_mlp(), create_dls(), cbs=MixedPrecision(dtype=torch.float16)).fit()


def test_multiple_inputs():
    dls = DataLoaders([(torch.ones(4, 2), torch.ones(4, 3), torch.ones(4, 1))])
    learn = Learner(nn.Bilinear(2, 3, 1), dls, cbs=[TrainCB(n_inp=2), MixedPrecision()])
    learn.fit()
    assert learn.preds.shape == (4, 1)


def test_momentum_learner_matches_sgd_with_momentum():
    actual, expected = create_mlp(), create_mlp()
    MomentumLearner(actual, create_dls()).fit(2)
    Learner(expected, create_dls(), opt_func=lambda params, lr: torch.optim.SGD(params, lr, momentum=0.85)).fit(2)
    assert_same_weights(actual, expected, 1e-6)


def test_custom_optimiser_and_no_optimiser(monkeypatch):
    class SGD:
        def __init__(self, params, lr):
            self.params, self.lr = list(params), lr

        def step(self):
            for p in self.params:
                p.data -= self.lr * p.grad

        def zero_grad(self):
            for p in self.params:
                p.grad.data.zero_()

    monkeypatch.setattr("miniddpm.display.Throttle.is_due", lambda self: True)
    actual, expected = (
        Learner(create_mlp(), create_dls(), cbs=ProgressCB(), opt_func=SGD),
        Learner(create_mlp(), create_dls()),
    )
    for learn in (actual, expected):
        learn.summary()
        learn.fit()
    assert_same_weights(actual.model, expected.model, 1e-6)
    assert TrainLearner(create_mlp(), create_dls(), opt_func=None).capture_preds()[0].shape == (4, 1)


def test_max_batches_ends_mid_epoch_and_still_validates():
    learn = Learner(create_mlp(), create_dls(), cbs=MetricsCB())
    learn.fit(10**9, max_batches=4)
    assert [(row["step"], row["train"]) for row in learn.metrics.history][-2:] == [(4, "train"), (4, "eval")]


@pytest.mark.parametrize(
    "dls, options, message",
    [
        (DataLoaders([]), {}, "dls.train has no batches"),
        (DataLoaders(create_batches(), []), {}, "dls.valid has no batches"),
        (DataLoaders(iter(create_batches())), {"n_epochs": 2}, "generator"),
        (create_dls(), {"n_epochs": 0}, "n_epochs"),
        (create_dls(), {"cbs": [MetricsCB]}, r"MetricsCB\(\)"),
        ((create_batches(), create_batches()), {}, "DataLoaders"),
        (create_dls(), {"cbs": [MixedPrecision(), MixedPrecision()]}, "both set the precision"),
        (create_dls(), {"resume": True}, "SaveModelCallback"),
    ],
)
def test_invalid_input_raises(dls, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Learner(create_mlp(), dls).fit(**options)


def test_exception_note_names_callback_and_event():
    with pytest.raises(ZeroDivisionError) as exc_info:
        Learner(create_mlp(), create_dls(), cbs=create_raising_callback("after_loss", ZeroDivisionError)).fit()
    assert exc_info.value.__notes__ == ["Raised by the callback LambdaCB in after_loss."]


@pytest.mark.parametrize("name, suggestion", [("after_bacth", "after_batch"), ("on_epoch_end", "after_epoch")])
def test_misspelled_event_name_warns(name, suggestion):
    with pytest.warns(UserWarning, match=f"Did you mean {suggestion}"):
        Learner(create_mlp(), create_dls(), cbs=create_callback(name, print)).fit()


def test_show_events(capsys):
    Learner(create_mlp(), cbs=[ProgressCB(), MetricsCB()]).show_events()
    output = capsys.readouterr().out
    assert "after_batch     MetricsCB, ProgressCB" in output and "at_rest         State, Update, ProgressCB" in output


class ScaledModule(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.inner(x) * self.gain


class AdapterCB(Callback):
    "Wraps the model, freezes its first layer, and adds a learnable loss weight."

    def setup_fit(self, learn):
        learn.model[0].requires_grad_(False)
        learn.model = ScaledModule(learn.model)
        learn.parts["weight"] = ScaledModule(nn.Identity())

    def after_loss(self, learn):
        learn.loss = learn.parts["weight"](learn.loss) - learn.parts["weight"].gain.log()


def test_auxiliary_module_is_unchanged_by_lr_find_and_validation():
    head = nn.BatchNorm1d(1)
    cbs = [create_callback("setup_fit", lambda learn: learn.parts.update(head=head))]
    cbs += [create_callback("after_predict", lambda learn: setattr(learn, "preds", head(learn.preds)))]
    learn = Learner(create_mlp(), create_dls(), cbs=cbs)
    learn.lr_find(plot=False)
    learn.fit(train=False)
    assert_same_weights(head, nn.BatchNorm1d(1))


def test_modules_added_in_setup_fit_train_and_resume():
    def fit_or_resume(directory, epochs):
        cbs = [AdapterCB(), DeviceCB(), EMACB(), GradClipCB(), SaveModelCallback(directory)]
        learn = Learner(create_mlp(), create_dls(), lr=0.01, cbs=cbs, opt_func=torch.optim.Adam)
        learn.fit(epochs, resume=True)
        return learn

    fit_or_resume("resumed", 2)
    uninterrupted, resumed = fit_or_resume("uninterrupted", 4), fit_or_resume("resumed", 4)
    assert_same_weights(resumed.modules, uninterrupted.modules)
    assert_same_weights(uninterrupted.model.inner[0].cpu(), create_mlp()[0])
    assert uninterrupted.model.gain != 1 and uninterrupted.parts["weight"].gain != 1
