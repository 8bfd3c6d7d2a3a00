"""Small random diffusers pipelines, in the layout of the published ones."""

import string

import torch


def create_tokenizer():
    from transformers import CLIPTokenizer

    tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: i for i, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12)


def write_stable_diffusion(directory, version=1, seed=0):
    "Version 2 has v-prediction, linear projections, a GELU text encoder and a padding token of its own."
    from diffusers import AutoencoderKL, DDIMScheduler, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    torch.manual_seed(seed)
    tokenizer = create_tokenizer()
    if version == 2:
        tokenizer.pad_token = "q"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 54, "max_position_embeddings": 12, "bos_token_id": 52, "eos_token_id": 53}
    text_encoder = CLIPTextModel(CLIPTextConfig(**sizes, **tokens, hidden_act="gelu" if version == 2 else "quick_gelu"))
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks)
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        mid_block_type=None,
        up_block_types=("UpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
        use_linear_projection=version == 2,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    scheduler = (
        DDIMScheduler(**betas, prediction_type="v_prediction", clip_sample=False)
        if version == 2
        else PNDMScheduler(**betas, skip_prk_steps=True)
    )
    pipeline = StableDiffusionPipeline(vae, text_encoder, tokenizer, unet, scheduler, None, None, None, False)
    pipeline.save_pretrained(directory)
    return str(directory)


def write_unconditional_pipeline(directory, is_latent=False):
    from diffusers import DDIMScheduler, DDPMPipeline, LDMPipeline, UNet2DModel, VQModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(sample_size=8, norm_num_groups=2, layers_per_block=1, add_attention=False, **blocks)
    scheduler = DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vqvae = VQModel(block_out_channels=(4, 4), norm_num_groups=2, scaling_factor=500.0, **blocks)
    (LDMPipeline(vqvae, unet, scheduler) if is_latent else DDPMPipeline(unet, scheduler)).save_pretrained(directory)
    return str(directory)
