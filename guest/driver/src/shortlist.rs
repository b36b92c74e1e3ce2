//! Gives llama.cpp's sampler a shortlist of tokens in place of the whole vocabulary.
//!
//! For each token, `common_sampler_sample` lists the whole vocabulary as candidates, which is slow
//! in an emulator. Where its chain starts with top-k, after nothing but a few biases, we hand it
//! only the candidates that [can matter](top_k::survivors). It takes them as it would a back end's.
//! If a grammar rejects the sampled token, the second attempt gets the whole vocabulary.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use crate::sampler::{Raw, call, name};
use crate::top_k;

type Context = *mut c_void;

/// The most biases, as each is searched for in the shortlist.
const MAX_BIASES: usize = 64;

/// What we know of a live sampler.
enum SamplerInfo {
    TopK(usize),
    /// A logit bias, with the tokens that it changes, in order.
    Bias(Vec<usize>),
    /// A chain that is the first to see the candidates: no reasoning budget comes before it.
    FirstChain,
}

fn known() -> MutexGuard<'static, FxHashMap<usize, SamplerInfo>> {
    static KNOWN: LazyLock<Mutex<FxHashMap<usize, SamplerInfo>>> = LazyLock::new(Mutex::default);
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The state of the call to `common_sampler_sample` that this thread is in.
#[derive(Default)]
struct Call {
    /// The call's sampler chain, until any sampler has been applied.
    chain: Option<Raw>,
    /// Whether the shortlist is yet to be taken.
    is_offered: bool,
    tokens: Vec<i32>,
    logit_bits: Vec<i32>,
}

thread_local! {
    static CALL: RefCell<Call> = RefCell::default();
}

pub fn note_top_k(sampler: Raw, k: usize) {
    known().insert(sampler.addr(), SamplerInfo::TopK(k));
}

/// Records whether a chain is applied first. Call this before applying any non-null sampler.
pub fn note_applied(sampler: Raw) {
    if CALL.with_borrow_mut(|call| call.chain.take()) == Some(sampler) {
        known().insert(sampler.addr(), SamplerInfo::FirstChain);
    }
}

