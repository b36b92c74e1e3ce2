use super::*;

const CONTROL: i32 = 3;

/// An embedder with these tokens after `<s>`, `</s>` and `<unk>`, and a context of 10.
fn tokenizer(tokens: &str, keys: &[(&str, Value)]) -> Option<Tokenizer> {
    let texts = ["<s>", "</s>", "<unk>"]
        .into_iter()
        .chain(tokens.split(' '));
    let texts = Vec::from_iter(texts.map(String::from));
    let mut kinds = vec![NORMAL; texts.len()];
    kinds[..3].fill(CONTROL);
    let own = [
        ("model", "bert".into()),
        ("tokens", texts.into()),
        ("token_type", kinds.into()),
        ("bos_token_id", 0_u32.into()),
        ("eos_token_id", 1_u32.into()),
        ("seperator_token_id", 1_u32.into()),
        ("unknown_token_id", 2_u32.into()),
    ];
    let full = |key: &str| match key {
        SECOND_TEXT_OFFSET => key.into(),
        _ => format!("tokenizer.ggml.{key}"),
    };
    let all = own.iter().chain(keys);
    let mut metadata = Metadata::from_iter(all.map(|(key, value)| (full(key), value.clone())));
    metadata.insert("general.architecture".into(), "bert".into());
    metadata.insert("bert.context_length".into(), 10_u32.into());
    Tokenizer::of(Header {
        metadata,
        tensors: Vec::new(),
        data_offset: 0,
    })
}

fn pieces(tokenizer: &Tokenizer, text: &str) -> String {
    let ids = tokenizer.encode(text, false, true).into_iter();
    Vec::from_iter(ids.map(|id| tokenizer.texts[id as usize].as_str())).join(" ")
}

fn unigram(tokens: &str, scores: &[f32], charsmap: Vec<u8>) -> Option<Tokenizer> {
    let keys = [
        ("model", "t5".into()),
        ("scores", [&[0.0; 3], scores].concat().into()),
        ("precompiled_charsmap", charsmap.into()),
        ("add_space_prefix", true.into()),
        ("remove_extra_whitespaces", true.into()),
        ("add_bos_token", true.into()),
    ];
    tokenizer(tokens, &keys)
}

/// A table that replaces `Z` with what is at this offset in `a b`.
fn charsmap(offset: u32) -> Vec<u8> {
    let mut nodes = [0_u32; 256];
    nodes[usize::from(b'Z')] = u32::from(b'Z') | 1 << 8 | 1 << 10;
    nodes[usize::from(b'Z' ^ 1)] = 1 << 31 | offset;
    let words = [1024].into_iter().chain(nodes).flat_map(u32::to_le_bytes);
    words.chain(*b"a b\0").collect()
}

#[test]
fn word_pieces_keep_hangul_and_spacing_vowels_and_drop_accents() {
    let vocabulary = "▁cafe ▁caf s ▁, ▁ᄒ ᅡ ᆫ ▁क ा ▁中 ▁a a";
    let uncased = tokenizer(vocabulary, &[]).unwrap();
    for (text, expected) in [
        ("CAFÉs,café", "▁cafe s ▁, ▁cafe"),
        ("한 कां", "▁ᄒ ᅡ ᆫ ▁क ा"),
        ("a中a\u{a0}ca\u{ad}f\u{c}e", "▁a ▁中 ▁a ▁cafe"),
        (
            "cafes! cafex a▁a a</s>a",
            "▁cafe s <unk> <unk> <unk> ▁a </s> ▁a",
        ),
        (&"a".repeat(101), "<unk>"),
    ] {
        assert_eq!(pieces(&uncased, text), expected);
    }
    let cased = tokenizer("▁É ▁e", &[("normalizer.lowercase", false.into())]).unwrap();
    assert_eq!(pieces(&cased, "É e E"), "▁É ▁e <unk>");
    assert_eq!(cased.encode("<s>", true, false), [0, 2, 2, 2, 1]);
}

#[test]
fn a_unigram_split_is_the_likeliest_and_not_the_longest() {
    let scores = [-1.0, -1.0, -9.0, -1.0, -2.0, -1.0];
    let tokenizer = unigram("▁ ▁a ▁ab b c bc", &scores, charsmap(0)).unwrap();
    assert_eq!(pieces(&tokenizer, " abc \n ab"), "▁a bc ▁a b");
    assert_eq!(pieces(&tokenizer, "Zc axyéb"), "▁a ▁ bc ▁a <unk> b");
}

#[test]
fn a_damaged_tokenizer_is_left_to_the_engine_or_does_no_harm() {
    assert!(unigram("a", &[], charsmap(0)).is_none());
    assert!(unigram("a", &[0.0], vec![0xff; 8]).is_none());
    assert!(tokenizer("a", &[("bos_token_id", 4_u32.into())]).is_none());
    assert!(tokenizer("a", &[(SECOND_TEXT_OFFSET, 3_u32.into())]).is_none());
    let astray = unigram("▁Z", &[f32::NAN], charsmap(999)).unwrap();
    assert_eq!(astray.encode("Z", true, true).len(), 3);
}

#[test]
fn a_pair_has_its_separators_and_types_and_the_longer_text_is_cut() {
    let typed = [(SECOND_TEXT_OFFSET, 5_u32.into())];
    let bert = tokenizer("▁a ▁b 5 6 7 8 9", &typed).unwrap();
    let roberta = tokenizer("▁a ▁b", &[("add_sep_token", true.into())]).unwrap();
    let pair = |tokenizer: &Tokenizer, a, b, may_cut| {
        tokenizer.input((&"a ".repeat(a), Some(&"b ".repeat(b))), 99, may_cut)
    };
    assert_eq!(pair(&bert, 1, 1, false).unwrap(), [0, 3, 1, 9, 6]);
    assert_eq!(pair(&roberta, 1, 1, false).unwrap(), [0, 3, 1, 1, 4, 1]);
    for (given, kept) in [((1, 20), [1, 6]), ((20, 2), [5, 2]), ((9, 8), [4, 3])] {
        let ids = pair(&bert, given.0, given.1, true).unwrap();
        assert_eq!(
            [3, 9].map(|id| ids.iter().filter(|&&it| it == id).count()),
            kept
        );
    }

    let too_long = |tokens, is_exact, room| {
        Err(TooLong {
            tokens,
            is_exact,
            room,
        })
    };
    assert_eq!(pair(&bert, 4, 4, false), too_long(11, true, 10));
    assert_eq!(pair(&bert, 1, 9999, false), too_long(324, false, 10));
    assert_eq!(bert.input(("a a a", None), 4, true).unwrap(), [0, 3, 3, 1]);
    assert_eq!(bert.input(("a", None), 1, true), too_long(3, true, 1));
}
