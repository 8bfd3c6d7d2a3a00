"""`open_data` matches indexing for a `datasets` dataset, and the imagefolder loader for an image directory."""

import json
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import TINY_OPTIONS, write_images
from PIL import Image, ImageOps

from miniddpm.all import *


def create_dataset(count=20, **columns):
    images = [Image.new("RGB", (4, 4), (index, 2 * index, 90)) for index in range(count)]
    dataset = datasets.Dataset.from_dict({"img": images, "fine_label": [1, 0] * (count // 2), **columns})
    return dataset.cast_column("fine_label", datasets.ClassLabel(names=["dog", "cat"]))


def invert_images(batch):
    return batch | {"img": [ImageOps.invert(image) for image in batch["img"]]}


VARIANTS = {
    "plain": lambda dataset: dataset,
    "transform": lambda dataset: dataset.with_transform(invert_images),
    "label transform": lambda dataset: dataset.with_transform(
        lambda batch: batch | {"fine_label": [1 - label for label in batch["fine_label"]]}
    ),
    "mode": lambda dataset: dataset.cast_column("img", datasets.Image(mode="L")),
    "selection": lambda dataset: dataset.shuffle(seed=0).select(range(12)),
    "stream": lambda dataset: dataset.to_iterable_dataset(),
    "mapped stream": lambda dataset: dataset.to_iterable_dataset().map(
        invert_images, batched=True, features=dataset.features
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_items_and_classes_match_dataset_indexing(variant):
    dataset = VARIANTS[variant](create_dataset())
    data = open_data(dataset)
    expected = np.stack([np.atleast_3d(row["img"]).transpose(2, 0, 1) for row in dataset])
    assert np.array_equal(data.take(range(len(data))), expected)
    assert data.classes == ["dog", "cat"] and data.labels.tolist() == [row["fine_label"] for row in dataset]


def test_transform_can_add_tensor_column_and_preserves_splits():
    def add_tensors(batch):
        return batch | {"pixel_values": [torch.tensor(np.array(x)).permute(2, 0, 1) / 255 for x in batch["img"]]}

    splits = datasets.DatasetDict(test=create_dataset(4), train=create_dataset()).with_transform(add_tensors)
    data = open_data(splits)
    assert torch.equal(data.take([3])[0], splits["train"][3]["pixel_values"])
    assert sorted(data.split()[1]) == [20, 21, 22, 23]
    assert train(splits, "run", steps=1, **TINY_OPTIONS).classes == ["dog", "cat"]


def test_class_names_are_preserved_by_column_rename_and_subset():
    renamed = create_dataset().with_transform(lambda batch: {"image": batch["img"], "labels": batch["fine_label"]})
    subset = torch.utils.data.Subset(create_dataset().rename_columns({"img": "image", "fine_label": "label"}), range(9))
    assert open_data(renamed).classes == open_data(subset).classes == ["dog", "cat"]


def test_caption_file_counts_as_metadata_row():
    (write_images("photos", 3, ["."]) / "metadata.csv").write_text("file_name,text\n000.png,a rose")
    Path("photos/001.txt").write_text("a tulip")
    assert ImageFolder("photos").names == ["000.png", "001.png"]


def test_streamed_splits_use_the_training_split():
    splits = {name: create_dataset(count).to_iterable_dataset() for name, count in (("test", 4), ("train", 20))}
    assert len(open_data(datasets.IterableDatasetDict(splits))) == 20


def test_hidden_label_column_gives_no_classes():
    assert open_data(create_dataset().with_format("numpy", columns=["img"])).classes == []


def test_caption_lists(tiny_encoder):
    options = {"cond": "captions", "text_encoder": tiny_encoder}
    assert open_data(create_dataset(text=[["a rose"]] * 20), **options).captions() == ["a rose"] * 20
    with pytest.raises(ValueError, match="a list of 2 values"):
        open_data(create_dataset(text=[["a rose", "a tulip"]] * 20), **options)


def test_images_load_from_zip_archive():
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for path in write_images("photos").rglob("*.png"):
            archive.write(path)
    dataset = datasets.load_dataset("imagefolder", data_files="photos.zip", cache_dir="cache", drop_labels=True)
    actual, expected = (open_data(source, size=8) for source in (dataset, "photos"))
    assert sorted(map(bytes, np.array(actual.items))) == sorted(map(bytes, np.array(expected.items)))


@pytest.mark.parametrize("layout", ["parquet", "partial table", "file name splits"])
def test_directory_matches_datasets_imagefolder_loader(layout):
    Path("photos").mkdir()
    names = [
        f"{'train' if i < 8 else 'test'}_{i}.png" if layout == "file name splits" else f"{i}.png" for i in range(12)
    ]
    for index, name in enumerate(names):
        Image.new("L", (4, 4), index).save(f"photos/{name}")
    if layout == "parquet":
        datasets.Dataset.from_dict({"file_name": names, "label": ["a", "b"] * 6}).to_parquet("photos/metadata.parquet")
    elif layout == "partial table":
        rows = [json.dumps({"photo_file_name": name, "text": "a rose"}) for name in names[:7]]
        Path("photos/metadata.jsonl").write_text("\n".join(rows))
    actual = open_data("photos")
    expected = open_data(datasets.load_dataset("imagefolder", data_dir="photos", cache_dir="cache"))

    def list_items(data):
        labels = [None] * len(data) if data.labels is None else data.labels.tolist()
        return sorted(zip(data.items[:, 0, 0, 0].tolist(), data.held_out.tolist(), labels))

    assert list_items(actual) == list_items(expected) and actual.classes == expected.classes


@pytest.mark.parametrize("header, cell", [("split", "train"), ("text", "a rose")])
def test_metadata_row_without_image_raises(header, cell):
    (write_images("photos") / "metadata.csv").write_text(f"file_name,{header}\n000.png,{cell}")
    with pytest.raises(ValueError, match="do not exist: 000.png"):
        open_data("photos")


def test_broken_class_directory_symlink_raises():
    (write_images("photos") / "st. john's wort").symlink_to("unmounted/wort")
    with pytest.raises(FileNotFoundError, match="wort is a broken link"):
        open_data("photos", skip_bad=True)
