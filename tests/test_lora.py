"""LoRA on the built-in networks, and adapters that users add themselves."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import TINY_OPTIONS, assert_same_weights, create_callback, create_image_set, create_sigint_callback
from safetensors.torch import load_file
from tiny_pipelines import write_unconditional_pipeline
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from miniddpm.all import *
from miniddpm.learner.weights import get_model_state
from miniddpm.recipes.lora import merge_lora

OPTIONS = {"batch_size": 8, "precision": "float32", "quiet": True}
NET_ARGS = {
    "quick": {"widths": [32, 32], "n_cond": 8, "attention": True},
    "dit": {"width": 32, "depth": 1, "n_cond": 8},
    "emb": {"nfs": [8, 16], "num_layers": 1},
    "ddpm": {},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(create_image_set(), tmp_path_factory.mktemp("base"), steps=3, **TINY_OPTIONS)


def predict(model, label=1):
    x = torch.randn(2, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    return model.eval()((x, torch.tensor([0.3, 0.8]), torch.tensor([label] * 2))).detach()


@pytest.mark.parametrize("net", NET_ARGS)
def test_adapter_starts_at_its_base_trains_and_merges(net):
    base = train(create_image_set(), "base", net=net, net_args=NET_ARGS[net], steps=2, **OPTIONS)
    training = Training(create_image_set(), "run", start="base", lora=2, steps=2, lr=0.01, **OPTIONS)
    torch.testing.assert_close(predict(training.learn.model), predict(base.model))
    run = training.fit()
    assert not torch.allclose(predict(run.model), predict(base.model))
    assert_same_weights(load_run("run", "cpu").model, run.model)
    torch.testing.assert_close(predict(merge_lora(run).model), predict(run.model), atol=1e-4, rtol=1e-4)
    parameter_names = load_file("run/model.safetensors").keys() - dict(run.model.named_buffers()).keys()
    assert all(".lora_" in name for name in parameter_names)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_new_classes_and_ema_resume_exactly(base, has_checkpoint):
    data = ImageSet(create_image_set().items, torch.arange(40) % 3, ["dog", "hen", "cat"])
    options = OPTIONS | {"start": base, "lora": 2, "steps": 4, "ema": 0.5, "augment": "mirror"}
    expected = train(data, "expected", **options)
    with pytest.raises(KeyboardInterrupt):
        train(data, "run", cbs=create_sigint_callback(1), **options)
    checkpoint = torch.load(max(Path("run/checkpoints").glob("*.pt")))
    assert checkpoint["callbacks"]["EMACB"]["model"].keys() == get_model_state(expected.model).keys()
    if not has_checkpoint:
        shutil.rmtree("run/checkpoints")
    train(data, "run", resume=True)
    assert "label.weight" in expected.metadata.lora.extra_parameter_names
    assert_same_weights(load_run("run", "cpu").model, expected.model)


def test_half_precision_base_gives_the_same_weights(base, monkeypatch):
    options, dtypes = OPTIONS | {"start": base, "lora": 2, "steps": 3, "precision": "bfloat16"}, set()
    monkeypatch.setattr("miniddpm.recipes.lora.get_fast_dtype", lambda device: torch.float32)
    expected = train(create_image_set(), "full", **options)
    monkeypatch.setattr("miniddpm.recipes.lora.get_fast_dtype", lambda device: torch.bfloat16)
    record = create_callback("after_step", lambda learn: dtypes.add(learn.model.out.base_layer.weight.dtype))
    run = train(create_image_set(), "half", cbs=record, **options)
    assert dtypes == {torch.bfloat16}
    assert_same_weights(run.model, expected.model)


def test_base_that_could_not_be_opened_again_is_refused(base):
    edited = load_run(base.directory, "cpu")
    edited.model.out.weight.data[0, 0, 0, 1] += 1
    with pytest.raises(ValueError, match="was edited"):
        train(create_image_set(), "run", start=edited, lora=2)
    shutil.copytree(base.directory, "unfinished", ignore=shutil.ignore_patterns("model.safetensors"))
    with pytest.raises(ValueError, match="finished base"):
        train(create_image_set(), "run", start="unfinished", lora=2)
    with pytest.raises(ValueError, match="--from"):
        train(create_image_set(), "run", lora=2)
    assert not Path("run/model.json").exists()


def test_base_stays_frozen_or_is_stored(base):
    unfreeze = create_callback("before_epoch", lambda learn: learn.model.requires_grad_(True))
    with pytest.raises(ValueError, match="must stay frozen"):
        train(create_image_set(), "refused", start=base, lora=2, steps=2, cbs=unfreeze, **OPTIONS)
    model = train(create_image_set(), "run", start=base, lora=2, steps=1, **OPTIONS).model
    model.out.base_layer.weight.requires_grad_(True).data += 1
    save_run(model, "saved", create_image_set())
    share("saved", "shared")
    assert_same_weights(load_run("shared", "cpu", base=base.directory).model, model)


@pytest.mark.parametrize("change, message", [({"rank": 10**9}, "corrupt"), ({"base": "run"}, "LoRA run itself")])
def test_untrusted_adapter_description_is_refused(base, change, message):
    train(create_image_set(), "trained", start=base, lora=2, steps=1, **OPTIONS)
    share("trained", "run")
    content = json.loads(Path("run/model.json").read_text())
    Path("run/model.json").write_text(json.dumps(content | {"lora": content["lora"] | change}))
    with pytest.raises(ValueError, match=message):
        load_run("run")


def test_adapter_is_distilled_into_a_plain_network(base):
    teacher = train(create_image_set(), "run", start=base, lora=2, steps=1, **OPTIONS)
    student = distill(teacher, "fast", 2, create_image_set(), steps=1, quiet=True)
    assert student.metadata.lora is None
    assert_same_weights(load_run("fast", "cpu").model, student.model)
    assert_same_weights(load_run("run", "cpu").model, teacher.model)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, padding=1)

    def forward(self, inputs):
        return self.conv(inputs[0])


def test_adapter_on_a_custom_network_resumes_and_loads():
    base = train(create_image_set(), "base", net=Net(), steps=1, **OPTIONS)
    expected = train(create_image_set(), "expected", start=base, lora=1, steps=3, **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        train(create_image_set(), "run", start=base, lora=1, steps=3, cbs=create_sigint_callback(1), **OPTIONS)
    train(create_image_set(), "run", net=Net(), resume=True)
    assert_same_weights(load_run("run", "cpu", Net()).model, expected.model)
    assert (
        train(create_image_set(), "longer", start=expected, steps=1, **OPTIONS).metadata.lora == expected.metadata.lora
    )


class LowRankUpdate(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(1, weight.shape[1])), nn.Parameter(torch.zeros(len(weight), 1))

    def forward(self, weight):
        return weight + self.up @ self.down


def add_parametrizations(model):
    for layer in [layer for layer in model.requires_grad_(False).modules() if isinstance(layer, nn.Linear)]:
        register_parametrization(layer, "weight", LowRankUpdate(layer.weight))


def add_peft_layers(model):
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(r=2, lora_alpha=6, target_modules=["conv1"]), model.unet)


@pytest.mark.parametrize("event", ["setup_fit", "before_fit"])
def test_callback_that_adds_adapters_is_refused_before_training(base, event):
    shutil.copytree(base.directory, "run")
    cb = create_callback(event, lambda learn: add_parametrizations(learn.model))
    for out, overwrite in (("new", False), ("run", True)):
        with pytest.raises(ValueError, match="A callback changed the network's weights"):
            train(create_image_set(), out, start=base, steps=1, cbs=cb, overwrite=overwrite, **OPTIONS)
    assert not list(Path("new").rglob("*.pt"))
    assert_same_weights(load_run("run", "cpu").model, base.model)


@pytest.mark.parametrize("add_adapters", [add_parametrizations, add_peft_layers, None])
def test_adapters_are_saved_and_exported_whole(add_adapters):
    from diffusers import DDPMPipeline

    pipeline, options = write_unconditional_pipeline("pipeline"), OPTIONS | {"steps": 2, "lr": 0.05}
    training = Training(create_image_set(), "run", start=pipeline, lora=0 if add_adapters else 2, **options)
    fresh = load_pipeline(pipeline, "cpu").model
    x = torch.randn(2, 3, 8, 8)
    initial = fresh((x, torch.tensor([0.5, 0.5])))
    for model in (training.learn.model, fresh) if add_adapters else ():
        add_adapters(model)
    expected = training.fit().model((x, torch.tensor([0.5, 0.5])))
    assert export(load_run("run", "cpu", fresh if add_adapters else None), "exported")
    torch.testing.assert_close(
        DDPMPipeline.from_pretrained("exported").unet(x, 500).sample, expected, atol=1e-4, rtol=1e-4
    )
    assert not torch.allclose(initial, expected, atol=1e-3)
