import json
import pickle
import shutil
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from forked_python import fork_python
from helpers import assert_same_weights, create_callback, require_hub_model, write_images
from PIL import Image

from miniddpm.all import *
from miniddpm.cli import main


class CountingVAE(VAE):
    encoded_count = 0

    def encode(self, photos):
        self.encoded_count += len(photos)
        return super().encode(photos)


def test_only_new_or_changed_images_are_encoded(tiny_vae):
    def update_cache(size=16, **settings):
        vae = CountingVAE(tiny_vae, **settings)
        cache = encode("photos", "cache", vae, size, augment="none")
        fresh = encode("photos", "fresh", VAE(tiny_vae, **settings), size)
        np.testing.assert_allclose(cache.items, fresh.items, atol=0.02)
        assert cache.labels.tolist() == fresh.labels.tolist() and len(list(Path("cache").glob("[!.]*"))) == 5
        shutil.rmtree("fresh")
        return vae.encoded_count, len(cache)

    write_images("photos")
    assert update_cache() == (12, 12)
    assert update_cache() == (0, 12)
    Image.new("RGB", (20, 20), "red").save("photos/roses/004.png")
    assert update_cache() == (1, 12)
    Path("photos/roses/002.png").rename("photos/tulips/moved.png")
    Path("photos/roses/000.png").unlink()
    assert update_cache() == (0, 11)
    Image.new("RGB", (20, 20), "blue").save("photos/roses/new.png")
    assert update_cache() == (1, 12)
    assert update_cache(size=8) == (12, 12)
    assert update_cache(size=8, input_range=(0, 1)) == (12, 12)
    assert encode("photos", "cache").metadata.size == 8


KILLED_ENCODING_SCRIPT = """
import os, sys
from miniddpm.all import *
class KilledVAE(VAE):
    remaining_batches = 2
    def batch_size(self, side):
        return 8
    def encode(self, photos):
        self.remaining_batches -= 1
        return super().encode(photos) if self.remaining_batches >= 0 else os.kill(os.getpid(), 9)
encode("photos", "cache", KilledVAE(sys.argv[1]), 16)
"""


def test_killed_encoding_is_unreadable_and_resumes_to_identical_cache(tiny_vae, monkeypatch):
    write_images("photos", 30)
    with fork_python("-c", KILLED_ENCODING_SCRIPT, tiny_vae) as process:
        process.join(200)
        assert process.exitcode == -9
    with pytest.raises(FileNotFoundError, match="not a finished cache"):
        open_data("cache")
    monkeypatch.setattr(VAE, "batch_size", lambda self, side: 8)
    vae = CountingVAE(tiny_vae)
    encode("photos", "cache", vae, 16)
    encode("photos", "uninterrupted", tiny_vae, 16)
    assert vae.encoded_count == 14 + 3 * 30  # 14 remaining images, plus 3 augmentations of all 30
    contents = [
        {path.name: path.read_bytes().replace(name.encode(), b"") for path in Path(name).glob("*.*")}
        for name in ("cache", "uninterrupted")
    ]
    assert contents[0] == contents[1]


