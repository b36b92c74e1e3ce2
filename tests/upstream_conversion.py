"""Our converter against llama.cpp's. It needs PyTorch, so only check-conversion runs it."""

import os
import subprocess

import huggingface_hub
import numpy
import pytest

import checkpoints
import ggufs
import mock_hub
from harness import MODEL, Home

# Each says what the engine would assume anyway, or adds a token at which to stop.
ONLY_OURS = (
    ".attention.key_length",
    ".attention.value_length",
    ".expert_feed_forward_length",
    ".rope.dimension_count",
    ".vocab_size",
    "tokenizer.ggml.add_bos_token",
    "tokenizer.ggml.add_eos_token",
    "tokenizer.ggml.add_space_prefix",
    "tokenizer.ggml.clean_spaces",
    "tokenizer.ggml.eot_token_id",
    "tokenizer.ggml.normalizer.nfc",
)
# These mean nothing to the engine in the models that we convert.
ONLY_THEIRS = (
    "tokenizer.chat_templates",
    "tokenizer.ggml.add_sep_token",
    "tokenizer.ggml.add_space_prefix",
)


def used_by_the_engine(metadata):
    def is_used(key):
        return key.startswith(("general.sampling", "general.arch", "general.file_type"))

    return {k: v for k, v in metadata.items() if is_used(k) or not k.startswith("general.")}


def assert_same(home, folder, ours, kind):
    theirs = home.path / "theirs.gguf"
    converter = [os.environ["TORCH_PYTHON"], ggufs.engine_source() / "convert_hf_to_gguf.py"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    arguments = [folder, "--outtype", kind, "--outfile", theirs]
    subprocess.run([*converter, *arguments], env=environment, check=True)

    (our_keys, our_tensors), (their_keys, their_tensors) = (
        ggufs.header(home, path) for path in (ours, theirs)
    )
    our_keys, their_keys = used_by_the_engine(our_keys), used_by_the_engine(their_keys)
    assert [key for key in our_keys.keys() - their_keys if not key.endswith(ONLY_OURS)] == []
    assert [key for key in their_keys.keys() - our_keys if key not in ONLY_THEIRS] == []
    assert [key for key in our_keys.keys() & their_keys if our_keys[key] != their_keys[key]] == []

    def data(path, tensor):
        return numpy.fromfile(path, "u1", tensor["bytes"], offset=tensor["offset"])

    assert our_tensors.keys() == their_tensors.keys()
    for name, tensor in our_tensors.items():
        other = their_tensors[name]
        assert tensor | {"offset": 0} == other | {"offset": 0}
        mine, reference = data(ours, tensor), data(theirs, other)
        if name == "rope_freqs.weight":
            assert mine.view("f4") == pytest.approx(reference.view("f4"), rel=1e-5)
        else:
            assert numpy.array_equal(mine, reference), name


@pytest.fixture
def home(tmp_path, cache):
    return Home(tmp_path, cache)


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, "f16") for name in checkpoints.ALL), ("Mistral", "bf16"), ("Mixtral", "f32")],
)
def test_a_generated_checkpoint(home, name, kind):
    folder = home.path / "hub/Org" / name
    checkpoints.ALL[name].write(home, folder)
    model = mock_hub.pull(home, home.path / "hub", f"Org/{name}:{kind}")
    assert_same(home, folder, model["path"], kind)


def test_a_real_model(home):
    wanted = ["*.json", "model.safetensors"]
    folder = home.path / "real"
    huggingface_hub.snapshot_download(MODEL, allow_patterns=wanted, local_dir=folder)
    assert_same(home, folder, home.json("pull", f"{MODEL}:F16")["path"], "f16")
