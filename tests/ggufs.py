"""Reads and writes GGUF files with llama.cpp's own Python package."""

import functools
import subprocess
from pathlib import Path
from unittest import mock

import gguf
import numpy

from harness import BINARY


@functools.cache
def engine_source():
    command = [BINARY, "internal", "engine", "--source"]
    return Path(subprocess.check_output(command, text=True).strip())


def read(path):
    # The reader slices its array for every string, which is several times slower on a memmap.
    mapped = numpy.asarray(numpy.memmap(path, mode="r"))
    with mock.patch("numpy.memmap", return_value=mapped):
        return gguf.GGUFReader(path)


def fields(reader):
    """The file's own keys, without those that the reader makes up."""
    return {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}


def header(home, model):
    """The metadata and the tensors, as nearmetal reads them."""
    shown = home.json("show", model, "--header")

    def plain(typed):
        return plain(typed["value"]) if typed["type"] == "array" else typed["value"]

    metadata = {key: plain(typed) for key, typed in shown["metadata"].items()}
    return metadata, {tensor["name"]: tensor for tensor in shown["tensors"]}


def finish(out):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def add_random(out, shapes):
    random = numpy.random.default_rng(1)
    for name, shape in shapes.items():
        out.add_tensor(name, random.normal(0, 0.1, shape).astype(numpy.float32))


def norms(names, width):
    return {f"{name}.{part}": (width,) for name in names for part in ("weight", "bias")}


def split(source, path, count):
    """Copies a model into `count` shards, of which the first has only the metadata."""
    reader = read(source)
    metadata = fields(reader)
    architecture = metadata.pop("general.architecture").contents()
    each = -(-len(reader.tensors) // (count - 1))
    out = gguf.GGUFWriter(path, architecture, split_max_tensors=each, small_first_shard=True)
    for key, field in metadata.items():
        out.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        out.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish(out)


def write_bert(path, context=128, pooling=gguf.PoolingType.MEAN, classifier=False, width=64):
    """llama.cpp's suite cannot generate one."""
    hidden, words = 128, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁a", "▁b"]
    out = gguf.GGUFWriter(path, "bert")
    out.add_context_length(context)
    out.add_embedding_length(width)
    out.add_feed_forward_length(hidden)
    out.add_block_count(1)
    out.add_head_count(2)
    out.add_layer_norm_eps(1e-12)
    out.add_causal_attention(False)
    if pooling:
        out.add_pooling_type(pooling)
    out.add_tokenizer_model("bert")
    out.add_token_list(words)
    out.add_token_type_count(2)
    for name, number in {"padding": 0, "unknown": 1, "bos": 2, "seperator": 3, "mask": 0}.items():
        out.add_uint32(f"tokenizer.ggml.{name}_token_id", number)
    rows = {
        "token_embd": len(words),
        "token_types": 2,
        "position_embd": context,
        "blk.0.ffn_up": hidden,
    }
    rows |= {f"blk.0.attn_{part}": width for part in ("q", "k", "v", "output")}
    rows |= {"cls": width, "cls.output": 1} if classifier else {}
    shapes = {f"{name}.weight": (count, width) for name, count in rows.items()}
    shapes["blk.0.ffn_down.weight"] = (width, hidden)
    shapes |= norms(("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"), width)
    add_random(out, shapes)
    finish(out)


def write_decoder(path, architecture, **more):
    """A Llama, Qwen 2 or Qwen 3 that is small enough for an emulated GPU. Its words are bytes."""
    width, hidden, heads, head, layers = 128, 192, 2, 128 if architecture == "qwen3" else 64, 2
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    out = gguf.GGUFWriter(path, architecture)
    out.add_context_length(1024)
    out.add_embedding_length(width)
    out.add_feed_forward_length(hidden)
    out.add_block_count(layers)
    out.add_head_count(heads)
    out.add_head_count_kv(1)
    out.add_key_length(head)
    out.add_value_length(head)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("llama")
    out.add_token_list(words)
    kinds = gguf.TokenType
    out.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    for key, value in more.items():
        getattr(out, f"add_{key}")(value)
    rows = {"attn_q": heads * head, "attn_k": head, "attn_v": head}
    layer = {f"{name}.weight": (count, width) for name, count in rows.items()}
    layer |= {f"ffn_{name}.weight": (hidden, width) for name in ("gate", "up")}
    layer |= {"attn_output.weight": (width, heads * head), "ffn_down.weight": (width, hidden)}
    gains = {"attn_norm": width, "ffn_norm": width}
    if architecture == "qwen2":
        layer |= {f"{name}.bias": (count,) for name, count in rows.items()}
    if architecture == "qwen3":
        gains |= {"attn_q_norm": head, "attn_k_norm": head}
    blocks = [f"blk.{index}" for index in range(layers)]
    shapes = {f"{block}.{name}": shape for block in blocks for name, shape in layer.items()}
    add_random(out, shapes | {"token_embd.weight": (len(words), width)})
    gains = {f"{block}.{name}": size for block in blocks for name, size in gains.items()}
    gains |= {"output_norm": width} | ({"rope_freqs": head // 2} if architecture == "llama" else {})
    for name, size in gains.items():
        out.add_tensor(f"{name}.weight", numpy.linspace(0.5, 2, size, dtype=numpy.float32))
    # Else each token would predict itself. Only letters are likely, so that answers are text.
    output = numpy.zeros((len(words), width), numpy.float32)
    output[3 + ord("a") : 4 + ord("z")] = numpy.random.default_rng(2).normal(0, 0.2, (26, width))
    out.add_tensor("output.weight", output)
    finish(out)
    return path


def write_projector(path, model_width):
    """One layer of Gemma 3's design, which makes four tokens of an image."""
    width, hidden, side, patch, merged = 32, 64, 32, 8, 2
    out = gguf.GGUFWriter(path, "clip")
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type("gemma3")
    out.add_vision_projection_dim(model_width)
    out.add_vision_image_size(side)
    out.add_vision_patch_size(patch)
    out.add_vision_embedding_length(width)
    out.add_vision_feed_forward_length(hidden)
    out.add_vision_block_count(1)
    out.add_vision_head_count(1)
    out.add_vision_attention_layernorm_eps(1e-6)
    out.add_vision_projector_scale_factor(merged)
    out.add_vision_use_gelu(True)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)
    shapes = {
        "v.patch_embd.weight": (width, 3, patch, patch),
        "v.position_embd.weight": ((side // patch) ** 2, width),
        "v.blk.0.ffn_up.weight": (hidden, width),
        "v.blk.0.ffn_down.weight": (width, hidden),
        "mm.soft_emb_norm.weight": (width,),
        "mm.input_projection.weight": (width, model_width),
    }
    shapes |= {f"v.blk.0.attn_{part}.weight": (width, width) for part in ("q", "k", "v", "out")}
    add_random(out, shapes | norms(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), width))
    finish(out)


def write_lora(path, model, rank=4, scale=1):
    """A random adapter for three of the matrices. `scale` spoils its shapes."""
    reader = read(model)
    out = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    out.add_type(gguf.GGUFType.ADAPTER)
    out.add_string(gguf.Keys.Adapter.TYPE, "lora")
    out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8)
    shapes = {}
    for tensor in reader.tensors:
        if tensor.name in ("blk.0.attn_q.weight", "blk.1.ffn_up.weight", "blk.2.ffn_down.weight"):
            columns, rows = map(int, tensor.shape)
            shapes[f"{tensor.name}.lora_a"] = (rank, columns * scale)
            shapes[f"{tensor.name}.lora_b"] = (rows, rank)
    add_random(out, shapes)
    finish(out)
    return path
