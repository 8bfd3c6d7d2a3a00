"""Auxiliary optimisers, and optimisers with modes, against plain PyTorch loops."""

from contextlib import suppress
from copy import deepcopy
from functools import partial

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
    create_sigint_callback,
)
from torch import nn
from torch.optim import SGD, Adam

from miniddpm.all import *
from miniddpm.learner.checkpoints import read_checkpoint

SIZES = (4, 3, 4, 2, 4)
CRITIC_ADAM = partial(Adam, lr=0.05)


def create_critic():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))


def compute_critic_loss(critic, generated, real):
    return F.softplus(-critic(real)).float().mean() + F.softplus(critic(generated.detach())).float().mean()


def compute_generator_loss(critic, generated):
    return F.softplus(-critic(generated)).float().mean()


class AdversarialCB(Callback):
    "Adds an adversarial loss in `after_loss`, and steps the critic in `event`."

    def __init__(self, event="after_predict", critic=None, opt_func=CRITIC_ADAM, repeats=1, max_norm=None):
        self.event, self.repeats, self.max_norm = event, repeats, max_norm
        self.critic = critic or create_critic()
        self.optimizer = opt_func(self.critic.parameters())
        self.results = []
        if event != "after_loss":
            setattr(self, event, self.step_critic)

    def setup_fit(self, learn):
        learn.parts.update(critic=self.critic, critic_optimizer=self.optimizer)

    def after_loss(self, learn):
        learn.loss = learn.loss + compute_generator_loss(self.critic, learn.preds)
        if self.event == "after_loss":
            self.step_critic(learn)

    def step_critic(self, learn):
        for _ in range(self.repeats * learn.training):
            with learn.autocast():
                loss = compute_critic_loss(self.critic, learn.preds, learn.batch[1])
            self.results.append(learn.step_optimizer(self.optimizer, loss, self.max_norm))


