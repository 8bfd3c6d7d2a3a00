"""Captions from sidecar files and metadata tables, and text prompts."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_OPTIONS, assert_same_weights, create_sigint_callback, require_hub_model, write_images

from miniddpm.all import *
from miniddpm.cli import main

TEXTS = ["a rose, café", "a tulip"]


def write_sidecar_files(count=4):
    for i, path in enumerate(sorted(write_images("photos", count, [""]).glob("*.png"))):
        path.with_suffix(".txt").write_text(TEXTS[i % 2], "utf-8")


@pytest.mark.parametrize(
    "name, content",
    [
        ("000.txt", "\ufeffa rose, café\r\n".encode()),
        ("000.txt", "a rose,\n\ncafe\u0301 \n".encode()),
        ("000.txt", "a\xa0rose,\tcafé".encode("utf-16")),
        ("000.TXT", TEXTS[0].encode()),
        ("000.png.txt", TEXTS[0].encode()),
    ],
)
def test_sidecar_file_encodings_and_names_are_supported(name, content):
    write_sidecar_files()
    Path("photos/000.txt").unlink()
    Path("photos", name).write_bytes(content)
    assert ImageFolder("photos").captions() == TEXTS * 2


@pytest.mark.parametrize(
    "name, text",
    [
        ("metadata.csv", 'file_name,text\n000.png,"a rose,\ncafé"\n001.png,a tulip\n'),
        ("metadata.csv", "File Name;Caption\r\n001.png;a tulip\r\n000.png;a rose, café\r\n"),
        ("metadata.jsonl", "\n".join(json.dumps({"file_name": f"00{i}.png", "text": TEXTS[i]}) for i in (0, 1))),
    ],
)
def test_captions_load_from_metadata_table(name, text):
    (write_images("photos", 2, [""]) / name).write_text(text, "utf-8", newline="")
    assert ImageFolder("photos").captions() == TEXTS


def test_captions_load_from_datasets_column(tiny_encoder):
    import datasets

    files = sorted(map(str, write_images("photos", 4, [""]).glob("*.png")))
    rows = datasets.Dataset.from_dict({"image": files, "text": TEXTS * 2}).cast_column("image", datasets.Image())
    assert open_data(rows, cond="captions", text_encoder=tiny_encoder).captions() == TEXTS * 2


@pytest.mark.parametrize(
    "corrupt, message",
    [
        (lambda path: path.unlink(), "no caption for 002.png"),
        (lambda path: path.write_text(" \n"), "no caption for 002.png"),
        (lambda path: path.write_bytes("café".encode("cp1252")), "002.txt is not plain UTF-8"),
        (lambda path: path.write_text(r"{\rtf1\ansi a rose}"), "002.txt is not plain UTF-8"),
        (lambda path: path.write_text("a" * 200_000), "002.txt is too long"),
        (
            lambda path: path.with_name("metadata.csv").write_text("file_name,text\n002.png,b"),
            "002.png has one caption",
        ),
    ],
)
def test_invalid_caption_is_reported_before_preprocessing(corrupt, message):
    write_sidecar_files()
    corrupt(Path("photos/002.txt"))
    with pytest.raises(ValueError, match=message):
        train("photos", "run", cond="captions", text_encoder="never/loaded")
    assert not list(Path("run").rglob("*.np*"))


def test_unused_captions_are_reported(capsys):
    Training(write_images("photos", 4, [""]), "run", **TINY_OPTIONS)
    assert "captions" not in capsys.readouterr().out
    Path("photos/metadata.jsonl").write_text('{"file_name": "000.png", "text": ["one", "two"]}')
    Training("photos", "run", **TINY_OPTIONS)
    assert "captions, which are not used" in capsys.readouterr().out
    Path("photos/metadata.jsonl").unlink()
    write_sidecar_files()
    Training("photos", "run", **TINY_OPTIONS)
    assert "captions, which are not used" in capsys.readouterr().out


def test_error_names_missing_text_extra(monkeypatch):
    write_sidecar_files()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"miniddpm\[text\]"):
        main("train photos --out run --cond captions".split())


def test_embedding_is_mean_of_unpadded_tokens(tiny_encoder, capsys):
    from transformers import AutoModel, AutoTokenizer

    texts = ["a bright dark square", "rose", "a bright dark square"]
    model, tokenizer = AutoModel.from_pretrained(tiny_encoder), AutoTokenizer.from_pretrained(tiny_encoder)
    unbatched = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts]
    torch.testing.assert_close(TextEncoder(tiny_encoder)(texts), torch.stack(unbatched))
    TextEncoder(tiny_encoder)(["rose " * 50])
    assert "1 longer texts are truncated" in capsys.readouterr().out


def test_default_encoder_embeds_paraphrases_closer():
    require_hub_model(TextEncoder().name)
    embeddings = TextEncoder()(["a dark coat", "a black overcoat", "a bright sandal"])
    assert (embeddings[0] - embeddings[1]).norm() < 0.8 * (embeddings[0] - embeddings[2]).norm()


@pytest.mark.figures
def test_prompts_condition_samples_and_are_escaped(tiny_encoder):
    bright = torch.arange(200) % 2
    images = (40 + 160 * bright.view(-1, 1, 1, 1) + torch.randint(16, (200, 1, 4, 4))).byte()
    data = ImageSet(images, cond=[("a dark square", "a bright square")[i] for i in bright])
    options = {"net_args": {"widths": [16], "blocks": [1], "n_cond": 16}, "precision": "float32"}
    train(data, "run", steps=200, text_encoder=tiny_encoder, **options)
    samples = load_run("run").sample(4, prompt=["A  dark square", "a bright square"], seed=0)
    assert (samples.images.float().mean((1, 2, 3)) > 128).tolist() == [False, True] * 2
    assert samples.names[:2] == ["A dark square", "a bright square"]
    unsafe_prompt = r"../$\frac{<b>$"
    for out in ("grid.png", "out"):
        main(["sample", "run", "--prompt", unsafe_prompt, "--prompt", "a rose", "--out", out, "--steps", "1"])
    assert sorted(path.name for path in Path("out").iterdir())[:2] == ["00000_frac-b.png", "00001_a-rose.png"]
    assert (
        load_run("run").sample(1, prompt=unsafe_prompt, steps=1).grid().axes[0].get_yticklabels()[0].get_text()
        == unsafe_prompt
    )
    for sample_options, message in (
        ({}, "takes a prompt"),
        ({"prompt": " "}, "empty"),
        ({"cond": [1.0]}, "text-conditioned"),
    ):
        with pytest.raises(ValueError, match=message):
            load_run("run").sample(**sample_options)


def test_run_caches_embeddings_and_verifies_encoder(tiny_encoder):
    write_sidecar_files(12)
    shutil.copytree(tiny_encoder, "encoder")
    options = TINY_OPTIONS | {"cond": "captions", "text_encoder": "encoder", "steps": 6}
    uninterrupted = train("photos", "uninterrupted", **options)
    with pytest.raises(KeyboardInterrupt):
        train("photos", "resumed", cbs=create_sigint_callback(3), **options)
    Path("photos/003.txt").write_text("a rose")
    with pytest.raises(ValueError, match="differ, such as 003.png"):
        train("photos", "resumed", resume=True)
    shutil.move("encoder", "moved")
    assert_same_weights(train(out="resumed", resume=True).model, uninterrupted.model)
    assert str(Path.cwd()) not in Path("resumed/model.json").read_text()
    with pytest.raises(OSError, match="--text-encoder"):
        load_run("resumed").sample(prompt="a rose")
    main("sample resumed --prompt rose --out out.npz --text-encoder moved --steps 1".split())
    assert len(np.load("out.npz")["images"]) == 8
    share("resumed", "shared")
    train("photos", "tuned", start="shared", text_encoder=TextEncoder("moved"), steps=1)
    assert load_run("tuned").sample(1, prompt="a rose", steps=1).names == ["a rose"]
    model = TextEncoder("moved")._parts[1]
    model.embeddings.word_embeddings.weight.data += 1
    model.save_pretrained("moved")
    with pytest.raises(ValueError, match="other weights"):
        load_run("resumed", text_encoder="moved").sample(prompt="a rose")
