"""The script that test_distributed.py runs in two processes. Each rank writes its results to `rank{rank}.pt`."""

import os
import shutil
import signal
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from helpers import (
    FORMAT_1_DIRECTORY,
    create_batches,
    create_callback,
    create_image_set,
    create_mlp,
    create_raising_callback,
)
from stored_jobs import fit_with_muon
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, TensorDataset
from torcheval.metrics import MeanSquaredError

from miniddpm.all import *
from miniddpm.learner.events import EVENTS


def fit_deterministically(item_count, batch_size, loader_type, cbs):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(item_count, 3, generator=generator), torch.randn(item_count, 1, generator=generator)
    dl = (
        TensorLoader(x, y, batch_size=batch_size)
        if loader_type == "tensor"
        else DataLoader(TensorDataset(x, y), batch_size)
    )
    dl = list(dl) if loader_type == "list" else dl
    sched = BatchSchedCB(partial(ExponentialLR, gamma=0.9))
    cbs = [
        *cbs,
        sched,
        MetricsCB(error=MeanSquaredError()),
        DivergenceCB(),
        GradAccumCB(2 if loader_type == "list" else 1),
    ]
    learn = Learner(create_mlp(), DataLoaders(dl, dl), lr=0.01, cbs=cbs, opt_func=torch.optim.Adam)
    learn.fit(3)
    scores = [[row["loss"], row["error"]] for row in learn.metrics.history]
    return {"weights": learn.model.state_dict(), "scores": torch.tensor(scores), "lr": learn.opt.param_groups[0]["lr"]}


LOADER_CASES = [(n, loader_type) for n in (19, 22) for loader_type in ("torch", "tensor", "list")]
CANCEL_CASES = [
    (event, cancel)
    for event in EVENTS[2:-2]
    for cancel in (CancelBatchException, CancelEpochException, CancelFitException)
    if not (event.endswith("epoch") and cancel is CancelBatchException) and not event.startswith(("cleanup", "at"))
]


class BranchingNet(nn.Module):
    "Has channels-last weights, and a layer that only some batches use."

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.optional, self.out = nn.Conv2d(3, 4, 2, padding=1), nn.Linear(16, 16), nn.Linear(16, 1)

    def forward(self, x):
        h = self.conv(x[:, :, None, None]).flatten(1)
        return self.out(self.optional(h) if x[0, 0] > 0 else h)


class TwoBackwardPassesCB(Callback):
    def backward(self, learn):
        (learn.loss / 2).backward(retain_graph=True)
        (learn.loss / 2).backward()


