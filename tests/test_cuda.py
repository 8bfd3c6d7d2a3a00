"""Tests that require a CUDA device. test_platforms.py runs this file on a mock device."""

import random
import sys
from collections import Counter
from functools import cache, partial

import numpy as np
import pytest
import torch
from helpers import create_callback, create_image_set, create_raising_callback, create_sigint_callback, write_images
from tiny_pipelines import write_stable_diffusion
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

from miniddpm import graphs
from miniddpm.all import *
from miniddpm.cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
mock_cuda = sys.modules.get("pretend_cuda")
requires_launch_counts = pytest.mark.skipif(not mock_cuda, reason="only the mock device counts launches")
TOLERANCE = 1e-5 if mock_cuda else 5e-3  # real kernels are nondeterministic
SMALL_OPTIONS = {
    "net_args": {"widths": [24], "blocks": [1], "n_cond": 8},
    "batch_size": 4,
    "preview_size": 1,
    "max_valid": 2,
}
EAGER = "channels_last"
ADAM = partial(torch.optim.AdamW, fused=True, eps=1e-3)


def get_cpu_state(model):
    return {name: x.cpu() for name, x in model.state_dict().items()}


def fit_model(speed, opt_func=ADAM, cycle_momentum=False, accumulate=1, cbs=(), layer=nn.SiLU, epochs=2):
    "Train with input noise, BatchNorm, an EMA, gradient clipping, a NaN batch and a partial last batch."
    set_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 24, 1, bias=False), nn.BatchNorm2d(24), layer(), nn.Conv2d(24, 24, 1))
    x, y = torch.randn(46, 2, 3, 3), torch.randn(46, 24, 3, 3)
    x[37] = torch.nan
    noise = create_callback(
        "before_batch",
        lambda learn: setattr(learn, "batch", (learn.batch[0] + torch.randn_like(learn.batch[0]), learn.batch[1])),
        5,
    )
    noise.capturable = True
    batch_records = []
    speed_callback = SpeedCB(speed)
    sched = BatchSchedCB(partial(OneCycleLR, max_lr=0.01, total_steps=24, cycle_momentum=cycle_momentum))
    default_cbs = [
        DeviceCB(),
        noise,
        MixedPrecision(),
        speed_callback,
        DivergenceCB(),
        EMACB(),
        GradClipCB(),
        GradAccumCB(accumulate),
        sched,
    ]
    default_cbs += [
        MetricsCB(),
        create_callback(
            "after_batch",
            lambda learn: batch_records.append((learn.batch, learn.preds, learn.loss, learn.cursor.steps)),
        ),
    ]
    dls = DataLoaders(TensorLoader(x, y, batch_size=4), TensorLoader(x[:4], y[:4], batch_size=4))
    learn = Learner(
        model,
        dls,
        partial(nn.functional.smooth_l1_loss, beta=2.0),
        lr=0.01,
        cbs=[*default_cbs, *cbs],
        opt_func=opt_func,
    )
    learn.fit(epochs, resume=any(isinstance(cb, SaveModelCallback) for cb in cbs))
    return [get_cpu_state(model), get_cpu_state(best_model(learn)), to_cpu(batch_records)], speed_callback.replays


@cache
def get_eager_results(**options):
    return fit_model(EAGER, **options)[0]


def assert_same(a, b):
    torch.testing.assert_close(a, b, atol=TOLERANCE, rtol=TOLERANCE, equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"opt_func": Muon}, {"cycle_momentum": True}, {"accumulate": 2}, {"accumulate": 3, "cycle_momentum": True}],
    ids=["adam", "muon", "momentum", "accumulated", "both"],
)
def test_graph_replay_matches_eager_training(options, capsys):
    actual, replays = fit_model("graphs", **options)
    assert replays >= 7 and "CUDA graph" not in capsys.readouterr().out
    assert_same(actual, get_eager_results(**options))
    assert all(x.isfinite().all() for x in actual[0].values()) and actual[2][9][2].isnan()


