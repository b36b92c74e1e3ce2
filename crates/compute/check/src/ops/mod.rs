//! The allow-list, and what each op asks of its operands.
//!
//! A rule states what its kernel assumes or asserts, which is often more than ggml's constructor
//! checks, and seldom less. [`node`] has the helpers that rules are written with.

mod attention;
mod convolve;
mod copy;
mod elementwise;
mod multiply;
mod node;
mod recurrent;
mod reduce;
mod resize;
mod types;

use ggml_sys::Op;
pub use multiply::suits_repacked;
pub(crate) use node::DeferredChecks;
use node::{CheckResult, Node};
pub use node::{MAX_SCRATCH, MAX_THREAD_SCRATCH};

use crate::{Rule, Tensor};

/// Whether an op is on the allow-list. Its operands may still be refused.
pub fn allows(op: Op) -> bool {
    rule(op).is_some()
}

/// Checks a node that has elements against the tensors before it.
pub(crate) fn check(tensor: &Tensor, earlier: &[Tensor]) -> Result<DeferredChecks, Rule> {
    let rule = rule(tensor.op).ok_or(Rule::NotAllowed(tensor.op))?;
    let mut node = Node::new(tensor, earlier)?;
    rule(&mut node)?;
    node.finish()
}

fn rule(op: Op) -> Option<fn(&mut Node) -> CheckResult> {
    Some(match op {
        Op::None | Op::Reshape | Op::View | Op::Permute | Op::Transpose => copy::view,
        Op::Dup | Op::Cont => copy::duplicate,
        Op::Cpy => copy::convert,
        Op::Set | Op::Acc => copy::patch,
        Op::GetRows => copy::get_rows,
        Op::SetRows => copy::set_rows,

        Op::Add | Op::Sub | Op::Mul | Op::Div => elementwise::binary,
        Op::AddId => elementwise::add_id,
        Op::Sqr | Op::Sqrt | Op::Log | Op::Sin | Op::Cos | Op::Clamp => elementwise::map,
        Op::Unary => elementwise::unary,
        Op::Scale => elementwise::scale,
        Op::LeakyRelu => elementwise::leaky_relu,
        Op::Glu => elementwise::glu,
        Op::Fill => elementwise::fill,
        Op::Arange => elementwise::arange,
        Op::Tri => elementwise::triangle,
        Op::TimestepEmbedding => elementwise::timestep_embedding,

        Op::Sum => reduce::sum,
        Op::SumRows | Op::Mean => reduce::sum_rows,
        Op::Cumsum => reduce::cumsum,
        Op::Norm | Op::L2Norm => reduce::norm,
        Op::RmsNorm => reduce::rms_norm,
        Op::GroupNorm => reduce::group_norm,
        Op::Argmax => reduce::argmax,
        Op::Argsort => reduce::argsort,
        Op::TopK => reduce::top_k,

        Op::MulMat => multiply::mul_mat,
        Op::MulMatId => multiply::mul_mat_id,
        Op::OutProd => multiply::out_prod,
        Op::SolveTri => multiply::solve_triangle,
        Op::Dsv4HcComb => multiply::hyper_combine,
        Op::Dsv4HcPre => multiply::hyper_pre,
        Op::Dsv4HcPost => multiply::hyper_post,

        Op::SoftMax => attention::soft_max,
        // Inference uses the backward form too, to undo a rotation.
        Op::Rope | Op::RopeBack => attention::rope,
        Op::FlashAttnExt => attention::flash,
        Op::LightningIndexer => attention::lightning_indexer,
        Op::TopKMask => attention::top_k_mask,

        Op::SsmConv => recurrent::ssm_conv,
        Op::SsmScan => recurrent::ssm_scan,
        Op::RwkvWkv6 => recurrent::wkv6,
        Op::RwkvWkv7 => recurrent::wkv7,
        Op::GatedLinearAttn => recurrent::gated_linear,
        Op::GatedDeltaNet => recurrent::gated_delta_net,

        Op::Im2col => convolve::im2col,
        Op::Im2col3d => convolve::im2col_3d,
        Op::Col2im1d => convolve::col2im_1d,
        Op::Conv2d => convolve::conv_2d,
        Op::Conv3d => convolve::conv_3d,
        Op::Conv2dDw => convolve::depthwise_2d,
        Op::ConvTranspose1d => convolve::transposed_1d,
        Op::ConvTranspose2d => convolve::transposed_2d,
        Op::Pool1d => convolve::pool_1d,
        Op::Pool2d => convolve::pool_2d,

        Op::Repeat => resize::repeat,
        Op::Concat => resize::concat,
        Op::Diag => resize::diagonal,
        Op::Pad => resize::pad,
        Op::PadReflect1d => resize::pad_reflect,
        Op::Roll => resize::roll,
        Op::Upscale => resize::upscale,

        // These call a function pointer from their parameters.
        Op::MapCustom1 | Op::MapCustom2 | Op::MapCustom3 | Op::Custom => return None,
        // These are for training.
        Op::CountEqual
        | Op::CrossEntropyLoss
        | Op::CrossEntropyLossBack
        | Op::FlashAttnBack
        | Op::GetRowsBack
        | Op::Im2colBack
        | Op::OptStepAdamw
        | Op::OptStepSgd
        | Op::Pool2dBack
        | Op::RepeatBack
        | Op::RmsNormBack
        | Op::SigmoidBack
        | Op::SiluBack
        | Op::SoftMaxBack => return None,
        // No model uses these.
        Op::AddRelPos | Op::GetRelPos | Op::Sleep | Op::WinPart | Op::WinUnpart => return None,
    })
}
