"""Data loaders and batch transforms."""

import torch

from miniddpm.all import *


def test_dataloaders_load_hugging_face_dataset_dict():
    from datasets import Dataset, DatasetDict

    @inplace
    def to_tensors(batch):
        batch["x"] = torch.tensor(batch["x"])

    rows = Dataset.from_dict({"x": [[1.0, 2.0]] * 6, "y": list(range(6))})
    dls = DataLoaders.from_dd(DatasetDict(test=rows.select([4]), train=rows).with_transform(to_tensors), 4)
    assert next(iter(dls.train))[0].shape == (4, 2) and next(iter(dls.valid))[1].tolist() == [4]


def test_pad_crop_shifts_images_independently():
    x = torch.zeros(200, 1, 5, 5)
    x[:, :, 2, 2] = 1
    assert PadCrop(1)(x).sum((0, 1)).bool().sum() == 9