def test_non_finite_batch_is_excluded_from_accumulation_as_on_cpu():
    models = []
    for device in ("cpu", "cuda"):
        set_seed(0)
        models.append(nn.Linear(2, 1))
        batches = [(torch.randn(n, 2), torch.randn(n, 1)) for n in (3, 2, 4, 1, 2, 2)]
        batches[1][0][0] = torch.inf
        Learner(models[-1], DataLoaders(batches), cbs=[DeviceCB(device), GradAccumCB(3), DivergenceCB()]).fit()
    assert_same(*map(get_cpu_state, models))


def test_graph_replayed_fit_resumes():
    with pytest.raises(KeyboardInterrupt):
        stop = create_sigint_callback(9)
        fit_model("graphs", accumulate=2, cbs=[SaveModelCallback(), create_callback("after_batch", stop.after_loss)])
    assert_same(
        fit_model("graphs", accumulate=2, cbs=[SaveModelCallback()])[0][:2], get_eager_results(accumulate=2)[:2]
    )


@pytest.mark.parametrize("event, replayed", [("before_batch", False), ("after_backward", False), ("after_step", True)])
def test_callback_inside_step_is_reported_once_and_receives_every_event(event, replayed, capsys):
    calls = []
    actual, replays = fit_model(
        "graphs", cbs=[create_callback(event, lambda learn: calls.append(learn.training))], epochs=1
    )
    assert sum(calls) == 12 and bool(replays) == replayed and capsys.readouterr().out.count("LambdaCB ") == 1
    assert_same(actual, get_eager_results(epochs=1))


def test_auxiliary_optimizer_disables_graphs(capsys):
    def add_parts(learn):
        learn.parts["head"] = head = nn.Conv2d(24, 1, 1)
        learn.parts["optimizer"] = ADAM(head.parameters())

    def step(learn):
        if learn.training:
            learn.step_optimizer(learn.parts["optimizer"], learn.parts["head"](learn.preds.detach().float()).mean())

    cbs = [create_callback("setup_fit", add_parts), create_callback("after_batch", step)]
    actual, replays = fit_model("graphs", cbs=cbs, epochs=1)
    assert not replays and "learn.parts has an optimiser" in capsys.readouterr().out
    assert_same(actual, fit_model(EAGER, cbs=cbs, epochs=1)[0])


def test_optimizer_with_modes_disables_graphs(capsys):
    class ModalSGD(torch.optim.SGD):
        train = eval = lambda self: None

    assert not fit_model("graphs", ModalSGD, epochs=1)[1] and "train() and eval()" in capsys.readouterr().out


def test_retained_autograd_graph_does_not_break_capture(capsys):
    retained = []
    retain_loss = create_callback(
        "before_fit", lambda learn: retained.append(sum(p.sum() for p in learn.model.parameters())), 1000
    )
    assert fit_model("graphs", cbs=[retain_loss], epochs=1)[1] and "CUDA graph" not in capsys.readouterr().out


def test_step_is_not_captured_when_free_memory_is_low(capsys, monkeypatch):
    free_memory = iter([100, 40])
    monkeypatch.setattr(graphs, "_free_memory", lambda device: next(free_memory))
    actual, replays = fit_model("graphs", epochs=1)
    assert not replays and "free memory" in capsys.readouterr().out
    assert_same(actual, get_eager_results(epochs=1))


def raise_oom_while_graphs_exist(learn):
    graphed = next(cb for cb in learn.cbs if isinstance(cb, SpeedCB))._replayer.graphed
    if graphed and graphed.replays and not graphed.failed:
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("oom_location", ["short batch", "validation", "after_batch", "after_epoch", "result copy"])
def test_out_of_memory_releases_graphs(oom_location, capsys, monkeypatch):
    learners, clone = [], graphs._clone_tensors

    class LargeLayer(nn.SiLU):
        def forward(self, x):
            if {"short batch": len(x) < 4, "validation": not self.training}.get(oom_location):
                raise_oom_while_graphs_exist(learners[-1])
            return super().forward(x)

    def clone_or_fail(tensors):
        if oom_location == "result copy" and learners[-1].cursor.batches == 9:
            raise_oom_while_graphs_exist(learners[-1])
        return clone(tensors)

    monkeypatch.setattr(graphs, "_clone_tensors", clone_or_fail)
    cbs = [
        create_callback("setup_fit", learners.append),
        *[create_callback(oom_location, raise_oom_while_graphs_exist)] * oom_location.startswith("after"),
    ]
    actual, replays = fit_model("graphs", layer=LargeLayer, cbs=cbs)
    assert replays and capsys.readouterr().out.count("out of memory") == 1
    assert_same(actual, get_eager_results())