def train_plain_gan(critic_first, repeats=1, dtype=None, max_norms=(None, None), accumulate=1, sizes=SIZES):
    model, critic = create_mlp(), create_critic()
    optimizer, critic_optimizer = SGD(model.parameters(), 0.1), Adam(critic.parameters(), 0.05)
    autocast = partial(torch.autocast, "cpu", dtype, enabled=dtype is not None)

    def step(optimizer, module, max_norm):
        if max_norm:
            nn.utils.clip_grad_norm_(module.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()

    def step_critic(generated, real):
        for _ in range(repeats):
            critic_optimizer.zero_grad()
            with autocast():
                loss = compute_critic_loss(critic, generated, real)
            loss.backward()
            step(critic_optimizer, critic, max_norms[1])

    for index, (x, y) in enumerate(create_batches(sizes), 1):
        with autocast():
            generated = model(x)
        if critic_first:
            step_critic(generated, y)
        with autocast():
            loss = F.mse_loss(generated, y) + compute_generator_loss(critic, generated)
        (loss / accumulate).backward()
        if index % accumulate == 0:
            step(optimizer, model, max_norms[0])
        if not critic_first:
            step_critic(generated, y)
    return nn.ModuleList([model, critic])


def fit_gan(*cbs, sizes=SIZES, n_epochs=1, **options):
    learn = Learner(create_mlp(), create_dls(sizes), cbs=cbs)
    learn.fit(n_epochs, **options)
    return learn


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("event", ["after_predict", "after_loss", "after_backward", "after_step", "after_batch"])
def test_gan_matches_plain_loop(event, dtype):
    learn = fit_gan(AdversarialCB(event), MixedPrecision(dtype=dtype or torch.float32))
    assert_same_weights(learn.modules, train_plain_gan(event == "after_predict", dtype=dtype))
    assert set(learn.params) == set(learn.model.parameters())
    assert all(p.grad is None for p in learn.modules.parameters())


def test_several_critic_steps_per_batch_use_current_weights_under_autocast():
    learn = fit_gan(AdversarialCB(repeats=3), MixedPrecision(dtype=torch.bfloat16))
    assert_same_weights(learn.modules, train_plain_gan(True, repeats=3, dtype=torch.bfloat16))


def test_accumulation_and_clipping_apply_to_each_optimizer_separately():
    learn = fit_gan(AdversarialCB(max_norm=0.01), GradAccumCB(2), GradClipCB(0.1), sizes=[4] * 6)
    assert_same_weights(learn.modules, train_plain_gan(True, max_norms=(0.1, 0.01), accumulate=2, sizes=[4] * 6), 1e-6)


def test_auxiliary_loss_leaves_no_gradient_on_other_parameters():
    critic = create_critic()
    optimizer = SGD(critic.parameters(), 0.1)
    add_parts = create_callback("setup_fit", lambda learn: learn.parts.update(critic=critic, optimizer=optimizer))
    step = create_callback("after_predict", lambda learn: learn.step_optimizer(optimizer, critic(learn.preds).mean()))
    assert_same_weights(fit_gan(add_parts, step, valid=False).model, fit_gan().model)
    assert not critic[0].weight.equal(create_critic()[0].weight)


def test_optimizer_owns_part_of_model_and_shares_main_loss():
    def add_optimizer(learn):
        learn.parts["head_optimizer"] = Adam(learn.model[-1].parameters(), 0.05)

    step = create_callback("after_loss", lambda learn: learn.step_optimizer(learn.parts["head_optimizer"], learn.loss))
    learn = fit_gan(create_callback("setup_fit", add_optimizer), step, valid=False)
    model = create_mlp()
    optimizers = SGD(model[0].parameters(), 0.1), Adam(model[-1].parameters(), 0.05)
    for x, y in create_batches(SIZES):
        F.mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(learn.model, model)


def test_float16_scales_auxiliary_loss_and_skips_overflows():
    def compute_update(loss_factor, dtype):
        head = create_critic()
        optimizer = SGD(head.parameters(), 0.01 / loss_factor)
        results = []

        def step(learn):
            if not any(results):
                results.append(learn.step_optimizer(optimizer, head(torch.ones(1, 1)).float().sum() * loss_factor))

        add_parts = create_callback("setup_fit", lambda learn: learn.parts.update(head=head, optimizer=optimizer))
        fit_gan(
            add_parts, create_callback("after_predict", step), MixedPrecision(dtype=dtype), sizes=[4] * 9, valid=False
        )
        return head[0].weight - create_critic()[0].weight, len(results)

    expected, _ = compute_update(1, torch.float32)
    for loss_factor, expected_calls in ((1e-8, 1), (16, 6)):  # float16 rounds 1e-8 to 0, and 2**16 to infinity
        actual, call_count = compute_update(loss_factor, torch.float16)
        torch.testing.assert_close(actual, expected, rtol=0.01, atol=1e-6)
        assert call_count == expected_calls


@pytest.mark.parametrize("event", ["after_predict", "after_batch"])
def test_non_finite_batch_changes_neither_critic_weights_nor_buffers(event):
    def fit(data):
        adversarial = AdversarialCB(event, nn.Sequential(create_critic(), nn.BatchNorm1d(1)))
        Learner(create_mlp(), DataLoaders(data), cbs=[adversarial, DivergenceCB()]).fit()
        state = adversarial.critic.state_dict()
        return {name: x for name, x in state.items() if x.is_floating_point()}, adversarial.results

    data = create_batches()
    state, results = fit([data[0], (data[1][0] * torch.nan, data[1][1]), data[2]])
    assert results == [True, False, True]
    assert_same_weights(state, fit([data[0], data[2]])[0])


@pytest.mark.parametrize("cbs, message", [([DivergenceCB(patience=3)], "3 batches in a row"), ([], r"head\.0\.bias")])
def test_auxiliary_divergence_is_an_error(cbs, message):
    head = create_critic()
    optimizer = SGD(head.parameters(), 0.1)
    add_parts = create_callback("setup_fit", lambda learn: learn.parts.update(head=head, optimizer=optimizer))
    step = create_callback("after_step", lambda learn: learn.step_optimizer(optimizer, head(torch.ones(1)) * torch.nan))
    with pytest.raises(DivergenceError, match=message):
        fit_gan(add_parts, step, *cbs)


class AveragingSGD(torch.optim.Optimizer):
    "SGD whose evaluation weights are the mean of its iterates. `eval` and `train` convert in place, with rounding."

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "is_training": False})

    @torch.no_grad()
    def set_mode(self, training):
        group = self.param_groups[0]
        if training != group["is_training"]:
            for p in filter(self.state.get, group["params"]):
                p.add_(self.state[p]["offset"], alpha=-1 if training else 1)
        group["is_training"] = training

    def train(self):
        self.set_mode(True)

    def eval(self):
        self.set_mode(False)

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        assert group["is_training"]
        for p in group["params"]:
            state, delta = self.state[p], group["lr"] * p.grad
            state["count"] = state.get("count", 0) + 1
            state["offset"] = (state.get("offset", 0) + delta) * (1 - 1 / state["count"])
            p.sub_(delta)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("opt_func", [Adam, AveragingSGD])
