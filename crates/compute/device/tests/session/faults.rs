//! The bugs in checking a graph's structure that other remote back ends for ggml have had.

use ggml_sys::Type::F32;
use ggml_sys::{Op, Type};
use wire::message::{Address, CopyBytes, Fill, Handle, SetUsage, Tensor};
use zerocopy::IntoBytes;

use crate::builder::{Builder, MEMORY};
use crate::guest::{Guest, PRODUCT, SIZE, assert_refused, at};

/// Asserts that `graph` computes `expected`, and that once changed it is refused and writes nothing.
#[track_caller]
fn refuses(
    guest: &mut Guest,
    graph: &Builder,
    expected: &[f32],
    words: &str,
    change: impl FnOnce(&mut Builder),
) {
    assert_eq!(guest.compute(graph).unwrap(), expected);
    let result = graph[graph.last()];
    let blank = vec![0f32; expected.len()];
    guest.write(result.address, &blank).unwrap();
    let mut changed = graph.clone();
    change(&mut changed);
    assert_refused(guest.define(1, &changed), words);
    assert_refused(guest.run(1), "slot 1 holds no graph");
    assert_eq!(guest.floats(result), blank);
}

#[track_caller]
fn product_refuses(words: &str, change: impl FnOnce(&mut Builder)) {
    let mut guest = Guest::new();
    let graph = guest.product();
    refuses(&mut guest, &graph, &PRODUCT, words, change);
}

#[track_caller]
fn every_command_refuses(address: Address, words: &str) {
    let mut guest = Guest::new();
    let (good, size) = (at(MEMORY, 0), 4);
    guest.write(good, b"good").unwrap();
    assert_refused(guest.read(address, size), words);
    assert_refused(guest.write(address, b"evil"), words);
    assert_refused(
        guest.send(Fill {
            to: address,
            size,
            value: 1,
        }),
        words,
    );
    for (from, to) in [(address, good), (good, address)] {
        assert_refused(guest.send(CopyBytes { from, to, size }), words);
    }
    assert_eq!(guest.read(good, size).unwrap(), b"good");
}

#[test]
fn a_host_pointer_is_not_a_handle() {
    let secret = [1f32; 6];
    let pointer = Handle(secret.as_ptr().addr() as u64);
    product_refuses("rule on handle:", |g| g[0].address.buffer = pointer);
    every_command_refuses(at(pointer, 0), "rule on handle:");
    let mut guest = Guest::new();
    assert_refused(guest.free(pointer), "rule on handle:");
    assert_refused(
        guest.send(SetUsage {
            buffer: pointer,
            usage: 0,
        }),
        "rule on handle:",
    );
}

#[test]
fn a_null_buffer_does_not_skip_the_bounds_check() {
    let secret = [1f32; 6];
    let address = at(Handle::NONE, secret.as_ptr().addr() as u64);
    for tensor in 0..3 {
        product_refuses("rule on handle:", |g| g[tensor].address = address);
    }
    every_command_refuses(address, "rule on handle:");
}

#[test]
fn nothing_leaves_its_buffer() {
    let mut guest = Guest::new();
    let mut graph = guest.product();
    graph[2].address.offset = SIZE - 16;
    refuses(&mut guest, &graph, &PRODUCT, "rule on extent:", |g| {
        g[2].address.offset += 4
    });
    product_refuses("rule on extent:", |g| g[0].address.offset = u64::MAX - 3);
    product_refuses("rule on extent:", |g| g[1].nb[1] = SIZE);
    every_command_refuses(at(MEMORY, SIZE - 3), "rule on extent:");
    every_command_refuses(at(MEMORY, u64::MAX - 1), "rule on extent:");
}

#[test]
fn zero_and_undersized_strides_do_not_shrink_what_a_kernel_touches() {
    product_refuses("first stride", |g| g[0].nb[0] = 0);
    product_refuses("first stride", |g| g[1].nb = [0; 4]);
    product_refuses("rule on strides:", |g| g[2].nb = [0; 4]);
    product_refuses("rule on strides:", |g| g[2].nb[1] -= 4);
}

#[test]
fn a_copy_has_as_many_elements_on_each_side() {
    let mut guest = Guest::new();
    let mut graph = Builder::default();
    let from = guest.input(&mut graph, Type::I32, &[2, 2], &[1, 2, 3, 4]);
    let to = graph.leaf(F32, &[4]);
    graph.in_place(Op::Cpy, &[from, to], to);
    let copied = [1., 2., 3., 4.];
    refuses(
        &mut guest,
        &graph,
        &copied,
        "operand 0 to have elements",
        |g| g[from].ne[1] = 0,
    );
    refuses(
        &mut guest,
        &graph,
        &copied,
        "operand 1 to have elements",
        |g| g[to].ne[0] = 0,
    );
    refuses(&mut guest, &graph, &copied, "as many elements", |g| {
        g[from].ne[1] = 1
    });

    // Real graphs copy to an empty tensor, so that passes; but no kernel may run for it.
    let mut to_nothing = graph.clone();
    to_nothing[graph.last()].ne[0] = 0;
    guest.compute(&to_nothing).unwrap();
    assert_eq!(guest.floats(graph[to]), [0.; 4]);
}

#[test]
fn shapes_and_types_fit_the_op() {
    product_refuses("MUL_MAT needs rows of one length", |g| g[1].ne[0] = 2);
    product_refuses("its result to have another shape", |g| g[2].ne[1] = 1);
    product_refuses("more operands", |g| g[2].src[1] = Tensor::ABSENT);
    product_refuses("another type", |g| g[1].r#type = Type::I32 as u32);
    product_refuses("rule on shape:", |g| g[1].ne = [1 << 16; 4]);
    product_refuses("rule on reference:", |g| g[2].src[0] = 2);
}

#[test]
fn a_function_pointer_in_the_parameters_is_never_called() {
    extern "C" fn trap() {
        std::process::abort();
    }
    // As ggml's custom ops keep them: the function, then the number of tasks.
    let params = [(trap as *const ()).addr(), 1];
    for op in [Op::MapCustom1, Op::MapCustom2, Op::MapCustom3, Op::Custom] {
        product_refuses("rule on allow-list:", |g| {
            g[2].op = op as u32;
            g[2].params[..4]
                .as_mut_bytes()
                .copy_from_slice(params.as_bytes());
        });
    }
    product_refuses("rule on op:", |g| g[2].op = 1000);
}

#[test]
fn a_cached_graph_goes_with_any_of_its_buffers() {
    for tensor in 0..3 {
        let mut guest = Guest::new();
        let stays = guest.product();
        let mut goes = stays.clone();
        let buffer = guest.allocate(64);
        let contents = guest.floats(stays[tensor]);
        guest.write(at(buffer, 0), &contents).unwrap();
        goes[tensor].address = at(buffer, 0);
        assert_eq!(guest.compute(&goes).unwrap(), PRODUCT);
        guest.define(1, &goes).unwrap();
        guest.define(2, &stays).unwrap();

        guest.free(buffer).unwrap();
        // This buffer is likely to get the same memory.
        guest.allocate(64);
        assert_refused(guest.run(0), "slot 0 holds no graph");
        assert_refused(guest.run(1), "slot 1 holds no graph");
        assert_refused(guest.define(0, &goes), "rule on handle:");
        guest.run(2).unwrap();
        assert_eq!(guest.floats(stays[2]), PRODUCT);
    }
}
