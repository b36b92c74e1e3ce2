//! Finds the tokens that a grammar allows next, without trying each one. llama.cpp judges all that are tried.

use std::sync::{Arc, Mutex, PoisonError};

use crate::grammar_limit;
use crate::prefix_tree::PrefixTree;
use crate::sampler::{Raw, TokenData, TokenDataArray, call};

/// `llama_gretype`.
const CHAR: u32 = 3;
const CHAR_RANGE_UPPER: u32 = 5;
const CHAR_ALTERNATIVE: u32 = 6;
const TOKEN: u32 = 8;
const TOKEN_NOT: u32 = 9;

/// `llama_grammar_element`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Element {
    kind: u32,
    value: u32,
}

/// `std::vector`.
#[repr(C)]
struct Vector<T> {
    begin: *const T,
    end: *const T,
    end_of_storage: *const T,
}

impl<T> Vector<T> {
    fn as_slice(&self) -> &[T] {
        if self.begin == self.end {
            return &[];
        }
        // SAFETY: only C++ makes a vector, and its elements lie between these pointers.
        unsafe { std::slice::from_raw_parts(self.begin, self.end.offset_from_unsigned(self.begin)) }
    }
}

/// A `llama_grammar` that constrains the next token.
#[derive(Clone, Copy)]
pub struct Grammar {
    grammar: Raw,
    vocabulary: Raw,
}

impl Grammar {
    /// # Safety
    /// Both must stay alive and unchanged while the result is in use.
    pub unsafe fn new(grammar: Raw, vocabulary: Raw) -> Self {
        Self {
            grammar,
            vocabulary,
        }
    }

    /// Whether the grammar allows each token.
    pub fn allows(self, tokens: impl Iterator<Item = u32>) -> impl Iterator<Item = bool> {
        let mut list = Vec::from_iter(tokens.map(|token| TokenData {
            token,
            logit_bits: 0,
            probability_bits: 0,
        }));
        let mut array = TokenDataArray {
            data: list.as_mut_ptr(),
            size: list.len(),
            selected: -1,
            sorted: false,
        };
        // SAFETY: both are alive, and the function only lowers the logits of what it rejects.
        unsafe { grammar_limit::apply(self.grammar, (&raw mut array).cast()) };
        list.into_iter().map(|it| it.logit_bits == 0)
    }

    /// All the allowed tokens, in no order. `None` if the next token may match by its id, whatever its text.
    pub fn allowed(self, tokens: u32) -> Option<Vec<u32>> {
        let takes_only_ascii = self.takes_only_ascii()?;
        let tree = self.tree(tokens);
        let (mut level, mut allowed) = (tree.roots.clone(), Vec::new());
        if !takes_only_ascii {
            level.extend(&tree.non_ascii_roots);
        }
        while !level.is_empty() {
            let mut next = Vec::new();
            for (&token, is_allowed) in level.iter().zip(self.allows(level.iter().copied())) {
                if is_allowed {
                    allowed.push(token);
                }
                if tree.has_children(token) && (is_allowed || self.is_opaque(token)) {
                    next.extend(tree.children(token));
                }
            }
            level = next;
        }
        Some(allowed)
    }

    /// Whether the next character must be ASCII. `None` if a parse expects a token and not a character.
    fn takes_only_ascii(self) -> Option<bool> {
        // SAFETY: the grammar is alive. The top of a stack is a terminal, in a rule that has an end mark.
        unsafe {
            let stacks = &*call!(
                c"_Z24llama_grammar_get_stacksP13llama_grammar"
                    as fn(Raw) -> *const Vector<Vector<*const Element>>,
                self.grammar
            );
            let mut is_ascii = true;
            for &top in stacks
                .as_slice()
                .iter()
                .filter_map(|it| it.as_slice().last())
            {
                if matches!((*top).kind, TOKEN | TOKEN_NOT) {
                    return None;
                }
                let mut rest = (1..)
                    .map(|index| *top.add(index))
                    .take_while(|it| matches!(it.kind, CHAR_RANGE_UPPER | CHAR_ALTERNATIVE));
                is_ascii &=
                    (*top).kind == CHAR && (*top).value < 128 && rest.all(|it| it.value < 128);
            }
            Some(is_ascii)
        }
    }

    /// Whether a rule names the token by its id. Such a token is rejected whatever its text.
    fn is_opaque(self, token: u32) -> bool {
        // SAFETY: the grammar is alive.
        unsafe {
            call!(
                c"_Z23llama_grammar_is_opaqueRK13llama_grammari" as fn(Raw, u32) -> bool,
                self.grammar,
                token
            )
        }
    }

    /// The vocabulary's tree, which is built at its first use.
    fn tree(self, tokens: u32) -> Arc<PrefixTree> {
        static TREE: Mutex<Option<(usize, Arc<PrefixTree>)>> = Mutex::new(None);
        let mut tree = TREE.lock().unwrap_or_else(PoisonError::into_inner);
        tree.take_if(|(vocabulary, _)| *vocabulary != self.vocabulary.addr());
        let build = || PrefixTree::new(tokens, |token, text| self.text(token, text));
        let (_, tree) = tree.get_or_insert_with(|| (self.vocabulary.addr(), build().into()));
        Arc::clone(tree)
    }

    /// The text by which a grammar judges a token. A token that ends the answer has none.
    fn text(self, token: u32, text: &mut Vec<u8>) {
        text.clear();
        // SAFETY: the vocabulary is alive and has the token. The second function writes as many bytes
        // as it returns, or returns the room that it needs, negated.
        unsafe {
            if call!(
                c"llama_vocab_is_eog" as fn(Raw, u32) -> bool,
                self.vocabulary,
                token
            ) {
                return;
            }
            loop {
                let length = call!(
                    c"llama_token_to_piece" as fn(Raw, u32, *mut u8, i32, i32, bool) -> i32,
                    self.vocabulary,
                    token,
                    text.as_mut_ptr(),
                    text.capacity().try_into().unwrap_or(i32::MAX),
                    0,
                    true
                );
                match length.try_into() {
                    Ok(length) => return text.set_len(length),
                    Err(_) => text.reserve(length.unsigned_abs() as usize),
                }
            }
        }
    }
}
