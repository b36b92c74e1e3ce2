//! What the driver knows of each request's chain of samplers.
//!
//! Each function that makes a sampler only records its arguments, and calls the real function. The
//! settings say whether a shortlist will do for the chain. With its random numbers, they also let a
//! device predict the server's next token, and start on it.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rand_mt::Mt;
use rustc_hash::FxHashMap;
use wire::message::Draw;

use crate::sampler::{Raw, call};
use crate::top_k;

/// The most biases, as each is searched for in a shortlist.
const MAX_BIASES: usize = 64;

/// `llama_logit_bias`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Bias {
    pub token: u32,
    pub bias: f32,
}

/// The start of a chain that adds a few biases and then keeps the best `k` tokens.
#[derive(Debug)]
pub struct TopK {
    pub k: usize,
    /// At most one for a token, by rising token.
    pub biases: Vec<Bias>,
}

struct Chain {
    /// `None` if anything else sees the candidates first.
    top_k: Option<Arc<TopK>>,
    next_draw: Draw,
    /// A copy of the chain's generator, one draw ahead. `None` for a greedy chain.
    generator: Option<Mt>,
}

/// The arguments of the samplers that this thread has made for one chain.
struct Settings {
    draw: Draw,
    /// `None` if there are too many, or two for a token: a shortlist would get only the first.
    biases: Option<Vec<Bias>>,
    has_reasoning_budget: bool,
}

impl Settings {
    const NEUTRAL: Self = Self {
        draw: Draw {
            top_k: 0,
            temperature: 1f32.to_bits(),
            ..Draw::GREEDY
        },
        biases: None,
        has_reasoning_budget: false,
    };
}

thread_local! {
    static SETTINGS: RefCell<Settings> = const { RefCell::new(Settings::NEUTRAL) };
}

/// The live chains, by address.
fn chains() -> MutexGuard<'static, FxHashMap<usize, Chain>> {
    static CHAINS: LazyLock<Mutex<FxHashMap<usize, Chain>>> = LazyLock::new(Mutex::default);
    CHAINS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The address of a `common_sampler`'s chain.
///
/// # Safety
/// `samplers` must be null or alive.
pub unsafe fn of(samplers: Raw) -> Raw {
    // SAFETY: as the caller promises.
    unsafe {
        call!(
            c"_Z18common_sampler_getPK14common_sampler" as fn(Raw) -> Raw,
            samplers
        )
    }
}

/// Runs `init`, and records the chain of its result.
///
/// # Safety
/// `init` must return a live `common_sampler`.
pub unsafe fn record(init: impl FnOnce() -> Raw) -> Raw {
    SETTINGS.set(Settings::NEUTRAL);
    let samplers = init();
    let settings = SETTINGS.replace(Settings::NEUTRAL);
    // SAFETY: as the caller promises.
    let (address, names) = unsafe { (of(samplers).addr(), active_members(of(samplers))) };
    let biases = match names[..] {
        [b"top-k", ..] => Some(Vec::new()),
        [b"logit-bias", b"top-k", ..] => settings.biases,
        _ => None,
    };
    let k = settings.draw.top_k as usize;
    let suits = (1..=top_k::MAX_HEAP_K).contains(&k) && !settings.has_reasoning_budget;
    let chain = Chain {
        top_k: biases
            .filter(|_| suits)
            .map(|biases| TopK { k, biases }.into()),
        next_draw: settings.draw,
        generator: None,
    };
    chains().insert(address, chain);
    samplers
}

/// The names of a chain's members, but for those that do nothing, whose names start with `?`.
///
/// # Safety
/// `chain` must outlive the result.
unsafe fn active_members<'a>(chain: Raw) -> Vec<&'a [u8]> {
    // SAFETY: as the caller promises. Past the end there is null, and a live sampler keeps its name.
    let name = |index| unsafe {
        let member = call!(
            c"llama_sampler_chain_get" as fn(Raw, i32) -> Raw,
            chain,
            index
        );
        let name = || call!(c"llama_sampler_name" as fn(Raw) -> *const c_char, member);
        (!member.is_null()).then(|| CStr::from_ptr(name()).to_bytes())
    };
    let names = (0..).map_while(name);
    names.filter(|name| !name.starts_with(b"?")).collect()
}

pub fn top_k(chain: Raw) -> Option<Arc<TopK>> {
    chains().get(&chain.addr())?.top_k.clone()
}

/// How the chain at that address will choose its next token.
pub fn next_draw(chain: usize) -> Draw {
    match chains().get(&chain) {
        Some(chain) if chain.generator.is_some() => chain.next_draw,
        _ => Draw::GREEDY,
    }
}

