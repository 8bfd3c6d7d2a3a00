import json
import shutil
import sys
from functools import partial
from pathlib import Path

import diffusers
import matplotlib.pyplot as plt
import pytest
import torch
from helpers import TINY_OPTIONS, assert_same_weights, create_sigint_callback, write_images
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from miniddpm.all import *

BLOCKS = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": (8, 8),
    "norm_num_groups": 4,
}
OPTIONS = TINY_OPTIONS | {"steps": 2, "sampler": Sampler(steps=2), "augment": "none"}


def get_both_halves_config(**config):
    return {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in config.items()}


class PatchAutoencoder(nn.Module):
    def __init__(self, in_channels=3, factor=2):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(in_channels, 5, factor, factor), nn.BatchNorm2d(5))
        self.up = nn.ConvTranspose2d(5, in_channels, factor, factor)

    def encode(self, images):
        return self.down(images) * 40 + 7

    def decode(self, latents):
        return self.up((latents - 7) / 40)


FACTORIES = {
    "kl": partial(diffusers.AutoencoderKL, scaling_factor=0.7, **BLOCKS),
    "tiny": partial(
        diffusers.AutoencoderTiny,
        latent_channels=16,
        num_encoder_blocks=(1, 1),
        num_decoder_blocks=(1, 1),
        **get_both_halves_config(block_out_channels=(8, 8)),
    ),
    "dc": partial(
        diffusers.AutoencoderDC,
        attention_head_dim=8,
        scaling_factor=0.4,
        **get_both_halves_config(
            block_types=("ResBlock", "EfficientViTBlock"),
            block_out_channels=(16, 32),
            layers_per_block=(1, 1),
            qkv_multiscales=((), (5,)),
        ),
    ),
    "vq": partial(diffusers.VQModel, latent_channels=4, vq_embed_dim=3, num_vq_embeddings=8, **BLOCKS),
    "custom": PatchAutoencoder,
}


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setattr("miniddpm.models.vae.get_fast_dtype", lambda device: torch.float32)


@pytest.mark.parametrize(
    "kind, get_latents, channel_count",
    [
        ("kl", lambda output: output.latent_dist.mean, 4),
        ("tiny", lambda output: output.latents, 16),
        ("dc", lambda output: output.latent, 32),
        ("vq", lambda output: output.latents, 3),
    ],
)
@torch.no_grad()
def test_directory_and_object_match_diffusers(kind, get_latents, channel_count):
    model, photos = FACTORIES[kind]().eval(), torch.randint(256, (2, 3, 8, 12), dtype=torch.uint8)
    model.save_pretrained("pipeline/vae")
    latents = get_latents(model.encode(photos / 127.5 - 1))
    pixels = ((model.decode(latents).sample + 1) * 127.5).clamp(0, 255)
    for vae in (VAE("pipeline/vae").to("cpu"), VAE(model).to("cpu")):
        codec = Codec.for_data(ImageSet(latents, vae=vae))
        torch.testing.assert_close(codec.encode(photos), latents * model.config.scaling_factor, atol=1e-4, rtol=0)
        assert (codec.decode(latents * model.config.scaling_factor) - pixels).abs().max() < 0.6
        assert (vae.factor, vae.latent_channels) == (2, channel_count)
    assert vae.identity == VAE("pipeline/vae").identity
    show_latents(latents)
    assert plt.gcf().axes[0].images[0].get_array().shape == (4, 6, 3)
    plt.close("all")


@pytest.mark.parametrize("kind", ["tiny", "dc", "vq", "custom"])
def test_run_stores_object_and_supports_every_operation(kind):
    model = FACTORIES[kind]()
    load_options = {"vae": model} if kind == "custom" else {}
    train(write_images("photos"), "original", vae=model, size=8, **OPTIONS)
    shutil.move("original", "run")
    run = load_run("run", **load_options)
    assert Path(read_cache_vae_name("run/cache")) == Path("run/own-vae").resolve()
    edited = run.sample(1, image="photos/roses/000.png", mask=Image.linear_gradient("L").resize((24, 20)))
    assert edited.images.shape == (1, 3, 8, 8)
    evaluate(run, n=4, extractor=Extractor("pixels", lambda x: x.flatten(1)[:, :2] / 255))
    share(run, "shared")
    train(None, "tuned", start=run, steps=1)
    expected = run.sample(2, seed=0).images
    shutil.rmtree("run")
    assert torch.equal(load_run("shared", **load_options).sample(2, seed=0).images, expected)
    assert load_run("tuned", **load_options).codec.vae.identity == run.codec.vae.identity
    assert load_run("tuned", **load_options).sample(1).images.shape == (1, 3, 8, 8)


def read_cache_vae_name(directory):
    return LatentCache(directory).metadata.vae.name


