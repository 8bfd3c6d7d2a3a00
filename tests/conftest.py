import gc
import os
from contextlib import suppress
from functools import wraps
from pathlib import Path

import pytest
import torch

os.environ["MPLBACKEND"] = "Agg"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # a very large inherited value overflows in huggingface_hub
os.environ["OMP_NUM_THREADS"] = "1"  # test processes run in parallel
torch.set_num_threads(1)
with suppress(ImportError):  # the CUDA tests run without it, on a machine that has only the requirements
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "figures: training writes samples.png and loss.png")


def pytest_runtestloop():
    gc.freeze()  # later garbage collections skip the imported modules and the collected tests


@pytest.fixture(autouse=True, scope="session")
def skip_slow_system_calls():
    "Skip fsync, which matters only after a power failure, and the `malloc_trim` at the end of each fit."
    from miniddpm.hardware import retain_freed_memory

    with pytest.MonkeyPatch.context() as patch, retain_freed_memory():
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def skip_run_figures(request, monkeypatch):
    "Skip samples.png and loss.png, which take most of the time of a tiny run, unless the test is marked `figures`."
    if request.node.get_closest_marker("figures"):
        return
    from miniddpm.all import PreviewCB

    update_preview = PreviewCB.after_fit

    @wraps(update_preview)
    def update_custom_preview(self, learn):
        if not (self.path and self.path.name == "samples.png"):
            update_preview(self, learn)

    monkeypatch.setattr(PreviewCB, "after_fit", update_custom_preview)
    monkeypatch.setattr("miniddpm.recipes.job.save_figure", lambda figure, path: None)


@pytest.fixture
def narrow_networks(monkeypatch):
    "Reduce the default widths of the named networks, but not their depth, for tests that do not depend on capacity."
    from miniddpm.all import NETS

    def set_widths(name, key, first_width, other_width):
        build, get_args = NETS[name]

        def get_narrow_args(*sizes):
            args = get_args(*sizes)
            return args | {key: [first_width] + [other_width] * (len(args[key]) - 1)}

        monkeypatch.setitem(NETS, name, (build, get_narrow_args))

    set_widths("quick", "widths", 24, 32)  # Muon treats layers of at least 24 channels as hidden
    set_widths("wide", "widths", 24, 32)
    set_widths("emb", "nfs", 16, 32)
    set_widths("diffusers", "block_out_channels", 16, 32)


@pytest.fixture
def shared():
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("the reference material in ../shared is absent")
    return directory


@pytest.fixture(scope="session")
def tiny_vae(tmp_path_factory):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("vae")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=4, scaling_factor=2.0, shift_factor=0.1, **blocks)
    vae.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("encoder")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a dark bright square rose tulip cafe".split()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=12, **sizes)).save_pretrained(directory)
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(directory)
    return str(directory)