@pytest.mark.skipif(bool(mock_cuda), reason="the mock device has no allocator")
def test_callback_can_allocate_memory_of_released_graph(capsys):
    def allocate(learn):
        torch.cuda.empty_cache()
        torch.empty(torch.cuda.mem_get_info()[0] + 2**27, dtype=torch.uint8, device="cuda")

    model, speed = nn.Sequential(nn.Linear(4, 2**14), nn.SiLU(), nn.Linear(2**14, 1)), SpeedCB()
    dls = DataLoaders([(torch.ones(2**13, 4), torch.ones(2**13, 1))] * 12)
    learn = Learner(model, dls, lr=1e-6, cbs=[DeviceCB(), speed, create_change_callback(9, allocate)], opt_func=ADAM)
    learn.fit()
    assert speed.replays and learn.cursor.steps == 12 and "out of memory" in capsys.readouterr().out


def create_change_callback(batch, change):
    return create_callback(
        "after_batch", lambda learn: learn.training and learn.cursor.batches == batch and change(learn)
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda learn: learn.model[0].requires_grad_(False),
        lambda learn: setattr(learn.model[1], "momentum", 0.9),
        lambda learn: setattr(learn.model[3].weight, "data", learn.model[3].weight.data * 2),
        lambda learn: learn.model[3].register_forward_hook(lambda layer, x, y: 2 * y),
        lambda learn: learn.model[3].weight.register_hook(lambda grad: -grad),
        lambda learn: learn.opt.param_groups[0].update(weight_decay=np.float64(5.0)),
        lambda learn: learn.opt.state.clear(),
        lambda learn: learn.loss_func.keywords.update(beta=9.0),
        lambda learn: setattr(learn.model[2], "cached", (torch.ones(2), torch.ones(2))),
        lambda learn: setattr(best_model(learn)[3].weight, "data", best_model(learn)[3].weight.data.clone()),
    ],
    ids=[
        "frozen",
        "attribute",
        "replaced data",
        "hook",
        "gradient hook",
        "decay",
        "reset state",
        "loss",
        "tensors",
        "ema",
    ],
)
def test_state_change_between_batches_takes_effect(change):
    assert_same(
        *(fit_model(speed, cbs=[create_change_callback(6, change)], epochs=1)[0] for speed in ("graphs", EAGER))
    )


class CallCountingLayer(nn.Module):
    "Changes its output on call 9, after verification; the call count is not part of the capture signature."

    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        self.calls.append(None)
        return x * (1 if len(self.calls) < 9 else 2)


def test_auto_speed_replays_only_known_modules(capsys):
    assert fit_model("auto")[1] >= 10 and "CUDA graph" not in capsys.readouterr().out
    actual, replays = fit_model("auto", layer=CallCountingLayer)
    assert not replays and capsys.readouterr().out.count("CallCountingLayer") == 1
    assert_same(actual, fit_model(EAGER, layer=CallCountingLayer)[0])


@pytest.mark.parametrize("override", ["step", "batch", "optimiser hook"])
def test_auto_speed_runs_overridden_learner_code(override):
    calls = []

    class CountingLearner(Learner):
        def _one_batch(self):
            calls.append(None)
            super()._one_batch()

    def get_loss():
        calls.append(None)
        Learner.get_loss(learn)

    hook = create_callback(
        "before_fit", lambda learn: learn.opt.register_step_post_hook(lambda *args: calls.append(None))
    )
    cbs = [DeviceCB(), SpeedCB(), DivergenceCB(), *[hook] * (override == "optimiser hook")]
    dls = DataLoaders([(torch.ones(4, 2), torch.ones(4, 1))] * 12)
    learn = (CountingLearner if override == "batch" else Learner)(
        nn.Linear(2, 1), dls, nn.MSELoss(), cbs=cbs, opt_func=ADAM
    )
    if override == "step":
        learn.get_loss = get_loss
    learn.fit()
    assert len(calls) == 12