def test_resume_from_checkpoint_is_exact(opt_func, dtype):
    def fit(directory, *cbs):
        torch.manual_seed(0)
        adversarial = AdversarialCB(opt_func=partial(opt_func, lr=0.05))
        cbs = [adversarial, MixedPrecision(dtype=dtype), GradAccumCB(2), SaveModelCallback(directory), *cbs]
        learn = Learner(create_mlp(nn.Dropout()), create_dls(SIZES), cbs=cbs, opt_func=opt_func)
        learn.fit(3, resume=True)
        return learn.modules

    with pytest.raises(KeyboardInterrupt):
        fit("interrupted", create_sigint_callback(8))
    assert_same_weights(fit("interrupted"), fit("uninterrupted"))


@pytest.mark.parametrize(
    "cbs, message",
    [
        ([AdversarialCB(opt_func=partial(Adam, lr=0.5))], "lr.critic_optimizer was 0.05, is now 0.5"),
        ([AdversarialCB(opt_func=partial(SGD, lr=0.05))], "was Adam, is now SGD"),
        ([], "AdversarialCB affected the saved training"),
    ],
)
def test_resume_rejects_changed_auxiliary_optimizer(cbs, message):
    fit_gan(AdversarialCB(), SaveModelCallback())
    with pytest.raises(ValueError, match=message):
        fit_gan(*cbs, SaveModelCallback(), n_epochs=2, resume=True)


@pytest.mark.parametrize("opt_func", [Adam, AveragingSGD])
def test_dry_runs_restore_critic_and_its_optimizer(opt_func):
    def fit(perform_dry_runs):
        adversarial = AdversarialCB(opt_func=partial(opt_func, lr=0.05))
        learn = Learner(create_mlp(), create_dls(), cbs=adversarial, opt_func=opt_func)
        for _ in range(2):
            if perform_dry_runs:
                learn.lr_find(gamma=10, plot=False), learn.summary(), learn.capture_preds()
            learn.fit()
        return learn.modules

    assert_same_weights(fit(True), fit(False))


@pytest.mark.parametrize(
    "create_parts, message",
    [
        (lambda model: {key: SGD(model[0].parameters()) for key in "ab"}, r"model.0.weight is in both .*'a'.*'b'"),
        (lambda model: {"a": SGD([model[0].bias, *create_critic().parameters()])}, "Put its module in learn.parts"),
        (lambda model: {"a": SGD(model.parameters())}, "own every parameter"),
    ],
)
def test_invalid_ownership_is_rejected(create_parts, message):
    with pytest.raises(ValueError, match=message):
        fit_gan(create_callback("setup_fit", lambda learn: learn.parts.update(create_parts(learn.model))))


def test_main_optimizer_that_includes_owned_parameter_is_rejected():
    learn = Learner(create_mlp(), create_dls(), opt_func=None)
    learn.opt, learn.parts["head"] = SGD(learn.model.parameters()), SGD(learn.model[-1].parameters())
    with pytest.raises(ValueError, match="is in both learn.opt and"):
        learn.fit()


