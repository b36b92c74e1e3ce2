"""Small checkpoints in Hugging Face's layout, with random weights and real vocabularies.

The vocabularies are taken back out of the samples that llama.cpp's converter made.
"""

import json
import struct
from dataclasses import dataclass, field

import numpy
from gguf import TokenType

import ggufs

WIDTH, INNER, LAYERS, HEADS, KV_HEADS, EXPERTS = 32, 64, 2, 4, 2, 4
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@dataclass
class Checkpoint:
    family: str
    sample: str
    config: dict = field(default_factory=dict)
    shards: int = 1
    prefix: str = "model."
    files: dict = field(default_factory=dict)

    def write(self, home, folder):
        """Returns the sample's metadata, and the tensors."""
        folder.mkdir(parents=True)
        sample, _ = ggufs.header(home, sample_path(self.sample))
        vocabulary = {key.removeprefix("tokenizer.ggml."): value for key, value in sample.items()}
        if self.sample == "llama-spm":
            (folder / "tokenizer.model").write_bytes(sentencepiece(vocabulary))
            documents = {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}
        else:
            documents = byte_level(vocabulary, is_llama=self.sample == "llama-bpe")
        ends = {end: vocabulary[f"{end}_token_id"] for end in ("bos", "eos")}
        settings = {f"{end}_token": vocabulary["tokens"][number] for end, number in ends.items()}
        documents["tokenizer_config.json"] |= settings | {"chat_template": TEMPLATE}
        config = {
            "architectures": [f"{self.family}ForCausalLM"],
            "model_type": self.family.lower().replace("moe", "_moe"),
            "vocab_size": len(vocabulary["tokens"]),
            "hidden_size": WIDTH,
            "intermediate_size": INNER,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "max_position_embeddings": 1024,
            "rms_norm_eps": 1e-5,
            "rope_theta": 50_000.0,
            "tie_word_embeddings": False,
        }
        config |= {f"{end}_token_id": number for end, number in ends.items()} | self.config
        tensors = self.tensors(config)
        documents |= {"config.json": config} | self.files | save(tensors, folder, self.shards)
        for name, document in documents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(document))
        return sample, tensors

    def tensors(self, config):
        head = config.get("head_dim", WIDTH // HEADS)
        rows = {"q": HEADS * head, "k": KV_HEADS * head, "v": KV_HEADS * head}
        layer = {f"self_attn.{x}_proj.weight": (count, WIDTH) for x, count in rows.items()}
        layer["self_attn.o_proj.weight"] = (WIDTH, rows["q"])
        layer |= {f"{x}_layernorm.weight": (WIDTH,) for x in ("input", "post_attention")}
        if self.family == "Qwen2":
            layer |= {f"self_attn.{x}_proj.bias": (count,) for x, count in rows.items()}
        if self.family.startswith("Qwen3"):
            layer |= {f"self_attn.{x}_norm.weight": (head,) for x in "qk"}

        module, parts = "mlp", ("gate_proj", "up_proj", "down_proj")
        if self.family == "Mixtral":
            module, parts = "block_sparse_moe", ("w1", "w3", "w2")
        owners, inner = [module], config.get("moe_intermediate_size", INNER)
        if "num_experts_per_tok" in config:
            layer[f"{module}.gate.weight"] = (EXPERTS, WIDTH)
            owners = [f"{module}.experts.{number}" for number in range(EXPERTS)]
        for part, shape in zip(parts, [(inner, WIDTH)] * 2 + [(WIDTH, inner)], strict=True):
            layer |= {f"{owner}.{part}.weight": shape for owner in owners}

        table = (config["vocab_size"], WIDTH)
        shapes = {"embed_tokens.weight": table, "norm.weight": (WIDTH,)}
        shapes |= {f"layers.{n}.{x}": shape for n in range(LAYERS) for x, shape in layer.items()}
        shapes = {self.prefix + name: shape for name, shape in shapes.items()}
        shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
        random = numpy.random.default_rng(1)
        # Multiples of 1/128 under 1, which every type holds exactly.
        return {
            name: random.integers(-127, 128, shape).astype(numpy.float32) / 128
            for name, shape in shapes.items()
        }


def save(tensors, folder, shards=1):
    """Writes the weights as BF16, and returns their index if they need one."""
    where = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}" if shards > 1 else "model"
        header, data = {}, b""
        for name in list(tensors)[shard::shards]:
            halves = (tensors[name].view(numpy.uint32) >> 16).astype("<u2").tobytes()
            span = [len(data), len(data) + len(halves)]
            header[name] = {"dtype": "BF16", "shape": tensors[name].shape, "data_offsets": span}
            data += halves
            where[name] = f"{file}.safetensors"
        text = json.dumps(header).encode()
        (folder / f"{file}.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return {"model.safetensors.index.json": {"weight_map": where}} if shards > 1 else {}


def write_xlm_roberta(folder, positions):
    """An encoder of one layer, without its tokenizer."""
    vocabulary, random = 250_002, numpy.random.default_rng(1)
    config = {
        "model_type": "xlm-roberta",
        "vocab_size": vocabulary,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": positions,
        "type_vocab_size": 1,
    }
    tables = {"word": vocabulary, "position": positions, "token_type": 1}
    shapes = {f"embeddings.{it}_embeddings.weight": (rows, WIDTH) for it, rows in tables.items()}
    parts = (
        "attention.self.query attention.self.key attention.self.value attention.output.dense "
        "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
    )
    for module in ("embeddings.LayerNorm", *(f"encoder.layer.0.{it}" for it in parts.split())):
        shapes[f"{module}.weight"] = (WIDTH,) if module.endswith("Norm") else (WIDTH, WIDTH)
        shapes[f"{module}.bias"] = (WIDTH,)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save({name: random.standard_normal(shape, "f4") for name, shape in shapes.items()}, folder)


def sample_path(name):
    return ggufs.engine_source() / f"models/ggml-vocab-{name}.gguf"


def sentencepiece(vocabulary):
    """A `tokenizer.model`: the pieces, a BPE trainer with byte fallback, and a normaliser."""

    def nested(number, message):
        return bytes([number << 3 | 2, len(message)]) + message

    columns = zip(*(vocabulary[key] for key in ("tokens", "scores", "token_type")), strict=True)
    pieces = (
        nested(1, nested(1, text.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, kind))
        for text, score, kind in columns
    )
    return b"".join(pieces) + nested(2, b"\x18\x02\x98\x02\x01") + nested(3, b"\x18\x01\x20\x00")


def byte_level(vocabulary, is_llama):
    tokens = list(enumerate(zip(vocabulary["tokens"], vocabulary["token_type"], strict=True)))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": text, "special": True} | flags
        for number, (text, kind) in tokens
        if kind == TokenType.CONTROL
    ]
    to_bytes = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    to_bytes["type"] = "ByteLevel"
    pattern = {"Regex": SPLIT % ("{1,3}" if is_llama else "")}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    bos = vocabulary["tokens"][vocabulary["bos_token_id"]]
    frame = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    with_bos = {
        "type": "TemplateProcessing",
        "single": frame,
        "pair": [*frame, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [vocabulary["bos_token_id"]], "tokens": [bos]}},
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": None if is_llama else {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, to_bytes]},
        "post_processor": with_bos if is_llama else to_bytes,
        "decoder": to_bytes,
        "model": {
            "type": "BPE",
            "ignore_merges": is_llama,
            "vocab": {text: number for number, (text, kind) in tokens if kind == TokenType.NORMAL},
            "merges": vocabulary["merges"],
        },
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}


QWEN3 = {"head_dim": 16, "tie_word_embeddings": True}
ALL = {
    "Llama-3": Checkpoint("Llama", "llama-bpe", {"rope_scaling": LLAMA3_ROPE}),
    "Mistral": Checkpoint("Mistral", "llama-spm", {"head_dim": 16}, shards=3),
    "Mixtral": Checkpoint(
        "Mixtral", "llama-spm", {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}, shards=2
    ),
    "Qwen2": Checkpoint(
        "Qwen2",
        "qwen2",
        {"rope_scaling": YARN},
        files={"generation_config.json": {"temperature": 0.5, "top_k": 20}},
    ),
    "Qwen3": Checkpoint("Qwen3", "qwen2", QWEN3, shards=2),
    "Qwen3-MoE": Checkpoint(
        "Qwen3Moe",
        "qwen2",
        QWEN3 | {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    ),
    "Qwen3-Embedding": Checkpoint(
        "Qwen3",
        "qwen2",
        QWEN3,
        prefix="",
        files={
            "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}],
            "1_Pooling/config.json": {"pooling_mode_lasttoken": True},
        },
    ),
    "Qwen3-Reranker": Checkpoint("Qwen3", "qwen2", QWEN3),
}