def test_handler_can_be_builtin_method():
    calls, listener = [], Callback()
    listener.after_step = calls.append
    assert fit_model("graphs", cbs=[listener], epochs=1)[1] and len(calls) == 12


def test_custom_zero_grad_can_retain_gradients():
    custom_zero_grad = create_callback("zero_grad", lambda learn: learn.cursor.batches % 2 and learn.opt.zero_grad())
    assert_same(*(fit_model(speed, cbs=[custom_zero_grad], epochs=1)[0] for speed in ("auto", EAGER)))


def test_custom_sampler_step_can_denoise_at_intermediate_levels():
    def midpoint_step(hop):
        level = run.model.process.schedule.get_level((hop.now.t + hop.to.t) / 2)
        x0, eps = hop.denoise(level.a * hop.x0 + level.s * hop.eps, level)
        return hop.to.a * x0 + hop.to.s * eps

    run = train(create_image_set(), "run", steps=2, sampler=Sampler(steps=1), **SMALL_OPTIONS)
    eager = run.sample(2, seed=0, sampler=midpoint_step, steps=6).images
    run.speed = "graphs"
    assert (run.sample(2, seed=0, sampler=midpoint_step, steps=6).images.int() - eager).abs().max() <= 3


def test_change_of_timestep_distribution_takes_effect():
    times = []
    change_distribution = create_change_callback(
        6, lambda learn: setattr(learn.model.process, "times", LogitNormal(9.0, 0.1))
    )
    recorder = create_callback("after_batch", lambda learn: learn.training and times.append(learn.batch[0][1].min()))
    train(
        create_image_set(),
        "run",
        steps=8,
        cbs=[recorder, change_distribution],
        sampler=Sampler(steps=1),
        **SMALL_OPTIONS,
    )
    assert max(times[:6]) < 0.9 < min(times[6:])


class SynchronizingLayer(nn.Module):
    def forward(self, x):
        return x * float(x.isfinite().any())


class PythonRandomLayer(nn.Module):
    def forward(self, x):
        return x * random.random()


@pytest.mark.parametrize("layer", [SynchronizingLayer, PythonRandomLayer, nn.SiLU])
def test_failed_capture_or_verification_does_not_change_results(layer, capsys, monkeypatch):
    if layer is nn.SiLU:
        monkeypatch.setattr(graphs, "tensors_match", lambda *tensors: False)
    actual, _ = fit_model("graphs", layer=layer, epochs=1)
    assert capsys.readouterr().out.count("cannot be replayed") == 1
    assert_same(actual, fit_model(EAGER, layer=layer, epochs=1)[0])


@pytest.mark.parametrize("net", ["quick", "ddpm", "emb"])
def test_recipe_trains_and_samples_with_graph_replay(net, capsys):
    nets = {"ddpm": {"levels": [[1, 8, 3]]}, "emb": {"nfs": [8, 8]}}
    options = SMALL_OPTIONS | {"net_args": nets.get(net, SMALL_OPTIONS["net_args"])}
    sampler = Sampler("dpm++", 2)
    runs = [
        train(create_image_set(), s, net=net, steps=7, ema=0.9, speed=s, sampler=sampler, **options)
        for s in (EAGER, "auto")
    ]
    assert_same(*(get_cpu_state(run.model) for run in runs))
    settings = {"n": 3, "seed": 0, "steps": 10, "guidance": 2, "guide_levels": (0, 0.5), "eta": 0.5}
    settings |= {"quarter_guidance": 1.5} if net == "quick" else {}
    eager = runs[0].sample(**settings).images
    runs[0].speed = "graphs"
    assert (runs[0].sample(**settings).images.int() - eager).abs().max() <= 3
    assert "CUDA graph" not in capsys.readouterr().out