@pytest.mark.parametrize(
    "get_arguments, message",
    [
        (lambda learn, optimizer, loss: (learn.opt, loss), "not an optimiser in learn.parts"),
        (lambda learn, optimizer, loss: (optimizer, loss.detach()), "requires_grad"),
        (lambda learn, optimizer, loss: (optimizer, loss.repeat(2)), "one-element"),
        (lambda learn, optimizer, loss: (optimizer, learn.preds.sum()), "does not depend on any parameter"),
        (lambda learn, optimizer, loss: (optimizer, loss, 0), "max_norm"),
        (lambda learn, optimizer, loss: (optimizer, loss), "during validation"),
    ],
)
def test_invalid_step_is_rejected(get_arguments, message):
    adversarial = AdversarialCB()

    def step(learn):
        learn.step_optimizer(*get_arguments(learn, adversarial.optimizer, adversarial.critic(learn.batch[1]).sum()))

    with pytest.raises(ValueError, match=message):
        fit_gan(adversarial, create_callback("after_predict", step))


def test_second_step_while_first_is_deferred_is_rejected():
    with pytest.raises(ValueError, match="deferred"):
        fit_gan(AdversarialCB("after_loss", repeats=2))


def compute_mean_iterates(data):
    "Return the evaluation weights of `AveragingSGD` after each step, from plain SGD."
    model, iterates, means = create_mlp(), [], []
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in data:
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        iterates.append(deepcopy(model.state_dict()))
        means.append({name: sum(state[name] for state in iterates) / len(iterates) for name in iterates[0]})
    return means


def test_evaluation_weights_are_validated_previewed_averaged_and_saved():
    expected, at_rest, previewed = compute_mean_iterates(create_batches(SIZES)), [], []
    cbs = [MetricsCB(), SaveModelCallback(every_steps=2)]
    cbs += [PreviewCB(lambda model: previewed.append(deepcopy(model.state_dict())) or torch.ones(1, 1, 2, 2))]
    cbs += [create_callback("at_rest", lambda learn: at_rest.append(deepcopy(learn.model.state_dict())))]
    learn = Learner(create_mlp(), create_dls(SIZES), cbs=[*cbs, EMACB(0)], opt_func=AveragingSGD)
    learn.fit()
    assert_same_weights(at_rest[:5], expected, 1e-6)
    for weights in (learn.model, best_model(learn), previewed[-1]):
        assert_same_weights(weights, expected[-1], 1e-6)
    first_checkpoint = min(learn.last_checkpoint.parent.glob("fit*.pt"))
    assert_same_weights(read_checkpoint(first_checkpoint)["model_state_dict"], expected[1], 1e-6)
    model, ((x, y),) = create_mlp(), learn.dls.valid
    model.load_state_dict(expected[-1])
    assert learn.metrics.latest("loss") == pytest.approx(F.mse_loss(model(x), y).item(), 1e-5)


@pytest.mark.parametrize("error", [CancelFitException, ZeroDivisionError])
def test_model_has_evaluation_weights_after_fit_ends_inside_batch(error):
    learn = Learner(create_mlp(), create_dls(), opt_func=AveragingSGD)
    with suppress(ZeroDivisionError):
        learn.fit(cbs=create_raising_callback("after_loss", error, lambda learn: learn.iter == 2))
    assert_same_weights(learn.model, compute_mean_iterates(create_batches())[1], 1e-6)


def test_incomplete_accumulation_window_steps_in_training_mode():
    cancel = create_raising_callback("before_batch", CancelBatchException, lambda learn: learn.iter % 2)
    learn = Learner(create_mlp(), create_dls([4, 4]), cbs=[GradAccumCB(2), cancel], opt_func=AveragingSGD)
    learn.fit(2)
    assert_same_weights(learn.model, compute_mean_iterates(create_batches([4]) * 2)[1], 1e-6)
