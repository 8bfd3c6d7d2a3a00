"""`lr_find`, `summary`, `capture_preds` and activation statistics."""

from copy import deepcopy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_weights, create_callback, create_dls, create_mlp
from torch import nn
from torch.utils.data import TensorDataset

from miniddpm.all import *
from miniddpm.randomness import get_global_rng_state


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("tool", ["lr_find", "summary", "show_image_batch", "capture_preds"])
def test_tool_preserves_learner_state(tool):
    data = TensorDataset(torch.randn(20, 1, 4, 4), torch.randint(3, (20,)))
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 3))
    generator, epochs = torch.Generator(), []
    cbs = [MetricsCB(), ProgressCB(), EMACB(), SaveModelCallback(), create_callback("after_epoch", epochs.append)]
    dls = DataLoaders(*get_dls(data, data, 8, generator=generator))
    learn = Learner(model, dls, F.cross_entropy, cbs=cbs, opt_func=torch.optim.Adam)
    learn.fit()

    def snapshot_tensors():
        states = [x.state_dict() for x in (model, best_model(learn))]
        return deepcopy([*states, learn.opt.state_dict()["state"], torch.get_rng_state(), generator.get_state()])

    def snapshot_metadata():
        files = sorted(Path("models").iterdir())
        return deepcopy(
            [
                files,
                learn.metrics.history,
                learn.metrics.get_values_by_epoch("loss"),
                len(epochs),
                len(learn.cbs),
                get_global_rng_state()["numpy"],
                model.training,
            ]
        )

    before = snapshot_tensors(), snapshot_metadata()
    getattr(learn, tool)()
    assert_same_weights(snapshot_tensors(), before[0])
    assert snapshot_metadata() == before[1]


def test_lr_find_stays_below_divergent_learning_rate():
    x = 4 * torch.randn(256, 1)
    learn = Learner(nn.Linear(1, 1, bias=False), DataLoaders([(x, 3 * x)]))
    limit = 1 / x.square().mean()  # gradient descent on a quadratic diverges above 2 / curvature
    assert limit / 100 < learn.lr_find() < limit


def test_capture_preds_concatenates_nested_inputs():
    images = list(torch.randn(10, 1, 4, 4))
    learn = Learner(QuickUNet(), DataLoaders(*get_dls(images, images, 2, collate_fn=collate_ddpm)))
    preds, targets, (xt, t) = learn.capture_preds(inps=True)
    assert preds.shape == targets.shape == xt.shape == (10, 1, 4, 4) and t.shape == (10,)


def test_test_time_dropout_varies():
    learn = Learner(create_mlp(nn.Dropout()), create_dls())
    keep_dropout = create_callback("before_epoch", lambda learn: learn.model[1].train())
    assert not torch.equal(*(learn.capture_preds(cbs=keep_dropout)[0] for _ in range(2)))


def test_activation_stats_match_layer_outputs():
    model, stats = create_mlp(), ActivationStats(lambda layer: isinstance(layer, nn.Tanh))
    dls = create_dls()
    Learner(model, dls, lr=0.0, cbs=stats).fit()
    means, deviations, histograms = stats.hooks[0].stats
    expected = model[:2](dls.train[2][0])
    assert len(means) == 3 and histograms[2].sum() == expected.numel()
    torch.testing.assert_close((means[2], deviations[2]), (expected.mean(), expected.std()))
