"""Class and split detection in image directories, and assignment of items to the training or validation split."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import create_image_set, write_images
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from miniddpm.all import *
from miniddpm.cli import main

pytestmark = pytest.mark.usefixtures("narrow_networks")


def create_image_tree(*names):
    for name in names:
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(Path("photos", name), "PNG")
    return "photos"


def get_split_names(cache):
    names = cache.get_names()
    return [{names[i] for i in rows} for rows in cache.split()]


def build_image_paths(*directories, classes=("cat", "dog")):
    return {f"{directory}/{name}/1.png" for directory in directories for name in classes}


@pytest.mark.parametrize(
    "train, valid, unused",
    [
        (build_image_paths("train"), build_image_paths("test"), set()),
        (build_image_paths("train"), build_image_paths("val"), build_image_paths("test")),
        (build_image_paths("training"), build_image_paths("validation", "evaluation"), set()),
        (build_image_paths("Train Set"), build_image_paths("Dev Set"), build_image_paths("Test Set")),
        (build_image_paths("trainset"), build_image_paths("held-out"), set()),
        (build_image_paths("1_train", "2_train"), build_image_paths("3_valid"), set()),
        (build_image_paths("zip/train2017"), build_image_paths("zip/val2017"), set()),
        (build_image_paths("seg_train/seg_train"), build_image_paths("seg_test/seg_test"), {"seg_pred/seg_pred/1.png"}),
        (build_image_paths("train"), build_image_paths("valid"), {"test/1.png", "cover.png", "valid/bird/1.png"}),
        ({"cat/train/1.png", "dog/train/1.png"}, {"cat/test/1.png", "dog/test/1.png"}, set()),
        ({"cat_train/1.png", "dog_train/1.png"}, {"cat_test/1.png"}, set()),
        ({"cat/1.png", "dog/1.png"}, build_image_paths("test"), set()),
        (build_image_paths("train"), set(), {"test_unlabeled/1.png"}),
        (build_image_paths("train"), build_image_paths("val_small"), {"unlabeled/1.png", "tests/1.png"}),
        ({"cat/1.png", "dog/1.png"}, set(), {"test/1.png"}),
    ],
)
def test_split_directories_are_not_classes_and_held_out_images_are_not_trained_on(train, valid, unused, capsys):
    data = open_data(create_image_tree(*train, *valid, *unused))
    assert get_split_names(data) == [train, valid] and data.classes == ["cat", "dog"]
    assert all(data.classes[label] in name for name, label in zip(data.get_names(), data.labels))
    assert ("Excluding" in capsys.readouterr().out) == bool(unused)
    assert not get_split_names(open_data("photos", labels=False))[0] - train


@pytest.mark.parametrize(
    "classes",
    [["freight_train", "steam_train"], ["car", "train"], ["invalid", "valid"], ["blood_test", "contest", "x_ray"]],
)
def test_classes_are_not_splits(classes):
    dataset = ImageFolder(create_image_tree(*(f"{name}/1.png" for name in classes)))
    assert dataset.classes == classes and dataset.held_out is None


@pytest.mark.parametrize(
    "names, message",
    [
        (build_image_paths("val", "test"), "only validation or test"),
        (build_image_paths("train", "prueba"), "may be a split or a class"),
    ],
)
def test_ambiguous_or_incomplete_layout_is_rejected(names, message):
    with pytest.raises(ValueError, match=message):
        ImageFolder(create_image_tree(*names))


@pytest.mark.parametrize("classes", [["0", "1"], ["grade1", "grade2", "normal"]])
def test_class_names_keep_digits(classes):
    assert (
        ImageFolder(
            create_image_tree(*(f"{name}_{split}/1.png" for name in classes for split in ("train", "test")))
        ).classes
        == classes
    )


def test_unrelated_metadata_table_is_ignored(capsys):
    Path(create_image_tree("a/1.png", "b/2.png"), "metadata.csv").write_text("image_id,age\n1,30")
    assert ImageFolder("photos").classes == ["a", "b"] and "no file_name column" in capsys.readouterr().out


def test_possible_splits_and_empty_directories_are_reported(capsys):
    create_image_tree(*build_image_paths("entrenamiento", "prueba"))
    Path("photos/empty").mkdir()
    ImageFolder("photos")
    output = capsys.readouterr().out
    assert "If they are splits" in output and "no images in empty" in output


def test_training_duplicate_of_test_image_is_excluded():
    create_image_tree("train/1.png", "test/2.png")
    shutil.copy("photos/test/2.png", "photos/train/2.png")
    assert get_split_names(open_data("photos")) == [{"train/1.png"}, {"test/2.png"}]


def test_split_is_stable_under_new_and_duplicate_images():
    create_image_tree(*(f"{'ab'[i % 2]}/{i}.png" for i in range(100)))
    train, valid = get_split_names(open_data("photos"))
    for name in train | valid:
        Image.open(f"photos/{name}").save(f"photos/{name}.bmp")  # different bytes, identical pixels
    create_image_tree(*(f"a/new{i}.png" for i in range(30)))
    for before, after in zip((train, valid), get_split_names(open_data("photos"))):
        assert before | {f"{name}.bmp" for name in before} <= after
    assert 3 <= len(valid) <= 20


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12)), min_size=1, max_size=60), st.integers(0, 9))
def test_array_split_keeps_duplicates_together_and_every_class_in_training(items, seed):
    values, labels = np.array(items).T
    train, valid = ImageSet(values.astype(np.uint8).reshape(-1, 1, 1, 1), labels).split(seed=seed)
    assert sorted([*train, *valid]) == list(range(len(items)))
    assert not set(values[train]) & set(values[valid]) and set(labels[train]) == set(labels)


def test_rare_class_is_in_training_split():
    data = open_data(create_image_tree(*(f"{i}/1.png" for i in range(40)), *(f"0/more{i}.png" for i in range(40))))
    train, valid = data.split()
    assert len(data.labels[train].unique()) == 40 and len(valid)
    assert data.classes == [str(i) for i in range(40)]


@pytest.mark.parametrize(
    "name, text",
    [
        ("metadata.csv", "file_name,label\na.png,rose\nsub/b.png,tulip\n"),
        ("metadata.csv", "\ufeffLabel;File Name;text\r\n rose ;./a.png;x\r\n\r\ntulip;sub\\b.png;\r\n;;\r\n"),
        ("Metadata.CSV", 'file_name\tlabel\n"a.png"\trose\na.png\trose\nsub/b.png\ttulip'),
        ("metadata.jsonl", '{"file_name": "a.png", "label": "rose"}\n\n{"file_name": "sub/b.png", "label": "tulip"}'),
    ],
)
def test_labels_load_from_metadata(name, text):
    create_image_tree("train/a.png", "train/sub/b.png", "test/c.png")
    Path("photos/train", name).write_bytes(text.encode())
    Path("photos/test/metadata.jsonl").write_text(json.dumps({"file_name": "c.png", "label": "tulip"}))
    dataset = ImageFolder("photos")
    assert (dataset.classes, dataset.labels, dataset.held_out) == (["rose", "tulip"], [1, 0, 1], [True, False, False])


def test_split_column_selects_held_out_images():
    Path(create_image_tree("a.png", "b.png"), "metadata.csv").write_text("file_name,split\na.png,Test\nb.png,train")
    assert ImageFolder("photos").held_out == [True, False]


@pytest.mark.parametrize(
    "content, message",
    [
        (b"file_name,label\na.png,x", "no label for b.png"),
        (b"file_name,label\na.png,x\nb.png,y\nc.png,y", "do not exist: c.png"),
        (b"file_name,label\na.png,x\nb.png,y\na.png,y", "disagree on a.png"),
        (b"file_name,label\na.png,x,y\nb.png,y", "more cells"),
        (b"file_name,label\n", "no rows"),
        (b"file_name,label\n,x", "names no file"),
        (b"file_name,label\na.png,Rose\nb.png,rose", "one class or two"),
        ("file_name,label\na.png,é\nb.png,y".encode("cp1252"), "UTF-8"),
    ],
)
def test_invalid_metadata_is_reported(content, message):
    Path(create_image_tree("a.png", "b.png"), "metadata.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        ImageFolder("photos")


def test_dataset_dict_keeps_splits():
    import datasets

    def create_split(names):
        rows = {"image": [str(Path("photos", name).resolve()) for name in names], "label": [10, 2][: len(names)]}
        return datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())

    create_image_tree("a.png", "b.png", "c.png")
    data = open_data(datasets.DatasetDict(test=create_split(["c.png"]), train=create_split(["a.png", "b.png"])))
    assert data.classes == ["2", "10"] and data.labels.tolist() == [1, 0, 1] and data.split()[1].tolist() == [2]


@pytest.mark.figures
def test_run_output_is_excluded_from_training_data():
    write_images("photos")
    main("train photos --out photos/run --size 8 --steps 1".split())
    for out in ("photos/grid.png", "photos/roses/samples", "photos/samples"):
        main(f"sample photos/run --out {out} --n 2 --steps 1".split())
    assert len(ImageFolder("photos")) == 12 and len(ImageFolder("photos/samples")) == 2
    for arguments, message in [
        ("photos/run --out b", "is a run"),
        ("photos --out photos/roses", "holds the source images"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(f"train {arguments} --steps 1".split())


@pytest.mark.parametrize("labels", [True, False])
def test_sample_archives_load_as_data(labels):
    run = train(create_image_set(), "run", steps=1, labels=labels)
    run.save_samples("samples.npz", 6, seed=0, steps=1)
    data = open_data("samples.npz")
    assert np.array_equal(data.items, run.sample(6, seed=0, steps=1).images) and data.classes == run.classes


@pytest.mark.parametrize("channels, dtype", [(1, torch.float32), (2, torch.float64), (5, torch.half), (5, torch.uint8)])
def test_any_channel_count_and_dtype_is_saved_and_evaluated(channels, dtype):
    data = ImageSet((255 * torch.rand(30, channels, 8, 8)).to(dtype))
    run = train(data, "run", steps=1)
    for out in ("files", "grid.png", "all.npz"):
        run.save_samples(out, 2, steps=1)
    assert Image.open("files/00001.png").size == (8, 8) and np.load("all.npz")["images"].shape == (2, channels, 8, 8)
    report = evaluate(run, data, extractor=Extractor("corner", lambda x: x[:, 0, 0] / 255), steps=1)
    assert report.real["frechet"] < 1 and "latents" not in repr(data)


def test_float_channels_are_normalised_independently():
    x = torch.randn(50, 3, 4, 4).double() * torch.tensor([10, 1e-6, 0]).view(3, 1, 1)
    x += torch.tensor([1e9, 0, 7]).view(3, 1, 1)
    normalised = Codec.for_data(ImageSet(x)).normalise(x)
    assert normalised.mean((0, 2, 3)).abs().max() < 0.05 and normalised.std((0, 2, 3)).tolist() == pytest.approx(
        [1, 1, 0], abs=0.05
    )


def test_float_images_convert_to_original_pixel_values():
    pixels = create_image_set(shape=(3, 8, 8)).items
    for floats in (pixels / 255, pixels / 127.5 - 1, pixels.float()):
        assert torch.equal(Codec.for_data(ImageSet(floats)).to_display_images(floats), pixels)


@pytest.mark.parametrize("max_value, dtype", [(1, np.float32), (255, np.uint8), (65535, np.int32)])
def test_inpainting_ignores_low_amplitude_mask_noise(max_value, dtype):
    mask = np.random.default_rng(0).random((8, 8)) * max_value * 0.02
    mask[2:4, 2:4] = max_value * 0.98
    images = torch.rand(1, 1, 8, 8)
    changed = inpaint(QuickUNet(), images, mask.astype(dtype), Sampler(steps=2)) != images
    assert changed[0, 0, 2:4, 2:4].all() and changed.sum() == 4
    with pytest.raises(ValueError, match="no white"):
        inpaint(QuickUNet(), images, (mask / 3).astype(dtype).clip(max=100))
