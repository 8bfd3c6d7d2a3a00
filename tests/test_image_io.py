import io
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import write_images
from PIL import Image

from miniddpm.all import *
from miniddpm.data.hub import HubImages

# Four coloured quadrants test both the colours and the orientation.
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)
UPRIGHT = Image.fromarray(COLOURS.repeat(32, 0).repeat(32, 1))


def load_quadrant_colours(file):
    return load_image(file, 16).transpose(1, 2, 0)[3::9, 3::9].astype(int)


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.register_heif_opener()
    image.save(file, image_format, **{key: value for key, value in options.items() if value is not None})
    return file


@pytest.mark.parametrize(
    "mode, image_format, options",
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("RGB", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {}),
        ("RGB", "WEBP", {}),
        ("RGB", "BMP", {}),
        ("RGB", "HEIF", {"quality": 95}),
        ("RGB", "AVIF", {"quality": 95}),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}),
    ],
)
def test_colours_are_preserved(mode, image_format, options):
    image = UPRIGHT.quantize(4) if mode == "P" else UPRIGHT.convert(mode)
    assert abs(load_quadrant_colours(encode_image(image, image_format, **options)) - COLOURS).max() <= 6


@pytest.mark.parametrize(
    "image_format, dtype", [("PNG", "u1"), ("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")]
)
def test_8_and_16_bit_grayscale(image_format, dtype):
    grayscale = np.asarray(UPRIGHT)[..., 0].astype(int) * (1 if dtype == "u1" else 257)
    assert (
        load_quadrant_colours(encode_image(Image.fromarray(grayscale.astype(dtype)), image_format)) == COLOURS[..., :1]
    ).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_exif_orientation(tag, image_format):
    x = np.asarray(UPRIGHT)
    transposed = x.transpose(1, 0, 2)
    stored = [
        x,
        x[:, ::-1],
        x[::-1, ::-1],
        x[::-1],
        transposed,
        transposed[::-1],
        transposed[::-1, ::-1],
        transposed[:, ::-1],
    ][tag - 1]
    exif = Image.Exif()
    exif[274] = tag
    assert (
        abs(
            load_quadrant_colours(
                encode_image(
                    Image.fromarray(stored),
                    image_format,
                    exif=exif.tobytes(),
                    quality=95 if image_format != "TIFF" else None,
                )
            )
            - COLOURS
        ).max()
        <= 6
    )


@pytest.mark.parametrize(
    "image, options",
    [
        (Image.new("RGBA", (8, 8), (9, 9, 9, 0)), {}),
        (Image.new("LA", (8, 8), (9, 0)), {}),
        (Image.new("P", (8, 8), 0), {"transparency": 0}),
        (Image.new("RGB", (8, 8), (9, 9, 9)), {"transparency": (9, 9, 9)}),
        (Image.new("I;16", (8, 8), 999), {"transparency": 999}),
    ],
)
def test_transparency_is_composited_on_background(image, options):
    assert (load_image(encode_image(image, "PNG", **options), 4) == 255).all()
    assert load_image(encode_image(image, "PNG", **options), 4, (0, 128, 0))[:, 0, 0].tolist() == [0, 128, 0]


@pytest.mark.parametrize("angle", [0, 90])
def test_centre_crop_preserves_aspect_ratio(angle):
    wide_image = Image.new("RGB", (192, 64))
    wide_image.paste(UPRIGHT.rotate(-angle), (64, 0))
    assert abs(load_quadrant_colours(encode_image(wide_image.rotate(angle, expand=True), "PNG")) - COLOURS).max() == 0


@pytest.mark.parametrize("side_length", [16_000, 100_000])
def test_oversized_image_is_rejected_from_header(side_length):
    content = bytearray(encode_image(UPRIGHT, "PNG").getvalue())
    content[16:24] = struct.pack(">II", side_length, side_length)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(ValueError, match="limit"):
        load_image(io.BytesIO(content), 8)


def test_public_test_images_decode_consistently(shared):
    directory = shared / "data/formats"
    pixels = {
        path.stem: load_image(path, 32).astype(int)
        for path in directory.glob("*/*")
        if path.suffix[1:] in ("jpg", "png", "webp")
    }
    assert len(pixels) == 51
    for name, values in pixels.items():
        if name.startswith(("Landscape", "Portrait")):
            assert abs(values - pixels[name[:-1] + "1"]).mean() < 4, name
        if name.startswith("basi"):
            assert (values == pixels[name.replace("basi", "basn")]).all(), name
        if name.startswith("tb"):
            assert values[:, 0, 0].tolist() == [255] * 3, name
    assert abs(pixels["pil_sample_cmyk"] - pixels["pil_sample_rgb"]).mean() < 20


