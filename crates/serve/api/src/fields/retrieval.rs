//! The fields of OpenAI's embeddings, and of reranking as Cohere, Jina, Voyage and TEI have it.

use super::Kind::{Bool, Either, Integer, List, Word};
use super::engine::TOKENS;
use super::openai::PARTS;
use super::{
    COUNT, Field, Kind, MAX_INPUTS, Object, TEXT, fields, honoured, no_bearing, object, refused,
    required,
};

const TRUNCATE: Field = honoured("truncate truncation", Either(&[Bool, Word("END NONE")]))
    .note("cuts the end off a text that is longer than the context");
const OTHER_CUTS: Field = refused(
    "max_chunks_per_doc max_tokens_per_doc truncate_prompt_tokens",
    "use truncate, which cuts at the context",
);
const FROM_THE_END: Field =
    refused("truncation_direction", "only the end is cut").unless(r#""right" "Right""#);

const MEDIA_INPUT: Kind = object(&[
    honoured("content", PARTS),
    honoured("prompt_string", TEXT),
    honoured("multimodal_data", List(&TEXT, 100)),
]);

pub const EMBEDDINGS: Object = fields(&[
    honoured("model", TEXT),
    required(
        "input",
        Either(&[
            TEXT,
            MEDIA_INPUT,
            List(&Either(&[COUNT, TEXT, TOKENS, MEDIA_INPUT]), 1 << 20),
        ]),
    )
    .note("a list with a number in it is one input of tokens, and any other is up to 16384 inputs"),
    honoured("encoding_format", Word("float base64")),
    honoured("dimensions", Integer(1, 1 << 16)).note("keeps the first ones, and normalises again"),
    honoured("embd_normalize", Integer(-1, 8)),
    TRUNCATE,
    OTHER_CUTS,
    FROM_THE_END,
    no_bearing("user"),
]);

const _: () = assert!(MAX_INPUTS == 16384, "the note on inputs names it");

const TEXTS: Kind = Either(&[TEXT, List(&TEXT, 100)]);
const DOCUMENT: Kind = Either(&[
    TEXT,
    object(&[
        honoured("text image", TEXTS),
        refused("video", "only text and images are ranked"),
    ]),
]);

pub const RERANK: Object = fields(&[
    honoured("model", TEXT),
    required("query", DOCUMENT),
    honoured("documents texts", List(&DOCUMENT, MAX_INPUTS))
        .note("with texts, the answer has TEI's shape"),
    honoured("top_n top_k", COUNT),
    honoured("return_documents return_text", Bool),
    TRUNCATE,
    OTHER_CUTS,
    FROM_THE_END,
    refused("rank_fields", "put what is to be ranked in text").unless(r#"["text"]"#),
    no_bearing("raw_scores").note("scores are always the model's own"),
    no_bearing("priority user"),
]);