/// `llama_logit_bias`.
#[repr(C)]
struct Bias {
    token: i32,
    bias: f32,
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_sampler_init_logit_bias(
    n_vocab: i32,
    count: i32,
    biases: *const Bias,
) -> Raw {
    // SAFETY: as the caller promises.
    let sampler = unsafe {
        call!(
            c"llama_sampler_init_logit_bias" as fn(i32, i32, *const Bias) -> Raw,
            n_vocab,
            count,
            biases
        )
    };
    if let Ok(count @ 1..=MAX_BIASES) = count.try_into() {
        // SAFETY: the caller passes `count` biases.
        let biases = unsafe { std::slice::from_raw_parts(biases, count) };
        let mut tokens = Vec::from_iter(biases.iter().filter_map(|it| it.token.try_into().ok()));
        tokens.sort_unstable();
        // In a shortlist, a token would get only the first of two biases.
        if tokens.is_sorted_by(|a, b| a < b) {
            known().insert(sampler.addr(), SamplerInfo::Bias(tokens));
        }
    }
    sampler
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_sampler_free(sampler: Raw) {
    // SAFETY: as the caller promises.
    unsafe {
        // A chain frees its members by a call that may not come here.
        for freed in members(sampler).chain([sampler]) {
            known().remove(&freed.addr());
        }
        call!(c"llama_sampler_free" as fn(Raw) -> (), sampler);
    }
}

/// A chain's members, or none if `chain` is another kind of sampler.
///
/// # Safety
/// `chain` must be null, or outlive the iterator.
unsafe fn members(chain: Raw) -> impl Iterator<Item = Raw> {
    // SAFETY: as the caller promises. Past the end the function returns null.
    let member = move |index| unsafe {
        call!(
            c"llama_sampler_chain_get" as fn(Raw, i32) -> Raw,
            chain,
            index
        )
    };
    (0..).map(member).take_while(|member| !member.is_null())
}

/// Stores in `call` the tokens that can matter to `chain`. `None` if we cannot tell.
///
/// # Safety
/// `chain` must be alive, and `row` one of the context's outputs.
unsafe fn shortlist(chain: Raw, context: Context, row: i32, call: &mut Call) -> Option<()> {
    let (known, mut biased) = (known(), None);
    known.get(&chain.addr())?;
    // SAFETY: as the caller promises.
    unsafe {
        for member in members(chain) {
            // A name starts with `?` if its sampler does nothing, and `+` if it is on the device.
            match (name(member).to_bytes(), known.get(&member.addr())) {
                ([b'?', ..], _) => {}
                (b"logit-bias", Some(SamplerInfo::Bias(tokens))) if biased.is_none() => {
                    biased = Some(&tokens[..])
                }
                (b"top-k", Some(&SamplerInfo::TopK(k))) => {
                    let bits = logit_bits(context, row)?;
                    let kept = top_k::survivors(bits, |&bits| bits, k, biased.unwrap_or_default())?;
                    call.logit_bits = kept.iter().map(|&token| bits[token]).collect();
                    call.tokens = kept
                        .into_iter()
                        .map(|token| token.try_into().ok())
                        .collect::<Option<_>>()?;
                    return Some(());
                }
                _ => break,
            }
        }
    }
    None
}

/// A row's logits. `None` if a sampler on the device has left only some of them.
///
/// # Safety
/// `context` must be alive, and decode nothing while the result is in use.
unsafe fn logit_bits<'a>(context: Context, row: i32) -> Option<&'a [i32]> {
    // SAFETY: as the caller promises. A row has a logit for each token of the vocabulary.
    unsafe {
        let model = call!(c"llama_get_model" as fn(Context) -> Raw, context);
        let vocabulary = call!(c"llama_model_get_vocab" as fn(Raw) -> Raw, model);
        let n_vocab = call!(c"llama_vocab_n_tokens" as fn(Raw) -> i32, vocabulary)
            .try_into()
            .ok()?;
        let logits = call!(
            c"llama_get_logits_ith" as fn(Context, i32) -> *const i32,
            context,
            row
        );
        let sampled = call!(
            c"llama_get_sampled_logits_ith" as fn(Context, i32) -> *const i32,
            context,
            row
        );
        (!logits.is_null() && sampled.is_null())
            .then(|| std::slice::from_raw_parts(logits, n_vocab))
    }
}

/// `common_sampler_sample`.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_Z21common_sampler_sampleP14common_samplerP13llama_contextib")]
unsafe extern "C-unwind" fn sample(
    sampler: Raw,
    context: Context,
    row: i32,
    is_grammar_first: bool,
) -> i32 {
    // SAFETY: as the caller promises.
    unsafe {
        let chain = call!(
            c"_Z18common_sampler_getPK14common_sampler" as fn(Raw) -> Raw,
            sampler
        );
        CALL.with_borrow_mut(|call| {
            call.chain = Some(chain);
            call.is_offered = !is_grammar_first && shortlist(chain, context, row, call).is_some();
        });
        let token = call!(
            c"_Z21common_sampler_sampleP14common_samplerP13llama_contextib"
                as fn(Raw, Context, i32, bool) -> i32,
            sampler,
            context,
            row,
            is_grammar_first
        );
        CALL.take();
        token
    }
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_get_sampled_logits_ith(context: Context, row: i32) -> *const i32 {
    let ours = CALL.with_borrow(|call| call.is_offered.then_some(call.logit_bits.as_ptr()));
    // SAFETY: as the caller promises.
    ours.unwrap_or_else(|| unsafe {
        call!(
            c"llama_get_sampled_logits_ith" as fn(Context, i32) -> *const i32,
            context,
            row
        )
    })
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_get_sampled_candidates_ith(context: Context, row: i32) -> *const i32 {
    let ours = CALL.with_borrow(|call| call.is_offered.then_some(call.tokens.as_ptr()));
    // SAFETY: as the caller promises.
    ours.unwrap_or_else(|| unsafe {
        call!(
            c"llama_get_sampled_candidates_ith" as fn(Context, i32) -> *const i32,
            context,
            row
        )
    })
}

/// The shortlist's length. The sampler asks for it last, so this ends the offer.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_get_sampled_logits_count_ith(context: Context, row: i32) -> u32 {
    let ours = CALL
        .with_borrow_mut(|call| std::mem::take(&mut call.is_offered).then_some(call.tokens.len()));
    match ours {
        Some(count) => count.try_into().expect("tokens have 32 bits"),
        // SAFETY: as the caller promises.
        None => unsafe {
            call!(
                c"llama_get_sampled_logits_count_ith" as fn(Context, i32) -> u32,
                context,
                row
            )
        },
    }
}
