"""A LoRA step on Stable Diffusion 1.5's architecture at 512 px, with random weights.

`python -m benchmarks lora` times it. `python -m benchmarks.stable_diffusion` counts its peak memory with fake tensors.
"""

import string
import tempfile
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import ON_GPU, StepTimer
from miniddpm.all import Callback, CancelFitException, DiffusersUNet, PreviewCB, Training, def_device
from miniddpm.hardware import autocast, get_fast_dtype
from miniddpm.models.lora import LoRA, add_lora
from miniddpm.recipes.lora import cast_base_layers
from miniddpm.tensors import iterate_tensors

STEP_COUNT = 100 if ON_GPU else 4
# The settings in which the published configurations differ from the classes' defaults.
UNET_CONFIG = {"sample_size": 64, "cross_attention_dim": 768}
VAE_CONFIG = {
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
}
TEXT_CONFIG = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def create_pipeline():
    from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(0)
    tokens = [
        *(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    tokenizer = CLIPTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[], model_max_length=77)
    vae, text_encoder = AutoencoderKL(**VAE_CONFIG), CLIPTextModel(CLIPTextConfig(**TEXT_CONFIG))
    unet, scheduler = UNet2DConditionModel(**UNET_CONFIG), DDPMScheduler(**BETAS, steps_offset=1, clip_sample=False)
    return StableDiffusionPipeline(vae, text_encoder, tokenizer, unet, scheduler, None, None, None, False)


def write_photo(directory):
    path = Path(directory, "photos", "0.png")
    path.parent.mkdir()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(512, 512, 3), dtype=np.uint8)).save(path)
    return path


def time_encoding_loop():
    "Time a plain loop that, like diffusers' example, runs the VAE and the text encoder at every step."
    from peft import LoraConfig

    pipeline, timer = create_pipeline(), StepTimer(STEP_COUNT)
    for model in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        model.requires_grad_(False).to(def_device, get_fast_dtype(def_device))
    pipeline.unet.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    params = [p for p in pipeline.unet.parameters() if p.requires_grad]
    for p in params:
        p.data = p.data.float()
    opt, pixels = torch.optim.AdamW(params, 1e-4), torch.rand(1, 3, 512, 512) * 2 - 1
    ids = pipeline.tokenizer(["a rose"], padding="max_length", return_tensors="pt").input_ids
    for _ in range(STEP_COUNT):
        with autocast(def_device):
            x0 = pipeline.vae.encode(pixels.to(def_device)).latent_dist.sample() * pipeline.vae.config.scaling_factor
            noise, t = torch.randn_like(x0), torch.randint(1000, (1,), device=def_device)
            tokens = pipeline.text_encoder(ids.to(def_device))[0]
            prediction = pipeline.unet(pipeline.scheduler.add_noise(x0, noise, t), t, tokens).sample
        loss = F.mse_loss(prediction.float(), noise.float())
        loss.item()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        opt.step()
        opt.zero_grad()
        timer()
    return timer.get_result()


class StepTimerCB(Callback):
    def __init__(self):
        self.timer = StepTimer(STEP_COUNT)

    def after_batch(self, learn):
        self.timer()
        if self.timer.step_count == STEP_COUNT:
            raise CancelFitException()


def time_training():
    with tempfile.TemporaryDirectory() as directory:
        create_pipeline().save_pretrained(f"{directory}/base")
        photos, cb = write_photo(directory).parent, StepTimerCB()
        training = Training(
            photos, f"{directory}/run", start=f"{directory}/base", prompt="a rose", steps=15_000, cbs=cb
        )
        training.learn.cbs[:] = [cb for cb in training.learn.cbs if not isinstance(cb, PreviewCB)]
        training.fit()
    return cb.timer.get_result()


CASES = {
    "lora": (
        "a LoRA step of Stable Diffusion 1.5 at 512 px",
        {"a loop that encodes at every step": time_encoding_loop, "train": time_training},
    )
}


class MemoryCounter(TorchDispatchMode):
    "Records the peak total size of the live storages: those of `tensors`, and those that operations return."

    def __init__(self, tensors):
        super().__init__()
        self.sizes, self.peak_bytes = WeakKeyDictionary(), 0
        self.record(tensors)

    def record(self, tensors):
        self.sizes.update({x.untyped_storage(): x.untyped_storage().nbytes() for x in iterate_tensors(tensors)})
        self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.record(result)
        return result


def upcast_input(layer, inputs):
    return inputs[0].float()


def count_peak_bytes(use_gradient_checkpointing):
    "Return the size of the float32 weights, and the peak size of all tensors in a bfloat16 step of one image."
    from diffusers import UNet2DConditionModel
    from torch._subclasses import FakeTensorMode

    with torch.device("meta"):
        unet = UNet2DConditionModel(**UNET_CONFIG)
    model = add_lora(DiffusersUNet(unet, null_tokens=torch.empty(77, 768)), LoRA(4, "base", "0", True)).train()
    if use_gradient_checkpointing:
        model.unet.enable_gradient_checkpointing()
    for layer in model.modules():
        if isinstance(layer, torch.nn.GroupNorm | torch.nn.LayerNorm):  # as autocast does on CUDA, but not on the CPU
            layer.register_forward_pre_hook(upcast_input)
    float32_bytes = sum(p.nbytes for p in model.parameters())
    with FakeTensorMode(allow_non_fake_inputs=True):
        state = model.state_dict(keep_vars=True)
        model.load_state_dict({name: torch.empty(x.shape, dtype=x.dtype) for name, x in state.items()}, assign=True)
        cast_base_layers(model, torch.bfloat16)
        opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        with MemoryCounter(model.state_dict()) as counter:
            x = torch.randn(1, 4, 64, 64)
            with autocast("cpu", torch.bfloat16):
                prediction = model((x, torch.rand(1), torch.randn(1, 77, 768)))
            F.mse_loss(prediction.float(), x).backward()
            opt.step()
    return float32_bytes, counter.peak_bytes


if __name__ == "__main__":
    for use_gradient_checkpointing in (False, True):
        weights, peak = (byte_count / 2**30 for byte_count in count_peak_bytes(use_gradient_checkpointing))
        print(f"{use_gradient_checkpointing=}: {peak:.2f} GiB in a step, {weights:.2f} GiB before and after the fit")
