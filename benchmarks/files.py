"""I/O benchmarks of images, latent caches and checkpoints. Inputs are generated in a temporary directory."""

import os
import re
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.common import ON_GPU, SYSTEMS, build_network, get_synchronized_time, measure_time
from miniddpm.all import VAE, DataLoaders, LatentCache, Learner, SaveModelCallback, def_device, encode, open_data
from miniddpm.data.cache import CACHE_VERSION
from miniddpm.data.imageset import write_npy
from miniddpm.files import write_json


def time_per_image(func, n, size):
    "Return `func(directory) / n` for a directory of `n` JPEGs of `size`, with low- and high-frequency detail."
    generator = np.random.default_rng(0)
    base = Image.fromarray(generator.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize(size, Image.BICUBIC)
    pixels = (np.asarray(base) * 0.9 + generator.integers(25, size=(size[1], size[0], 1))).astype(np.uint8)
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "photos", "all")
        directory.mkdir(parents=True)
        for i in range(n):
            Image.fromarray(np.roll(pixels, (i, i // size[1]), (0, 1))).save(directory / f"{i}.jpg", quality=88)
        return func(directory.parent) / n


def create_torchvision_loader(directory, size, batch_size):
    from torchvision import datasets, transforms

    transform_list = [transforms.Resize(size, Image.BICUBIC), transforms.CenterCrop(size), transforms.ToTensor()]
    dataset = datasets.ImageFolder(directory, transforms.Compose(transform_list))
    return DataLoader(dataset, batch_size, num_workers=os.cpu_count(), multiprocessing_context="fork")


def time_torchvision_loading(directory):
    return measure_time(partial(list, create_torchvision_loader(directory, 128, 8)))


def time_miniddpm_loading(directory):
    return measure_time(partial(open_data, directory, 128, cache=directory.parent / "cache"))


@torch.no_grad()
def time_diffusers_encoding(directory):
    vae, dl = VAE().model, create_torchvision_loader(directory, 256, 64 if ON_GPU else 4)
    return measure_time(lambda: [vae.encode(x.to(def_device) * 2 - 1).latent_dist.mean.cpu() for x, _ in dl])


def time_miniddpm_encoding(directory, speed="auto"):
    vae = VAE(speed=speed)
    assert vae.model  # load the weights before timing, as `time_diffusers_encoding` does
    return measure_time(partial(encode, directory, directory.parent / "cache", vae, 256, augment="none"))


def time_checkpoint(system, use_miniddpm):
    _, shape, n_classes, _ = SYSTEMS[system]
    x = torch.randn(2, *shape, device=def_device)
    inputs = (x, torch.rand(2), *[torch.zeros(2).long()] * bool(n_classes))
    with tempfile.TemporaryDirectory() as directory:
        saver = SaveModelCallback(directory, keep=1)
        learn = Learner(
            build_network(system), DataLoaders([(inputs, x)]), lr=1e-4, cbs=saver, opt_func=torch.optim.AdamW
        )
        learn.fit()

        def save_with_torch():
            with open(Path(directory, "plain.pt"), "wb") as file:
                torch.save({"model": learn.model.state_dict(), "optimiser": learn.opt.state_dict()}, file)
                os.fsync(file.fileno())

        return measure_time(partial(saver.save, learn) if use_miniddpm else save_with_torch, 3)


def get_anonymous_memory_mb():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def time_large_cache(n=1_300_000):
    block = np.random.default_rng(0).normal(size=(1000, 4, 32, 32)).astype(np.float16)
    with tempfile.TemporaryDirectory() as root:
        with open(Path(root, "latents.npy"), "wb") as file:
            write_npy(file, n, [block] * (n // len(block)))
        np.save(Path(root, "labels.npy"), np.arange(n) % 1000)
        info = {"items": "latents.npy", "labels": "labels.npy", "classes": None, "vae": None, "digest": "0" * 64}
        info |= {"index": "index.json", "size": 256, "settings": "0" * 64}  # required by `CacheSchema`
        write_json(Path(root, "cache.json"), info, CACHE_VERSION)
        start = get_synchronized_time()
        cache = LatentCache(root)
        open_seconds = get_synchronized_time() - start
        memory = [get_anonymous_memory_mb() for _ in islice(cache.dls(128, torch.Tensor.float).train, 2000)]
        batch_seconds = (get_synchronized_time() - start - open_seconds) / 2000
    return (
        open_seconds,
        f"then {batch_seconds * 1000:.2f} ms per batch; anonymous memory {memory[9]:.0f} to {max(memory):.0f} MB",
    )


def create_image_case(title, n, size, implementations):
    return f"{title}, one of {n:,} JPEGs of {size[0]}x{size[1]}", {
        name: partial(time_per_image, func, n, size) for name, func in implementations.items()
    }


LOADERS = {
    "torchvision, one worker per core": time_torchvision_loading,
    "miniddpm, into its cache": time_miniddpm_loading,
}
ENCODERS = {"diffusers loop, float32": time_diffusers_encoding, "miniddpm": time_miniddpm_encoding}
ENCODERS |= {"miniddpm, compile": partial(time_miniddpm_encoding, speed="compile")} if ON_GPU else {}
CASES = {
    "load-small": create_image_case("loading at 128 px", 2000, (320, 240), LOADERS),
    "load-large": create_image_case("loading at 128 px", 48, (4000, 3000), LOADERS),
    "encode": create_image_case("encoding at 256 px", 20_000 if ON_GPU else 16, (341, 256), ENCODERS),
    **{
        f"save-{system.lower()}": (
            f"a checkpoint of the `{SYSTEMS[system][0]}` network with AdamW",
            {
                "torch.save and fsync": partial(time_checkpoint, system, False),
                "miniddpm": partial(time_checkpoint, system, True),
            },
        )
        for system in SYSTEMS
    },
    "cache": (
        "opening 1.3 million latents (10.6 GB), then 2,000 shuffled batches; Linux",
        {"miniddpm": time_large_cache},
    ),
}
