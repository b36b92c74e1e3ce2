//! Gives llama.cpp's sampler a shortlist of tokens in place of the whole vocabulary.
//!
//! For each token, `common_sampler_sample` lists the whole vocabulary as candidates. If a grammar
//! rejects its choice, it lists them again and tries each on the grammar. Where its chain starts with
//! top-k, we hand it a shortlist from which top-k keeps the same tokens in the same order. It takes
//! that as it would a back end's.

use std::cell::RefCell;
use std::sync::Arc;

use wire::message::{Candidate, Ranking};

use crate::chain::{self, TopK};
use crate::grammar_filter::Grammar;
use crate::sampler::{Raw, call};
use crate::{driver, grammar_limit, logits, top_k};

/// The state of the call to `common_sampler_sample` that this thread is in.
#[derive(Default)]
struct Call {
    /// `None` if the chain needs every token.
    top_k: Option<Arc<TopK>>,
    /// The device's ranking of the row, and the logits of the biased tokens.
    ranked: Option<(Ranking, Vec<Candidate>)>,
    /// How many times the sampler has listed its candidates.
    attempts: usize,
    /// Whether the shortlist is yet to be taken.
    is_offered: bool,
    tokens: Vec<u32>,
    logit_bits: Vec<u32>,
}

thread_local! {
    static CALL: RefCell<Option<Call>> = const { RefCell::new(None) };
}

/// The `k` best tokens, if the ranking settles which they are and their order. With a tie, both
/// depend on the moves of top-k's heap. `biased` has the logit of each biased token.
fn from_ranking(
    top_k: &TopK,
    ranking: &[Candidate],
    biased: &[Candidate],
    is_allowed: impl Fn(u32) -> bool,
) -> Option<Vec<Candidate>> {
    let is_plain = |it: &&Candidate| {
        **it != Candidate::NONE
            && biased.iter().all(|other| other.token != it.token)
            && is_allowed(it.token)
    };
    let plain = ranking.iter().filter(is_plain).take(top_k.k + 1);
    let mut best = Vec::from_iter(plain.map(|&it| (it.logit(), it)));
    if best.len() <= top_k.k {
        return None;
    }
    for (&candidate, bias) in biased.iter().zip(&top_k.biases) {
        let is_allowed = is_allowed(candidate.token);
        let logit = bias.bias
            + if is_allowed {
                candidate.logit()
            } else {
                f32::NEG_INFINITY
            };
        if logit.is_nan() {
            return None;
        }
        best.insert(best.partition_point(|it| it.0 > logit), (logit, candidate));
    }
    let has_no_tie = best[..=top_k.k].is_sorted_by(|a, b| a.0 > b.0);
    has_no_tie.then(|| best[..top_k.k].iter().map(|it| it.1).collect())
}

/// The tokens of a whole row that [can matter](top_k::survivors) to top-k's heap.
fn from_row(top_k: &TopK, row: &[u32]) -> Option<Vec<Candidate>> {
    let biased = Vec::from_iter(top_k.biases.iter().map(|it| it.token as usize));
    let kept = top_k::survivors(row, |&bits| bits, top_k.k, &biased)?;
    let candidate = |index: usize| {
        Some(Candidate {
            token: index.try_into().ok()?,
            logit: row[index],
        })
    };
    kept.into_iter().map(candidate).collect()
}

/// As [`from_row`], when a grammar rejects all but the `allowed` tokens. The heap begins as the
/// vocabulary's first `k` tokens, and no later token enters it once rejected.
fn from_allowed(top_k: &TopK, row: &[u32], allowed: &[u32]) -> Option<Vec<Candidate>> {
    let biases = top_k.biases.iter().map(|it| it.token);
    let others = (0..).take(top_k.k).chain(biases.clone());
    let rejected = |token| Candidate {
        token,
        ..Candidate::NONE
    };
    let with_logit = |&token: &u32| Candidate {
        token,
        logit: row[token as usize],
    };
    let mut list = Vec::from_iter(allowed.iter().map(with_logit).chain(others.map(rejected)));
    // The sort is stable, so of two entries the allowed one stays.
    list.sort_by_key(|it| it.token);
    list.dedup_by_key(|it| it.token);
    row.get(list.last()?.token as usize)?;
    let index = |token| list.partition_point(|it| it.token < token);
    let biased = Vec::from_iter(biases.map(index));
    Some(
        match top_k::survivors(&list, |it| it.logit, top_k.k, &biased) {
            Some(kept) => kept.into_iter().map(|index| list[index]).collect(),
            None => list,
        },
    )
}

