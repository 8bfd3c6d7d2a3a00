"""DDIM sampling of the same network in each implementation. Timings include first-call overhead."""

from functools import partial

import torch

from benchmarks.common import ON_GPU, SYSTEMS, build_network, create_empty_compile_cache, measure_time
from miniddpm.all import Run, def_device
from miniddpm.recipes.metadata import RunMetadata


@torch.no_grad()
def time_diffusers_loop(system, n, steps):
    from diffusers import DDIMScheduler

    model, scheduler = build_network(system).eval(), DDIMScheduler()
    _, shape, n_classes, _ = SYSTEMS[system]

    def generate_samples():
        scheduler.set_timesteps(steps)
        for indices in torch.arange(n, device=def_device).split(500):
            x = torch.randn(len(indices), *shape, device=def_device)
            labels = [indices % n_classes] if n_classes else []
            for t in scheduler.timesteps:
                x = scheduler.step(model((x, t / 1000, *labels)), t, x).prev_sample
            x.cpu()

    return measure_time(generate_samples)


def time_miniddpm(system, n, steps, speed="auto"):
    _, shape, n_classes, _ = SYSTEMS[system]
    classes = [str(c) for c in range(n_classes)]
    run = Run(build_network(system), RunMetadata(shape=shape, classes=classes, process={}))
    run.speed = speed
    generate_samples = partial(run.sample, n, sampler="ddim", steps=steps)
    with create_empty_compile_cache():
        return measure_time(generate_samples), f"second call {measure_time(generate_samples) * 1000:.4g} ms"


def create_case(system, n, steps):
    speeds = ("channels_last", "compile", "graphs") if ON_GPU else ()
    modes = {f"miniddpm, {speed}": partial(time_miniddpm, system, n, steps, speed) for speed in speeds}
    implementations = {
        "diffusers loop, float32": partial(time_diffusers_loop, system, n, steps),
        "miniddpm": partial(time_miniddpm, system, n, steps),
    }
    return f"{n:,} images of the `{SYSTEMS[system][0]}` network in {steps} steps", implementations | modes


CASES = {
    "sample-few": create_case("A", 36, 100),
    "sample-many": create_case("A", 10_000 if ON_GPU else 1000, 10),
    "sample-b": create_case("B", *((16, 100) if ON_GPU else (4, 10))),
}