@pytest.mark.figures
def test_commands_run_on_latents_and_move_between_devices(tiny_vae):
    write_images("photos")
    main(f"encode photos --out cache --vae {tiny_vae} --size 8 --device cuda".split())
    with pytest.raises(KeyboardInterrupt):
        train("cache", "run", steps=4, cbs=create_sigint_callback(2), sampler=Sampler(steps=2), **SMALL_OPTIONS)
    main("train --out run --resume --device cpu --precision float32".split())
    main("sample run --out a.png --n 2 --device cuda --precision float16 --image photos/roses/000.png".split())
    main("train --out longer --from run --steps 1 --batch-size 2 --speed plain".split())
    assert load_run("longer", "cuda").sample(1, steps=1).images.shape == (1, 3, 8, 8)


@pytest.mark.figures
def test_out_of_memory_batch_is_split_into_micro_batches(capsys):
    class MemoryLimitedUNet(QuickUNet):
        def forward(self, inputs):
            if len(inputs[0]) > (2 if self.training else 4):
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().forward(inputs)

    net = MemoryLimitedUNet(n_classes=2, widths=[8], blocks=[1])
    job = Training(create_image_set(), "run", net=net, steps=2, batch_size=8, preview_size=1, sampler=Sampler(steps=1))
    run = job.fit()
    assert (job.learn.cursor.steps, job.learn.cursor.batches) == (2, 8) and "4 micro-batches" in capsys.readouterr().out
    assert Training(create_image_set(), "run", net=net, batch_size=8, resume=True).learn.dls.train.batch_size == 2
    assert (run.sample(9, seed=0).images.int() - run.sample(9, seed=0, batch_size=1).images).abs().max() <= 3


def test_lr_finder_terminates_when_every_step_overflows():
    model = nn.Linear(2, 1)
    cbs = [
        DeviceCB(),
        MixedPrecision(dtype=torch.float16),
        create_callback("after_predict", lambda learn: learn.preds.register_hook(lambda g: g * torch.inf)),
    ]
    learn = Learner(model, DataLoaders([(torch.ones(4, 2), torch.ones(4, 1))] * 5), cbs=cbs)
    with pytest.raises(ValueError, match="not finite"):
        learn.lr_find(plot=False)


@pytest.mark.parametrize("speed", [EAGER, "graphs"])
def test_no_batch_waits_for_gpu_synchronization(speed):
    def detect_syncs(learn):
        is_monitored = learn.training and 9 <= learn.iter < 12
        if mock_cuda:
            syncs.extend(name for name in mock_cuda.log if name.startswith("sync") and is_monitored and learn.iter > 9)
            mock_cuda.log.clear()
        else:
            torch.cuda.set_sync_debug_mode("error" if is_monitored else "default")

    syncs = []
    train(
        create_image_set(600),
        "run",
        epochs=1,
        accumulate=2,
        speed=speed,
        ema=0.9,
        sampler=Sampler(steps=1),
        cbs=create_callback("after_batch", detect_syncs),
        **SMALL_OPTIONS | {"batch_size": 36},
    )
    assert not syncs


def pop_launch_counts():
    actual = Counter({name: n for name, n in mock_cuda.log.items() if name.startswith("op")})
    replays = mock_cuda.log["replay"]
    mock_cuda.log.clear()
    return actual, replays


@pytest.mark.figures
def test_recipe_captures_step_once(monkeypatch):
    captures, capture = [], graphs.Graphed._capture
    monkeypatch.setattr(graphs.Graphed, "_capture", lambda *args: captures.append(None) or capture(*args))
    train(create_image_set(), "run", epochs=3, sampler=Sampler(steps=1), **SMALL_OPTIONS)
    assert len(captures) == 1


