import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from distributed_job import (
    ACCUMULATION_CASES,
    CANCEL_CASES,
    CRITIC_CASES,
    LOADER_CASES,
    fit_deterministically,
    fit_or_resume,
    fit_with_accumulation,
    fit_with_critic,
)
from forked_python import run_forked_python
from helpers import (
    FORMAT_1_DIRECTORY,
    assert_same_weights,
    create_batches,
    create_image_set,
    create_mlp,
)
from safetensors.torch import load_file

from miniddpm.all import DataLoaders, Learner, SaveModelCallback, Training

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ENV = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def build_torchrun_args(port, *options):
    return "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *options


def run_two_ranks(module):
    "Run `module` in two processes with torchrun's environment variables, and return their stdout."
    env = ENV | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    rank_envs = [env | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(run_forked_python, "-m", module, env=rank_env) for rank_env in rank_envs]
    errors = [str(job.exception()) for job in jobs if job.exception()]
    assert not errors, "\n".join(errors)
    return "".join(job.result() for job in jobs)


def test_two_processes(tmp_path, capsys):
    fit_or_resume("scaled-up", 1, stop_step=10)
    output = run_two_ranks("distributed_job")
    rank0, rank1 = (torch.load(f"rank{rank}.pt") for rank in (0, 1))

    for n, kind in LOADER_CASES:  # rank 1 has no last batch for n=19 and a partial one for n=22
        single_process = fit_deterministically(n, 8, kind, [])
        for results in (rank0, rank1):
            torch.testing.assert_close(results[n, kind], single_process, atol=1e-5, rtol=1e-5)

    for case in ACCUMULATION_CASES:
        assert_same_weights(rank0[case], rank1[case])
        assert_same_weights(rank0[case], fit_with_accumulation(case, 1, []), 2e-3 if case == "float16" else 1e-5)
    for case in CRITIC_CASES:
        assert_same_weights(rank0[case], rank1[case])
        assert_same_weights(rank0[case], fit_with_critic(*case, 8, []), 1e-5)
    accumulating, stepping = rank0["collectives"]
    assert accumulating == [2] and stepping[0] == "overlapped" and [n for n in stepping if type(n) is int] == [2, 2]
    assert_same_weights(rank0["format 1"], load_file(FORMAT_1_DIRECTORY / "unfinished/two.safetensors"), 3e-3)

    for key in [
        "nan on one rank",
        "handler on one rank",
        *((event, cancel.__name__) for event, cancel in CANCEL_CASES),
    ]:
        assert_same_weights(rank0[key]["weights"], rank1[key]["weights"])
        assert rank0[key]["lr"] == rank1[key]["lr"]
    assert rank0["nan on one rank"]["lr"] == pytest.approx(0.01 * 0.9**8)

    assert sorted(torch.cat([rank0["inputs"][0], rank1["inputs"][0]])[:, 0].tolist()) == list(range(24))
    assert not torch.isin(rank0["inputs"][1], rank1["inputs"][1]).any()

    assert rank0["interrupted"] and rank1["interrupted"] and output.count("Stopped at step 4") == 2
    assert (tmp_path / "uninterrupted/model.safetensors").read_bytes() == (
        tmp_path / "resumed/model.safetensors"
    ).read_bytes()

    assert (
        rank0["scaled-up"] == pytest.approx((12, 0), abs=0.01) and "not be exact: it was saved by 1 processes" in output
    )
    assert fit_or_resume("scaled-down", 1) == pytest.approx((24, 0), abs=0.01)
    odd_batch_learner = Learner(
        create_mlp(), DataLoaders(create_batches([4] * 5)), cbs=SaveModelCallback("odd-batch-count")
    )
    odd_batch_learner.fit(11, resume=True)
    assert odd_batch_learner.cursor.steps == 30 + 5
    job = Training(create_image_set(), "interrupted", steps=12, batch_size=4, accumulate=2, resume=True)
    job.fit()
    assert job.learn.cursor.steps == 12 and capsys.readouterr().out.count("saved by 2 processes, not 1") == 3


FAILING_SCRIPT = """
import torch
from miniddpm.all import *
class Fail(Callback):
    def backward(self, learn):
        learn.loss.backward() if learn.ranks.is_main else 1 / 0
dls = DataLoaders([(torch.ones(4, 2), torch.ones(4, 1))] * 4)
Learner(torch.nn.Linear(2, 1), dls, cbs=[AccelerateCB(), MetricsCB(), ProgressCB(), SaveModelCallback(), Fail()]).fit()
"""


def test_error_in_one_process_terminates_job(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_SCRIPT)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_forked_python(*build_torchrun_args(find_free_port(), "--nproc-per-node=2"), "failing.py", env=ENV)


def test_cli_trains_same_model_on_two_nodes_and_under_accelerate_launch():
    def build_train_args(out):
        return "-m", "miniddpm", "train", "--out", out, "--steps", "4", "--size", "8"

    port = find_free_port()
    nodes = [
        (*build_torchrun_args(port, "--nnodes=2", f"--node-rank={rank}"), *build_train_args("nodes")) for rank in (0, 1)
    ]
    with ThreadPoolExecutor() as pool:
        output = list(pool.map(lambda node: run_forked_python(*node, env=ENV), nodes))
    assert [text.count("The run is in") for text in output] == [1, 0]

    # accelerate needs --multi_gpu to start several processes; with no visible GPU they fall back to the CPU.
    launcher_args = [
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={find_free_port()}",
    ]
    run_forked_python("-m", "accelerate.commands.launch", *launcher_args, *build_train_args("launched"), env=ENV)
    assert_same_weights(*(load_file(f"{out}/model.safetensors") for out in ("nodes", "launched")))
