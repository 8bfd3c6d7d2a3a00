"""A training step of the same network, in each implementation."""

import pkgutil
import tempfile
from contextlib import nullcontext
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import ON_GPU, SYSTEMS, StepTimer, build_network, create_empty_compile_cache, measure_time
from miniddpm.all import Callback, ImageSet, QuickUNet, Training, def_device
from miniddpm.hardware import autocast, retain_freed_memory
from miniddpm.optimisers import _is_hidden
from miniddpm.recipes.networks import build_net, get_denoiser_spec
from miniddpm.winograd import WinogradMode

STEPS = {"A": 500 if ON_GPU else 50, "B": 100 if ON_GPU else 6}


def create_tensors(system):
    _, shape, n_classes, batch_size = SYSTEMS[system]
    n = 2 * batch_size * STEPS[system]
    return (torch.randn(n, *shape), torch.arange(n) % n_classes) if n_classes else (torch.randn(n, *shape),)


def create_loader(system):
    return DataLoader(TensorDataset(*create_tensors(system)), SYSTEMS[system][3], shuffle=True)


def create_optimiser(model):
    opt = torch.optim.AdamW(model.parameters(), 1e-3)
    return opt, torch.optim.lr_scheduler.OneCycleLR(opt, 1e-3, total_steps=10_000)


ALPHAS_CUMPROD = (1 - torch.linspace(1e-4, 0.012, 1000)).cumprod(0)


def compute_loss(model, x0, *labels):
    step = torch.randint(1000, (len(x0),))
    alpha_bar = ALPHAS_CUMPROD[step].view(-1, 1, 1, 1).to(x0.device)
    eps = torch.randn_like(x0)
    return F.mse_loss(
        model((alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * eps, step.to(x0.device) / 1000, *labels)), eps
    )


def finish_step(opt, sched, loss):
    opt.step()
    sched.step()
    opt.zero_grad()
    loss.item()  # such loops read the loss for their progress bar


def time_notebook_loop(system, compiled=False, dtype=torch.float32):
    with create_empty_compile_cache():
        model, dl = build_network(system), create_loader(system)
        opt, sched = create_optimiser(model)
        timer = StepTimer(STEPS[system])
        model = torch.compile(model) if compiled else model
        for batch in islice(dl, timer.steps):
            with autocast(def_device, dtype):
                loss = compute_loss(model, *(x.to(def_device) for x in batch))
            loss.backward()
            finish_step(opt, sched, loss)
            timer()
    return timer.get_result()


def time_lightning_loop(system):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build_network(system)

        def training_step(self, batch, index):
            loss = compute_loss(self.model, *batch)
            self.log("loss", loss, prog_bar=True)
            return loss

        def on_train_batch_end(self, *args):
            timer()

        def configure_optimizers(self):
            opt, sched = create_optimiser(self)
            return [opt], [{"scheduler": sched, "interval": "step"}]

    module, dl = Module(), create_loader(system)
    timer = StepTimer(STEPS[system])
    options = {"devices": 1, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(max_steps=timer.steps, precision="bf16-mixed", **options).fit(module, dl)
    return timer.get_result()


def time_accelerate_loop(system):
    from accelerate import Accelerator
    from diffusers import DDPMScheduler

    accelerator, noise_scheduler, model = Accelerator(mixed_precision="bf16"), DDPMScheduler(), build_network(system)
    model, dl, opt, sched = accelerator.prepare(model, create_loader(system), *create_optimiser(model))
    timer = StepTimer(STEPS[system])
    for x0, *labels in islice(dl, timer.steps):
        step, eps = torch.randint(1000, (len(x0),), device=x0.device), torch.randn_like(x0)
        loss = F.mse_loss(model((noise_scheduler.add_noise(x0, eps, step), step / 1000, *labels)), eps)
        accelerator.backward(loss)
        finish_step(opt, sched, loss)
        timer()
    return timer.get_result()


def time_miniddpm(system, speed):
    class TimerCB(Callback):
        def cleanup_batch(self, learn):
            timer()
            if timer.step_count == timer.steps:
                raise TimeoutError  # skip the final samples and files, which the other loops do not write

    preset, *_, batch_size = SYSTEMS[system]
    with create_empty_compile_cache(), tempfile.TemporaryDirectory() as out:
        job = Training(
            ImageSet(*create_tensors(system)), out, preset, batch_size=batch_size, speed=speed, cbs=[TimerCB()]
        )
        timer = StepTimer(STEPS[system])
        try:
            job.learn.fit(job.n_epochs, max_batches=timer.steps)
        except TimeoutError:
            return timer.get_result()


def create_implementations(system, include_compiled):
    implementations = {
        "notebook loop, float32": partial(time_notebook_loop, system),
        "notebook loop, bf16": partial(time_notebook_loop, system, dtype=torch.bfloat16),
        "notebook loop, torch.compile": partial(time_notebook_loop, system, compiled=True),
        "Lightning, bf16": partial(time_lightning_loop, system),
        "diffusers and accelerate, bf16": partial(time_accelerate_loop, system),
        "miniddpm": partial(time_miniddpm, system, "auto"),
        "miniddpm, compile": partial(time_miniddpm, system, "compile"),
        **({"miniddpm, without graphs": partial(time_miniddpm, system, "channels_last")} if ON_GPU else {}),
    }
    return {name: func for name, func in implementations.items() if include_compiled or "compile" not in name}


def time_muon_step(class_path):
    "Time an optimiser step on the hidden convolutions of `quick`, flattened to 2-D for `torch.optim.Muon`."
    kernels = [p for p in QuickUNet().parameters() if _is_hidden(p, matrices=False)]
    params = [torch.nn.Parameter(p.data.flatten(1) if class_path == "torch.optim:Muon" else p.data) for p in kernels]
    for p in params:
        p.grad = torch.randn_like(p)
    return measure_time(pkgutil.resolve_name(class_path)(params, lr=0.01).step, repeats=100)


def time_quick_pass(shape, context):
    "Time the forward and backward passes of `quick`'s network for `shape` in float32, with the forward in `context()`."
    model = build_net(get_denoiser_spec("quick", shape, 0, 0)).to(memory_format=torch.channels_last)
    inputs = torch.randn(48, *shape), torch.rand(48)

    def run_passes():
        with context():
            loss = model(inputs).square().mean()
        loss.backward()

    with retain_freed_memory():
        return measure_time(run_passes, repeats=30)


def create_convolution_case(shape):
    contexts = {"direct": nullcontext, "Winograd": WinogradMode}
    implementations = {name: partial(time_quick_pass, shape, context) for name, context in contexts.items()}
    return f"the CPU's forward and backward passes of `quick` on 48 items of {shape}", implementations


MUONS = {"miniddpm": "miniddpm.all:Muon", "torch": "torch.optim:Muon", "timm": "timm.optim:Muon"}
CASES = {
    "muon": ("a step of Muon", {name: partial(time_muon_step, class_path) for name, class_path in MUONS.items()}),
    "winograd-pixels": create_convolution_case((1, 28, 28)),
    "winograd-latents": create_convolution_case((4, 16, 16)),
    "train-a": ("a step of the `ddpm` network, batch 128", create_implementations("A", True)),
    "train-b": (f"a step of the `church` network, batch {SYSTEMS['B'][3]}", create_implementations("B", ON_GPU)),
}
