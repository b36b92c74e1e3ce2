//! ggml's layouts for a weight.

use std::ptr::null_mut;

use check::{Layout, to_usize};
use ggml_sys::{MAX_SRC, Op, Tensor, Type};

use crate::Error;
use crate::backend::Backend;
use weights::Region;

/// Repacks a dense weight if native llama.cpp would. Also returns the number of the layout.
pub fn make(
    backend: &Backend,
    layout: &Layout,
    bytes: &[u8],
) -> Result<Option<(u32, Region)>, Error> {
    for (number, repacking) in (0..).zip(backend.repackings()) {
        let (mut repacked, size) = repacking.tensor(&tensor(layout));
        if can_multiply(backend, repacked) {
            let region = Region::zeroed(to_usize(size))
                .map_err(Error::io("get memory to repack a weight"))?;
            repacked.data = region.base().cast();
            // SAFETY: an op supports the tensor, `region` has the size it needs, and `bytes` is all of it.
            unsafe { repacking.fill(&mut repacked, bytes) };
            return Ok(Some((number, region)));
        }
    }
    Ok(None)
}

fn tensor(layout: &Layout) -> Tensor {
    Tensor {
        r#type: layout.r#type as u32,
        ne: layout.ne,
        nb: layout.nb,
        ..Tensor::ZERO
    }
}

/// Whether the back end supports a product with a batch of tokens, as llama.cpp's loader asks.
fn can_multiply(backend: &Backend, mut weight: Tensor) -> bool {
    const TOKENS: u64 = 512;
    let [columns, rows, experts, _] = weight.ne;
    let (op, batch) = if experts == 1 {
        (Op::MulMat, [TOKENS, 1])
    } else {
        (Op::MulMatId, [1, TOKENS])
    };
    let dense = |r#type: Type, ne| Layout::dense(r#type as u32, ne).as_ref().map(tensor);
    let operands = (
        dense(Type::F32, [columns, batch[0], batch[1], 1]),
        dense(Type::I32, [1, TOKENS, 1, 1]),
        dense(Type::F32, [rows, batch[0], batch[1], 1]),
    );
    let (Some(mut input), Some(mut ids), Some(product)) = operands else {
        return false;
    };
    let mut src = [null_mut(); MAX_SRC];
    src[..3].copy_from_slice(&[
        &raw mut weight,
        &raw mut input,
        if experts == 1 {
            null_mut()
        } else {
            &raw mut ids
        },
    ]);
    // SAFETY: the node has its op's operands, which live to the end of this function.
    unsafe {
        backend.supports(&Tensor {
            op: op as u32,
            src,
            ..product
        })
    }
}
