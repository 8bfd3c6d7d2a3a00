"""Standard PyTorch components work with every callback, tool and resume, or raise an actionable error."""

import pickle
import warnings
from functools import partial

import matplotlib.pyplot as plt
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
    run_python,
)
from torch import nn, optim
from torch.optim import lr_scheduler as lrs
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from miniddpm.all import *


class FunctionalWrapper(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


class RunningMeanLayer(nn.Module):
    "Reassigns its `mean` buffer on each training forward pass, and has non-tensor extra state."

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("absent", None)

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().float().mean(0)
        return x - self.mean

    def get_extra_state(self):
        return {"note": "text"}

    def set_extra_state(self, state):
        assert state == {"note": "text"}


def create_square_linear():
    return nn.Linear(8, 8)


def create_tied_layers():
    first, second = create_square_linear(), create_square_linear()
    second.weight = first.weight
    return nn.Sequential(first, second)


LAYERS = {
    "weight_norm": lambda: nn.utils.weight_norm(create_square_linear()),
    "spectral_norm": lambda: nn.utils.spectral_norm(create_square_linear()),
    "parametrised": lambda: nn.utils.parametrizations.orthogonal(create_square_linear()),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()),
    "recurrent": lambda: FunctionalWrapper(nn.LSTM(8, 8), lambda lstm, x: lstm(x[None])[0][0]),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16),
    "sparse": lambda: FunctionalWrapper(
        nn.Embedding(8, 8, sparse=True), lambda embedding, x: x + embedding(x.argmax(1))
    ),
    "unused": lambda: FunctionalWrapper(create_square_linear(), lambda _, x: x),
    "scripted": lambda: torch.jit.script(create_square_linear()),
    "tied": create_tied_layers,
    "buffers": RunningMeanLayer,
}


def create_all_callbacks(directory):
    sched = BatchSchedCB(partial(lrs.CosineAnnealingLR, T_max=9))
    update_cbs = [MixedPrecision(), SpeedCB(), GradAccumCB(2), GradClipCB(), DivergenceCB(), EMACB()]
    return [DeviceCB("cpu"), *update_cbs, sched, MetricsCB(), ProgressCB(), SaveModelCallback(directory, every_steps=1)]


def assert_resume_matches_uninterrupted(create_learner, epochs=3):
    set_seed(0)
    uninterrupted = create_learner("uninterrupted")
    uninterrupted.fit(epochs)
    set_seed(0)
    with pytest.raises(KeyboardInterrupt):
        create_learner("resumed").fit(
            epochs,
            cbs=create_raising_callback("after_loss", KeyboardInterrupt, lambda learn: learn.cursor.batches == 6),
        )
    resumed = create_learner("resumed")
    resumed.fit(epochs, resume=True)
    assert resumed.state.resumed_from
    for get_model in (lambda learn: learn.model, best_model):
        a, b = (
            {k: v for k, v in get_model(x).state_dict().items() if torch.is_tensor(v)} for x in (uninterrupted, resumed)
        )
        assert_same_weights(a, b)
    return uninterrupted


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("layer_name", LAYERS)
def test_module_types_work_with_tools_and_resume(layer_name):
    def create_learner(directory):
        torch.manual_seed(0)
        return Learner(create_mlp(LAYERS[layer_name]()), create_dls(), cbs=create_all_callbacks(directory))

    untrained = create_learner("tools")
    assert "Total" in repr(untrained.summary()) and untrained.lr_find(plot=False) > 0
    learn = assert_resume_matches_uninterrupted(create_learner)
    learn.fit()
    assert learn.capture_preds()[0].shape == best_model(learn)(create_batches()[0][0]).shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_non_float32_weights_train_and_resume(dtype):
    def create_learner(directory):
        dl = [(x.to(dtype), y.to(dtype)) for x, y in create_batches()]
        cbs = [cb for cb in create_all_callbacks(directory) if not isinstance(cb, MixedPrecision)]
        return Learner(create_mlp().to(dtype), DataLoaders(dl, dl), cbs=cbs)

    assert next(best_model(assert_resume_matches_uninterrupted(create_learner)).parameters()).dtype == dtype


