import errno
import os
import random
import resource
import signal
from collections import deque
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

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
    write_images,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from miniddpm.all import *
from miniddpm.learner.checkpoints import list_checkpoints


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 1, 1))

    def forward(self, inputs):
        return self.layers(inputs[0])


class LossPerturbationCB(Callback):
    "Perturb the loss so that the weights depend on callback state and on the Python, NumPy and torch RNGs."

    def before_fit(self, learn):
        self.epochs = 0
        self.drift = np.zeros(2)

    def before_epoch(self, learn):
        self.epochs += learn.training

    def after_epoch(self, learn):
        assert learn.loss is not None and learn.preds is not None  # also in the first epoch after a resume

    def after_loss(self, learn):
        if learn.training:
            learn.log("drift", self.drift[0])
            self.drift += [random.random(), np.random.rand()]
            learn.loss = learn.loss * (1 + 0.01 * float(self.epochs + self.drift.sum()))

    def state_dict(self):
        return {"epochs": np.int64(self.epochs), "drift": self.drift}

    def load_state_dict(self, state):
        self.epochs, self.drift = state["epochs"], state["drift"]


def create_learner(
    directory, loader="plain", accumulate=1, ema=False, seed=0, dtype=torch.float32, extra_cbs=(), **save_options
):
    images = torch.randn(22, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    set_seed(seed)
    cbs = [
        MetricsCB(),
        ProgressCB(),
        LossPerturbationCB(),
        GradAccumCB(accumulate),
        MixedPrecision(dtype=dtype),
        *extra_cbs,
    ]
    cbs += [BatchSchedCB(partial(OneCycleLR, max_lr=0.01, total_steps=18)), DivergenceCB(), *[EMACB()] * ema]
    if loader == "tensor":
        dls = DataLoaders(TensorLoader(images, batch_size=4, shuffle=True), TensorLoader(images, batch_size=8))
        cbs.append(NoiseCB())
    else:
        options = {"workers": {"num_workers": 2}, "generator": {"generator": torch.Generator().manual_seed(seed)}}
        dls = DataLoaders(*get_dls(images, images, 4, collate_fn=collate_ddpm, **options.get(loader, {})))
    save_cbs = [SaveModelCallback(directory, **save_options)] if directory else []
    return Learner(Net(), dls, cbs=cbs + save_cbs, opt_func=torch.optim.AdamW)


def create_signal_callback(count, signal_number=signal.SIGINT):
    "Return a callback that sends `signal_number` during the `count`-th training or validation batch."
    batch_counter = iter(range(1, 1000))
    return create_callback(
        "after_predict", lambda learn: next(batch_counter) == count and os.kill(os.getpid(), signal_number)
    )


def get_loss_history(learn):
    return [(row["epoch"], row["train"], row["step"], row["loss"], row.get("drift")) for row in learn.metrics.history]


# A loader's worker processes are slow to start, so it has fixed examples.
@example(stop_batch=4, stop_method="interrupt", loader="workers", accumulate=3, ema=True, dtype=torch.float32)
@example(stop_batch=13, stop_method="crash", loader="workers", accumulate=1, ema=False, dtype=torch.float16)
@settings(max_examples=25)
@given(
    stop_batch=st.integers(1, 27),
    stop_method=st.sampled_from(["interrupt", "crash"]),
    loader=st.sampled_from(["plain", "tensor", "generator"]),
    accumulate=st.integers(1, 4),
    ema=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_resume_is_exact(stop_batch, stop_method, **learner_options):
    uninterrupted, directory = create_learner(None, **learner_options), mkdtemp()
    uninterrupted.fit(3)
    batch_counter = iter(range(1, 1000))
    crash = create_raising_callback("after_loss", KeyboardInterrupt, lambda learn: next(batch_counter) == stop_batch)
    with pytest.raises(KeyboardInterrupt):
        create_learner(directory, every_steps=2, **learner_options).fit(
            3, cbs=create_signal_callback(stop_batch) if stop_method == "interrupt" else crash
        )
    resumed = create_learner(directory, seed=1 if list_checkpoints(directory) else 0, **learner_options)
    resumed.fit(3, resume=True)
    assert_same_weights(resumed.model, uninterrupted.model)
    assert_same_weights(best_model(resumed), best_model(uninterrupted))
    assert get_loss_history(resumed) == get_loss_history(uninterrupted)


@pytest.mark.parametrize("signal_number, error", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_same_learner_samples_and_resumes_after_signal(signal_number, error):
    uninterrupted = create_learner(None)
    uninterrupted.fit(3)
    learn, handler = create_learner("models"), signal.getsignal(signal_number)
    with pytest.raises(error):
        learn.fit(3, cbs=create_signal_callback(4, signal_number))
    assert learn.last_checkpoint.name.endswith("step4.pt") and signal.getsignal(signal_number) is handler
    assert len(sample(ddim_step, learn.model, (2, 1, 4, 4), 3)) == 3
    learn.fit(3, resume=True)
    assert_same_weights(learn.model, uninterrupted.model)


@pytest.mark.parametrize("event", ["after_batch", "after_epoch", "before_epoch"])
def test_cancelled_fit_resumes_exactly(event):
    uninterrupted = create_learner(None)
    uninterrupted.fit(3)
    create_learner("models").fit(
        3, cbs=create_raising_callback(event, CancelFitException, lambda learn: learn.cursor.steps >= 8, order=-1)
    )
    resumed = create_learner("models", seed=1)
    resumed.fit(3, resume=True)
    assert_same_weights(resumed.model, uninterrupted.model)


@pytest.mark.parametrize("loader", ["plain", "generator", "tensor"])
def test_observer_callbacks_do_not_change_weights(loader):
    baseline = create_learner(None, loader)
    baseline.fit(3, valid=False)
    preview = PreviewCB(lambda model: sample(ddim_step, model, (2, 1, 4, 4), 2)[-1], every=1)
    observed = create_learner("models", loader, every_steps=1, best="loss", extra_cbs=[preview, ActivationStats()])
    observed.fit(3)
    assert_same_weights(observed.model, baseline.model)


def list_checkpoint_names(directory="models"):
    return [path.name for path in sorted(Path(directory).glob("*.pt"))]


def test_retention_keeps_last_and_best_and_preserves_earlier_fits():
    corrupt_weights = create_callback(
        "before_epoch", lambda learn: learn.epoch == 2 and learn.model[0].weight.data.mul_(-9)
    )
    learn = Learner(
        create_mlp(), create_dls(), lr=0.01, cbs=[MetricsCB(), SaveModelCallback(keep=2, best="loss"), corrupt_weights]
    )
    learn.fit(4)
    first_fit_names = ["fit01_0003_epoch2_step9.pt", "fit01_0004_epoch3_step12.pt", "fit01_best.pt"]
    valid_losses = [row["loss"] for row in learn.metrics.history[1::2]]
    assert list_checkpoint_names() == first_fit_names and read_checkpoint("models/fit01_best.pt")[
        "epoch"
    ] == valid_losses.index(min(valid_losses))
    before = [Path("models", name).read_bytes() for name in first_fit_names]
    learn.fit(6, resume="models/" + first_fit_names[0])
    learn.fit(3)
    assert [Path("models", name).read_bytes() for name in first_fit_names] == before


def test_last_epoch_is_saved_and_resuming_finished_fit_is_noop():
    learn = Learner(create_mlp(), create_dls(), cbs=SaveModelCallback(every=4))
    learn.fit(5)
    learn.fit(5, resume=True)
    assert list_checkpoint_names() == ["fit01_0001_epoch3_step12.pt", "fit01_0002_epoch4_step15.pt"]


@pytest.mark.parametrize("wrap", [nn.DataParallel, partial(torch.compile, backend="eager")])
def test_state_dict_keys_have_no_wrapper_prefix(wrap):
    learn = Learner(wrap(create_mlp()), create_dls(), cbs=[DeviceCB(), SaveModelCallback()])
    learn.fit()
    state = torch.load(learn.last_checkpoint, weights_only=True)
    assert state["model_state_dict"].keys() == create_mlp().state_dict().keys()
    assert (state["epoch"], state["format_version"]) == (0, 4) and "optimizer_state_dict" in state


def test_plain_dict_checkpoint_restores_scheduler_and_optimizer_state():
    def build_learner():
        sched = BatchSchedCB(partial(OneCycleLR, max_lr=0.1, total_steps=12))
        return Learner(create_mlp(), create_dls(), cbs=[sched], opt_func=torch.optim.Adam)

    def save_checkpoint(learn):
        if learn.epoch == 1:
            weights = {f"module.{key}": value for key, value in learn.model.state_dict().items()}
            torch.save(
                {"epoch": 1, "model_state_dict": weights, "optimizer_state_dict": learn.opt.state_dict()}, "a.pt"
            )

    uninterrupted, resumed = build_learner(), build_learner()
    uninterrupted.fit(4, cbs=create_callback("after_epoch", save_checkpoint))
    resumed.fit(4, resume="a.pt")
    assert_same_weights(resumed.model, uninterrupted.model)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model": nn.Sequential(nn.Linear(3, 1))}, r"0.weight was \(8, 3\), is now \(1, 3\)"),
        ({"dls": create_dls((4, 4))}, "batches_per_epoch was 3, is now 2"),
        ({"dls": DataLoaders(create_batches(seed=5))}, "fingerprint"),
        ({"lr": 0.001}, "param_groups.0.lr was 0.1, is now 0.001"),
        ({"opt_func": partial(torch.optim.SGD, weight_decay=0.5)}, "param_groups.0.weight_decay was 0, is now 0.5"),
        ({"loss_func": nn.L1Loss()}, "loss was mse_loss, is now L1Loss"),
        ({"loss_func": partial(nn.functional.mse_loss, reduction="sum")}, r"options was \[\], is now"),
        ({"cbs": [EpochSchedCB(partial(ExponentialLR, gamma=0.5))]}, "EpochSchedCB would change"),
        ({"cbs": [GradAccumCB(2)]}, "accumulate was 1, is now 2"),
        ({"cbs": [GradClipCB()]}, "max_norm was None, is now 1"),
        ({"cbs": [NoiseCB()]}, "model_parts was .., is now ..process"),
        ({"opt_func": torch.optim.Adam}, "optimizer was SGD, is now Adam"),
    ],
)
def test_resume_error_names_changed_setting(change, message):
    Learner(create_mlp(), create_dls(), cbs=SaveModelCallback()).fit()
    learn = Learner(**{"model": create_mlp(), "dls": create_dls(), **change})
    learn.cbs.append(SaveModelCallback())
    before = {key: value.clone() for key, value in learn.model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        learn.fit(2, resume=True)
    assert len(list_checkpoint_names()) == 1
    assert_same_weights(learn.model, before)


@pytest.mark.parametrize(
    "sched",
    [
        partial(trapezoid),
        lambda opt, n: torch.optim.lr_scheduler.MultiStepLR(opt, [n]),
        lambda opt, n: OneCycleLR(opt, 0.1, 99, pct_start=n / 20),
        torch.optim.lr_scheduler.CosineAnnealingLR,
        lambda opt, n: OneCycleLR(opt, n / 100, 99),
    ],
)
def test_resume_error_names_changed_scheduler(sched):
    def build_learner(n):
        return Learner(create_mlp(), create_dls(), cbs=[BatchSchedCB(lambda opt: sched(opt, n)), SaveModelCallback()])

    build_learner(8).fit()
    with pytest.raises(ValueError, match="Cannot resume: BatchSchedCB"):
        build_learner(16).fit(2, resume=True)


class FileDataset:
    def __init__(self, directory):
        self.paths = sorted(Path(directory).rglob("*.png"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        return torch.ones(3) * self.paths[i].stat().st_size / 1000, torch.ones(1)


def test_resume_accepts_moved_files_and_rejects_changed_files():
    def resume_fit(directory, epochs):
        Learner(create_mlp(), DataLoaders(DataLoader(FileDataset(directory), 4)), cbs=SaveModelCallback()).fit(
            epochs, resume=True
        )

    resume_fit(write_images("first"), 1)
    resume_fit(Path("first").rename("moved"), 2)
    with pytest.raises(ValueError, match="fingerprint"):
        resume_fit(write_images("other", classes=("cats", "dogs")), 3)


def test_frozen_batchnorm_keeps_updating_statistics_after_resume():
    uninterrupted, resumed = (
        Learner(create_mlp(nn.BatchNorm1d(8).requires_grad_(False)), create_dls()) for _ in range(2)
    )
    uninterrupted.fit(2)
    for epochs in (1, 2):
        resumed.fit(epochs, cbs=SaveModelCallback(), resume=True)
    assert_same_weights(resumed.model, uninterrupted.model)


def test_resume_accepts_same_data_as_tensor_or_ndarray():
    x = torch.randn(80, 3).half()
    for epochs, array in enumerate([x, x.numpy()], 1):
        learn = Learner(
            create_mlp(),
            DataLoaders(TensorLoader(array, torch.ones(80, 1), batch_size=8, transform=torch.Tensor.float)),
        )
        learn.fit(epochs, cbs=SaveModelCallback(), resume=True)
    assert learn.state.resumed_from and learn.cursor.steps == 20


def test_resume_skips_corrupt_latest_checkpoint(capsys):
    uninterrupted = create_learner("models")
    uninterrupted.fit(3)
    uninterrupted.last_checkpoint.write_bytes(uninterrupted.last_checkpoint.read_bytes()[:5000])
    resumed = create_learner("models", seed=1)
    resumed.fit(3, resume=True)
    assert "is corrupt" in capsys.readouterr().out
    assert_same_weights(resumed.model, uninterrupted.model)


def test_resume_rejects_changed_random_split():
    def build_learner():
        splits = torch.utils.data.random_split(TensorDataset(*create_batches((16,))[0]), [12, 4])
        return Learner(nn.Linear(3, 1), DataLoaders(*get_dls(*splits, 4)), cbs=SaveModelCallback())

    build_learner().fit()
    with pytest.raises(ValueError, match="fingerprint"):
        build_learner().fit(2, resume=True)


def test_validation_does_not_advance_shared_generator():
    models = [create_mlp(), create_mlp()]
    for model, valid in zip(models, (True, False)):
        dl = DataLoader(TensorDataset(*create_batches((12,))[0]), 4, True, generator=torch.Generator().manual_seed(0))
        Learner(model, DataLoaders(dl, dl)).fit(3, valid=valid)
    assert_same_weights(*models)


def test_signal_during_after_fit_propagates():
    stop = create_callback("after_fit", lambda learn: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        Learner(create_mlp(), create_dls(), cbs=[SaveModelCallback(every=None), stop]).fit()
    assert list_checkpoint_names() == ["fit01_0001_epoch0_step3.pt"]


def test_corrupt_and_newer_format_checkpoints_raise():
    learn = Learner(nn.Linear(3, 1), create_dls(), cbs=SaveModelCallback())
    learn.fit()
    path = learn.last_checkpoint
    original = path.read_bytes()
    index = original.index(learn.model.weight.detach().numpy().tobytes())
    for corrupted in (
        b"",
        original[: len(original) // 2],
        original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :],
    ):
        path.write_bytes(corrupted)
        with pytest.raises(ValueError, match=f"{path.name} is corrupt"):
            learn.fit(2, resume=True)
    torch.save({"format_version": 99}, path)
    with pytest.raises(ValueError, match="newer format"):
        learn.fit(2, resume=True)


def test_persistent_workers_warn_of_inexact_resume(capsys):
    dl = DataLoader(TensorDataset(*create_batches((8,))[0]), 4, num_workers=1, persistent_workers=True)
    learn = Learner(create_mlp(), DataLoaders(dl), cbs=SaveModelCallback())
    learn.fit()
    learn.fit(2, resume=True)
    assert "not be exact: persistent workers" in capsys.readouterr().out


def test_checkpoint_write_failure_preserves_training_and_checkpoints(capsys):
    uninterrupted = create_learner(None)
    uninterrupted.fit(3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def set_file_size_limit(learn):  # in epoch 1, writes fail with EFBIG after 2,000 bytes
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if learn.epoch == 1 else limits)

    learn = create_learner("models")
    try:
        learn.fit(3, cbs=create_callback("before_epoch", set_file_size_limit))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.strerror(errno.EFBIG) in capsys.readouterr().out
    assert [read_checkpoint(file.path)["epoch"] for file in list_checkpoints("models")] == [0, 2]
    assert not list(Path("models").glob(".partial*"))
    assert_same_weights(learn.model, uninterrupted.model)


def test_concurrent_fits_cannot_share_directory():
    second = Learner(create_mlp(), create_dls(), cbs=SaveModelCallback())
    with pytest.raises(OSError, match="Another job"):
        Learner(
            create_mlp(),
            create_dls(),
            cbs=[SaveModelCallback(), create_callback("after_batch", lambda _: second.fit())],
        ).fit()


def test_unloadable_callback_state_raises_at_first_step():
    class UnloadableStateCB(LossPerturbationCB):
        def state_dict(self):
            return {"recent": deque()}

    learn = Learner(create_mlp(), create_dls(), cbs=[UnloadableStateCB(), MetricsCB(), SaveModelCallback()])
    with pytest.raises(TypeError, match=r"\['UnloadableStateCB'\]\['recent'\], a deque"):
        learn.fit(100)
    assert learn.cursor.steps == 1


def test_epoch_scheduler_resumes_exactly():
    def build_learner(directory):
        return Learner(
            create_mlp(),
            create_dls(),
            cbs=[EpochSchedCB(partial(ExponentialLR, gamma=0.5)), SaveModelCallback(directory)],
        )

    uninterrupted, resumed = build_learner("uninterrupted"), build_learner("resumed")
    uninterrupted.fit(4)
    build_learner("resumed").fit(2)
    resumed.fit(4, resume=True)
    assert_same_weights(resumed.model, uninterrupted.model)
