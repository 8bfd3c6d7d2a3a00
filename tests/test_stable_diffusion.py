"""Stable Diffusion and latent diffusion pipelines, against diffusers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_weights, create_callback, create_sigint_callback, run_cli, write_images
from PIL import Image
from safetensors.torch import load_file
from tiny_pipelines import write_stable_diffusion, write_unconditional_pipeline

from miniddpm.all import *
from miniddpm.hardware import get_fast_dtype
from miniddpm.learner.weights import get_model_state

OPTIONS = {"precision": "float32", "sampler": Sampler("ddim", 2, guidance=3), "max_valid": 1, "quiet": True}
FLATTEN = Extractor("pixels", lambda x: x.float().flatten(1)[:, :8])


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    return {version: write_stable_diffusion(tmp_path_factory.mktemp("sd"), version, seed=version) for version in (1, 2)}


@pytest.fixture(scope="module")
def lora_run(pipelines, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lora")
    photos = write_images(directory / "photos")
    return train(photos, directory / "run", start=pipelines[1], prompt="a rose", steps=4, lr=0.05, **OPTIONS)


def edit_config(path, removed=None, **changes):
    config = {key: x for key, x in json.loads(Path(path).read_text()).items() if key != removed}
    Path(path).write_text(json.dumps(config | changes))


def load_stock_pipeline(directory, **scheduler_settings):
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    pipeline = StableDiffusionPipeline.from_pretrained(directory)
    settings = {"timestep_spacing": "trailing", "set_alpha_to_one": True, "clip_sample": False} | scheduler_settings
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, **settings)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def assert_same_images(run, pipeline, negative_prompt=None, **settings):
    noise, prompts = torch.randn(2, *run.shape, generator=torch.Generator().manual_seed(1)), ["a rose", "two tulips"]
    negative_prompts = negative_prompt and [negative_prompt] * 2
    arguments = {"num_inference_steps": 4, "negative_prompt": negative_prompts, "latents": noise, "output_type": "pt"}
    expected = pipeline(prompts, guidance_scale=7.5, **arguments).images * 255
    run.precision = torch.float32
    sampler = Sampler("ddim", 4, guidance=7.5, **settings)
    images = run.sample(prompt=prompts, noise=noise, sampler=sampler, negative_prompt=negative_prompt).images
    tolerance = 0.6 if get_fast_dtype("cpu") == torch.float32 else 12  # the VAE uses bfloat16 where it is fast
    assert (images - expected).abs().max() < tolerance

    expected = pipeline(prompts, guidance_scale=7.5, **arguments | {"output_type": "latent"}).images
    cond = run.condition.encode(run.condition.encoder(prompts))
    latents, _ = next(
        run.iterate_raw_chunks(2, cond=cond, noise=noise, sampler=sampler, negative_prompt=negative_prompt)
    )
    assert (latents - expected).norm() < 1e-4 * expected.norm()
    return latents


@pytest.mark.parametrize("version", [1, 2])
def test_guided_ddim_samples_match_diffusers(pipelines, version):
    run, pipeline = load_pipeline(pipelines[version], "cpu"), load_stock_pipeline(pipelines[version])
    plain, negative = (assert_same_images(run, pipeline, text) for text in (None, "blurred"))
    assert (plain - negative).norm() > 1e-3 * plain.norm()
    leading = load_stock_pipeline(pipelines[version], timestep_spacing="leading")  # timesteps 751, 501, 251 and 1
    assert_same_images(run, leading, times=[0.752, 0.502, 0.252, 0.002, 0])


@pytest.mark.parametrize("version", [1, 2])
def test_training_loss_matches_diffusers(pipelines, version):
    from diffusers import DDPMScheduler

    photos = write_images("photos", 3, ["all"])
    for i, caption in enumerate(["a rose", "a red tulip in the rain", "daisy"]):
        (photos / "all" / f"{i:03}.txt").write_text(caption)
    seen = []
    record = create_callback("after_loss", lambda learn: seen.append((learn.batch, learn.loss.detach())))
    training = Training(photos, "run", start=pipelines[version], steps=1, batch_size=3, cbs=record, **OPTIONS)
    training.fit()
    ((xt, t, tokens), target), loss = seen[0]

    pipeline, scheduler = (
        load_stock_pipeline(pipelines[version]),
        DDPMScheduler.from_pretrained(pipelines[version], subfolder="scheduler"),
    )
    embeddings = pipeline.encode_prompt(training.data.captions(), "cpu", 1, False)[0]
    rows = torch.cdist(tokens.flatten(1), embeddings.flatten(1)).argmin(1)
    latents, timesteps = (
        training.data.take(rows).float() * pipeline.vae.config.scaling_factor,
        (t * 1000).round().long(),
    )
    zeros, ones = torch.zeros_like(latents), torch.ones_like(latents)
    noise = (xt - scheduler.add_noise(latents, zeros, timesteps)) / scheduler.add_noise(zeros, ones, timesteps)
    expected_target = scheduler.get_velocity(latents, noise, timesteps) if version == 2 else noise
    expected = F.mse_loss(pipeline.unet(xt, timesteps, embeddings[rows]).sample, expected_target)
    assert sorted(rows.tolist()) == [0, 1, 2]
    torch.testing.assert_close(target, expected_target, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(loss, expected, atol=0, rtol=1e-5)


def test_exported_adapter_gives_same_images_in_stock_pipeline(pipelines, lora_run):
    run_cli(f"export {lora_run.directory} --out exported")
    pipeline = load_stock_pipeline(pipelines[1])
    base = assert_same_images(load_pipeline(pipelines[1], "cpu"), pipeline)
    pipeline.load_lora_weights("exported")
    adapted = assert_same_images(load_run(lora_run.directory, "cpu"), pipeline)
    assert (adapted - base).norm() > 1e-3 * base.norm()


def test_defaults_are_those_of_the_diffusers_examples(pipelines):
    training = Training(write_images("photos", 11), "run", start=pipelines[1], prompt="a rose")
    recipe, trainable = (
        training.recipe,
        [name for name, p in training.learn.model.named_parameters() if p.requires_grad],
    )
    assert (recipe.lora, recipe.lr, recipe.batch_size, recipe.steps, recipe.clip) == (4, 1e-4, 1, 1000, 1.0)
    assert recipe.sampler == Sampler("dpm++", 25, guidance=7.5) and recipe.process.cond_drop == 0
    assert {name.split(".lora_")[0].split("attn")[-1][2:] for name in trainable} == {"to_q", "to_k", "to_v", "to_out.0"}


def test_run_and_checkpoints_hold_only_the_adapter(lora_run):
    checkpoint = torch.load(max((lora_run.directory / "checkpoints").glob("*.pt")))
    for state in (load_file(lora_run.directory / "model.safetensors"), checkpoint["model_state_dict"]):
        assert state and all(".lora_" in name for name in state)
    assert checkpoint["lora"] == {"rank": 4, "base": lora_run.metadata.lora.identity}


def test_resume_is_exact_after_base_moves_and_refuses_another_base(pipelines, lora_run):
    base, photos = shutil.copytree(pipelines[1], "base"), write_images("photos")
    with pytest.raises(KeyboardInterrupt):
        train(photos, "run", start=base, prompt="a rose", steps=4, lr=0.05, cbs=create_sigint_callback(1), **OPTIONS)
    shutil.move("base", "moved")
    with pytest.raises(OSError, match="--base"):
        train(out="run", resume=True)
    with pytest.raises(ValueError, match="other weights"):
        train(out="run", resume=True, start=write_stable_diffusion("other", seed=3))
    with pytest.raises(ValueError, match="Cannot resume.*prompt"):
        train(out="run", resume=True, start="moved", prompt="a tulip")
    train(photos, "run", resume=True, base="moved")
    assert_same_weights(load_run("run", "cpu").model, lora_run.model)


def test_shared_adapter_needs_only_its_base(pipelines, lora_run):
    share(lora_run, "shared")
    assert {path.name for path in Path("shared").iterdir()} == {"README.md", "model.json", "model.safetensors"}
    assert pipelines[1] not in Path("shared/model.json").read_text() + Path("shared/README.md").read_text()
    assert "base=YOUR_BASE)" in Path("shared/README.md").read_text()
    with pytest.raises(FileNotFoundError, match="--base"):
        load_run("shared")
    with pytest.raises(ValueError, match="other weights than the base"):
        load_run("shared", base=pipelines[2])
    run_cli(f"sample shared --base {pipelines[1]} --out a.npz --n 2 --seed 0 --negative-prompt blurred")
    expected = lora_run.sample(2, seed=0, prompt="a rose", negative_prompt="blurred").images
    assert np.array_equal(np.load("a.npz")["images"], expected)
    longer = Training(write_images("photos", 2), "longer", start="shared", base=pipelines[1], prompt="a")
    assert_same_weights(longer.learn.model, lora_run.model)


@pytest.mark.figures
def test_cli_trains_with_previews_and_continues_adapter(lora_run):
    run_cli(f"train {lora_run.metadata.origin} --from {lora_run.directory} --out longer --steps 1 --lr 1e-9")
    longer = load_run("longer", "cpu")
    assert longer.metadata.lora == lora_run.metadata.lora and longer.metadata.prompt == "a rose"
    assert_same_weights(get_model_state(longer.model), get_model_state(lora_run.model), 1e-6)
    assert Image.open("longer/samples.png").width > 16


def test_full_fine_tuning_merges_adapter_and_exports_unet(pipelines, lora_run):
    from diffusers import UNet2DConditionModel

    train(out="full", start=lora_run, lora=0, steps=1, **OPTIONS)
    run, pipeline = load_run("full", "cpu"), load_stock_pipeline(pipelines[1])
    assert run.metadata.lora is None and run.metadata.recipe["lr"] == 1e-5 and not export(run, "exported")
    pipeline.unet = UNet2DConditionModel.from_pretrained("exported/unet")
    latents = assert_same_images(run, pipeline)
    pipeline = load_stock_pipeline(pipelines[1])
    export(lora_run, "adapter")
    pipeline.load_lora_weights("adapter")
    assert (latents - assert_same_images(load_run(lora_run.directory, "cpu"), pipeline)).norm() < 0.01 * latents.norm()


def test_every_sampler_and_editing_work(pipelines):
    run, image = load_pipeline(pipelines[2], "cpu"), Image.new("RGB", (16, 16), "red")
    run.precision = torch.float32
    for name in SAMPLERS:
        assert run.sample(1, prompt="a rose", sampler=name, steps=3).images.shape == (1, 3, 16, 16)
    assert run.sample(1, prompt="a rose", size="10x22", steps=1).images.shape == (1, 3, 22, 10)
    with pytest.raises(ValueError, match="multiple of 2"):
        run.sample(prompt="a rose", size=9)
    mask = Image.fromarray(np.arange(256).reshape(16, 16) >= 128)
    edits = [
        run.sample(1, seed=0, prompt=text, image=image, mask=mask, steps=3, negative_prompt="a").images
        for text in ("rose", "")
    ]
    assert (edits[0][0, :, :4].flatten(1).T == torch.tensor([255, 0, 0])).all() and not edits[0].equal(edits[1])
    reconstruction = run.decode(run.encode(torch.tensor(np.array(image)).permute(2, 0, 1)[None])).float()
    errors = [
        (run.sample(1, seed=0, prompt="a", image=image, strength=s, steps=3).images - reconstruction).norm()
        for s in (0.01, 1)
    ]
    assert errors[0] < errors[1]


def test_evaluate_takes_pipeline_and_run(pipelines, lora_run):
    report = evaluate(pipelines[1], write_images("photos"), extractor=FLATTEN, prompt="a rose", steps=2)
    assert report.n == 5 and "faithful" not in report.scores and np.isfinite(report.scores["kernel"])
    assert evaluate(lora_run, extractor=FLATTEN).has_training_data


def test_cached_pooled_captions_are_embedded_again(pipelines, tiny_encoder):
    photos = write_images("photos", 3, ["all"])
    for path in photos.rglob("*.png"):
        path.with_suffix(".txt").write_text("a rose")
    cache = encode(
        photos, "cache", f"{pipelines[1]}/vae", 16, augment="none", cond="captions", text_encoder=tiny_encoder
    )
    training = Training("cache", "run", start=pipelines[1])
    assert cache.cond.shape == (3, 16) and training.data.cond.shape == (3, 12, 8)


def test_latent_diffusion_samples_match_diffusers_and_fine_tune():
    from diffusers import LDMPipeline

    directory = write_unconditional_pipeline("ldm", is_latent=True)
    pipeline, run = LDMPipeline.from_pretrained(directory), load_pipeline(directory, "cpu")
    expected = pipeline(2, torch.manual_seed(1), eta=0, num_inference_steps=4, output_type="np").images * 255
    run.precision, noise = torch.float32, torch.randn(2, 3, 8, 8, generator=torch.manual_seed(1))
    images = run.sample(noise=noise, sampler="ddim", steps=4).images.permute(0, 2, 3, 1).numpy()
    assert expected.std() > 5 and np.abs(images - expected).mean() < (
        0.3 if get_fast_dtype("cpu") == torch.float32 else 5
    )
    tuned = train(write_images("photos"), "run", start=directory, lora=2, steps=1, **OPTIONS | {"sampler": "ddim"})
    assert_same_weights(load_run("run", "cpu").model, tuned.model)


@pytest.mark.parametrize("class_name", ["StableDiffusionXLPipeline", "StableDiffusion3Pipeline", "FluxPipeline"])
def test_other_families_are_refused_from_their_index_alone(class_name):
    Path("pipeline").mkdir()
    index = {"_class_name": class_name, "text_encoder_2": ["transformers", "T5EncoderModel"]}
    Path("pipeline/model_index.json").write_text(json.dumps(index))
    with pytest.raises(SystemExit, match=f"is a {class_name}"):
        run_cli("sample pipeline --out a.png --prompt rose")


def test_inpainting_unet_is_refused_before_weights_are_read(pipelines):
    shutil.copytree(pipelines[1], "pipeline", ignore=shutil.ignore_patterns("*.safetensors"))
    edit_config("pipeline/unet/config.json", in_channels=9)
    with pytest.raises(ValueError, match="also takes an image"):
        load_pipeline("pipeline")


def test_code_that_a_pipeline_names_is_never_run(pipelines):
    directory = Path(shutil.copytree(pipelines[1], "pipeline"))
    remote = {"auto_map": {"AutoConfig": "evil.A", "AutoModel": "evil.A", "AutoTokenizer": ["evil.A", "evil.A"]}}
    edits = {"model_index.json": {"unet": ["evil", "A"]}, "text_encoder/config.json": remote}
    for name, changes in (edits | {"tokenizer/tokenizer_config.json": remote}).items():
        path = directory / name
        edit_config(path, **changes)
        path.with_name("evil.py").write_text(f"open({str(Path('executed').absolute())!r}, 'w')")
    assert load_pipeline(directory, "cpu").shape == (4, 8, 8) and not Path("executed").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "no caption.*--prompt"),
        ({"prompt": " "}, "not empty"),
        ({"prompt": "a", "lora": -1}, "lora"),
        ({"prompt": "a", "cond": "colourise"}, "Omit one"),
        ({"prompt": "a", "net_args": {"dropout": 0.5}}, "fixed"),
    ],
)
def test_invalid_training_options_are_refused(pipelines, options, message):
    with pytest.raises(ValueError, match=message):
        train(write_images("photos", 2), "run", start=pipelines[1], **options)
    assert not Path("run/model.json").exists()


def test_negative_prompt_is_refused_without_guidance(lora_run):
    with pytest.raises(ValueError, match="no effect at guidance=1"):
        lora_run.sample(negative_prompt="blurred", guidance=1)


def test_early_configurations_are_corrected(pipelines):
    shutil.copytree(pipelines[1], "old")
    edit_config("old/unet/config.json", _diffusers_version="0.2.2", sample_size=32)
    assert load_pipeline("old", "cpu").shape == (4, 64, 64) and load_stock_pipeline("old").unet.config.sample_size == 64
    edit_config(f"{write_unconditional_pipeline('ldm', is_latent=True)}/vqvae/config.json", removed="scaling_factor")
    assert load_pipeline("ldm", "cpu").codec.scale == 1


def test_long_prompts_are_truncated(lora_run):
    assert torch.equal(*lora_run.condition.encoder(["a rose in the rain", "a rose in the rain at night"]))


def test_changes_that_would_be_lost_are_refused(pipelines, lora_run):
    from peft import LoraConfig

    with pytest.raises(ValueError, match="Omit vae"):
        train(out="run", start=pipelines[1], vae="another")
    for start in (lora_run, pipelines[1]):
        with pytest.raises(ValueError, match="Choose another --out"):
            train(lora_run.metadata.origin, pipelines[1], start=start, overwrite=True)
    training = Training(out="run", start=lora_run)
    training.learn.model.unet.add_adapter(LoraConfig(r=2, target_modules=["to_q"]), "second")
    with pytest.raises(ValueError, match="lora=0"):
        training.fit()
