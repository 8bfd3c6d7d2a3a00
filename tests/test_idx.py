import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from miniddpm.all import *

IMAGES = np.arange(12 * 5 * 6, dtype=np.uint8).reshape(12, 5, 6)
LABELS = np.arange(12, dtype=np.uint8) % 3


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx_files(directory, compress=bytes, suffix="", separator="-", splits=("train", "t10k")):
    Path(directory).mkdir(exist_ok=True)
    for split in splits:
        Path(directory, f"{split}-images{separator}idx3-ubyte{suffix}").write_bytes(compress(encode_idx(IMAGES)))
        Path(directory, f"{split}-labels{separator}idx1-ubyte{suffix}").write_bytes(compress(encode_idx(LABELS)))


# Browsers may decompress a file but keep its .gz suffix, or the reverse; some tools replace a dash with a dot.
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("suffix, separator", [("", "-"), (".gz", "-"), ("", ".")])
def test_compression_and_file_name_variants_load(compress, suffix, separator):
    write_idx_files("set", compress, suffix, separator)
    Path("set/._train-images-idx3-ubyte").write_bytes(b"macOS")
    data = open_data("set")
    assert np.array_equal(data.items[:12, 0], IMAGES) and data.labels[:12].tolist() == LABELS.tolist()
    assert data.classes == ["0", "1", "2"] and sorted(data.split()[1]) == list(range(12, 24))


def test_compressed_and_uncompressed_duplicates_load_once():
    write_idx_files("set", splits=["train"])
    write_idx_files("set", gzip.compress, ".gz", splits=["train"])
    assert len(open_data("set")) == 12


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "truncated"),
        (encode_idx(IMAGES)[:-1], "truncated"),
        (encode_idx(IMAGES) + b"x", "corrupt"),
        (gzip.compress(encode_idx(IMAGES), mtime=0)[:-20], "truncated"),
        (b"<html>Not found</html>", "not an IDX file"),
        (encode_idx(IMAGES[:5]), "5 images for 12 labels"),
        (encode_idx(LABELS), "not that of images"),
        (struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**31, 28), "over the limit"),
        (None, "must contain one file like train-images"),
    ],
)
def test_invalid_files_raise(content, message):
    write_idx_files("set")
    path = Path("set/train-images-idx3-ubyte")
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        open_data("set")


def test_download_is_verified_and_cached(monkeypatch, tmp_path):
    from torchvision.datasets import FashionMNIST

    write_idx_files("served", gzip.compress, ".gz")
    files = sorted(Path("served").iterdir())
    monkeypatch.setattr(FashionMNIST, "resources", [(f.name, hashlib.md5(f.read_bytes()).hexdigest()) for f in files])
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        try:
            assert len(load_idx(download_fashion_mnist("downloaded", url))) == 24
            files[0].write_bytes(b"other bytes")
            with pytest.raises(OSError, match="Could not download"):
                download_fashion_mnist("second", url)
            assert not Path("second", files[0].name).exists()
        finally:
            server.shutdown()
    assert len(load_idx(download_fashion_mnist("downloaded", url))) == 24  # with the server gone


def test_bundled_dataset_loads():
    data = open_data()
    assert data.shape == (1, 28, 28) and len(data) == 10_000 and data.classes[1] == "Trouser"
    assert data.labels.bincount().min() > 900