def test_ema_of_bfloat16_weights_does_not_stall():
    def compute_ema(dtype):
        model = nn.Linear(1, 1, bias=False, dtype=dtype)
        set_weight_cb = create_callback(
            "before_batch", lambda learn: model.weight.data.fill_(1.0 if learn.iter < 1000 else 1.25)
        )
        learn = Learner(
            model, DataLoaders([(torch.zeros(1, 1, dtype=dtype),) * 2] * 1300), cbs=[set_weight_cb, EMACB(0.99)]
        )
        learn.fit()
        return best_model(learn).weight.item()

    assert compute_ema(torch.bfloat16) == pytest.approx(1.25 - 0.25 * 0.99**300, abs=0.005)


def test_frozen_module_stays_in_eval_mode_until_unfrozen():
    model = create_mlp(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()).requires_grad_(False).eval())
    modes = []
    model[1][1].register_forward_hook(lambda layer, *_: modes.append(layer.training))
    learn = Learner(model, create_dls((4,)))
    learn.lr_find(plot=False, max_epochs=1)
    learn.fit(2)
    assert not any(modes) and not model[1][0].running_mean.any()
    learn.fit(2, valid=False, cbs=create_callback("after_epoch", lambda learn: model.requires_grad_(True)))
    assert modes[-2:] == [False, True]


def get_timm_scheduler_factory(name, **options):
    import timm.scheduler

    return partial(getattr(timm.scheduler, name), **options)


def create_sequential_scheduler(opt):
    return lrs.SequentialLR(opt, [lrs.LinearLR(opt, total_iters=2), lrs.ExponentialLR(opt, 0.9)], [2])


@pytest.mark.parametrize(
    "cb_class, get_scheduler_factory",
    [
        (BatchSchedCB, lambda: create_sequential_scheduler),
        (BatchSchedCB, lambda: partial(lrs.MultiStepLR, milestones=[2, 7])),
        (BatchSchedCB, lambda: partial(lrs.CyclicLR, base_lr=0.01, max_lr=0.2, step_size_up=2)),
        (BatchSchedCB, lambda: partial(lrs.CosineAnnealingWarmRestarts, T_0=5)),
        (BatchSchedCB, lambda: partial(optim.swa_utils.SWALR, swa_lr=0.01)),
        (EpochSchedCB, lambda: partial(lrs.LambdaLR, lr_lambda=lambda epoch: 0.5**epoch)),
        (EpochSchedCB, lambda: partial(lrs.ReduceLROnPlateau, patience=0, threshold=0.9)),
        (
            EpochSchedCB,
            lambda: get_timm_scheduler_factory("PlateauLRScheduler", patience_t=0, threshold=0.9, mode="min"),
        ),
        (EpochSchedCB, lambda: get_timm_scheduler_factory("CosineLRScheduler", t_initial=5)),
        (BatchSchedCB, lambda: get_timm_scheduler_factory("CosineLRScheduler", t_initial=12, t_in_epochs=False)),
    ],
)
def test_scheduler_matches_reference_loop_and_resumes(cb_class, get_scheduler_factory):
    def create_learner(directory):
        cbs = [MetricsCB(), cb_class(get_scheduler_factory()), SaveModelCallback(directory, every_steps=1)]
        return Learner(create_mlp(), create_dls(), cbs=cbs)

    learn = assert_resume_matches_uninterrupted(create_learner, 4)
    opt = optim.SGD(create_mlp().parameters(), 0.1)
    reference_scheduler = get_scheduler_factory()(opt)
    for n in range(1, 13 if cb_class is BatchSchedCB else 5):
        opt.step()
        metric = (
            [learn.metrics.get_values_by_epoch("loss")[n - 1]]
            if "Plateau" in type(reference_scheduler).__name__
            else []
        )
        if not hasattr(reference_scheduler, "step_update"):
            reference_scheduler.step(*metric)
        else:
            reference_scheduler.step(n, *metric) if cb_class is EpochSchedCB else reference_scheduler.step_update(n)
    assert learn.opt.param_groups[0]["lr"] == opt.param_groups[0]["lr"] != 0.1


@pytest.mark.parametrize(
    "cbs", [[BatchSchedCB(lrs.ReduceLROnPlateau), MetricsCB()], [EpochSchedCB(lrs.ReduceLROnPlateau)]]
)
def test_plateau_scheduler_without_metric_is_rejected_before_training(cbs):
    learn = Learner(create_mlp(), create_dls(), cbs=cbs)
    with pytest.raises(ValueError, match="EpochSchedCB"):
        learn.fit()
    assert learn.cursor.steps == 0


