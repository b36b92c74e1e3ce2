//! Tells from a model's header and a VM's flags whether its graphs are of a decoder that an executor runs.
//!
//! Each reason completes the word "as".

use ggml_sys::Type;
use models::gguf::{Header, TensorInfo, TensorType, Value};

const ARCHITECTURES: [&str; 3] = ["llama", "qwen2", "qwen3"];

/// The tensors of those decoders, without their layer and their `.weight` or `.bias`.
const TENSORS: &str = "token_embd output_norm output rope_freqs rope_factors_long rope_factors_short attn_norm attn_q \
    attn_k attn_v attn_output attn_q_norm attn_k_norm ffn_norm ffn_gate ffn_up ffn_down";

/// The flags that add to a graph or change it, each group with the values that do not.
const FLAGS: [(&str, &[&str]); 3] = [
    ("-fa --flash-attn", &["on", "auto"]),
    (
        "-ctk --cache-type-k -ctv --cache-type-v -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd \
         --cache-type-v-draft --spec-draft-type-v",
        &["f16"],
    ),
    (
        "--embedding --embeddings --rerank --reranking --pooling -bs --backend-sampling --override-kv --attention",
        &[],
    ),
];

pub(crate) fn changing_flag(given: &[String]) -> Option<&String> {
    let changes = |&(index, flag): &(usize, &String)| {
        let value = given.get(index + 1).map_or("", String::as_str);
        let name = flag.split('=').next().unwrap_or(flag).replace('_', "-");
        FLAGS.iter().any(|(group, harmless)| {
            group.split_whitespace().any(|it| it == name) && !harmless.contains(&value)
        })
    };
    Some(given.iter().enumerate().find(changes)?.1)
}

/// Why an executor cannot run a model on a GPU, or on the CPU. It follows the words "the model".
pub(crate) fn of_header(header: &Header, is_gpu: bool) -> Option<String> {
    let architecture = header.architecture().unwrap_or("unknown");
    if !ARCHITECTURES.contains(&architecture) {
        return Some(format!("is of the architecture {architecture}"));
    }
    let number = |key| header.hyperparameter(key);
    let usual = || number("embedding_length")?.checked_div(number("attention.head_count")?);
    let width = number("attention.key_length").or_else(usual).unwrap_or(0);
    let others = ["attention.value_length", "rope.dimension_count"].map(number);
    if others.iter().flatten().any(|&it| it != width) {
        return Some("has heads of several sizes, or rotates only part of each".into());
    }
    if is_gpu
        && (!cuda::HEAD_WIDTHS.contains(&width)
            || number("attention.head_count") > Some(cuda::MAX_HEADS))
    {
        return Some("has over 256 heads, or heads that are not of 64 or 128 elements".into());
    }
    let causal = header
        .metadata
        .get(&format!("{architecture}.attention.causal"));
    if causal == Some(&Value::Bool(false)) {
        return Some("attends to later tokens".into());
    }
    header
        .tensors
        .iter()
        .find_map(|it| of_tensor(it).or_else(|| of_matrix_on_gpu(it, header).filter(|_| is_gpu)))
}

fn of_tensor(tensor: &TensorInfo) -> Option<String> {
    let mut parts = tensor.name.rsplit('.');
    let (kind, role) = (parts.next(), parts.next().unwrap_or_default());
    if !matches!(kind, Some("weight" | "bias")) || !TENSORS.split_whitespace().any(|it| it == role)
    {
        return Some(format!("has the tensor {}", tensor.name.escape_default()));
    }
    let name = TensorType::from_id(tensor.ggml_type).map_or("unknown", |it| it.name);
    let has_kernel = Type::from_raw(tensor.ggml_type).is_some_and(cuda::has_format);
    (!has_kernel).then(|| format!("has {name} weights"))
}

fn of_matrix_on_gpu(tensor: &TensorInfo, header: &Header) -> Option<String> {
    if tensor.dims.len() > 1 && !tensor.dims[0].is_multiple_of(cuda::COLUMN_MULTIPLE) {
        return Some("has rows whose length is not a multiple of 64".into());
    }
    let up = tensor
        .name
        .contains("ffn_gate")
        .then(|| tensor.name.replace("ffn_gate", "ffn_up"))?;
    let differs = |it: &TensorInfo| it.name == up && it.ggml_type != tensor.ggml_type;
    (header.tensors.iter().any(differs))
        .then(|| "has gate and up weights of different types".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(change: impl FnOnce(&mut Header)) -> Option<String> {
        let metadata = [
            ("general.architecture", "qwen2".into()),
            ("qwen2.embedding_length", 896u32.into()),
            ("qwen2.attention.head_count", 14u32.into()),
        ];
        let tensor = |name: &str| TensorInfo {
            name: format!("blk.0.{name}"),
            dims: vec![896, 896],
            ggml_type: Type::Q5_0 as u32,
            offset: 0,
            bytes: 0,
        };
        let mut header = Header {
            metadata: metadata.map(|(key, value)| (key.into(), value)).into(),
            tensors: ["ffn_gate.weight", "ffn_up.weight", "attn_q.bias"]
                .map(tensor)
                .into(),
            data_offset: 0,
        };
        change(&mut header);
        of_header(&header, true)
    }

    #[test]
    fn each_departure_from_a_plain_decoder_is_named() {
        let set = |key: &'static str, value: Value| {
            header(|it| drop(it.metadata.insert(key.into(), value)))
        };
        assert_eq!(header(|_| ()), None);
        let cases = [
            (
                set("general.architecture", "gemma3".into()),
                "architecture gemma3",
            ),
            (set("qwen2.attention.key_length", 256u32.into()), "heads"),
            (set("qwen2.rope.dimension_count", 32u32.into()), "heads"),
            (
                header(|it| it.tensors[0].name = "blk.0.ffn_gate_exps.weight".into()),
                "ffn_gate_exps",
            ),
            (
                header(|it| it.tensors[0].name = "blk.0.ffn_gate.scale".into()),
                "ffn_gate.scale",
            ),
            (
                header(|it| it.tensors[2].ggml_type = Type::IQ2_XS as u32),
                "IQ2_XS",
            ),
            (header(|it| it.tensors[2].dims[0] = 96), "multiple of 64"),
            (
                header(|it| it.tensors[1].ggml_type = Type::Q8_0 as u32),
                "different types",
            ),
        ];
        for (found, words) in cases {
            assert!(
                found.as_ref().is_some_and(|it| it.contains(words)),
                "{found:?} lacks {words:?}"
            );
        }
    }

    #[test]
    fn only_flags_that_change_the_graph_count() {
        let found =
            |text: &str| changing_flag(&Vec::from_iter(text.split(' ').map(String::from))).cloned();
        assert_eq!(found("-fa on --cache-type-k f16 -ub 1024"), None);
        assert_eq!(
            found("-ub 64 --flash_attn off").as_deref(),
            Some("--flash_attn")
        );
        assert_eq!(found("-ctv q8_0").as_deref(), Some("-ctv"));
        assert_eq!(found("--embeddings").as_deref(), Some("--embeddings"));
    }
}
