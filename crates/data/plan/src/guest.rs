//! The memory of a Linux guest. It holds no weights or KV cache, so the model's size is irrelevant.

use models::gguf::Header;

use crate::{CHECKPOINTS, Setup};

/// The memory of the kernel, the image, the mailbox and llama-server.
const BASE: u64 = 208 << 20;
/// The peak memory for each byte of a request while it is parsed and tokenised.
const PARSED_SIZE: u64 = 80;

/// The peak memory for each byte of an encoded image or sound, in copies and while decoding.
const DECODED_SIZE: u64 = 16;

/// The request sizes that a guest needs memory for, besides its server.
#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    /// The bytes of requests that may be in the server at once, and the bytes of their media.
    pub text_bytes: u32,
    pub media_bytes: u32,
}

/// A guest's memory size. It is generous, as pages that are never touched cost the host nothing.
pub fn guest_bytes(header: &Header, setup: &Setup, allowed: RequestLimits) -> u64 {
    let requests =
        u64::from(allowed.text_bytes) * PARSED_SIZE + u64::from(allowed.media_bytes) * DECODED_SIZE;
    BASE + requests + guest_model_bytes(header, setup)
}

/// The part of a guest's memory that each model in it takes.
pub fn guest_model_bytes(header: &Header, setup: &Setup) -> u64 {
    let (ctx, slots) = (u64::from(setup.ctx), u64::from(setup.parallel));
    // The header is untrusted, so each figure is capped at a bound that no real model comes near.
    let parameter = |key| header.hyperparameter(key).unwrap_or(0).min(1 << 16);
    let vocabulary = header.vocab_size().unwrap_or(0).min(1 << 22);
    let (width, layers) = (
        parameter("embedding_length"),
        parameter("block_count").min(1 << 10),
    );

    // The tokenizer's tables; and for each slot its logits and the sampler's candidates.
    let tokens = vocabulary * (768 + slots * 64);
    // A batch's embeddings and attention masks; and the record of what each KV cell holds.
    let batch = u64::from(setup.batch).min(1 << 24);
    let inputs = batch * (width * 8 + ctx * 4) + ctx * slots * 256;
    // What a checkpoint saves: a recurrent model's state, or the keys and values of the window.
    let state = parameter("ssm.inner_size") * (parameter("ssm.state_size") + 8)
        + width * parameter("wkv.head_size");
    let window = parameter("attention.sliding_window").min(ctx) * width;
    // While a slot is saved or restored, the guest has one more copy of its checkpoints.
    let checkpoints =
        (layers * (state + window) * 4).min(1 << 30) * u64::from(CHECKPOINTS) * (slots + 1);
    tokens + inputs + checkpoints
}