@requires_launch_counts
def test_quick_preset_step_is_one_replay_and_few_launches():
    launch_counts = []
    recorder = create_callback("after_batch", lambda learn: launch_counts.append(pop_launch_counts()))
    stop = create_raising_callback("at_rest", TimeoutError, lambda learn: len(launch_counts) == 7)
    job = Training(None, "run", batch_size=4, cbs=[recorder, stop])
    with pytest.raises(TimeoutError):
        job.fit()
    (eager, _), (uncaptured, replays) = launch_counts[2], launch_counts[6]
    captured = eager - uncaptured
    scaling = 20 * (torch.cuda.get_device_capability()[0] < 8)  # float16's loss scale
    print(f"launches: {uncaptured.total()} outside, {captured.total()} inside")
    assert replays == 1 and uncaptured.total() <= 25 and captured.total() <= 400 + scaling

    run, totals = job.run, []
    run.speed = "graphs"
    for steps in (8, 12):
        pop_launch_counts()
        run.sample(2, steps=steps, guide_levels=(0, 1))
        totals.append(pop_launch_counts()[0].total())
    print(f"launches: {(totals[1] - totals[0]) / 4} in a sampling step")
    assert 3 < (totals[1] - totals[0]) / 4 <= 10


@pytest.mark.parametrize("kind", ["upscale:2", "pairs", "numbers", "points"])
def test_condition_is_replayed_in_training_and_sampling(kind, capsys):
    items = torch.randn(40, 3) if kind == "points" else create_image_set().items
    cond = {"upscale:2": None, "pairs": create_image_set().items[:, :, ::2, ::2]}.get(kind, torch.arange(40))
    options = (
        SMALL_OPTIONS | {"net_args": {"width": 32, "depth": 1}}
        if kind == "points"
        else SMALL_OPTIONS | {"augment": "all"}
    )
    options |= {"sampler": Sampler("dpm++", 8, eta=1.0)}
    options |= {"steps": 10, "precision": "float32", "cond": kind if cond is None else None}
    runs = [train(ImageSet(items, cond=cond), speed, speed=speed, **options) for speed in ("auto", EAGER)]
    torch.testing.assert_close(
        *(get_cpu_state(run.model) for run in runs), atol=0.005, rtol=0
    )  # Muon computes in bfloat16
    images = []
    for runs[0].speed in ("graphs", EAGER):
        runs[0].precision = "float32"
        images.append(runs[0].sample(cond=(items if cond is None else cond)[:3], seed=0, guidance=2).images.float())
    assert (images[0] - images[1]).abs().max() <= (0.01 if kind == "points" else 1)
    assert "CUDA graph" not in capsys.readouterr().out


def test_vae_offload_moves_weights_to_cpu_until_next_use(tiny_vae):
    vae, photos = VAE(tiny_vae), torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    latents = vae.encode(photos)
    expected = vae.decode(latents)
    assert all(p.is_cuda for p in vae.model.parameters())
    vae.offload()
    assert not any(p.is_cuda for p in vae.model.parameters())
    assert (vae.decode(latents).int() - expected).abs().max() <= 1
    assert all(p.is_cuda for p in vae.model.decoder.parameters())
    assert not any(p.is_cuda for p in vae.model.encoder.parameters())


def test_stable_diffusion_trains_with_only_its_half_precision_unet_on_the_device(capsys, monkeypatch):
    pytest.importorskip("peft")
    from diffusers import UNet2DConditionModel

    def forward(unet, *args, original=UNet2DConditionModel.forward, **kwargs):
        if unet.training and not unet.is_gradient_checkpointing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(unet, *args, **kwargs)

    def record_placement(learn):
        modules = learn.model, training.codec.vae.model
        placements.add((learn.model.unet.conv_in.weight.itemsize, *(next(m.parameters()).device.type for m in modules)))

    monkeypatch.setattr(UNet2DConditionModel, "forward", forward)
    placements, options = (
        set(),
        {"prompt": "a", "steps": 2, "preview_size": 1, "sampler": Sampler("ddim", 1, guidance=2)},
    )
    training = Training(write_images("photos", 1), "run", start=write_stable_diffusion("base"), **options)
    training.learn.cbs.append(create_callback("after_backward", record_placement))
    run = training.fit()
    assert placements == {(2, "cuda", "cpu")} and "gradient checkpointing is used" in capsys.readouterr().out
    assert run.sample(1, negative_prompt="b").images.shape == (1, 3, 16, 16)
    assert next(run.condition.encoder._parts[1].parameters()).device.type == "cpu"
    assert Training(None, "run", resume=True).learn.model.unet.is_gradient_checkpointing