def write_image_tree(*names):
    for name in names:
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_bytes(encode_image(UPRIGHT, "PNG").getvalue())
    return "photos"


@pytest.mark.parametrize(
    "names, classes, labels",
    [
        (["b.png", "a.JPG"], None, None),
        (["z/1.png", "花/x/y/2.Png", "z/deep/3.jpeg"], ["z", "花"], [0, 0, 1]),
        (["set/a/1.png", "set/b/2.png"], ["a", "b"], [0, 1]),
        (["car/1.png", "train/2.png"], ["car", "train"], [0, 1]),
        (["only/1.png", "only/2.png"], None, None),
        (["train/a/1.png", "train/b/2.png", "val/a/3.png"], ["a", "b"], [0, 1, 0]),
        ([unicodedata.normalize("NFD", "é/1.png"), "f/no-extension"], ["f", "é"], [0, 1]),
    ],
)
def test_directory_layouts(names, classes, labels):
    write_image_tree(*names, "._a.jpg", ".ipynb_checkpoints/a.png", "__MACOSX/a/1.png")
    Path("photos/notes.txt").write_text("P1 is not an image")
    Path("photos/loop").symlink_to(".")
    actual = ImageFolder("photos")
    assert (len(actual), actual.classes, actual.labels) == (len(names), classes, labels)


def create_icc_profile(primaries, gamma):
    "Return a minimal ICC profile from `gamma` and the D50 XYZ values in `primaries` (empty for grayscale)."

    def pack_fixed_point(*values):
        return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))

    tags = {b"wtpt": b"XYZ \0\0\0\0" + pack_fixed_point(0.9642, 1, 0.8249)}
    tags |= {
        name + b"XYZ": b"XYZ \0\0\0\0" + pack_fixed_point(*xyz) for name, xyz in zip((b"r", b"g", b"b"), primaries)
    }
    tags |= {
        name + b"TRC": b"para" + bytes(8) + pack_fixed_point(gamma)
        for name in ((b"r", b"g", b"b") if primaries else (b"k",))
    }
    data_offset = 132 + 12 * len(tags)
    table = body = b""
    for name, data in tags.items():
        table += name + struct.pack(">II", data_offset + len(body), len(data))
        body += data
    header = (
        struct.pack(">I4xI", data_offset + len(body), 4 << 24) + b"mntr" + (b"RGB " if primaries else b"GRAY") + b"XYZ "
    )
    header += bytes(12) + b"acsp" + bytes(28) + pack_fixed_point(0.9642, 1, 0.8249)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


P3 = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
SRGB = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]


