import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_weights, create_image_set, require_hub_model
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist
from torch import nn

from miniddpm.all import *
from miniddpm.evaluation import distances
from miniddpm.evaluation.report import Report
from miniddpm.recipes.metadata import DataSpec, RunMetadata
from miniddpm.recipes.scoring import train_classifier_extractor


@settings(max_examples=15)
@given(st.integers(20, 60), st.integers(20, 60), st.integers(2, 8), st.integers(0, 1000))
def test_distances_match_scipy(n, m, width, seed):
    generator = np.random.default_rng(seed)
    a, b = (
        generator.normal(size=(n, width)),
        generator.normal(0.3, 1, (m, width)) @ generator.normal(size=(width, width)),
    )
    tensors = torch.tensor(a), torch.tensor(b)
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    frechet = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(cov_a + cov_b - 2 * sqrtm(cov_a @ cov_b).real)

    def compute_kernel_mean(x, y):
        values = (x @ y.T / width + 1) ** 3
        return values[~np.eye(len(x), dtype=bool)].mean() if x is y else values.mean()

    def compute_coverage(x, y):
        return (cdist(x, y) <= np.sort(cdist(y, y))[:, 3]).any(1).mean()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "_BLOCK", 16)
        assert frechet_distance(*tensors) == pytest.approx(frechet, rel=1e-5)
        assert kernel_distance(*tensors) == pytest.approx(
            compute_kernel_mean(a, a) + compute_kernel_mean(b, b) - 2 * compute_kernel_mean(a, b)
        )
        assert compute_precision_recall(*tensors) == pytest.approx((compute_coverage(a, b), compute_coverage(b, a)))


@pytest.mark.parametrize("kind", ["classifier", "timm"])
def test_distances_rank_real_blurred_and_noisy_images(kind):
    from torchvision.transforms.functional import gaussian_blur

    data = open_data()
    feature_extractor = (
        train_classifier_extractor(data, 30)
        if kind == "classifier"
        else load_timm_extractor(require_hub_model("timm/resnet18.a1_in1k"))
    )
    real, other = data.take(range(400 if kind == "classifier" else 20)).chunk(2)

    def add_noise(amount):
        return (other + amount * torch.randn(other.shape)).clamp(0, 255).byte()

    reference, clean_features = feature_extractor(real), feature_extractor(other)
    for degraded in ([gaussian_blur(other, 7, sigma) for sigma in (1.0, 3.0)], [add_noise(40), add_noise(150)]):
        feature_sets = [clean_features, *map(feature_extractor, degraded)]
        for distance in (frechet_distance, kernel_distance):
            scores = [distance(x, reference) for x in feature_sets]
            assert scores == sorted(scores)


class MemorizingModel(nn.Module):
    "Returns the first training image of the requested class."

    process = Process("flow", "clean", n_classes=10)

    def __init__(self, data):
        super().__init__()
        rows = data.split()[0]
        self.images = Codec().normalise(data.take([rows[data.labels[rows] == c][0] for c in range(10)]))

    def forward(self, inputs):
        return self.images[inputs[2]]


def test_memorization_is_detected():
    data = open_data(size=10)
    run = Run(MemorizingModel(data), RunMetadata(shape=data.shape, classes=data.classes, process={}))
    report = evaluate(run, data, 400, Extractor("raw pixels", lambda x: x.flatten(1) / 255), steps=1)
    assert report.scores["novelty"] < 0.01 and report.scores["recall"] < 0.1 < 0.4 < report.real["recall"]
    assert torch.equal(*report.pairs) and report.real["agreement"] > 0.6
    assert "400 samples; features: raw pixels" in repr(report) and "do not compare them with papers" in repr(report)


def test_copy_detection_uses_training_data_when_test_set_is_given():
    data = open_data(size=10)
    run = train(None, "run", size=10, steps=1)
    run.model = MemorizingModel(data)
    test_set = ImageSet(data.take(data.split()[1]), data.labels[data.split()[1]], data.classes)
    pixels = Extractor("raw pixels", lambda x: x.flatten(1) / 255)
    assert evaluate(run, test_set, 50, pixels, steps=1, guidance=1.0).scores["novelty"] < 0.01


@pytest.mark.usefixtures("narrow_networks")
def test_evaluate_callback_reports_without_changing_weights():
    job = Training(create_image_set(), "evaluated", epochs=3)
    cb = EvaluateCB(job, every=2, extractor=Extractor("corner", lambda x: x.flatten(1)[:, :4] / 255))
    job.learn.cbs.append(cb)
    assert_same_weights(job.fit().model, train(create_image_set(), "baseline", epochs=3).model)
    assert (
        list(cb.reports) == [2, 3]
        and len(plot_loss_by_noise(job.run, create_image_set()).axes[0].lines[0].get_xdata()) == 16
    )


@pytest.mark.parametrize(
    "create_samples, verdict_pattern",
    [
        (lambda x, held_out: x + 0.02 * torch.randn_like(x), "100% of them copy a training image"),
        (lambda x, held_out: held_out, "close to real images.* not copies"),
        (
            lambda x, held_out: F.interpolate(F.avg_pool2d(x, 7), 28, mode="bicubic"),
            "far from real images.* not copies",
        ),
    ],
    ids=["copies", "real", "blurred"],
)
def test_verdict_distinguishes_copies_blurred_and_real_samples(create_samples, verdict_pattern):
    images = load_fashion_sample().take(range(1500))
    data = ImageSet(images[:1000], valid_from=900)
    metadata = RunMetadata(shape=data.shape, data=DataSpec(len(data), data.compute_digest(), False))
    run = Run(torch.nn.Linear(1, 1), metadata)
    generated = create_samples(*(run.codec.normalise(x) for x in (images[:400], images[1000:1400])))
    run.iterate_raw_chunks = lambda *args, cond: [(generated, None)]
    edges = Extractor("edges", lambda x: F.avg_pool2d((x / 64).diff(dim=3).abs(), 9).flatten(1))
    report = evaluate(run, data, 400, edges)
    assert re.search(verdict_pattern, report.verdict) and report.real["copies"] < 0.05


def test_verdict_omits_the_ratio_to_a_negative_baseline():
    scores = {"kernel": 0.06, "recall": 1}
    assert "%" not in Report("pixels", 9, scores, scores, blurred={"kernel": -1e-4}).verdict
