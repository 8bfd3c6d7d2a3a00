"""Image editing: an input image is preprocessed as in training, and the mask is aligned with it."""

import json
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from helpers import (
    TINY_OPTIONS,
    create_image_set,
    run_cli,
    write_images,
)
from PIL import ExifTags, Image, PngImagePlugin

from miniddpm.all import *
from miniddpm.recipes.editing import read_mask


@pytest.mark.parametrize("stored_format", [5, 6])
@pytest.mark.parametrize("cond", [None, "upscale:2"])
def test_sampling_uses_training_bit_depth(cond, stored_format):
    Path("scans").mkdir()
    for index in range(12):
        Image.fromarray(np.full((8, 8), 3000 + 50 * index, np.uint16)).save(f"scans/{index}.png")
    train("scans", "run", steps=1, cond=cond, **TINY_OPTIONS)
    if stored_format == 5:
        info = json.loads(Path("run/model.json").read_text())
        del info["bits"]
        info |= {"format_version": 5, "cond": cond and info["cond"] | {"bits": 16}}
        Path("run/model.json").write_text(json.dumps(info))
    share("run", "public")

    def sample_from(path):
        options = {"cond": path} if cond else {"image": path, "strength": 0.001}
        return load_run("public").sample(1, steps=1, **options).images.float()

    assert sample_from("scans/0.png").mean() == pytest.approx(3000 * 255 / 4095, abs=1.5)
    Image.fromarray(np.full((8, 8), 50_000, np.uint16)).save("deeper.png")
    with pytest.raises(ValueError, match="white was 4,095"):
        sample_from("deeper.png")


def test_mask_must_match_image_aspect_ratio():
    run, image = train(create_image_set(), "run", steps=1, **TINY_OPTIONS), Image.new("L", (32, 16), 7)
    mask = Image.new("L", (64, 32))
    mask.paste(255, (0, 0, 32, 32))
    assert (run.sample(1, image=image, mask=mask, steps=1).images[..., 4:] == 7).all()
    with pytest.raises(ValueError, match="mask is 8x8 and the image 32x16"):
        run.sample(1, image=image, mask=mask.resize((8, 8)))


def create_banded_image(*rows):
    "Return an 8×8 LA image with four horizontal bands, one for each `(luminance, alpha)` in `rows`."
    return Image.fromarray(np.uint8(rows)[:, None].repeat(2, 0).repeat(8, 1), "LA")


PHOTO = create_banded_image((200, 255), (240, 255), (40, 255), (40, 255))
LINE_ART = create_banded_image((255, 255), (255, 255), (0, 255), (0, 255))


@pytest.mark.parametrize(
    "image, mask, expected",
    [
        (PHOTO, create_banded_image((200, 255), (240, 255), (40, 0), (40, 255)), [0, 0, 1, 0]),
        (LINE_ART, create_banded_image((255, 255), (255, 255), (0, 0), (0, 255)), [0, 0, 1, 0]),
        (PHOTO, create_banded_image((0, 255), (0, 0), (0, 255), (0, 255)), [0, 1, 0, 0]),
        (PHOTO, create_banded_image((0, 255), (0, 0), (0, 255), (255, 255)), [0, 1, 0, 1]),
        (PHOTO, create_banded_image((0, 255), (255, 255), (0, 255), (0, 255)), [0, 1, 0, 0]),
    ],
    ids=["erased photo", "erased line art", "erased black", "white and transparent", "opaque"],
)
def test_mask_conventions(image, mask, expected):
    assert read_mask(mask, image, 8)[0, 0, ::2, 0].tolist() == expected


def test_white_strokes_on_a_transparent_layer_are_ambiguous():
    mask = create_banded_image((255, 255), (0, 0), (0, 0), (255, 255))
    with pytest.raises(ValueError, match="must be white where to paint"):
        train(create_image_set(), "run", steps=1, **TINY_OPTIONS).sample(1, image=PHOTO, mask=mask)


def save_with_code_points(suffix, colour, primaries, transfer):
    image, path = Image.new("RGB", (64, 64), colour), Path(f"photos/image.{suffix}")
    path.parent.mkdir(exist_ok=True)
    if suffix == "heic":
        pillow_heif.register_heif_opener()
        image.save(path, color_primaries=primaries, transfer_characteristics=transfer, quality=-1, chroma=444)
    elif suffix == "png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        image.save(path, pnginfo=chunks)
    else:
        image.save(path, quality=100, subsampling="4:4:4")
        prefix, box, remainder = path.read_bytes().partition(b"colrnclx")
        path.write_bytes(prefix + box + bytes([0, primaries, 0, transfer]) + remainder[4:])
    return path


@pytest.mark.parametrize("suffix", ["heic", "png", "avif"])
def test_cicp_code_points_are_converted_or_rejected(suffix):
    # The expected colours are those of the CSS Color 4 conversion.
    for primaries, expected in ((1, (200, 80, 60)), (12, (216, 69, 50))):
        save_with_code_points(suffix, (200, 80, 60), primaries, 13)
        assert open_data("photos", 4, cache="cache").items[0, :, 0, 0] == pytest.approx(np.array(expected), abs=2)
    for transfer, name in ((16, "PQ"), (18, "HLG")):
        with pytest.raises(ValueError, match=name):
            load_image(save_with_code_points(suffix, (148, 148, 148), 9, transfer), 4)


def test_adobe_rgb_tag_is_converted():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"}}
    Image.new("RGB", (16, 16), (144, 255, 60)).save("camera.jpg", exif=exif, quality=100)
    assert load_image("camera.jpg", 4)[:, 0, 0] == pytest.approx(np.array([0, 255, 0]), abs=16)  # sRGB's green


@pytest.mark.parametrize("latent", [False, True])
def test_img2img_and_inpainting(latent, tiny_vae):
    run = train(write_images("photos"), "run", steps=2, size=16, vae=tiny_vae if latent else None, **TINY_OPTIONS)
    mask = Image.new("L", (24, 20))
    mask.paste(255, (12, 0, 24, 20))
    mask.save("mask.jpg")
    original = load_image("photos/roses/000.png", 16)
    run_cli("sample run --out inpainted.npz --n 3 --seed 0 --image photos/roses/000.png --mask mask.jpg")
    inpainted = np.load("inpainted.npz")["images"]
    assert (inpainted[..., :8] == original[..., :8]).all() and (
        inpainted[0, ..., 8:] != inpainted[2, ..., 8:]
    ).mean() > 0.5
    assert np.array_equal(inpainted, run.sample(3, seed=0, image="photos/roses/000.png", mask="mask.jpg").images)
    errors = []
    for strength in (0.02, 0.9):
        run_cli(f"sample run --out edited.npz --n 2 --image photos/roses/000.png --strength {strength}")
        errors.append(
            (
                torch.tensor(np.load("edited.npz")["images"]).float()
                - run.decode(run.encode(torch.tensor(original)[None]))
            )
            .abs()
            .mean()
        )
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--mask a.png", "needs an image"),
        ("--image b.png", "Cannot read the image b.png"),
        ("--image a.png --mask a.png", "selects all or nothing"),
        ("--image a.png --strength 2", "strength must"),
    ],
)
def test_invalid_edit_options_are_reported(flags, message):
    train(create_image_set(), "run", steps=1, **TINY_OPTIONS)
    Image.new("L", (8, 8), 255).save("a.png")
    with pytest.raises(SystemExit, match=message):
        run_cli(f"sample run --out out.png {flags}")