def linear_to_srgb(linear):
    linear = linear.clip(0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    "mode, image_format", [("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "JPEG"), ("RGB", "HEIF")]
)
def test_wide_gamut_profile_is_applied(mode, image_format):
    colour = np.array([180, 90, 60])
    image = Image.new("RGB", (64, 64), tuple(colour))
    image = image.quantize(2) if mode == "P" else image.convert(mode)
    expected = linear_to_srgb((colour / 255) ** 2.2 @ np.array(P3) @ np.linalg.inv(SRGB))
    actual = load_quadrant_colours(
        encode_image(image, image_format, icc_profile=create_icc_profile(P3, 2.2), quality=100)
    )[0, 0]
    assert abs(actual - expected).max() < 3 < abs(colour - expected).max()


def test_grayscale_profile_is_applied_and_invalid_profile_is_ignored():
    grayscale = Image.new("L", (8, 8), 64)
    assert (
        abs(
            load_quadrant_colours(encode_image(grayscale, "PNG", icc_profile=create_icc_profile([], 1.0)))
            - linear_to_srgb(np.array(64 / 255))
        ).max()
        < 2
    )
    for invalid_profile in (b"broken", create_icc_profile(P3, 1.0)):
        assert (load_quadrant_colours(encode_image(grayscale, "PNG", icc_profile=invalid_profile)) == 64).all()


def create_tiff(bits, data, polarity=1):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: polarity, 273: 8, 278: 1, 279: len(data)}
    entries = b"".join(
        struct.pack("<HHII", tag, 4 if tag in (273, 279) else 3, 1, value) for tag, value in tags.items()
    )
    return io.BytesIO(
        b"II*\0" + struct.pack("<I", 12) + data.ljust(4, b"\0") + struct.pack("<H", 8) + entries + bytes(4)
    )


@pytest.mark.parametrize(
    "file",
    [
        create_tiff(12, b"\0\x0f\xff"),
        create_tiff(16, b"\xff\xff\0\0", polarity=0),
        io.BytesIO(b"P5 2 1 1023\n\0\0\x03\xff"),
    ],
    ids=["12-bit TIFF", "TIFF whose zero is white", "10-bit PGM"],
)
def test_high_bit_depth_grayscale_uses_format_white_level(file):
    left, right = load_image(file, 2)[0, 0].astype(int)
    assert left < right and left + right == pytest.approx(255, abs=1)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_dataset_in_low_bits_uses_one_white_level(bits, capsys):
    Path("scans").mkdir()
    for i, fraction in enumerate([1, 0.5, 0.1]):
        Image.new("I;16", (8, 8), round(fraction * (2**bits - 1))).save(f"scans/{i}.png")
    assert open_data("scans", cache="cache").items[:, 0, 0, 0] == pytest.approx([255, 128, 26], abs=1)
    assert (f"lowest {bits} bits" in capsys.readouterr().out) == (bits < 16)
    Image.new("I;16", (8, 8), 65535).save("scans/3.png")
    assert open_data("scans", cache="cache").items[0, 0, 0, 0] == pytest.approx(255 * 2 ** (bits - 16), abs=1)


def test_error_for_many_corrupt_images_is_truncated():
    write_image_tree("good.png")
    for i in range(500):
        Path(f"photos/{i}.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match="500 images.*492 more") as exc_info:
        open_data("photos")
    assert len(str(exc_info.value)) < 1500


@pytest.mark.figures
def test_class_with_sidecar_file_is_included_and_run_directory_is_excluded():
    write_image_tree("a/1.png", "b/model.png")
    Path("photos/b/model.json").write_text('{"boxes": []}')
    train("photos", "photos/run", size=8, steps=1)
    assert ImageFolder("photos").classes == ["a", "b"]


def test_malformed_exif_tag_does_not_affect_orientation():
    entries = struct.pack("<HHII", 274, 3, 1, 3) + struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    assert abs(load_quadrant_colours(encode_image(UPRIGHT.rotate(180), "JPEG", exif=exif)) - COLOURS).max() <= 6


def test_images_beside_class_directories_are_ambiguous():
    write_image_tree("a/1.png", "b/2.png", "cover.png")
    with pytest.raises(ValueError, match="cover.png.*--no-labels"):
        open_data("photos")
    assert len(open_data("photos", labels=False)) == 3


def test_every_corrupt_image_is_reported_and_skipping_keeps_labels_aligned(capsys):
    for i, name in enumerate(["a/1.png", "b/2.png", "c/3.png", "c/4.png"]):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), i).save(Path("photos", name))
    Path("photos/a/0.jpg").write_bytes(encode_image(UPRIGHT, "JPEG").getvalue()[:700])
    Path("photos/b/2.png").write_bytes(b"")
    Path("photos/c/1.HEIC").write_bytes(b"phone")
    Path("photos/c/2.png").symlink_to("missing.png")
    with pytest.raises(ValueError, match="4 images.*--skip-bad.*a/0.jpg.*b/2.png.*c/1.HEIC.*c/2.png"):
        open_data("photos")
    data = open_data("photos", skip_bad=True)
    assert capsys.readouterr().out.count("Skipped") == 4
    assert data.items[:, 0, 0, 0].tolist() == [0, 2, 3]
    assert [data.classes[i] for i in data.labels] == ["a", "c", "c"]


def test_hugging_face_dataset_matches_image_folder():
    import datasets

    image_folder = ImageFolder(write_images("photos"))
    features = datasets.Features({"image": datasets.Image(), "kind": datasets.ClassLabel(names=image_folder.classes)})
    images = [Image.open(path).copy() if i % 2 else str(path) for i, path in enumerate(image_folder.paths)]
    images = [datasets.Image().encode_example(image) for image in images]
    dataset = datasets.DatasetDict(
        train=datasets.Dataset.from_dict({"image": images, "kind": image_folder.labels}, features)
    )
    expected, actual = open_data("photos", 8), open_data(dataset, 8)
    assert np.array_equal(expected.items, actual.items) and expected.compute_digest() == actual.compute_digest()
    assert HubImages(dataset).classes == train(dataset, "run", size=8, steps=1).classes == ["roses", "tulips"]
