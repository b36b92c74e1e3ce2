use std::fs;

use super::*;

fn metadata() -> Metadata {
    [
        ("general.architecture", "llama".into()),
        ("general.file_type", 15_u32.into()),
        ("llama.context_length", 8192_u64.into()),
        (
            "tokenizer.ggml.tokens",
            vec!["é".to_owned(), String::new()].into(),
        ),
        ("x.flag", true.into()),
        ("x.scores", vec![0.5_f32, -1.0].into()),
        ("x.signed", (-3_i16).into()),
    ]
    .into_iter()
    .map(|(key, value)| (key.to_owned(), value))
    .collect()
}

fn specs() -> [TensorSpec; 2] {
    let spec = |name: &str, dims: &[u64], id| TensorSpec {
        name: name.to_owned(),
        dims: dims.to_vec(),
        tensor_type: TensorType::from_id(id).unwrap(),
    };
    [spec("tensor.a", &[3], 0), spec("tensor.b", &[256, 2], 12)]
}

fn file(metadata: &Metadata) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), metadata, &specs()).unwrap();
    for piece in [&[1; 12][..], &[2; 144], &[2; 144]] {
        writer.append(piece).unwrap();
    }
    writer.finish().unwrap()
}

fn parse(bytes: &[u8]) -> Result<Header, ErrorKind> {
    Header::parse(bytes, bytes.len() as u64)
}

/// The message for a good file in which `patch` is written `skip` bytes after `landmark`.
fn error_after_patch(marker: &str, skip: usize, patch: &[u8]) -> String {
    let mut bytes = file(&metadata());
    let mut windows = bytes.windows(marker.len());
    let start = windows.position(|window| window == marker.as_bytes());
    let start = start.unwrap() + marker.len() + skip;
    bytes[start..start + patch.len()].copy_from_slice(patch);
    parse(&bytes).unwrap_err().to_string()
}

#[test]
fn what_is_written_is_read_back() {
    let bytes = file(&metadata());
    let header = parse(&bytes).unwrap();
    assert_eq!(header.metadata, metadata());
    assert_eq!(header.architecture(), Some("llama"));
    assert_eq!(header.quantization(), Some("Q4_K_M"));
    assert_eq!(header.context_length(), Some(8192));
    assert_eq!(header.vocab_size(), Some(2));
    assert_eq!(header.parameters(), 3 + 512);
    assert_eq!(header.data_offset % 32, 0);
    let expected = TensorInfo {
        name: "tensor.b".into(),
        dims: vec![256, 2],
        ggml_type: 12,
        offset: header.data_offset + 32,
        bytes: 288,
    };
    assert_eq!(header.tensors[1], expected);
    assert_eq!(bytes[usize::try_from(expected.offset).unwrap()..], [2; 288]);
}

#[test]
fn without_a_file_type_the_largest_tensor_names_the_quantisation() {
    let header = parse(&file(&Metadata::new())).unwrap();
    assert_eq!(header.quantization(), Some("Q4_K"));
}

#[test]
fn the_writer_wants_exactly_the_declared_data() {
    let mut writer = Writer::new(Vec::new(), &metadata(), &specs()).unwrap();
    assert!(writer.append(&[0; 13]).is_err());
    assert!(writer.finish().is_err());
}

#[test]
fn a_file_cut_anywhere_is_truncated() {
    let bytes = file(&metadata());
    for length in MAGIC.len()..bytes.len() {
        let kind = parse(&bytes[..length]).unwrap_err();
        assert!(matches!(kind, ErrorKind::Truncated { .. }), "{kind}");
    }
}

#[test]
fn no_damaged_byte_yields_a_panic_or_a_tensor_outside_the_file() {
    let good = file(&metadata());
    for index in 0..good.len() {
        for byte in [0, 1, 9, 0x7f, 0x80, 0xff] {
            let mut bytes = good.clone();
            bytes[index] = byte;
            for tensor in parse(&bytes).iter().flat_map(|header| &header.tensors) {
                assert!(tensor.offset + tensor.bytes <= bytes.len() as u64);
            }
        }
    }
}

#[test]
fn hostile_headers_are_refused_with_the_reason() {
    let huge = &u64::MAX.to_le_bytes()[..];
    for (marker, skip, patch, expected) in [
        ("GGUF", 0, &[1][..], "version 1"),
        ("GGUF", 4, huge, "tensors, over the limit"),
        ("GGUF", 12, huge, "keys, over the limit"),
        ("GGUF", 20, huge, "bytes in a name"),
        ("architecture", 4, huge, "bytes of header"),
        ("ggml.tokens", 8, huge, "strings, over the limit"),
        ("x.scores", 8, huge, "bytes of header"),
        ("x.scores", 4, &[9], "unknown type"),
        ("x.s", 0, b"igned", "appears twice"),
        ("tensor.", 0, b"b", "appears twice"),
        ("tensor.b", 0, &[5], "dimensions"),
        ("tensor.b", 4, &[1], "shape"),
        ("tensor.b", 12, huge, "shape"),
        ("tensor.b", 20, &[4], "type 4"),
        ("tensor.b", 24, &[0], "does not follow"),
        ("tensor.b", 24, huge, "does not follow"),
    ] {
        let message = error_after_patch(marker, skip, patch);
        assert!(message.contains(expected), "{expected}: {message}");
    }
}

#[test]
fn errors_say_what_the_file_is() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    for (bytes, expected) in [
        (&b""[..], "is empty"),
        (b"\n<!DOCTYPE HTML><title>", "is an HTML page"),
        (
            b"version https://git-lfs.github.com/spec/v1",
            "is a Git LFS pointer",
        ),
        (b"\x02\0\0\0\0\0\0\0{}", "is a safetensors file"),
        (b"GG", "is not a GGUF"),
    ] {
        fs::write(&path, bytes).unwrap();
        let message = Header::read(&path).unwrap_err().to_string();
        assert!(message.contains(&format!("m.gguf {expected}")), "{message}");
    }
    let kind = Header::read(&folder).unwrap_err().kind;
    assert!(matches!(kind, ErrorKind::Folder));
}