def fit_with_accumulation(case, world_size, cbs):
    "Accumulate six batches per step across all ranks, in the scenario `case`, and return the weights."
    data = create_batches([1, 2, 3, 4, 2, 3, 1, 2, 4, 3, 2, 2, 1, 3, 3])
    is_skipped = lambda learn: any(learn.batch[0].equal(data[i][0]) for i in (1, 3, 7))  # noqa: E731
    cbs += {
        "plain": [],
        "cancel": [create_raising_callback("before_batch", CancelBatchException, is_skipped)],
        "nan": [
            create_callback(
                "after_loss", lambda learn: is_skipped(learn) and setattr(learn, "loss", learn.loss * torch.nan)
            )
        ],
        "stream": [],
        "custom backward": [TwoBackwardPassesCB()],
        "float16": [MixedPrecision(dtype=torch.float16)],
        "unfreeze": [create_callback("before_epoch", lambda learn: learn.model.conv.requires_grad_(learn.epoch == 1))],
    }[case]
    dl = iter(data) if case == "stream" else data
    loss = lambda preds, y: (preds - y).square().mean() / 100  # noqa: E731
    learn = Learner(
        BranchingNet(), DataLoaders(dl), loss, 5.0, [*cbs, SpeedCB(), DivergenceCB(), GradAccumCB(6 // world_size)]
    )
    learn.fit(1 if case == "stream" else 2)
    return learn.model.state_dict()


ACCUMULATION_CASES = ["plain", "cancel", "nan", "stream", "custom backward", "float16", "unfreeze"]


class CriticCB(Callback):
    "Trains a critic, with a layer that only some batches use and one that none does, on the model's predictions."

    def __init__(self, event, seed):
        self.seed = seed
        setattr(self, event, self.step_critic)

    def setup_fit(self, learn):
        torch.manual_seed(self.seed)
        learn.parts["critic"] = critic = nn.ModuleList(nn.Linear(1, 1) for _ in range(3))
        learn.parts["optimizer"] = torch.optim.SGD(critic.parameters(), 0.1, weight_decay=0.1)

    def step_critic(self, learn):
        critic, real = learn.parts["critic"], learn.batch[1]
        scores, is_large = critic[0](learn.preds.detach() - real), real > 1
        if is_large.any():
            scores = scores + is_large * critic[1](real)
        learn.step_optimizer(learn.parts["optimizer"], scores.square().mean())

    def get_loss(self, learn):
        learn.loss = learn.parts["critic"][0](learn.preds - learn.batch[1]).square().mean()


CRITIC_CASES = [(n, event) for n in (19, 22) for event in ("after_predict", "after_loss", "after_step")]


def fit_with_critic(item_count, event, batch_size, cbs, seed=0):
    dl = TensorLoader(*create_batches([item_count])[0], batch_size=batch_size)
    learn = Learner(create_mlp(), DataLoaders(dl), cbs=[CriticCB(event, seed), DivergenceCB(), *cbs])
    learn.fit(2)
    return learn.modules.state_dict()


def record_collectives():
    "Return the all-reduce calls of two accumulated batches: sizes if blocking, else whether they overlap backward."
    model = nn.Sequential(nn.Linear(3, 2600), nn.Linear(2600, 2600), nn.Linear(2600, 200), nn.Linear(200, 1))
    calls, reduce = [[]], dist.all_reduce

    def record_all_reduce(tensor, *args, **kwargs):
        is_backward_done = model[0].weight.grad is not None
        calls[-1].append(("late" if is_backward_done else "overlapped") if kwargs.get("async_op") else tensor.numel())
        return reduce(tensor, *args, **kwargs)

    cbs = [
        AccelerateCB(),
        GradAccumCB(2),
        MetricsCB(),
        ProgressCB(),
        DivergenceCB(),
        EMACB(),
        SaveModelCallback("t", 9),
    ]
    with (
        patch.object(dist, "all_reduce", record_all_reduce),
        patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather,
    ):
        counts = []
        cbs += [create_callback("before_batch", lambda learn: (calls.append([]), counts.append(gather.call_count)))]
        Learner(model, DataLoaders(create_batches([4] * 12)), lr=1e-5, cbs=cbs).fit()
    assert len(set(counts)) == 1
    return calls[3:5]


def fit_or_resume(directory, world_size, stop_step=None):
    sched = BatchSchedCB(partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=24 // world_size))
    learn = Learner(
        create_mlp(), DataLoaders(create_batches([4] * 8)), cbs=[AccelerateCB(), sched, SaveModelCallback(directory)]
    )
    learn.fit(
        3,
        resume=True,
        cbs=create_raising_callback("after_batch", CancelFitException, lambda learn: learn.cursor.steps == stop_step),
    )
    return learn.cursor.steps, learn.opt.param_groups[0]["lr"]


def main():
    rank = int(os.environ["RANK"])
    results = {case: fit_deterministically(case[0], 4, case[1], [AccelerateCB()]) for case in LOADER_CASES}
    for event, cancel in CANCEL_CASES:
        one_rank = create_raising_callback(event, cancel, lambda learn: rank == 1 and learn.epoch == 1)
        results[event, cancel.__name__] = fit_deterministically(22, 4, "torch", [one_rank, AccelerateCB()])

    results |= {case: fit_with_accumulation(case, 2, [AccelerateCB()]) for case in ACCUMULATION_CASES}
    results |= {case: fit_with_critic(*case, 4, [AccelerateCB()], seed=rank) for case in CRITIC_CASES}
    results["collectives"] = record_collectives()
    results["scaled-up"] = fit_or_resume("scaled-up", 2)
    fit_or_resume("scaled-down", 2, stop_step=5)
    Learner(
        create_mlp(), DataLoaders(create_batches([4] * 5)), cbs=[AccelerateCB(), SaveModelCallback("odd-batch-count")]
    ).fit(10)
    shutil.copytree(FORMAT_1_DIRECTORY / "unfinished/two", "two") if rank == 0 else None
    dist.barrier()
    results["format 1"] = fit_with_muon("two").state_dict()
    results["handler on one rank"] = fit_deterministically(
        22, 4, "torch", [AccelerateCB(), *[create_callback("after_step", id)] * rank]
    )

    def set_nan_loss(learn):
        if rank == 1 and learn.cursor.batches == 2 and learn.training:
            learn.loss = learn.loss + torch.nan

    results["nan on one rank"] = fit_deterministically(
        22, 4, "torch", [create_callback("after_loss", set_nan_loss), AccelerateCB()]
    )

    inputs = []
    set_seed(0)
    recorder = create_callback("before_batch", lambda learn: inputs.append((learn.batch[0], torch.rand(1))))
    dl = DataLoader(TensorDataset(torch.arange(24.0)[:, None].repeat(1, 3), torch.zeros(24, 1)), 4, shuffle=True)
    Learner(create_mlp(), DataLoaders(dl), cbs=[AccelerateCB(), recorder]).fit()
    results["inputs"] = [torch.cat(part) for part in zip(*inputs)]

    options = {"steps": 12, "batch_size": 4, "accumulate": 2, "save_every": 1, "net_args": {"widths": [24, 24]}}
    train(create_image_set(), "uninterrupted", **options)
    for out in ("resumed", "interrupted"):
        stop = create_callback(
            "after_loss", lambda learn: rank == 1 and learn.cursor.batches == 6 and os.kill(os.getpid(), signal.SIGINT)
        )
        try:
            train(create_image_set(), out, cbs=[stop], **options)
        except KeyboardInterrupt:
            results["interrupted"] = True
    train(create_image_set(), "resumed", resume=True, **options)
    torch.save(results, f"rank{rank}.pt")


if __name__ == "__main__":
    main()
