"""An untrusted run cannot execute code, fetch a URL that it names, or write outside the output path."""

import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch
from helpers import TINY_OPTIONS, create_image_set, write_images

from miniddpm.all import *
from miniddpm.cli import main
from miniddpm.files import create_directory_atomically, write_atomically


def edit_json(path, keys, value):
    content = json.loads(Path(path).read_text())
    reduce(getitem, keys[:-1], content)[keys[-1]] = value
    Path(path).write_text(json.dumps(content))


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    train(write_images(directory / "photos", 24), directory / "run", size=8, steps=1, **TINY_OPTIONS)
    return directory / "run"


@pytest.fixture
def run_directory(trained_run):
    return Path(shutil.copytree(trained_run, "run"))


@pytest.mark.parametrize(
    "keys, value",
    [
        (["shape"], [3, 10**12, 8]),
        (["shape"], "large"),
        (["classes"], [["a"]]),
        (["net", "args"], "https://example.com/config.json"),
        (["codec", "vae"], "https://example.com/vae"),
        (["codec", "callback"], 1),
        (["sampler", "steps"], "many"),
        (["recipe", "vae"], "/etc"),
        (["recipe", "start"], ["a"]),
        (["cond"], {"kind": ["pairs"]}),
        (["cond"], {"kind": "pairs", "factor": -1}),
        (["pipeline"], "someone/model"),
        (["data"], None),
    ],
)
def test_validation_error_names_invalid_run_field(run_directory, keys, value):
    edit_json(run_directory / "model.json", keys, value)
    with pytest.raises(ValueError, match=rf"model.json is corrupt.*\$\.{keys[0]}"):
        load_run(run_directory)


@pytest.mark.parametrize("name", ["../../notes.json", "/tmp/notes.json", "..\\notes.json", "C:notes.json", "a.json\n"])
@pytest.mark.parametrize("field", ["items", "labels", "index", "held_out", "views", "cond"])
def test_cache_file_names_are_single_components(run_directory, field, name):
    value = {"views": [[True, 1.0, name]], "cond": {"kind": "pairs", "file": name}}.get(field, name)
    edit_json(run_directory / "cache/cache.json", [field], value)
    with pytest.raises(ValueError, match="cache.json is corrupt"):
        train(None, "tuned", start=run_directory, steps=1)
    assert not Path("tuned").exists()


def test_index_digests_are_validated(run_directory):
    edit_json(next(run_directory.glob("cache/photos-*.json")), ["photos", 0, 2], "../../outside")
    with pytest.raises(ValueError, match="photos-.*is corrupt"):
        train(write_images("photos"), "tuned", start=run_directory, steps=1)


def test_timm_loads_only_run_weights():
    expected = train_classifier(
        create_image_set(shape=(3, 32, 32)), "run", net="test_resnet", steps=1, batch_size=4
    ).model
    Path("payload.pth").write_text("chosen by the run's author")
    overlay = {"url": Path("payload.pth").resolve().as_uri(), "hf_hub_id": None}
    arguments = {"pretrained": True, "pretrained_cfg_overlay": overlay, "cache_dir": "out", "checkpoint_path": "none"}
    for name, value in arguments.items():
        edit_json("run/model.json", ["net", "args", name], value)
    torch.testing.assert_close(load_run("run").model.state_dict(), expected.state_dict())
    share("run", "public")
    assert "payload" not in Path("public/model.json").read_text()
    Path("run/model.safetensors").unlink()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(ValueError, match="same net_args"):
        train_classifier(create_image_set(shape=(3, 32, 32)), "run", resume=True)
    assert not Path("out").exists()


def test_stored_class_name_cannot_call_a_function(run_directory):
    Path("user_module.py").write_text("def main():\n    open('called', 'w').close()\n")
    edit_json(run_directory / "model.json", ["net"], {"name": "custom", "class": "main"})
    with pytest.raises(ValueError, match="not a subclass of nn.Module"):
        load_run(run_directory, net="user_module")
    assert not Path("called").exists()


def test_text_encoder_remote_code_is_never_executed(tiny_encoder, monkeypatch):
    shutil.copytree(tiny_encoder, "encoder")
    Path("encoder/custom.py").write_text("open('called', 'w').close()")
    edit_json("encoder/config.json", ["model_type"], "custom")
    edit_json("encoder/config.json", ["auto_map"], {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(OSError, match="Cannot load a text encoder"):
        TextEncoder("encoder")(["a rose"])
    assert not Path("called").exists()


def test_symlinks_in_run_are_neither_written_through_nor_published(run_directory):
    private = Path("private.txt").resolve()
    private.write_text("private")
    for name in ("samples.png", "evaluation.json", "nearest.png", ".partial-evaluation.json", ".partial-nearest.png"):
        (run_directory / name).unlink(missing_ok=True)
        (run_directory / name).symlink_to(private)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("miniddpm.recipes.scoring._select_extractor", lambda *_: Extractor("mean", lambda x: x[:, 0, 0]))
        main("evaluate run --n 4 --steps 1".split())
    share(run_directory, "public")
    assert private.read_text() == "private" and not Path("public/samples.png").exists()


def test_fine_tuning_copies_only_vae_files(tiny_vae):
    share(train(write_images("photos"), "source", vae=tiny_vae, size=8, steps=1, **TINY_OPTIONS), "public")
    Path("private.txt").write_text("private")
    Path("public/own-vae/link.txt").symlink_to(Path("private.txt").resolve())
    train("photos", "tuned", start="public", steps=1, preview_size=1)
    assert sorted(path.suffix for path in Path("tuned/own-vae").iterdir()) == [".json", ".safetensors"]


def test_temporary_names_are_unique():
    Path(".partial-out").mkdir()
    with (
        write_atomically("file.txt") as first,
        write_atomically("file.txt") as second,
        create_directory_atomically("out") as directory,
    ):
        assert len({first, second, directory}) == 3
    assert sorted(path.name for path in Path().iterdir()) == [".partial-out", "file.txt", "out"]