impl Call {
    /// The shortlist for the sampler's present attempt. `None` if it must have the whole vocabulary.
    ///
    /// # Safety
    /// The sampler must be listing its candidates for that output of `context`.
    unsafe fn shortlist(&self, context: Raw, output: i32) -> Option<Vec<Candidate>> {
        let top_k = self.top_k.as_ref()?;
        // SAFETY: as the caller promises.
        let vocabulary = || unsafe {
            let model = call!(c"llama_get_model" as fn(Raw) -> Raw, context);
            call!(c"llama_model_get_vocab" as fn(Raw) -> Raw, model)
        };
        // SAFETY: as the caller promises. A row has a logit for each token of the vocabulary.
        let row = || unsafe {
            let tokens = call!(c"llama_vocab_n_tokens" as fn(Raw) -> u32, vocabulary());
            let logits = logits::llama_get_logits_ith(context, output);
            (!logits.is_null()).then(|| std::slice::from_raw_parts(logits, tokens as usize))
        };
        let ranked = self.ranked.as_ref();
        if self.attempts == 1 {
            let best = ranked.and_then(|it| from_ranking(top_k, &it.0, &it.1, |_| true));
            return best.or_else(|| from_row(top_k, row()?));
        }
        let grammar = Some(grammar_limit::LAST_APPLIED.get()).filter(|it| !it.is_null())?;
        // SAFETY: a second attempt follows at once on the grammar's rejection of the first.
        let grammar = unsafe { Grammar::new(grammar, vocabulary()) };
        let best = ranked.and_then(|(ranking, biased)| {
            let listed = ranking
                .iter()
                .chain(biased)
                .filter(|&&it| it != Candidate::NONE);
            let tokens = listed.map(|it| it.token);
            let verdicts = tokens.clone().zip(grammar.allows(tokens));
            let allowed = Vec::from_iter(verdicts.filter(|it| it.1).map(|it| it.0));
            from_ranking(top_k, ranking, biased, |token| allowed.contains(&token))
        });
        best.or_else(|| {
            let row = row()?;
            from_allowed(top_k, row, &grammar.allowed(row.len().try_into().ok()?)?)
        })
    }
}

/// Notes the row that `chain` samples, and fetches what `top_k` needs of it from the device's reply.
fn fetch_ranking(
    chain: Raw,
    top_k: Option<&TopK>,
    logits: *const u32,
) -> Option<(Ranking, Vec<Candidate>)> {
    let mut driver = driver();
    let (rows, channel) = driver.link.logits()?;
    let place = rows.place(logits)?;
    logits::assign(rows.number(place), chain);
    let biased = top_k?.biases.iter().map(|it| {
        Some(Candidate {
            token: it.token,
            logit: rows.logit(channel, place, it.token as usize)?,
        })
    });
    Some((
        rows.ranking(channel, place)?,
        biased.collect::<Option<_>>()?,
    ))
}

/// `common_sampler_sample`.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(export_name = "_Z21common_sampler_sampleP14common_samplerP13llama_contextib")]
unsafe extern "C-unwind" fn sample(
    samplers: Raw,
    context: Raw,
    output: i32,
    is_grammar_first: bool,
) -> i32 {
    struct EndCall(Raw);
    impl Drop for EndCall {
        fn drop(&mut self) {
            chain::advance(self.0, CALL.take().map_or(0, |call| call.attempts));
        }
    }

    // SAFETY: as the caller promises.
    unsafe {
        let chain = chain::of(samplers);
        let top_k = chain::top_k(chain).filter(|_| !is_grammar_first);
        let ranked = fetch_ranking(chain, top_k.as_deref(), logits::locate(context, output));
        grammar_limit::LAST_APPLIED.take();
        CALL.set(Some(Call {
            top_k,
            ranked,
            ..Call::default()
        }));
        let _end = EndCall(chain);
        call!(
            c"_Z21common_sampler_sampleP14common_samplerP13llama_contextib"
                as fn(Raw, Raw, i32, bool) -> i32,
            samplers,
            context,
            output,
            is_grammar_first
        )
    }
}

/// The sampler asks for this first in each attempt, so this makes the offer.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn llama_get_sampled_logits_ith(context: Raw, output: i32) -> *const u32 {
    // SAFETY: as the caller promises. The result is not null if a sampler on the device has run.
    let sampled = unsafe {
        call!(
            c"llama_get_sampled_logits_ith" as fn(Raw, i32) -> *const u32,
            context,
            output
        )
    };
    let offer = |call: &mut Call| {
        call.attempts += 1;
        // SAFETY: within the call, only the sampler asks for logits.
        let shortlist = unsafe { call.shortlist(context, output) }?;
        (call.tokens, call.logit_bits) = shortlist.iter().map(|it| (it.token, it.logit)).unzip();
        call.is_offered = true;
        Some(call.logit_bits.as_ptr())
    };
    let ours =
        CALL.with_borrow_mut(|call| call.as_mut().filter(|_| sampled.is_null()).and_then(offer));
    ours.unwrap_or(sampled)
}