@pytest.mark.parametrize("optimizer_class", [Muon, optim.AdamW, optim.RMSprop, optim.Adafactor, optim.NAdam])
def test_parameter_groups(optimizer_class):
    def create_grouped_optimizer(params, lr):
        first, *remaining = params
        return optimizer_class([{"params": [first], "lr": lr / 10}, {"params": remaining}], lr)

    def create_learner(directory):
        model = create_mlp(nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 8))
        return Learner(
            model, create_dls(), lr=0.01, cbs=create_all_callbacks(directory), opt_func=create_grouped_optimizer
        )

    assert 1e-6 <= assert_resume_matches_uninterrupted(create_learner).lr_find(plot=False) < 10


def test_muon_matches_torch_muon_on_transformer_matrices():
    model = nn.Sequential(nn.Embedding(5000, 32), nn.TransformerEncoderLayer(32, 2, 64))
    opt = Muon(model.parameters(), 0.02)
    actual = opt.param_groups[0]["params"]
    assert [tuple(p.shape) for p in actual] == [(96, 32), (32, 32), (64, 32), (32, 64)]
    initial = [p.detach().clone() for p in actual]
    expected = [nn.Parameter(p.clone()) for p in initial]
    for actual_param, expected_param in zip(actual, expected):
        actual_param.grad = torch.randn_like(actual_param)
        expected_param.grad = actual_param.grad.clone()
    opt.step()
    optim.Muon(expected, 0.02, weight_decay=0).step()
    assert all((a - b).norm() < 0.1 * (b - p).norm() for a, b, p in zip(actual, expected, initial))


def test_distributed_sampler_receives_epoch():
    data = TensorDataset(*create_batches((12,))[0])
    inputs = []
    dl = DataLoader(data, 12, sampler=DistributedSampler(data, 1, 0))
    Learner(
        create_mlp(), DataLoaders(dl), cbs=create_callback("before_batch", lambda learn: inputs.append(learn.batch[0]))
    ).fit(2)
    assert dl.sampler.epoch == 1 and not torch.equal(*inputs)


@pytest.mark.parametrize(
    "dl, message",
    [
        ([{"x": torch.ones(4, 3)}], "must be a tuple.*not a dict"),
        ([torch.ones(4, 3)], "must be a tuple.*not a Tensor"),
        (create_batches((4, 1)), "drop_last=True"),
        (DataLoader(range(4), collate_fn=lambda x: x, num_workers=1, multiprocessing_context="spawn"), "num_workers=0"),
    ],
)
def test_invalid_loader_error_suggests_fix(dl, message):
    with pytest.raises(Exception, match=message), warnings.catch_warnings(action="ignore"):
        Learner(create_mlp(nn.BatchNorm1d(8)), DataLoaders(dl)).fit()


def test_two_metrics_of_one_class_are_both_reported():
    from torcheval.metrics import MulticlassAccuracy

    dl = [(torch.eye(4), torch.tensor([0, 0, 3, 3]))]
    model = nn.Linear(4, 4, bias=False)
    model.weight.data = torch.eye(4) + torch.tensor([0.3, 0.2, 0.1, 0])[:, None]
    metrics = MetricsCB(MulticlassAccuracy(), MulticlassAccuracy(k=2))
    Learner(model, DataLoaders(dl, dl), F.cross_entropy, cbs=metrics).fit(train=False)
    assert [metrics.latest(name) for name in ("MulticlassAccuracy", "MulticlassAccuracy 2")] == [0.5, 0.75]


def test_captured_predictions_are_determined_by_seed():
    images = list(torch.randn(4, 1, 4, 4))
    learn = Learner(QuickUNet(), DataLoaders(*get_dls(images, images, 2, collate_fn=collate_ddpm)))

    def capture_targets(seed):
        set_seed(seed)
        return torch.stack([learn.capture_preds()[1] for _ in range(2)])

    assert torch.equal(capture_targets(1), capture_targets(1)) and not torch.equal(
        capture_targets(1), capture_targets(2)
    )
    assert not torch.equal(*capture_targets(1))


def test_lr_find_ends_when_every_float16_step_overflows():
    overflow_cb = create_callback("after_predict", lambda learn: learn.preds.register_hook(lambda grad: grad / 0))
    with pytest.raises(ValueError, match="not finite"):
        Learner(create_mlp(), create_dls(), cbs=[MixedPrecision(dtype=torch.float16), overflow_cb]).lr_find(
            max_epochs=10**9
        )


def create_flow_model():
    model = QuickUNet(widths=(8, 8))
    model.process = Process("flow", "flow")
    return model


