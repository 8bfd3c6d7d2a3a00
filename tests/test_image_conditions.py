"""Image conditioning: super-resolution, colourisation and paired translation, in pixel and latent space."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    TINY_OPTIONS,
    assert_same_weights,
    create_callback,
    create_image_set,
    create_sigint_callback,
    write_images,
)
from PIL import Image, ImageOps

from miniddpm.all import *
from miniddpm.cli import main
from miniddpm.data.image_io import load_image, read_image_shape

pytestmark = pytest.mark.usefixtures("narrow_networks")
PIXEL_EXTRACTOR = Extractor("pixels", lambda x: x.flatten(1) / 255)


def write_pairs(count=12, is_flat=False):
    "Write `count` images to photos/ and their inverted copies to pairs/, with a different file extension."
    for path in write_images("photos", count).glob("*/*.png"):
        pair = Path("pairs", "" if is_flat else path.parent.name, path.stem + ".BMP")
        pair.parent.mkdir(parents=True, exist_ok=True)
        ImageOps.invert(Image.open(path)).save(pair)


def write_random_image(path, width, height):
    Path(path).parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(width).integers(60, 200, (height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def collect_clean_batches(data, **options):
    batches = []
    recorder = create_callback("before_batch", lambda learn: learn.training and batches.append(learn.batch), order=4)
    train(data, "run", steps=3, augment="all", cbs=recorder, **TINY_OPTIONS, **options)
    assert len(batches) == 3
    return batches


@pytest.mark.parametrize("is_flat", [False, True])
def test_pairs_share_augmentations(is_flat):
    write_pairs(is_flat=is_flat)
    for x, _, cond in collect_clean_batches("photos", cond="pairs", size=8):
        torch.testing.assert_close(cond, -x, atol=0.02, rtol=0)


def test_latent_pairs_share_augmentations(tiny_vae):
    shutil.copytree(write_images("photos"), "pairs")
    for x, _, cond in collect_clean_batches("photos", cond="pairs", size=16, vae=tiny_vae):
        torch.testing.assert_close(cond, x)


def test_low_resolution_condition_is_computed_from_augmented_image():
    for x, _, cond in collect_clean_batches(create_image_set(), cond="upscale:2"):
        torch.testing.assert_close(cond, F.interpolate(F.avg_pool2d(x, 2), scale_factor=2, mode="bicubic"))


@pytest.mark.parametrize("kind", ["upscale:2", "colourise", "pairs"])
@pytest.mark.parametrize("latent", [False, True])
def test_sampling_conditioning_matches_training(kind, latent, tiny_vae):
    write_pairs()
    job = Training("photos", "run", cond=kind, size=16, vae=tiny_vae if latent else None, **TINY_OPTIONS)
    name = job.data.get_names()[0]
    image = Image.fromarray(load_image(f"photos/{name}", 16).transpose(1, 2, 0))
    cond_image = {"upscale:2": image.reduce(2), "colourise": image.convert("L"), "pairs": ImageOps.invert(image)}[kind]
    condition = job.run.condition
    sampling_cond, training_cond = (
        condition.encode(condition.parse_inputs(cond_image).read([0])),
        condition.get_network_inputs(job.data, [0]),
    )
    assert (sampling_cond - training_cond).std() < 0.06 * training_cond.std()


@pytest.mark.parametrize("kind, factor", [("upscale:4", 4), ("colorize", 1), ("pairs", 1)])
@pytest.mark.parametrize("latent, net", [(False, "quick"), (True, "quick"), (False, "dit")])
@pytest.mark.usefixtures("narrow_networks")
def test_directory_gives_one_output_per_image_at_native_size_in_natural_order(kind, factor, latent, net, tiny_vae):
    write_pairs()
    options = ["--cond", kind, "--size", "16", "--steps", "2", "--net", net] + ["--vae", tiny_vae] * latent
    main(["train", "photos", "--out", "run", *options])
    inputs = {
        name: write_random_image(f"in/{name}.png", *size)
        for name, size in (("p2", (5, 7)), ("p10", (9, 4)), ("P11", (9, 4)))
    }
    main("sample run --cond in --out out --steps 2".split())
    assert sorted(path.name for path in Path("out").iterdir()) == ["00000_p2.png", "00001_p10.png", "00002_P11.png"]
    for path, pixels in zip(sorted(Path("out").iterdir()), inputs.values()):
        generated = Image.open(path)
        assert generated.size == (factor * pixels.shape[1], factor * pixels.shape[0])
        if kind == "upscale:4":
            assert np.abs(np.asarray(generated.reduce(4), float) - pixels).max() <= 2
        if kind == "colorize":
            assert np.abs(np.asarray(generated.convert("L"), float) - Image.fromarray(pixels).convert("L")).max() <= 2
    with pytest.raises(SystemExit, match="differ in size"):
        main("sample run --cond in --out all.npz".split())
    main("sample run --cond in --out all.npz --size 12x8 --steps 1".split())
    assert np.load("all.npz")["images"].shape == (3, 3, 8, 12)
    main("sample run --cond in/p2.png --out one.png --steps 1".split())
    assert Image.open("one.png").size == (5 * factor, 7 * factor)


@pytest.mark.figures
def test_image_translation_is_learned_and_evaluated():
    intensities = torch.randint(256, (400, 1, 2, 2), dtype=torch.uint8)
    data = ImageSet(255 - intensities.repeat_interleave(2, 2).repeat_interleave(2, 3), cond=intensities)
    options = {"net_args": {"widths": [16], "blocks": [1], "n_cond": 16}, "precision": "float32"}
    assert evaluate(Training(data, "run", **options).run, data, extractor=PIXEL_EXTRACTOR).scores["faithful"] < 0.65
    job = Training(data, "run", steps=400, **options)
    run = job.fit()
    assert (run.sample(cond=intensities[:50], seed=0).images.float() - data.items[:50]).abs().mean() < 15
    report = evaluate(run, data, extractor=PIXEL_EXTRACTOR)
    assert report.scores["faithful"] > 0.97 and report.scores["psnr"] > 22 and "follow" in report.verdict
    preview = job.learn.cbs[-1]
    assert list(dict.fromkeys(preview.names)) == ["input", "sample", "truth"]
    assert torch.equal(preview.images[-10:, :1], data.take(data.split()[1][:10]))


def test_image_condition_defaults_to_null_class():
    run, label_batches = Training(create_image_set(), "run", cond="upscale:2", **TINY_OPTIONS).run, []
    run.model.register_forward_pre_hook(lambda model, args: label_batches.append(args[0][2].tolist()))
    assert run.sample(cond=create_image_set(3).items, steps=1).labels.tolist() == [-1] * 3
    assert run.sample(cond=create_image_set(3).items, label=["dog", "cat"], steps=1).names == ["dog", "cat", "dog"]
    assert label_batches == [[2, 2, 2], [1, 0, 1]]


def test_output_is_independent_of_preceding_images():
    run = train(create_image_set(), "run", cond="upscale:2", steps=2, **TINY_OPTIONS)
    images = [Image.new("L", size, 99) for size in ((4, 4), (6, 4), (4, 4))]
    last_outputs = [list(run.chunks(cond=[first, images[2]], seed=0))[-1].images[-1] for first in images[:2]]
    assert (last_outputs[0].float() - last_outputs[1]).abs().max() <= 1


@pytest.mark.parametrize("kind, latent", [("pairs", False), ("pairs", True), ("upscale:2", True)])
@pytest.mark.figures
def test_run_resumes_fine_tunes_and_is_shared_without_source_images(kind, latent, tiny_vae):
    write_pairs(60)
    options = TINY_OPTIONS | {"cond": kind, "size": 8, "steps": 6, "vae": tiny_vae if latent else None}
    uninterrupted = train("photos", "uninterrupted", **options)
    with pytest.raises(KeyboardInterrupt):
        train("photos", "resumed", cbs=create_sigint_callback(3), **options)
    Training("photos", "resumed", resume=True, **options)
    shutil.rmtree("photos")
    shutil.rmtree("pairs")
    assert_same_weights(train(out="resumed", resume=True).model, uninterrupted.model)
    assert train(out="tuned", start="resumed", steps=1).condition.kind == kind
    assert "psnr" in evaluate("tuned", extractor=PIXEL_EXTRACTOR, steps=1).scores
    share("resumed", "shared")
    assert str(Path.cwd()) not in Path("shared/model.json").read_text() + Path("shared/README.md").read_text()
    assert Path("resumed/samples.png").exists() and not list(Path("shared").glob("*.png"))  # contains dataset images
    assert load_run("shared").sample(cond=Image.new("RGB", (4, 4)), steps=1).images.shape[0] == 1


def test_resume_rejects_changed_pair():
    write_pairs()
    train("photos", "run", cond="pairs", steps=1, **TINY_OPTIONS)
    write_random_image("pairs/roses/004.BMP", 24, 20)
    with pytest.raises(ValueError, match="differ, such as roses/004.png"):
        train("photos", "run", resume=True)
    with pytest.raises(ValueError, match="Cannot resume: cond was"):
        train("photos", "run", resume=True, cond="colourise")


@pytest.mark.parametrize(
    "corrupt_pair, message",
    [
        (lambda: Path("pairs/roses/004.BMP").unlink(), "no image to pair with roses/004.png"),
        (lambda: write_random_image("pairs/roses/004.jpg", 24, 20), "several images to pair with roses/004.png"),
        (
            lambda: write_random_image("pairs/roses/004.BMP", 20, 24),
            "004.BMP .it is 20x24, and its pair has a different aspect ratio",
        ),
        (lambda: Path("pairs/roses/004.BMP").write_text("no"), "roses/004.BMP .it is corrupt"),
    ],
)
def test_invalid_pair_raises_before_encoding(corrupt_pair, message, tiny_vae, monkeypatch):
    write_pairs()
    corrupt_pair()
    monkeypatch.setattr(VAE, "encode", None)
    with pytest.raises(ValueError, match=message):
        train("photos", "run", cond="pairs", vae=tiny_vae, size=8)
    assert not Path("run/model.json").exists()


def test_skip_bad_keeps_pairs_aligned():
    write_pairs()
    Path("photos/roses/002.png").write_text("no")
    Path("pairs/roses/006.BMP").write_bytes(Path("pairs/roses/006.BMP").read_bytes()[:200])
    data = open_data("photos", cond="pairs", skip_bad=True)
    assert len(data) == 10 and np.abs(255.0 - data.items - data.cond).max() <= 2
    train("photos", "run", cond="pairs", skip_bad=True, steps=1, **TINY_OPTIONS)
    assert len(Training("photos", "run", resume=True).data) == 10


def test_pairs_directory_inside_image_directory_is_rejected():
    write_pairs()
    shutil.move("pairs", "photos/pairs")
    with pytest.raises(ValueError, match="non-nested directories"):
        train("photos", "run", cond="photos/pairs")


def test_cache_preserves_condition_images_and_encodes_only_new_images(tiny_vae, monkeypatch):
    write_images("photos")
    encode("photos", "plain", tiny_vae, 8)
    with pytest.raises(ValueError, match="pass the image directory itself"):
        train("plain", "run", cond="colourise")
    main(["encode", "photos", "--out", "cache", "--vae", tiny_vae, "--size", "8", "--cond", "colourise"])
    write_images("photos", 13)
    batch_sizes, original_encode = [], VAE.encode
    monkeypatch.setattr(VAE, "encode", lambda self, x: batch_sizes.append(len(x)) or original_encode(self, x))
    assert len(encode("photos", "cache", cond="colourise").cond) == 13 and batch_sizes == [1, 1]
    assert Training("cache", "run", **TINY_OPTIONS).run.condition.kind == "colourise"
    with pytest.raises(ValueError, match="would be lost"):
        encode("photos", "cache")


@pytest.mark.parametrize(
    "cond, message",
    [
        (torch.rand(2, 1, 4, 4), "as uint8"),
        (torch.zeros(2, 5, 4, 4, dtype=torch.uint8), "N×1×H×W"),
        ([1, 2], "N×1×H×W"),
        ("absent.png", "Cannot read the image absent.png"),
        (Image.new("L", (1025, 4)), "over the limit"),
    ],
)
def test_invalid_condition_image_is_rejected(cond, message):
    with pytest.raises(ValueError, match=message):
        Training(create_image_set(), "run", cond="upscale:2", **TINY_OPTIONS).run.sample(cond=cond)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_image_shape_respects_exif_orientation(suffix, orientation):
    read_image_shape(Image.new("L", (1, 1)))
    load_image(write_images("photos", 1) / "roses/000.png", 1)  # registers HEIC
    exif = Image.Exif()
    exif[274] = orientation
    Image.new("RGB", (32, 16)).save(f"a.{suffix}", exif=exif.tobytes())
    assert read_image_shape(f"a.{suffix}") == ImageOps.exif_transpose(Image.open(f"a.{suffix}")).size[::-1]


def test_low_resolution_pairs_upscale_output_by_same_factor():
    write_pairs()
    for path in Path("pairs").rglob("*.BMP"):
        Image.open(path).reduce(4).save(path)
    run = Training("photos", "run", cond="pairs", size=20, **TINY_OPTIONS).run
    assert run.sample(cond="pairs/roses/000.BMP", steps=1).images.shape == (1, 3, 20, 24)


def test_hwc_array_is_one_colour_image():
    run = Training(create_image_set(shape=(3, 8, 8)), "run", cond="colourise", **TINY_OPTIONS).run
    assert run.sample(cond=np.zeros((20, 24, 3), np.uint8), steps=1).images.shape == (1, 3, 20, 24)
    with pytest.raises(ValueError, match="one colour image or three grayscale"):
        run.sample(cond=np.zeros((3, 20, 24), np.uint8))


def test_run_stores_pairs_directory():
    write_pairs(60)
    train(open_data("photos", 8, cond="pairs"), "first", steps=1, **TINY_OPTIONS)
    assert train(out="first", resume=True).condition.kind == "pairs"
    train(out="second", start="first", steps=1, preview_size=1)
    for data, size in ((None, 12), ("photos", None)):
        assert Training(data, "third", start="second", size=size).data.cond.shape[2] == (size or 8)
    shutil.copytree("photos", "others")
    with pytest.raises(ValueError, match="See --cond"):
        Training("others", "third", start="second")
    shutil.rmtree("others")
    assert evaluate("second", write_images("others", 40), cond="pairs", extractor=PIXEL_EXTRACTOR, steps=1).n > 15
