//! The fields that go to llama-server under their own names, and those of its own routes.
//!
//! Ranges keep out what would fill the guest's memory, or make logits that are not numbers.

use super::Kind::{Bool, Either, Integer, Json, List, Map, Number, Schema, Text, Word};
use super::{
    COUNT, Field, Group, Kind, LIMIT, MAX_CHOICES, NAME, Object, TEXT, fields, honoured,
    no_bearing, object, refused, required,
};

const SHARE: Kind = Number(0.0, 1.0);
const WEIGHT: Kind = Number(-100.0, 100.0);
/// A number of recent tokens, for which a sampler allocates memory.
const WINDOW: Kind = Integer(0, 1 << 18);
const BIAS: Kind = Either(&[Number(-1e6, 1e6), Bool]);
const MAX_BIASES: usize = 4096;
const MAX_TOKENS: usize = 1 << 20;

pub const TOP_LOGPROBS: Kind = Integer(0, 100);
pub const STOPS: Kind = List(&NAME, 256);
pub const CHOICES: Field = honoured("n n_cmpl", Integer(1, 128)).note("computed one after another");
pub const TOKENS: Kind = List(&Either(&[COUNT, TEXT]), MAX_TOKENS);

const MEDIA_PROMPT: Kind = object(&[
    required("prompt_string", TEXT),
    honoured("multimodal_data", List(&TEXT, 100)),
]);

pub const PROMPT: Field = required(
    "prompt",
    Either(&[
        TEXT,
        MEDIA_PROMPT,
        List(&Either(&[COUNT, TEXT, TOKENS, MEDIA_PROMPT]), MAX_TOKENS),
    ]),
)
.note("a list with a number in it is one prompt of tokens, and any other is up to 2048 prompts");

const _: () = assert!(MAX_CHOICES == 2048, "the note on prompts names it");

pub const SAMPLING: Group = Group {
    title: "Sampling",
    fields: &[
        honoured("temperature", Number(-1.0, 100.0)),
        honoured("top_p", SHARE),
        honoured("top_k", LIMIT),
        honoured("frequency_penalty presence_penalty", WEIGHT),
        honoured("seed", Integer(i64::MIN, i64::MAX)).note("each choice after the first adds 1"),
        honoured("stop", Either(&[NAME, STOPS])),
        honoured(
            "logit_bias",
            Either(&[
                Map(&BIAS, MAX_BIASES),
                List(
                    &List(&Either(&[Number(-1e6, 1e6), Bool, Text(Some(64))]), 2),
                    MAX_BIASES,
                ),
            ]),
        )
        .note("ids must be the model's own"),
        refused(
            "guided_choice guided_grammar guided_json guided_regex structured_outputs",
            "it is vLLM's; ask for a JSON schema, or use grammar",
        ),
        refused(
            "min_tokens",
            "it is vLLM's; ignore_eos keeps an answer going",
        )
        .unless("0"),
    ],
};

pub const OPTIONS: Group = Group {
    title: "llama-server's own options",
    fields: &[
        honoured("n_predict n_keep t_max_predict_ms sse_ping_interval", LIMIT),
        honoured("n_indent n_discard n_cache_reuse dry_allowed_length", COUNT),
        honoured("n_probs", TOP_LOGPROBS),
        honoured("min_keep", Integer(0, 1000)),
        honoured(
            "min_p typical_p xtc_probability xtc_threshold mirostat_eta",
            SHARE,
        ),
        honoured("repeat_penalty repetition_penalty", Number(0.01, 100.0)),
        honoured("repeat_last_n dry_penalty_last_n", WINDOW),
        honoured("top_n_sigma", WEIGHT),
        honoured("dry_multiplier dry_base mirostat_tau", Number(0.0, 100.0)),
        honoured("dynatemp_range dynatemp_exponent", Number(0.0, 10.0)),
        honoured("dry_sequence_breakers", List(&Text(Some(64)), 16)),
        honoured("mirostat", Integer(0, 2)),
        honoured("adaptive_target", Number(-100.0, 1.0)),
        honoured("adaptive_decay", Number(0.0, 0.99)),
        honoured(
            "samplers",
            Either(&[Text(Some(16)), List(&Text(Some(32)), 16)]),
        )
        .note("any but infill"),
        honoured("ignore_eos cache_prompt post_sampling_probs", Bool),
        honoured(
            "verbose timings_per_token return_tokens return_progress",
            Bool,
        ),
        honoured("response_fields", List(&NAME, 64)),
        honoured("json_schema", Schema),
        honoured("grammar", Text(Some(64 << 10))),
        honoured("grammar_type", Word("tool_calls")),
        honoured("grammar_lazy", Bool),
        honoured(
            "grammar_triggers",
            List(
                &object(&[
                    required("type", Integer(0, 1))
                        .note("a token or a word, as a pattern can take any time"),
                    required("value", NAME),
                    honoured("token", COUNT),
                ]),
                16,
            ),
        ),
        honoured("preserved_tokens", List(&NAME, 64)),
        refused(
            "lora",
            "an adapter is pinned with its VM; make a VM for each",
        )
        .unless("[]"),
        honoured(
            "reasoning_format",
            Word("none auto deepseek deepseek-legacy"),
        ),
        honoured("reasoning_budget_tokens thinking_budget_tokens", LIMIT),
        honoured("reasoning_budget_start_tag reasoning_budget_end_tag", NAME),
        honoured("reasoning_budget_end_tags", List(&NAME, 16)),
        honoured("reasoning_budget_message", Text(Some(4096))),
        no_bearing("id_slot").note("the gateway chooses the slot"),
        no_bearing("backend_sampling reasoning_control"),
    ],
};

pub const TEMPLATE_OPTIONS: Group = Group {
    title: "llama-server's options for chat templates",
    fields: &[
        honoured("chat_template_kwargs", Json(256 << 10)),
        honoured("add_generation_prompt echo", Bool),
        honoured(
            "continue_final_message",
            Either(&[Bool, Word("content reasoning_content")]),
        ),
    ],
};

pub const CHAT_GROUPS: &[Group] = &[SAMPLING, OPTIONS, TEMPLATE_OPTIONS];

/// llama-server's place for its options in the APIs that it translates.
pub const EXTRA_PARAMS: Field = honoured(
    "extra_params",
    Kind::Object(
        fields(&[
            honoured("max_tokens max_completion_tokens", LIMIT),
            honoured("reasoning_effort", NAME),
            refused("n n_cmpl", "this API has one answer").unless("1"),
            refused(
                "messages response_format stream tool_choice tools",
                "use the API's own field",
            ),
        ])
        .with(CHAT_GROUPS),
    ),
)
.note("as if its fields were at the top");

pub const COMPLETION: Object = fields(&[
    honoured("model", TEXT),
    PROMPT,
    CHOICES,
    honoured("max_tokens", LIMIT),
    honoured("logprobs", TOP_LOGPROBS),
    honoured("stream", Bool),
])
.with(&[SAMPLING, OPTIONS]);

pub const TOKENIZE: Object = fields(&[
    honoured("model", TEXT),
    honoured("content", Either(&[TEXT, TOKENS])),
    honoured("add_special parse_special with_pieces", Bool),
]);