def test_cache_is_picklable_dataset_and_reports_corruption(tiny_vae):
    cache = encode(write_images("photos"), "cache", tiny_vae, 16)
    latent, label = pickle.loads(pickle.dumps(cache))[11]
    assert latent.shape == (4, 8, 8) and label == 1 and cache.get_names()[0] == "roses/000.png"
    assert isinstance(cache.items, np.memmap) and len(pickle.dumps(cache)) < cache.items.nbytes / 3
    shutil.copytree("cache", "truncated")
    Path("truncated", cache.metadata.items).write_bytes(Path("cache", cache.metadata.items).read_bytes()[:-10])
    with pytest.raises(ValueError, match="is truncated"):
        LatentCache("truncated")
    Path("truncated/cache.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="newer format"):
        LatentCache("truncated")


def test_input_range_scale_and_shift_default_to_vae_config(tiny_vae):
    photos = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    for vae, x, shift, scale in (
        (VAE(tiny_vae), photos / 127.5 - 1, 0.1, 2.0),
        (VAE(tiny_vae, input_range=(0, 1), scale=0.2, shift=0.0), photos / 255, 0.0, 0.2),
    ):
        mean = vae.model.encode(x.to(vae.device)).latent_dist.mean
        codec = Codec.for_data(ImageSet(mean.cpu(), vae=vae.to_dict()))
        expected = (mean.cpu() - shift) * scale
        assert (codec.encode(photos) - expected).norm() < 0.05 * expected.norm()
        range_min = vae.input_range[0]
        decoded = ((vae.model.decode(mean).sample.cpu() - range_min) / (1 - range_min) * 255).clamp(0, 255)
        assert (codec.decode(expected) - decoded).abs().mean() < 3 and codec.data_range is None


def test_real_latents_are_within_2_percent_of_the_reference(shared):
    reference = np.load(shared / "data/flower_latents.npz")
    indices = np.array([0, 2000])
    photos = np.stack([load_image(shared / "data/photos" / name, 256) for name in reference["files"][indices]])
    actual = VAE(require_hub_model("stabilityai/sd-vae-ft-ema")).encode(torch.from_numpy(photos))
    expected = torch.from_numpy(reference["latents"][indices]).float()
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.usefixtures("narrow_networks")
def test_cli_encodes_trains_and_samples_end_to_end(tiny_vae):
    write_images("photos", 40)
    main(f"encode photos --out cache --vae {tiny_vae} --size 16".split())
    main("train cache --out classifier --preset classifier --steps 3".split())
    main(f"train photos --out a --vae {tiny_vae} --size 16 --steps 2 --loss perceptual --classifier classifier".split())
    main("train cache --out b --steps 2 --loss self-perceptual".split())
    main("train cache --out c --steps 2 --loss self-perceptual --classifier b --target v".split())
    main("train cache --out d --steps 2 --loss perceptual --classifier classifier --no-labels".split())
    shutil.rmtree("photos")
    main("sample a --out a.npz --n 3".split())
    assert np.load("a.npz")["images"].shape == (3, 3, 16, 16)
    pixel_extractor = Extractor("pixels", lambda x: x.flatten(1)[:, :5] / 255)
    assert {evaluate(run, extractor=pixel_extractor).n for run in "ab"} == {len(LatentCache("cache").split()[0]) // 2}
    with pytest.raises(SystemExit, match="another VAE"):
        main("train --out e --loss perceptual --classifier classifier".split())


def test_missing_or_mismatched_vae_raises_before_training_and_path_can_be_overridden(tiny_vae):
    shutil.copytree(tiny_vae, "vae")
    encode(write_images("photos"), "cache", "vae", 16)
    shutil.move("vae", "moved")
    with pytest.raises(OSError, match="Cannot load"):
        Training("cache", "run")
    with pytest.raises(ValueError, match="4 channels"):
        Training(torch.randn(8, 16, 4, 4), "run", vae="moved")
    with pytest.raises(ValueError, match="holds the source images"):
        encode("photos", "photos", "moved")
    assert train("cache", "run", vae="moved", steps=1).sample(1).images.shape == (1, 3, 16, 16)


def test_user_memmap_trains_directly():
    np.save("latents.npy", 7 * np.random.default_rng(0).normal(size=(30, 4, 8, 8)))
    run = train(np.load("latents.npy", mmap_mode="r"), "run", steps=2)
    assert run.codec.scale == pytest.approx([1 / 7] * 4, rel=0.05) and run.model.process.data_range is None
    assert run.sample(2).images.dtype == torch.float32


def test_timm_architecture_works_as_classifier():
    data = ImageSet(torch.randn(30, 4, 16, 16), torch.arange(30) % 2)
    train_classifier(data, "classifier", net="resnet10t", steps=2)
    assert PerceptualLossCB(load_run("classifier").model).layers == ["layer3"]


def create_small_classifier():
    return ResClassifier(4, 2, widths=(8, 8, 8, 8), blocks=(1, 1, 1))


def test_perceptual_loss_compares_x0_latents():
    classifier, x0, t = create_small_classifier().eval(), torch.randn(3, 4, 8, 8), torch.tensor([0.1, 0.5, 0.999])
    batch = Process().noisify(x0, t=t)
    preds = batch[1] + 0.1 * torch.randn_like(x0)
    learn = SimpleNamespace(model=None, batch=batch, preds=preds, loss=0)
    PerceptualLossCB(classifier, "stages.1", weight=2.0).after_loss(learn)
    alpha_bar = abar(t)[:, None, None, None]
    predicted = (batch[0][0] - (1 - alpha_bar).sqrt() * preds) / alpha_bar.sqrt()
    predicted_features, target_features = (classifier.stages[:2](classifier.stem(x)) for x in (predicted, x0))
    assert learn.loss.item() == pytest.approx(
        2 * (alpha_bar * (predicted_features - target_features) ** 2).mean().item(), rel=1e-2
    )
    assert learn.loss < 1  # the error at t = 0.999 is amplified 600 times, but does not dominate the loss


@pytest.mark.parametrize("target, self_perceptual", list(product(TARGETS, [False, True])))
def test_perceptual_losses_train_with_every_target_in_mixed_precision(target, self_perceptual):
    def fit_with_loss_weight(weight):
        set_seed(0)
        classifier = create_small_classifier()
        cb = (
            SelfPerceptualLossCB(weight=weight, refresh=2)
            if self_perceptual
            else PerceptualLossCB(classifier, weight=weight)
        )
        divergence_cb, losses = DivergenceCB(), []
        cbs = [NoiseCB(Process("cosine", target)), MixedPrecision(dtype=torch.bfloat16), cb, divergence_cb]
        cbs += [create_callback("after_loss", lambda learn: losses.append(learn.loss.item()))]
        dls = DataLoaders(TensorLoader(torch.randn(32, 4, 8, 8), batch_size=8))
        learn = Learner(QuickUNet(4, widths=(8, 8)), dls, lr=0.01, cbs=cbs)
        learn.fit()
        assert (
            divergence_cb.skipped == 0
            and max(losses) < 20
            and not any(p.grad is not None for p in cb.feature_extractor.parameters())
        )
        if not self_perceptual:
            assert_same_weights(cb.feature_extractor, classifier)
        return learn.model.out.weight

    assert not torch.equal(fit_with_loss_weight(0.0), fit_with_loss_weight(0.5))
