"""torch datasets and streams as the data of a recipe."""

import itertools

import numpy as np
import pytest
import torch
from helpers import TINY_OPTIONS, assert_same_weights, create_callback, create_sigint_callback, write_images
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from miniddpm.all import *

CORNER_EXTRACTOR = Extractor("corner", lambda x: x[:, 0, 0] / 255)


class Stream(IterableDataset):
    classes = ["even", "odd"]

    def __init__(self, n=3000):
        self.n = n

    def __iter__(self):
        for i in range(self.n):
            yield np.uint8([[i % 256, i // 256]] * 2), i % 2


def create_torchvision_dataset(*extra_transforms):
    from torchvision import datasets, transforms

    steps = [transforms.RandomCrop(8), transforms.ToTensor(), *extra_transforms]
    return datasets.ImageFolder(write_images("photos", 30), transforms.Compose(steps))


def test_dataset_keeps_transforms_and_class_names_and_resumes_exactly():
    image_sums = []
    options = TINY_OPTIONS | {"steps": 12, "augment": "none"}
    recorder = create_callback(
        "before_batch",
        lambda learn: image_sums.extend(learn.batch[0].sum((1, 2, 3)).tolist()) if learn.training else None,
    )
    run = train(create_torchvision_dataset(), "uninterrupted", cbs=recorder, **options)
    assert run.classes == ["roses", "tulips"] and len(set(image_sums)) > 60
    with pytest.raises(KeyboardInterrupt):
        train(create_torchvision_dataset(), "resumed", cbs=create_sigint_callback(5), **options)
    with pytest.raises(ValueError, match="does not record its data path"):
        train(out="resumed", resume=True)
    with pytest.raises(ValueError, match="Cannot resume"):
        train(create_torchvision_dataset(lambda x: 1 - x), "resumed", resume=True)
    assert_same_weights(train(create_torchvision_dataset(), "resumed", resume=True).model, run.model)
    assert evaluate(run, create_torchvision_dataset(), 4, CORNER_EXTRACTOR, steps=1).n == 4


@pytest.mark.parametrize("low, high", [(0, 1), (-1, 1), (0, 255)])
def test_floats_decode_to_original_range(low, high):
    images = torch.tensor([0.0, 0.25, 0.75, 1.0]).expand(40, 1, 4, 4) * (high - low) + low
    run = train(TensorDataset(images), "run", steps=1, **TINY_OPTIONS)
    torch.testing.assert_close(run.decode(run.codec.normalise(images)), images, atol=1e-4, rtol=1e-4)
    assert run.codec.to_display_images(images)[0, 0, 0].tolist() == [0, 64, 191, 255]


@pytest.mark.parametrize(
    "create_item, shape",
    [
        (lambda i: Image.new("L", (9 + i, 9), i), (1, 9, 9)),
        (lambda i: (Image.new("RGBA", (9, 9), (i, 0, 0, 255)), "ab"[i % 2]), (3, 9, 9)),
        (lambda i: {"image": np.full((6, 7, 3), i, np.uint8), "label": i % 2}, (3, 6, 7)),
        (lambda i: [torch.full((5, 5), i, dtype=torch.float64), torch.tensor(i % 2)], (1, 5, 5)),
    ],
)
def test_common_item_formats_are_supported(create_item, shape):
    run = train([create_item(i) for i in range(20)], "run", steps=2, **TINY_OPTIONS)
    assert run.shape == shape and len(run.classes) == 2 * isinstance(create_item(0), (tuple, list, dict))


def test_subset_has_parent_class_names_and_subset_labels():
    data = TorchImages(Subset(create_torchvision_dataset(), [29, 0, 1]), workers=1)
    assert data.classes == ["roses", "tulips"] and data.labels.tolist() == [1, 0, 0]
    assert sorted(next(iter(data.dls(3).train))[1].tolist()) == [0, 0, 1]


def test_dataset_with_unseeded_generator_resumes():
    class UnseededDataset:
        def __len__(self):
            return 20

        def __getitem__(self, i):
            return np.random.default_rng().random((1, 4, 4))

    with pytest.raises(KeyboardInterrupt):
        train(UnseededDataset(), "run", steps=6, cbs=create_sigint_callback(2), **TINY_OPTIONS)
    assert train(UnseededDataset(), "run", resume=True).directory.joinpath("model.safetensors").exists()


@pytest.mark.parametrize(
    "data, message",
    [
        ([], "is empty"),
        (["a.jpg"] * 3, "its image is a str"),
        ([torch.rand(1, 4, 4), torch.rand(1, 5, 4)], "returns both"),
        ([(torch.rand(1, 4, 4), torch.arange(3))] * 3, "one class index or name"),
        (iter(Stream()), "generator"),
        (DataLoader(Stream()), "Cannot read a DataLoader"),
    ],
)
def test_unreadable_data_is_reported(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(data, "run", steps=1)


def test_stream_is_fully_consumed_and_resumes_exactly():
    ids_by_phase = {True: set(), False: set()}

    def record_ids(learn):
        values = ((learn.batch[0][:, 0, 0] + 1) * 127.5).round()
        ids_by_phase[learn.training] |= set((values[:, 0] + 256 * values[:, 1]).tolist())

    options = TINY_OPTIONS | {"steps": 40, "batch_size": 100}
    run = train(Stream(), "uninterrupted", cbs=create_callback("before_batch", record_ids), **options)
    assert (
        len(ids_by_phase[True] | ids_by_phase[False]) == 3000
        and not ids_by_phase[True] & ids_by_phase[False]
        and run.classes == Stream.classes
    )
    with pytest.raises(KeyboardInterrupt):
        train(Stream(), "resumed", cbs=create_sigint_callback(23), **options)
    assert_same_weights(train(Stream(), "resumed", resume=True).model, run.model)


def test_infinite_stream_trains_for_given_steps():
    assert Training(Stream(10**15), "run").max_batches == PRESETS["quick"].steps
    assert train(Stream(10**15), "run", steps=3, **TINY_OPTIONS).sample(1, "odd", steps=1).names == ["odd"]
    with pytest.raises(ValueError, match="no epochs"):
        train(Stream(), "other", epochs=1)


class LabelStream:
    def __init__(self, get_label):
        self.get_label = get_label

    def __iter__(self):
        return ((torch.rand(1, 2, 2), self.get_label(index)) for index in range(1800))


def test_late_stream_class_must_be_declared_and_is_available_once_trained():
    stream = LabelStream(lambda index: index % (2 if index < 1200 else 3))
    with pytest.raises(ValueError, match="label 2.*`classes`"):
        train(stream, "run", steps=100, **TINY_OPTIONS)
    train(StreamImages(stream, "abcd"), "other", steps=20, **TINY_OPTIONS | {"batch_size": 100})
    for run in (load_run("other"), train(StreamImages(stream, "abcd"), "other", resume=True)):
        assert run.trained_classes == [0, 1, 2]


@pytest.mark.parametrize("run_length", [300, 1500])
def test_sorted_stream_is_an_error(run_length):
    with pytest.raises(ValueError, match="sorted by class"):
        StreamImages(LabelStream(lambda index: index // run_length), "abcdef")


@pytest.mark.parametrize("is_stream", [True, False])
def test_resume_recognises_nondeterministic_data(is_stream):
    class RandomImages:
        def __init__(self, offset):
            self.offset = offset

        def __len__(self):
            return 2000

        def __getitem__(self, index):
            return np.random.default_rng(next(seeds)).random((1, 4, 4)) + self.offset

    seeds, wrap = itertools.count(), StreamImages if is_stream else TorchImages
    train(wrap(RandomImages(0)), "run", steps=1, **TINY_OPTIONS)
    assert train(wrap(RandomImages(0)), "run", resume=True).shape == (1, 4, 4)
    with pytest.raises(ValueError, match="Cannot resume: this data's values differ"):
        train(wrap(RandomImages(1)), "run", resume=True)


def test_labels_match_getitem():
    class RelabelledDataset(list):
        targets = [0] * 200

    items = [(torch.rand(1, 2, 2), int(index == 101)) for index in range(200)]
    assert open_data(RelabelledDataset(items)).labels.nonzero().tolist() == [[101]]
    dataset = create_torchvision_dataset()
    dataset.target_transform = lambda label: 1 - label
    assert open_data(dataset).labels.tolist() == [label for _, label in dataset]


def test_streaming_hub_dataset_provides_class_names():
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["x", "y"])})
    rows = {"image": [Image.new("RGB", (6, 6), (i, 9, 0)) for i in range(30)], "label": [0, 1] * 15}
    stream = datasets.Dataset.from_dict(rows, features).to_iterable_dataset()
    run = train(stream, "run", steps=3, size=4, **TINY_OPTIONS)
    assert (run.classes, run.shape) == (["x", "y"], (3, 4, 4))
