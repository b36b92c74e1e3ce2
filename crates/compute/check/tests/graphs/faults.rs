//! The kinds of bug that other remote back ends for ggml have had.

use check::{Graph, Rule, Topology};
use ggml_sys::{Op, Type};
use wire::message::{Address, Handle, MAX_TENSORS, Tensor};

use crate::builder::{Builder, FILE, MEMORY, SIZE, buffers};
use crate::samples::sample;

/// A graph in which tensor 2 is the product of tensors 0 and 1.
fn product() -> Builder {
    sample(Op::MulMat).unwrap()
}

#[test]
fn a_pointer_is_not_a_handle() {
    product().refuses("handle:", |g| {
        g[0].address.buffer = Handle(0x7f12_3456_7000)
    });
}

#[test]
fn a_null_buffer_does_not_skip_the_bounds_check() {
    product().refuses("handle:", |g| g[2].address = Address::NONE);
}

#[test]
fn a_freed_buffer_is_noticed() {
    let graph = product().check().unwrap();
    assert!(graph.uses(MEMORY) && !graph.uses(FILE));
    let refusal = Graph::check(&product().tensors, |_| None).unwrap_err();
    assert_eq!(refusal.rule, Rule::Handle(MEMORY.0));
}

#[test]
fn tensors_stay_inside_their_buffer() {
    let mut graph = product();
    graph[2].address.offset = SIZE - 8 * 5 * 4;
    graph.refuses("extent:", |g| g[2].address.offset += 4);
    graph.refuses("extent:", |g| g[2].address.offset = u64::MAX - 3);
    graph.refuses("extent:", |g| g[1].nb[1] = SIZE);
}

#[test]
fn sizes_cannot_overflow() {
    product().refuses("shape:", |g| g[1].ne = [1 << 16; 4]);
    product().refuses("shape:", |g| g[1].ne[1] = (-1i64).cast_unsigned());
    product().refuses("strides:", |g| g[1].nb[1] = 1 << 62);
}

#[test]
fn rows_are_whole_blocks_of_a_known_type() {
    product().refuses("shape:", |g| g[0].ne[0] = 255);
    product().refuses("type:", |g| g[0].r#type = 4);
    product().refuses("another type", |g| g[0].r#type = Type::I16 as u32);
}

#[test]
fn zero_and_undersized_strides_cannot_shrink_what_a_kernel_touches() {
    product().refuses("strides:", |g| g[0].nb[0] = 0);
    product().refuses("first stride", |g| g[1].nb[0] = 0);
    product().refuses("strides:", |g| g[2].nb[1] = 0);
    product().refuses("strides:", |g| g[2].nb[1] -= 4);
}

#[test]
fn operands_may_overlap_themselves() {
    for stride in [0, 4] {
        let mut graph = product();
        graph[1].nb[1] = stride;
        assert_eq!(
            graph.check().unwrap().extents()[1].unwrap().size,
            1024 + 4 * stride
        );
    }
}

#[test]
fn elements_are_aligned() {
    product().refuses("alignment:", |g| g[1].address.offset += 2);
    product().refuses("strides:", |g| g[1].nb[1] += 2);
    let skewed = |handle| {
        buffers(handle).map(|buffer| check::BufferInfo {
            page_offset: 1,
            ..buffer
        })
    };
    assert_eq!(
        Graph::check(&product().tensors, skewed).unwrap_err().rule,
        Rule::Alignment(0)
    );
}

#[test]
fn nothing_is_copied_from_a_tensor_without_elements() {
    let copy = sample(Op::Cpy).unwrap();
    copy.refuses("operand 0 to have elements", |g| g[0].ne[1] = 0);
    copy.refuses("as many elements", |g| g[0].ne[1] = 1);
}

#[test]
fn a_node_without_elements_is_hidden_from_ggml() {
    let mut graph = product();
    graph[2].ne[1] = 0;
    graph[2].address = Address::NONE;
    let graph = graph.check().unwrap();
    let node = &graph.topology().tensors()[2];
    assert_eq!(
        (node.op, node.src[0], graph.extents()[2]),
        (Op::None, None, None)
    );
}

#[test]
fn shapes_fit_the_op() {
    product().refuses("rows of one length", |g| g[1].ne[0] = 128);
    product().refuses("its result to have another shape", |g| g[2].ne[1] = 4);
}

#[test]
fn every_op_counts_its_operands() {
    product().refuses("more operands", |g| g[2].src[1] = Tensor::ABSENT);
    for graph in Op::ALL[1..].iter().filter_map(|&op| sample(op)) {
        if graph.last() > 0 {
            graph.refuses("fewer operands", |g| g[graph.last()].src[9] = 0);
        }
    }
}

#[test]
fn references_lead_only_backwards() {
    product().refuses("reference:", |g| g[2].src[1] = 2);
    product().refuses("reference:", |g| g[0].view_src = 1);
}

#[test]
fn no_function_pointer_is_called() {
    for op in [Op::MapCustom1, Op::MapCustom2, Op::MapCustom3, Op::Custom] {
        product().refuses("allow-list:", |g| g[2].op = op as u32);
    }
    product().refuses("op:", |g| g[2].op = 1000);
}

#[test]
fn a_skipped_node_keeps_no_op() {
    let mut graph = product();
    (graph[2].op, graph[2].flags) = (Op::Custom as u32, 0);
    assert_eq!(graph.check().unwrap().topology().tensors()[2].op, Op::None);
}

#[test]
fn a_file_is_never_written() {
    product().refuses("read-only:", |g| g[2].address.buffer = FILE);
    let copy = sample(Op::Cpy).unwrap();
    copy.refuses("the extent of the result", |g| g[1].address.buffer = FILE);
}

#[test]
fn a_view_lies_in_its_root() {
    let mut graph = product();
    let view = graph.head(1, 128);
    graph.refuses("view:", |g| g[view].address.offset -= 4);
    graph.refuses("view:", |g| g[view].address.offset += 516);
    graph.refuses("view:", |g| g[view].address.buffer = FILE);
    graph.refuses("view:", |g| g[view].view_src = 0);
}

#[test]
fn a_graph_has_a_bounded_size() {
    let tensors = vec![product()[0]; MAX_TENSORS + 1];
    assert!(Topology::check(&tensors[1..]).is_ok());
    assert_eq!(
        Topology::check(&tensors).unwrap_err().rule,
        Rule::TooMany(MAX_TENSORS + 1)
    );
}
