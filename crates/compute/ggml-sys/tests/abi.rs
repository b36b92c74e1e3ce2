//! Has the C++ compiler confirm, against the pinned headers, what this crate says of them.

use std::io::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use ggml_sys::backend::*;
use ggml_sys::*;

/// C++ expressions, and the values that they must have.
type Claims = Vec<(String, u64)>;

macro_rules! layouts {
    ($($rust:ty = $c:literal: $($field:ident)*;)*) => {
        vec![$(
            (format!("sizeof({})", $c), size_of::<$rust>() as u64),
            $((
                format!("offsetof({}, {})", $c, stringify!($field).trim_start_matches("r#")),
                offset_of!($rust, $field) as u64,
            ),)*
        )*]
    };
}

fn claims() -> Claims {
    let mut claims = layouts! {
        Tensor = "ggml_tensor": r#type buffer ne nb op op_params flags src view_src view_offs data name extra;
        HashSet = "ggml_hash_set": size used keys;
        Graph = "ggml_cgraph": size n_nodes n_leafs nodes grads grad_accs leafs use_counts visited_hash_set order uid;
        CustomParams = "ggml_custom_op_params": fun n_tasks userdata;
        BufferTypeFns = "ggml_backend_buffer_type_i": get_name alloc_buffer get_alignment get_max_size get_alloc_size;
        BufferType = "ggml_backend_buffer_type": iface device context;
        BufferFns = "ggml_backend_buffer_i": free_buffer get_base init_tensor memset_tensor set_tensor get_tensor
            cpy_tensor clear;
        Buffer = "ggml_backend_buffer": iface buft context size usage;
        Feature = "ggml_backend_feature": name value;
        OptimizeParams = "ggml_backend_graph_optimize_params": add_alloc_dep user_data;
        BackendFns = "ggml_backend_i": get_name free set_tensor_async get_tensor_async synchronize graph_compute
            graph_optimize;
        Backend = "ggml_backend": guid iface device context;
        DeviceCaps = "ggml_backend_dev_caps": r#async host_buffer buffer_from_host_ptr events mmap_support;
        DeviceProps = "ggml_backend_dev_props": name description memory_free memory_total r#type device_id caps;
        DeviceFns = "ggml_backend_device_i": get_name get_description get_memory get_type get_props init_backend
            get_buffer_type buffer_from_host_ptr supports_op supports_buft offload_op;
        Device = "ggml_backend_device": iface reg context;
        RegistryFns = "ggml_backend_reg_i": get_name get_device_count get_device get_proc_address;
        Registry = "ggml_backend_reg": api_version iface context;
    };
    let constants = [
        ("BACKEND_API_VERSION", API_VERSION.cast_unsigned()),
        ("STATUS_SUCCESS", STATUS_SUCCESS.cast_unsigned()),
        ("BACKEND_DEVICE_TYPE_CPU", DEVICE_TYPE_CPU),
        ("BACKEND_DEVICE_TYPE_GPU", DEVICE_TYPE_GPU),
        ("BACKEND_BUFFER_USAGE_ANY", USAGE_ANY),
        ("BACKEND_BUFFER_USAGE_WEIGHTS", USAGE_WEIGHTS),
        ("BACKEND_BUFFER_USAGE_COMPUTE", USAGE_COMPUTE),
        ("TENSOR_FLAG_INPUT", FLAG_INPUT),
        ("TENSOR_FLAG_OUTPUT", FLAG_OUTPUT),
        ("TENSOR_FLAG_COMPUTE", FLAG_COMPUTE),
    ];
    claims.extend(constants.map(|(name, value)| (format!("GGML_{name}"), value.into())));
    claims.push((
        "-GGML_N_TASKS_MAX".into(),
        (-N_TASKS_MAX).try_into().unwrap(),
    ));
    claims.push(("GGML_OP_COUNT".into(), Op::ALL.len() as u64));
    claims.extend(
        Op::ALL
            .iter()
            .map(|&op| (format!("GGML_OP_{op}"), op as u64)),
    );
    claims.extend(
        Type::ALL
            .iter()
            .map(|&kind| (format!("GGML_TYPE_{kind:?}"), kind as u64)),
    );
    claims
}

fn compile(claims: &Claims) -> Result<(), String> {
    let source =
        std::env::var_os("NEARMETAL_TEST_SOURCE").expect("`make test` sets NEARMETAL_TEST_SOURCE");
    let mut compiler = Command::new("c++")
        .args([
            "-std=c++17",
            "-fsyntax-only",
            "-Iinclude",
            "-Isrc",
            "-xc++",
            "-",
        ])
        .current_dir(PathBuf::from(source).join("ggml"))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut program = compiler.stdin.take().unwrap();
    writeln!(
        program,
        "#include \"ggml-impl.h\"\n#include \"ggml-backend-impl.h\""
    )
    .unwrap();
    for (expression, value) in claims {
        writeln!(
            program,
            "static_assert({expression} == {value}, \"{expression}\");"
        )
        .unwrap();
    }
    drop(program);
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[test]
fn sizes_offsets_and_numbers_are_those_of_the_headers() {
    compile(&claims()).unwrap();
    assert!(
        compile(&vec![("sizeof(ggml_tensor)".into(), 1)])
            .unwrap_err()
            .contains("sizeof(ggml_tensor)")
    );
}
