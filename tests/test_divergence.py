from functools import partial

import pytest
import torch
from helpers import assert_same_weights, create_batches, create_callback, create_mlp
from torch import nn

from miniddpm.all import *
from miniddpm.learner.checkpoints import list_checkpoints
from miniddpm.tensors import iterate_tensors

FUSED = partial(torch.optim.AdamW, fused=True)


def create_conv_net():
    torch.manual_seed(0)
    return create_mlp(
        nn.Linear(8, 32),
        nn.Unflatten(1, (32, 1, 1)),
        nn.Conv2d(32, 32, 1),
        nn.Flatten(),
        nn.Linear(32, 8),
        nn.BatchNorm1d(8),
    )


def create_corrupted_batches(indices, n=6, value=torch.nan):
    return [(x * value if i in indices else x, y) for i, (x, y) in enumerate(create_batches([4] * n))]


# check_every > 1 selects the GPU code path: no host synchronization, and the step is skipped on the device.
@pytest.mark.parametrize("opt_func, check_every", [(torch.optim.AdamW, 1), (FUSED, 1), (FUSED, 50), (Muon, 50)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_isolated_non_finite_batch_is_skipped(opt_func, check_every, value, capsys):
    clean = [batch for i, batch in enumerate(create_batches([4] * 6)) if i not in (0, 3)]
    reference = Learner(create_conv_net(), DataLoaders(clean), lr=0.01, opt_func=opt_func, cbs=MetricsCB())
    reference.fit()
    divergence_callback = DivergenceCB(check_every=check_every)
    learn = Learner(
        create_conv_net(), DataLoaders(create_corrupted_batches((0, 3), value=value)), lr=0.01, opt_func=opt_func
    )
    learn.fit(cbs=[divergence_callback, MetricsCB()])
    assert_same_weights(learn.model, reference.model)
    assert learn.metrics.latest("loss") == reference.metrics.latest("loss")
    assert divergence_callback.skipped == 2 and "Skipped" in capsys.readouterr().out


@pytest.mark.parametrize("opt_func", [torch.optim.AdamW, FUSED])
@pytest.mark.parametrize("check_every", [1, 50])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_checkpoints_contain_only_finite_tensors(opt_func, check_every, accumulate):
    corrupt_gradient = create_callback(
        "after_loss", lambda learn: learn.iter == 3 and learn.preds.register_hook(lambda grad: grad / 0)
    )
    cbs = [
        DivergenceCB(check_every=check_every),
        GradAccumCB(accumulate),
        GradClipCB(),
        EMACB(),
        MetricsCB(),
        ProgressCB(),
    ]
    learn = Learner(
        create_conv_net(),
        DataLoaders(create_corrupted_batches((1, 5))),
        lr=0.01,
        opt_func=opt_func,
        cbs=[*cbs, corrupt_gradient],
    )
    learn.fit(2, cbs=SaveModelCallback(every_steps=1))
    assert cbs[0].skipped == 6 and learn.last_checkpoint
    for file in list_checkpoints("models"):
        assert all(x.isfinite().all() for x in iterate_tensors(read_checkpoint(file.path)))


@pytest.mark.parametrize("check_every", [1, 5])
def test_persistent_divergence_reports_step_and_last_valid_checkpoint(check_every):
    cbs = [DivergenceCB(patience=4, check_every=check_every), SaveModelCallback(every_steps=2)]
    learn = Learner(create_mlp(), DataLoaders(create_corrupted_batches(range(4, 30), 30)), cbs=cbs)
    with pytest.raises(DivergenceError, match=r"by step \d+.*step4\.pt"):
        learn.fit()


def test_short_fit_without_finite_batch_raises():
    with pytest.raises(DivergenceError):
        Learner(create_mlp(), DataLoaders(create_corrupted_batches(range(3), 3)), cbs=DivergenceCB()).fit()


def test_non_finite_weights_are_not_saved_without_divergence_callback():
    with pytest.raises(DivergenceError, match=r"0.bias.*step2\.pt"):
        Learner(create_mlp(), DataLoaders(create_corrupted_batches((2,))), cbs=SaveModelCallback(every_steps=1)).fit()
    assert len(list_checkpoints("models")) == 2


def test_cancelled_fit_still_reports_non_finite_weights():
    with pytest.raises(DivergenceError):
        Learner(create_mlp(), DataLoaders(create_corrupted_batches((2,))), cbs=[MetricsCB(), EarlyStoppingCB(1)]).fit(5)


def test_non_finite_buffers_never_replace_valid_checkpoint_but_mask_may_be_infinite():
    model = create_mlp(nn.BatchNorm1d(8))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    corrupt_buffer = create_callback(
        "before_epoch", lambda learn: learn.epoch == 2 and model[1].running_var.fill_(torch.inf)
    )
    with pytest.raises(DivergenceError, match="step 24, 1.running_var held"):
        Learner(model, DataLoaders(create_corrupted_batches(())), cbs=[corrupt_buffer, SaveModelCallback(keep=1)]).fit(
            4
        )
    assert [read_checkpoint(file.path)["epoch"] for file in list_checkpoints("models")] == [1]


def test_float16_overflow_does_not_corrupt_buffers():
    learn = Learner(create_mlp(nn.BatchNorm1d(8)), DataLoaders(create_corrupted_batches((4,), value=1e6)), lr=0.01)
    learn.fit(cbs=MixedPrecision(dtype=torch.float16))
    assert learn.model[1].running_var.max() < 10


@pytest.mark.parametrize("check_every", [1, 50])
@pytest.mark.parametrize("batch_count", [14, 100])
def test_finite_loss_explosion_raises_and_keeps_last_valid_checkpoints(batch_count, check_every):
    explode_bias = create_callback(
        "before_batch", lambda learn: learn.iter >= 8 and learn.model[2].bias.data.fill_(1e4)
    )
    cbs = [explode_bias, DivergenceCB(check_every=check_every), SaveModelCallback(every_steps=1, keep=2)]
    with pytest.raises(DivergenceError, match=r"exploded loss.*step8\.pt"):
        Learner(create_mlp(), DataLoaders(create_corrupted_batches((), batch_count)), lr=1e-9, cbs=cbs).fit()
    assert len(list_checkpoints("models")) == 2


def test_loss_explosion_without_recovery_is_divergence():
    losses = iter([1.6, *[0.5] * 30, 1e9, *[1.5] * 30])
    override_loss = create_callback("after_loss", lambda learn: setattr(learn, "loss", 0 * learn.loss + next(losses)))
    with pytest.raises(DivergenceError, match="by step 51"):
        Learner(create_mlp(), DataLoaders(create_corrupted_batches((), 62)), cbs=[override_loss, DivergenceCB()]).fit()


def test_transient_loss_spike_is_not_divergence():
    learn = Learner(
        create_mlp(), DataLoaders([(x, y * (100 if i == 3 else 1)) for i, (x, y) in enumerate(create_batches([4] * 8))])
    )
    learn.fit(lr=1e-3, cbs=DivergenceCB())
    assert learn.cursor.steps == 8