/// Notes that the chain has been applied that many times. C++ takes two words each time, low first.
pub fn advance(chain: Raw, draws: usize) {
    if let Some(chain) = chains().get_mut(&chain.addr())
        && let Some(generator) = &mut chain.generator
    {
        for _ in 0..2 * draws {
            chain.next_draw.random = generator.next_u32();
        }
    }
}

/// The server resets a chain, which picks its seed, just before a prompt's end.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_sampler_reset(sampler: Raw) {
    const NO_SEED: u32 = u32::MAX;
    // SAFETY: as the caller promises.
    unsafe { call!(c"llama_sampler_reset" as fn(Raw) -> (), sampler) };
    if let Some(chain) = chains().get_mut(&sampler.addr()) {
        // SAFETY: a recorded chain is alive.
        let seed = unsafe { call!(c"llama_sampler_get_seed" as fn(Raw) -> u32, sampler) };
        chain.generator = (seed != NO_SEED).then(|| Mt::new(seed));
    }
    advance(sampler, 1);
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_sampler_free(sampler: Raw) {
    chains().remove(&sampler.addr());
    // SAFETY: as the caller promises.
    unsafe { call!(c"llama_sampler_free" as fn(Raw) -> (), sampler) }
}

#[unsafe(no_mangle)]
extern "C" fn llama_sampler_init_top_k(k: i32) -> Raw {
    SETTINGS.with_borrow_mut(|it| it.draw.top_k = k.try_into().unwrap_or(0));
    // SAFETY: that is the function's type, and with a k above 0 it makes a top-k sampler.
    unsafe {
        let sampler = call!(c"llama_sampler_init_top_k" as fn(i32) -> Raw, k);
        if let Ok(k @ 1..) = k.try_into() {
            top_k::note(sampler, k);
        }
        sampler
    }
}

#[unsafe(no_mangle)]
extern "C" fn llama_sampler_init_top_p(p: f32, least: usize) -> Raw {
    SETTINGS.with_borrow_mut(|it| it.draw.top_p = p.to_bits());
    // SAFETY: that is the function's type.
    unsafe {
        call!(
            c"llama_sampler_init_top_p" as fn(f32, usize) -> Raw,
            p,
            least
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn llama_sampler_init_min_p(p: f32, least: usize) -> Raw {
    SETTINGS.with_borrow_mut(|it| it.draw.min_p = p.to_bits());
    // SAFETY: that is the function's type.
    unsafe {
        call!(
            c"llama_sampler_init_min_p" as fn(f32, usize) -> Raw,
            p,
            least
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn llama_sampler_init_temp_ext(temperature: f32, range: f32, power: f32) -> Raw {
    SETTINGS.with_borrow_mut(|it| it.draw.temperature = temperature.to_bits());
    // SAFETY: that is the function's type.
    unsafe {
        call!(
            c"llama_sampler_init_temp_ext" as fn(f32, f32, f32) -> Raw,
            temperature,
            range,
            power
        )
    }
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_sampler_init_logit_bias(
    n_vocab: i32,
    count: i32,
    biases: *const Bias,
) -> Raw {
    if let Ok(count @ 1..=MAX_BIASES) = count.try_into() {
        // SAFETY: the caller passes `count` biases.
        let mut biases = unsafe { std::slice::from_raw_parts(biases, count) }.to_vec();
        biases.sort_unstable_by_key(|it| it.token);
        let are_distinct = biases.is_sorted_by(|a, b| a.token < b.token);
        SETTINGS.with_borrow_mut(|it| it.biases = are_distinct.then_some(biases));
    }
    // SAFETY: as the caller promises.
    unsafe {
        call!(
            c"llama_sampler_init_logit_bias" as fn(i32, i32, *const Bias) -> Raw,
            n_vocab,
            count,
            biases
        )
    }
}

/// `common_reasoning_budget_init`. A budget sees the candidates before the chain, and can force any token.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_Z28common_reasoning_budget_initPK11llama_vocabRKSt6vectorIS2_IiSaIiEESaIS4_EES8_RKS4_i29common_reasoning_budget_state")]
unsafe extern "C-unwind" fn init_budget(
    vocabulary: Raw,
    starts: Raw,
    ends: Raw,
    forced: Raw,
    tokens: i32,
    state: i32,
) -> Raw {
    SETTINGS.with_borrow_mut(|it| it.has_reasoning_budget = true);
    // SAFETY: as the caller promises.
    unsafe {
        call!(
            c"_Z28common_reasoning_budget_initPK11llama_vocabRKSt6vectorIS2_IiSaIiEESaIS4_EES8_RKS4_i29common_reasoning_budget_state"
                as fn(Raw, Raw, Raw, Raw, i32, i32) -> Raw,
            vocabulary,
            starts,
            ends,
            forced,
            tokens,
            state
        )
    }
}
