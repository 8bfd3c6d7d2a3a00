import shutil
from functools import partial

import pytest
import timm
import torch
from helpers import assert_same_weights, create_callback, create_raising_callback
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torchvision import transforms

from miniddpm.all import *
from miniddpm.graphs import find_unknown_code
from miniddpm.learner.events import EVENTS
from miniddpm.recipes.networks import build_net, get_denoiser_spec

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
requires_compiler = pytest.mark.skipif(
    not (shutil.which("g++") or shutil.which("clang++")), reason="needs a C++ compiler"
)


def run_edge_case_fit(mode, device="cpu"):
    "Fit with a cancelled batch, a temporary hook, a partial last batch, gradient accumulation and OneCycleLR."
    set_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 2, 1))
    x, y = torch.randn(2, 26, 2, 6, 6)
    events, retained_tensors, handles = [], [], []

    def toggle_forward_hook(learn):
        if learn.cursor.batches == 9 and learn.training:
            handles.append(model[1].register_forward_hook(lambda *args: events.append("hook")))
        if learn.cursor.batches == 12 and handles:
            handles.pop().remove()

    speed = SpeedCB(mode)
    cbs = [create_callback(event, lambda learn, event=event: events.append(event)) for event in EVENTS]
    cbs += [DeviceCB(device), speed, GradAccumCB(2), BatchSchedCB(partial(OneCycleLR, max_lr=0.01, total_steps=12))]
    cbs += [create_callback("before_batch", toggle_forward_hook), DivergenceCB(), MetricsCB()]
    cbs += [
        create_raising_callback(
            "after_backward", CancelBatchException, lambda learn: learn.cursor.batches == 4, order=-50
        )
    ]
    cbs += [
        create_callback(
            "after_backward",
            lambda learn: retained_tensors.append((learn.preds, learn.loss, model[0].weight.grad)),
            order=-60,
        )
    ]
    dl = TensorLoader(x, y, batch_size=4, shuffle=True)
    Learner(model, DataLoaders(dl, dl), cbs=cbs, opt_func=partial(torch.optim.AdamW, fused=True)).fit(3)
    return model, events, retained_tensors, speed.fast


@pytest.mark.parametrize(
    "mode, device",
    [
        ("channels_last", "cpu"),
        pytest.param("compile", "cpu", marks=requires_compiler),
        *(pytest.param(mode, "cuda", marks=requires_cuda) for mode in ("channels_last", "compile")),
    ],
)
def test_fast_modes_match_plain_mode(mode, device):
    plain_model, plain_events, plain_tensors, _ = run_edge_case_fit("plain", device)
    model, events, retained_tensors, fast = run_edge_case_fit(mode, device)
    assert events == plain_events and events.count("hook") == 3
    tolerance = 1e-5 if device == "cpu" else 3e-3  # GPU convolutions round to TF32
    assert_same_weights(model, plain_model, tolerance)
    torch.testing.assert_close(retained_tensors, plain_tensors, atol=tolerance, rtol=tolerance)
    assert fast.mode == mode and retained_tensors[0][2].is_contiguous(memory_format=torch.channels_last)
    assert model[0].weight.is_contiguous()
    assert fast.compiled_calls == (0 if mode == "channels_last" else 21 - 3 - 3)  # minus partial and hooked batches


def test_missing_compiler_warns_once_and_falls_back(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        model, _, _, fast = run_edge_case_fit("compile")
    assert fast.mode == "channels_last" and capsys.readouterr().out.count("failed; falling back to") == 1
    assert_same_weights(model, run_edge_case_fit("channels_last")[0])


def test_model_incompatible_with_channels_last_falls_back_to_plain(capsys):
    class FlatteningSequential(nn.Sequential):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    models = []
    for cbs in ([], [SpeedCB()]):
        set_seed(0)
        models.append(FlatteningSequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout()))
        Learner(models[-1], DataLoaders([(torch.randn(4, 2, 4, 4), torch.randn(4, 16))] * 3), cbs=cbs).fit()
    assert_same_weights(*models)
    assert capsys.readouterr().out.count("falling back to 'plain'") == 1


def test_narrow_group_norms_match_plain_weights_and_call_hooks():
    models, calls = [], []
    for cbs in ([], [SpeedCB()]):
        set_seed(0)
        models.append(DDPMUNet(n_classes=0))
        models[-1].downs[0][0].norm1.register_forward_hook(lambda *args: calls.append(len(models)))
        dls = DataLoaders(TensorLoader(torch.randn(8, 1, 8, 8), batch_size=4))
        Learner(models[-1], dls, lr=0.01, cbs=[NoiseCB(), *cbs]).fit()
    assert calls == [1, 1, 2, 2]
    assert_same_weights(*models, 1e-4)


def test_channels_last_supports_view_in_loss_and_reused_fused_optimizer():
    models = []
    for cbs in ([], [SpeedCB()]):
        set_seed(0)
        models.append(nn.Conv2d(3, 4, 3))
        dls = DataLoaders([(torch.randn(2, 3, 5, 5), torch.randn(72))] * 3)
        learn = Learner(models[-1], dls, lambda preds, y: (preds.view(-1) - y).square().mean(), opt_func=None)
        learn.opt = torch.optim.AdamW(learn.model.parameters(), fused=True)
        for fit_cbs in ([], cbs, []):
            learn.fit(cbs=fit_cbs)
    assert_same_weights(*models, 1e-5)


def test_find_unknown_code_accepts_only_allowlisted_libraries(
    monkeypatch, tiny_encoder
):  # transformers patches nn.Module
    class Custom(nn.Linear):
        pass

    for name in NETS:
        model = build_net(get_denoiser_spec(name, (1, 8, 8), 2, 3))
        model.process = PRESETS["quick"].process
        assert find_unknown_code(model, weighted_mse, PRESETS["quick"].sampler, SAMPLERS) is None
    assert find_unknown_code(timm.create_model("resnet10t"), nn.CrossEntropyLoss()) is None
    assert "Custom" in find_unknown_code(nn.Sequential(nn.utils.parametrizations.weight_norm(Custom(1, 1))))
    assert "RandomHorizontalFlip" in find_unknown_code(nn.Sequential(transforms.RandomHorizontalFlip()))
    assert "lambda" in find_unknown_code(partial(weighted_mse, weights=lambda: 1))
    assert "lambda" in find_unknown_code(Sampler(lambda hop: hop.x0))
    monkeypatch.setattr(GeneralRelu, "forward", lambda self, x: x)
    assert "lambda" in find_unknown_code(GeneralRelu())
