"""A hand-built Learner, or a network with a process, becomes an ordinary run."""

from pathlib import Path

import pytest
import torch
from helpers import TINY_OPTIONS, assert_same_weights, create_image_set
from torch import nn

from miniddpm.all import *
from miniddpm.cli import main
from miniddpm.recipes.networks import build_net, get_denoiser_spec, infer_spec

FLOW = Process("flow", "flow")


def create_unet(**args):
    return QuickUNet(widths=[8], blocks=[1], n_cond=8, **args)


def fit_learner(data, model=None, transform=None, cbs=(), process=FLOW):
    dls = data.dls(16, transform or Codec().normalise, device="cpu")
    learn = Learner(model or create_unet(n_classes=len(data.classes)), dls, cbs=[NoiseCB(process), MetricsCB(), *cbs])
    learn.fit(2)
    return learn


def test_saved_run_samples_like_the_learners_ema():
    learn = fit_learner(data := create_image_set(), cbs=[EMACB(0.5), SaveModelCallback("run/checkpoints")])
    weights, rng_state = {key: x.clone() for key, x in learn.model.state_dict().items()}, torch.get_rng_state()
    save_run(learn, "run", data, sampler=Sampler("heun", 3, clamp=False))
    assert_same_weights(learn.model, weights)
    assert torch.equal(torch.get_rng_state(), rng_state) and list(Path("run/checkpoints").glob("*.pt"))
    run = load_run("run", "cpu")
    run.precision = "float32"
    expected = generate(best_model(learn), (2, 1, 8, 8), Sampler("heun", 3), labels=1, seed=5)
    assert (run.sample(2, "dog", seed=5).images.int() - Codec().decode(expected)).abs().max() <= 1
    losses = [row["loss"] for row in learn.metrics.history if row["train"] != "train"]
    assert [row["valid_loss"] for row in run.metrics] == pytest.approx(losses)


def test_every_command_takes_a_saved_run(monkeypatch):
    data = open_data(size=4, labels=False)
    model = build_net(get_denoiser_spec("diffusers", (1, 4, 4), 0, 0, block_out_channels=[8] * 3))
    save_run(model, "run", data, sampler=Sampler(steps=1))
    extractor = Extractor("pixels", lambda x: x.flatten(1).float())
    monkeypatch.setattr("miniddpm.recipes.scoring._select_extractor", lambda *_: extractor)
    main("sample run --out grid.png --n 2".split())
    main("evaluate run --n 8".split())
    main("share run --out public".split())
    main("export public --out pipeline".split())
    assert_same_weights(load_pipeline("pipeline", "cpu").model, model)
    assert_same_weights(Training(out="tuned", start="run", steps=1).learn.model.cpu(), model)
    with pytest.raises(ValueError, match="not written by `train`"):
        train(out="run", resume=True)


@pytest.mark.parametrize(
    "create_model, name",
    [
        (lambda: QuickUNet(1, 2, (8, 16), lean=True), "quick"),
        (lambda: DiT(n_classes=2, width=32, depth=1), "dit"),
        (lambda: DDPMUNet(1, 2, [[1, 8, 3]]), "ddpm"),
        (lambda: CondUNetModel(2, 1, 1, (8, 16)), "emb"),
    ],
)
def test_built_in_network_is_rebuilt_from_its_arguments(create_model, name):
    model = create_model().eval()
    for p in model.parameters():
        nn.init.normal_(p, std=0.1)
    model.process = Process("cosine", "v")
    save_run(model, "run", create_image_set())
    run, inputs = load_run("run", "cpu"), (torch.randn(2, 1, 8, 8), torch.rand(2), torch.arange(2))
    assert run.metadata.net.name == name and run.classes == ["cat", "dog"]
    torch.testing.assert_close(run.model(inputs), model(inputs))


class Unconditional(nn.Module):
    n_classes = 0

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1)

    def forward(self, inputs):
        return self.conv(inputs[0])


def test_custom_network_opens_with_its_class():
    assert infer_spec(type("Subclass", (QuickUNet,), {})()).is_custom
    learn = fit_learner(create_image_set(), Unconditional())
    assert save_run(learn, "run", create_image_set()).classes == []
    with pytest.raises(ValueError, match="your own Unconditional"):
        load_run("run")
    assert_same_weights(load_run("run", "cpu", Unconditional()).model, learn.model)


def test_numeric_condition_reaches_the_network_unscaled():
    data = ImageSet(create_image_set().items, cond=torch.linspace(3, 9, 40))
    save_run(fit_learner(data, create_unet(cond_size=1)), "run", data)
    condition = load_run("run").condition
    assert condition.encode(condition.parse_inputs([4.5]).read([0])).tolist() == [[4.5]]


def test_network_of_a_run_keeps_its_codec_and_condition():
    source = train(data := create_image_set(), "source", cond="upscale:2", standardise=True, steps=1, **TINY_OPTIONS)
    save_run(source.model, "run", data, sampler=source.sampler)
    cond = data.items[:2, :, :4, :4]
    assert torch.equal(load_run("run").sample(cond=cond, seed=0).images, source.sample(cond=cond, seed=0).images)


def test_data_that_does_not_fit_is_rejected_before_writing():
    learn = fit_learner(create_image_set(), transform=lambda x: x / 255, process=Process("flow", "flow", n_classes=2))
    three_classes = ImageSet(create_image_set().items, torch.arange(40) % 3)
    for data, message in [
        (create_image_set(shape=(1, 4, 4)), "shape"),
        (create_image_set(), "Pass the codec"),
        (three_classes, "2 classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_run(learn, "run", data)
    with pytest.raises(ValueError, match="QuickUNet cannot take"):
        save_run(learn.model, "run", create_image_set(shape=(3, 8, 8)))
    with pytest.raises(ValueError, match="network with a process"):
        save_run(create_unet(), "run", create_image_set())
    assert not Path("run").exists()
    assert save_run(learn, "run", create_image_set(), Codec(0, 1 / 255)).model.process.data_range == (0, 1)


def test_only_an_earlier_saved_run_is_replaced():
    learn = fit_learner(create_image_set())
    save_run(learn, "run", create_image_set())
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_run(learn, "run", create_image_set())
    learn.fit(3)
    assert save_run(learn, "run", create_image_set(), overwrite=True).metrics[-1]["epoch"] == 2
    assert_same_weights(load_run("run", "cpu").model, learn.model)
    train(create_image_set(), "trained", steps=1, **TINY_OPTIONS)
    with pytest.raises(FileExistsError, match="run from `train`"):
        save_run(learn, "trained", create_image_set(), overwrite=True)


def test_sampler_is_stored_by_name_and_must_fit_the_model(monkeypatch):
    learn, data = fit_learner(create_image_set()), create_image_set()
    monkeypatch.setitem(SAMPLERS, "mine", lambda hop: hop.x0)
    for sampler, message in [(Sampler(autoguidance=2), "guide model"), (Sampler(lambda hop: hop.x), "SAMPLERS")]:
        with pytest.raises(ValueError, match=message):
            save_run(learn, "run", data, sampler=sampler)
    save_run(learn, "run", data, sampler=Sampler(SAMPLERS["mine"], 2))
    assert load_run("run").sampler == Sampler("mine", 2)