def test_cache_and_image_set_keep_their_object():
    model = FACTORIES["tiny"]()
    cache = encode(write_images("photos"), "original", model, 8)
    train(ImageSet(torch.tensor(cache.items), vae=model), "from-array", **OPTIONS)
    shutil.move("original", "cache")
    assert len(encode("photos", "cache").views) == 3
    train("cache", "from-cache", **OPTIONS | {"augment": "auto"})
    shutil.rmtree("cache")
    for name in ("from-array", "from-cache"):
        assert load_run(name).sample(1).images.shape == (1, 3, 8, 8)


@pytest.mark.parametrize("kind", ["vq", "custom"])
def test_object_is_copied_and_not_modified(kind):
    model = FACTORIES[kind]().to(torch.bfloat16)
    config, strides = dict(getattr(model, "config", {})), [p.stride() for p in model.parameters()]
    vae, photos = VAE(model), torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    latents = vae.encode(photos)
    vae.save(Path("saved"))
    assert model.training and all(p.requires_grad and p.dtype == torch.bfloat16 for p in model.parameters())
    assert (config, strides) == (dict(getattr(model, "config", {})), [p.stride() for p in model.parameters()])
    nn.init.zeros_(next(model.parameters()))
    vae.offload()
    assert torch.equal(vae.encode(photos), latents)


@pytest.mark.parametrize("in_channels, factor", [(3, 3), (1, 4)])
def test_custom_autoencoder_is_measured_and_standardised(in_channels, factor):
    model = PatchAutoencoder(in_channels, factor)
    data = open_data(write_images("photos"), 12, model)
    assert (data.vae.factor, data.vae.latent_channels) == (factor, 5)
    std, mean = torch.std_mean(Codec.for_data(data).normalise(data.take(data.split()[0])), (0, 2, 3))
    assert (std - 1).abs().max() < 0.01 and mean.abs().max() < 0.01
    assert Codec.for_data(ImageSet(data.items, vae=VAE(model, scale=0.5))).scale == 0.5


def test_custom_autoencoder_is_required_to_load_and_resume():
    model, other = PatchAutoencoder(), PatchAutoencoder()
    cache = encode(write_images("photos"), "cache", model, 8, augment="none")
    expected = train(cache, "uninterrupted", **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        train("cache", "run", vae=model, cbs=create_sigint_callback(1), **OPTIONS)
    for open_run in (partial(load_run, "run"), partial(train, out="run", resume=True)):
        with pytest.raises(ValueError, match="require a custom autoencoder.*state_dict.safetensors"):
            open_run()
        with pytest.raises(ValueError, match="not trained with the weights"):
            open_run(vae=other)
    with pytest.raises(ValueError, match="require a custom autoencoder"):
        train("cache", "new", **OPTIONS)
    other.load_state_dict(load_file("run/own-vae/state_dict.safetensors"))
    assert_same_weights(train(out="run", resume=True, vae=other).model, expected.model)
    other.down[1].running_mean += 1
    assert VAE(other).identity != VAE(model).identity
    train("photos", "run", vae=FACTORIES["tiny"](), size=8, overwrite=True, **OPTIONS)
    assert load_run("run").codec.vae.latent_channels == 16


def test_invalid_autoencoders_are_refused():
    returns_tuple, omits_upsampling, edited = PatchAutoencoder(), PatchAutoencoder(), FACTORIES["kl"]()
    returns_tuple.encode = lambda images: (images, images)
    omits_upsampling.up = nn.Identity()
    edited.quant_conv = nn.Sequential(edited.quant_conv)
    for model, message in (
        (nn.Conv2d(3, 3, 1), "nn.Module with encode and decode, not a Conv2d"),
        (returns_tuple, "encode must return .* not a tuple"),
        (omits_upsampling, r"decode must return .* not shape \(1, 5, 96, 96\)"),
        (edited, "differ from its configuration"),
        (diffusers.UNet2DModel(block_out_channels=[8] * 4, norm_num_groups=4), "diffusers UNet2DModel"),
    ):
        with pytest.raises(ValueError, match=message):
            VAE(model)
    with pytest.raises(ValueError, match="requires scale"):
        VAE(PatchAutoencoder(), shift=1.0)


@pytest.mark.parametrize("class_name", ["AutoencoderKLWan", "this.Model", ["this", "Model"]])
def test_other_class_is_refused_by_name_without_weights_or_import(class_name):
    Path("vae").mkdir()
    Path("vae/config.json").write_text(json.dumps({"_class_name": class_name}))
    with pytest.raises(ValueError, match="contains a .*, not a AutoencoderKL or AutoencoderTiny"):
        VAE("vae").encode(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
    assert "this" not in sys.modules
