"""Each caption maps to one distinct embedding, for any architecture and any version of transformers."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import TINY_OPTIONS, create_image_set, write_images
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from miniddpm.all import *
from miniddpm.tensors import compute_fingerprint

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
TOWERS = {"text_config": LAYERS | {"vocab_size": 20}, "vision_config": LAYERS | {"image_size": 8, "patch_size": 4}}
# The model's class, its configuration's class and arguments, and the attribute that holds its text encoder.
ARCHITECTURES = [
    ("T5EncoderModel", "T5Config", T5, "encoder"),
    ("T5ForConditionalGeneration", "T5Config", T5, "encoder"),
    ("GPT2Model", "GPT2Config", {"vocab_size": 20, "n_embd": 16, "n_layer": 1, "n_head": 2}, ""),
    ("RobertaModel", "RobertaConfig", LAYERS | {"vocab_size": 20}, ""),
    ("SiglipModel", "SiglipConfig", TOWERS, "text_model"),
    ("CLIPModel", "CLIPConfig", TOWERS, "text_model"),
    ("CLIPTextModel", "CLIPTextConfig", TOWERS["text_config"], ""),
]


def save_encoder(model, directory="encoder"):
    words = "<unk> <pad> </s> a red rose yellow tulip in the garden".split()
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"unk_token": "<unk>", "padding_side": "left", "model_input_names": ["input_ids"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(directory)
    model.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    "model_class, config_class, config, submodule_name", ARCHITECTURES, ids=[x[0] for x in ARCHITECTURES]
)
def test_embedding_is_mean_of_unpadded_tokens(model_class, config_class, config, submodule_name):
    model = getattr(transformers, model_class)(getattr(transformers, config_class)(**config)).eval()
    expected = model.get_submodule(submodule_name)(input_ids=torch.tensor([[3, 4, 5]])).last_hidden_state[0].mean(0)
    actual = TextEncoder(save_encoder(model))(["a yellow tulip in the garden", "a red rose"])[1]
    torch.testing.assert_close(actual, expected)


def test_missing_tokenizer_raises(tiny_encoder):
    shutil.copytree(tiny_encoder, "encoder", ignore=shutil.ignore_patterns("tokenizer*", "vocab*"))
    with pytest.raises(OSError, match="tokenizer"):
        TextEncoder("encoder")(["a rose"])


def test_missing_weights_raise(tiny_encoder):
    path = Path(shutil.copytree(tiny_encoder, "encoder"), "model.safetensors")
    save_file({name: x for name, x in load_file(path).items() if "query" not in name}, path)
    with pytest.raises(OSError, match="lacks weights.*query"):
        TextEncoder("encoder")(["a rose"])


@pytest.mark.parametrize(
    "captions, cause",
    [
        (["a 猫", "a 犬"], "lacks their words"),
        (["फूल", "फल"], "lacks their words"),
        (["a " * 12 + "rose", "a " * 12 + "tulip"], "12 tokens"),
    ],
)
def test_indistinguishable_captions_raise(tiny_encoder, captions, cause):
    for index, path in enumerate(sorted(write_images("photos").rglob("*.png"))):
        path.with_suffix(".txt").write_text(captions[index % 2], encoding="utf-8")
    for data in ("photos", ImageSet(create_image_set().items, cond=captions * 20)):
        with pytest.raises(ValueError, match=f"cannot distinguish.*{cause}"):
            train(data, "run", cond="captions", text_encoder=tiny_encoder, steps=1)


def test_embedding_ignores_case_and_accents(tiny_encoder):
    first, second = TextEncoder(tiny_encoder)(["A Café", "a cafe"])
    assert torch.equal(first, second)


def test_identity_is_independent_of_module_registration_order():
    model = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=20, **LAYERS))
    encoder = TextEncoder(save_encoder(model))
    layers = model.embeddings._modules
    for name in list(layers):
        layers[name] = layers.pop(name)  # now registered last
        format_5_identity = compute_fingerprint(
            *(p.flatten() for key, p in model.named_parameters() if "pooler" not in key)
        )
        assert encoder.has_identity(format_5_identity)
    reordered = TextEncoder("encoder")
    reordered._parts = (None, model)
    assert reordered.identity == encoder.identity and not encoder.has_identity("0" * 16)


def test_run_with_format_5_identity_samples_and_fine_tunes(tiny_encoder):
    weights = transformers.AutoModel.from_pretrained(tiny_encoder).named_parameters()
    stored_identity = compute_fingerprint(*(p.flatten() for name, p in weights if "pooler" not in name))
    data = ImageSet(create_image_set().items, cond=["a rose", "a tulip"] * 20)
    train(data, "run", text_encoder=tiny_encoder, steps=1, **TINY_OPTIONS)
    config_path = Path("run/model.json")
    config_path.write_text(config_path.read_text().replace(TextEncoder(tiny_encoder).identity, stored_identity))
    assert load_run("run").sample(1, prompt="a rose", steps=1).names == ["a rose"]
    prepared = open_data(data, text_encoder=tiny_encoder)
    assert train(prepared, "tuned", start="run", steps=1, preview_size=1).condition.kind == "captions"