@pytest.mark.parametrize("worker_count", [0, 1])
def test_batches_from_different_diffusion_process_are_rejected(worker_count):
    def fit_model(model, collate, *cbs):
        dl = DataLoader(list(torch.randn(4, 1, 4, 4)), 2, collate_fn=collate, num_workers=worker_count)
        Learner(model, DataLoaders(dl), lr=1e-3, cbs=[*cbs, DeviceCB()]).fit()

    fit_model(create_flow_model(), collate_for(create_flow_model()))
    for arguments in [
        (create_flow_model(), lambda items: collate_ddpm(items)),
        (create_flow_model(), None, BatchTransformCB(noisify)),
        (QuickUNet(), collate_for(create_flow_model())),
    ]:
        with pytest.raises(ValueError, match="noised for another process"):
            fit_model(*arguments)


def test_checkpoint_stores_diffusion_process():
    dls = DataLoaders([Process("flow", "flow").noisify(torch.randn(2, 1, 4, 4))])
    learn = Learner(create_flow_model(), dls, cbs=SaveModelCallback())
    learn.fit()
    assert repr(Process.from_dict(read_checkpoint(learn.last_checkpoint)["process"])) == repr(learn.model.process)
    with pytest.raises(ValueError, match="process.target was flow, is now absent"):
        Learner(QuickUNet(widths=(8, 8)), dls).fit(resume="models")
    assert pickle.loads(pickle.dumps(dls.train[0])).signature == learn.model.process.signature


def test_user_class_does_not_shadow_library_class():
    serialized = Process("flow", "flow").to_dict()
    user_schedule = type("Flow", (Schedule,), {"coeffs": lambda self, t: (1 - t**2, t), "__module__": "custom"})
    subclass = type("Process", (Process,), {"__module__": "custom"})
    assert type(Process.from_dict(serialized).schedule) is Flow
    restored = Process.from_dict(subclass(user_schedule(), "flow").to_dict())
    assert type(restored) is subclass and type(restored.schedule) is user_schedule


@pytest.mark.parametrize("step", ["ddpm", lambda hop: hop.to.a * hop.x0 + hop.to.s * hop.noise()])
def test_interpolation_is_smooth_with_any_sampler(step):
    def predict_optimal_noise(inputs):
        return inputs[0] * (inputs[1] * torch.pi / 2).sin().view(-1, 1, 1, 1)

    frames = interpolate(predict_optimal_noise, (20, 1, 8, 8), sampler=Sampler(step, 20), batch_size=7)
    assert frames.diff(dim=0).abs().mean() < 0.15 < frames.std()


def test_miniai_names_match_miniai_signatures_and_outputs():
    figure, axes = get_grid(5, title="five", sharex=True)
    assert axes.shape == (2, 3) and figure.get_suptitle() == "five"
    assert [subplots(*shape)[1].shape for shape in ((), (1, 2))] == [(1,), (2,)]
    assert [type(x) for x in conv(2, 4, act=True, norm=False)] == [nn.Conv2d, nn.ReLU] and conv(2, 4, bias=False)[
        0
    ].bias is None
    angles = torch.tensor([[3.0, 0.03]])
    expected = torch.cat([angles.sin(), angles.cos(), torch.zeros(1, 1)], 1)
    torch.testing.assert_close(timestep_embedding(torch.tensor([3]), 5, max_period=100), expected)
    channels_first, channels_last, x = SelfAttention(8, 4), SelfAttention(8, 4, transpose=False), torch.randn(2, 8, 5)
    channels_last.load_state_dict(channels_first.state_dict())
    torch.testing.assert_close(channels_first(x), channels_last(x.mT).mT)
    assert EmbResBlock(6, 4, ks=5, norm=None)(torch.ones(2, 4, 7, 7), torch.ones(2, 6)).shape == (2, 4, 7, 7)
    stats, finder = ActivationStats(), LRFinderCB()
    MomentumLearner(create_mlp(), create_dls(), F.mse_loss, 1e-3, [stats, finder], mom=0.5).fit(50)
    assert finder.lrs[1] == pytest.approx(1.3e-3) and len(finder.lrs) < 150
    assert get_hist(stats.hooks[0]).shape == (40, len(get_min(stats.hooks[0])))
    plt.close("all")


def test_import_changes_no_global_setting():
    script = """
import warnings, numpy, torch, PIL.Image
def settings():
    return list(warnings.filters), PIL.Image.MAX_IMAGE_PIXELS, torch.get_num_threads(), torch.get_rng_state().tolist()
before = settings()
from miniddpm.all import *
print(settings() == before)
"""
    assert run_python("-c", script) == "True\n"