fn with_offer<T>(take: impl FnOnce(&mut Call) -> T) -> Option<T> {
    CALL.with_borrow_mut(|call| call.as_mut().filter(|call| call.is_offered).map(take))
}

/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_get_sampled_candidates_ith(context: Raw, output: i32) -> *const u32 {
    // SAFETY: as the caller promises.
    with_offer(|call| call.tokens.as_ptr()).unwrap_or_else(|| unsafe {
        call!(
            c"llama_get_sampled_candidates_ith" as fn(Raw, i32) -> *const u32,
            context,
            output
        )
    })
}

/// The shortlist's length. The sampler asks for it last, so this ends the offer.
///
/// # Safety
/// As for llama.cpp's.
#[unsafe(no_mangle)]
unsafe extern "C" fn llama_get_sampled_logits_count_ith(context: Raw, output: i32) -> u32 {
    let ours = with_offer(|call| {
        call.is_offered = false;
        call.tokens.len().try_into().expect("tokens have 32 bits")
    });
    // SAFETY: as the caller promises.
    ours.unwrap_or_else(|| unsafe {
        call!(
            c"llama_get_sampled_logits_count_ith" as fn(Raw, i32) -> u32,
            context,
            output
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chain::Bias;

    const ROW: [f32; 8] = [1.0, 9.0, 3.0, 8.0, 3.0, 7.0, 0.0, 6.0];

    fn top_k(k: usize, biases: &[(u32, f32)]) -> TopK {
        let biases = biases
            .iter()
            .map(|&(token, bias)| Bias { token, bias })
            .collect();
        TopK { k, biases }
    }

    fn best(k: usize, biases: &[(u32, f32)], rejected: &[u32]) -> Option<Vec<u32>> {
        let candidate = |token: u32| Candidate {
            token,
            logit: ROW[token as usize].to_bits(),
        };
        let ranking = [1, 3, 5, 7, 2, 4].map(candidate);
        let biased = Vec::from_iter(biases.iter().map(|it| candidate(it.0)));
        let is_allowed = |token| !rejected.contains(&token);
        let best = from_ranking(&top_k(k, biases), &ranking, &biased, is_allowed)?;
        assert!(best.iter().all(|&it| it == candidate(it.token)));
        Some(best.iter().map(|it| it.token).collect())
    }

    #[test]
    fn a_ranking_serves_only_if_it_settles_the_order() {
        assert_eq!(best(4, &[], &[]), Some(vec![1, 3, 5, 7]));
        assert_eq!(best(2, &[], &[1, 5]), Some(vec![3, 7]));
        assert_eq!(best(5, &[], &[]), None, "the fifth and sixth tie");
        assert_eq!(best(2, &[], &[1, 2, 4, 5]), None, "the third is not listed");
    }

    #[test]
    fn a_bias_moves_its_token_in_the_ranking() {
        assert_eq!(
            best(2, &[(1, f32::NEG_INFINITY), (6, 7.5)], &[]),
            Some(vec![3, 6])
        );
        assert_eq!(best(2, &[(6, 20.0)], &[6]), Some(vec![1, 3]));
        assert_eq!(best(2, &[(6, 8.0)], &[]), None, "it ties with the second");
        assert_eq!(best(2, &[(6, f32::INFINITY)], &[6]), None, "the sum is NaN");
    }

    #[test]
    fn the_heaps_first_tokens_are_listed_though_a_grammar_rejects_them() {
        let list = |biases, allowed: &[u32]| {
            let list = from_allowed(&top_k(2, biases), &ROW.map(f32::to_bits), allowed)?;
            Some(Vec::from_iter(list.iter().map(|it| (it.token, it.logit()))))
        };
        let out = f32::NEG_INFINITY;
        assert_eq!(
            list(&[], &[7, 6, 1, 4]),
            Some(vec![(0, out), (1, 9.0), (4, 3.0), (7, 6.0)])
        );
        assert_eq!(
            list(&[(5, 1.0)], &[2]),
            Some(vec![(0, out), (1, out), (2, 3.0), (5, out)])
        );
        assert_eq!(list(&[(8, 1.0)], &[2]), None);
    }
}
