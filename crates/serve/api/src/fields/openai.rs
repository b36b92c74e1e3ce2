//! The fields of OpenAI's chat completions and completions.

use super::Kind::{Bool, Either, Json, List, Schema, Tagged, Word};
use super::engine::{CHAT_GROUPS, CHOICES, OPTIONS, PROMPT, SAMPLING, TOP_LOGPROBS};
use super::{
    Field, Kind, LIMIT, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, NAME, Object, TEXT, fields, honoured,
    no_bearing, object, refused, required, variant,
};

pub const EFFORT: Kind = Word("none minimal low medium high xhigh max");
pub const BREAKPOINT: Field = no_bearing("prompt_cache_breakpoint");
pub const VERBOSITY: Field = no_bearing("verbosity").note("these models have no such setting");
pub const MODERATION: Field = refused("moderation", "there is no moderation model");
pub const TOOL_MODE: Kind = Word("none auto required");
pub const ACCOUNT: Field = no_bearing("safety_identifier service_tier user");
pub const CACHING: Field =
    no_bearing("prompt_cache_key prompt_cache_options prompt_cache_retention")
        .note("prompts are cached anyway");

const STREAM_OPTIONS: Field = honoured(
    "stream_options",
    object(&[
        honoured("include_usage", Bool),
        no_bearing("include_obfuscation"),
    ]),
);

const MEDIUM: Kind = object(&[
    honoured("url data", TEXT).note("inline, in base64"),
    no_bearing("detail format"),
]);

const PART: Kind = Tagged(&[
    variant("text", &[required("text", TEXT), BREAKPOINT]),
    variant("refusal", &[required("refusal", TEXT)]),
    variant(
        "image_url",
        &[required("image_url", Either(&[MEDIUM, TEXT])), BREAKPOINT],
    ),
    variant(
        "input_audio",
        &[required("input_audio", MEDIUM), BREAKPOINT],
    ),
    variant(
        "input_video video_url",
        &[honoured("input_video video_url", MEDIUM)],
    ),
    variant("tool_reference", &[required("name", NAME)]),
]);

pub const PARTS: Kind = List(&PART, MAX_PARTS);

const TOOL_CALL: Kind = Tagged(&[variant(
    "function",
    &[
        honoured("id", NAME),
        required(
            "function",
            object(&[
                required("name", NAME),
                honoured("arguments", Either(&[TEXT, Json(1 << 20)])),
            ]),
        ),
    ],
)
.by_default()]);

const MESSAGE: Kind = Kind::Object(
    fields(&[
        required("role", Word("system developer user assistant tool")),
        honoured("content", Either(&[TEXT, PARTS]))
            .note("only the assistant and a tool may leave it out"),
        honoured("name tool_call_id", NAME),
        honoured("reasoning_content refusal", TEXT),
        honoured("tool_calls", List(&TOOL_CALL, MAX_TOOLS)),
        refused("function_call", "use tool_calls"),
        refused("audio", "answers have no sound"),
    ])
    .open(),
);

const TOOL: Kind = Tagged(&[variant(
    "function",
    &[
        required(
            "function",
            object(&[
                required("name", NAME),
                honoured("description", TEXT),
                honoured("parameters", Schema),
                honoured("defer_loading", Bool),
                no_bearing("strict").note("arguments are always held to the schema's grammar"),
            ]),
        ),
        honoured("defer_loading", Bool),
    ],
)
.by_default()]);

const NAMED_TOOL: Object = variant(
    "function",
    &[required("function", object(&[required("name", NAME)]))],
);

const TOOL_CHOICE: Kind = Tagged(&[
    NAMED_TOOL.by_default(),
    variant(
        "allowed_tools",
        &[required(
            "allowed_tools",
            object(&[
                required("mode", Word("auto required")),
                required("tools", List(&Tagged(&[NAMED_TOOL]), MAX_TOOLS)),
            ]),
        )],
    ),
]);

const RESPONSE_FORMAT: Kind = Tagged(&[
    variant("text", &[]).by_default(),
    variant(
        "json_schema json_object",
        &[
            honoured(
                "json_schema",
                object(&[
                    honoured("schema", Schema),
                    no_bearing("name description strict"),
                ]),
            ),
            honoured("schema", Schema),
        ],
    ),
]);

pub const CHAT: Object = fields(&[
    honoured("model", TEXT),
    required("messages", List(&MESSAGE, MAX_MESSAGES)),
    honoured("max_tokens max_completion_tokens", LIMIT),
    CHOICES,
    honoured("stream", Bool),
    STREAM_OPTIONS,
    honoured("tools", List(&TOOL, MAX_TOOLS)),
    honoured("tool_choice", Either(&[TOOL_MODE, TOOL_CHOICE])),
    honoured("parallel_tool_calls", Bool),
    honoured("response_format", RESPONSE_FORMAT),
    honoured("reasoning_effort", EFFORT),
    honoured("logprobs", Bool),
    honoured("top_logprobs", TOP_LOGPROBS),
    refused("functions function_call", "use tools and tool_choice").unless(r#""none""#),
    refused("audio modalities", "answers are text").unless(r#"["text"]"#),
    refused("web_search_options", "a VM has no network"),
    MODERATION,
    VERBOSITY,
    CACHING,
    ACCOUNT,
    no_bearing("metadata prediction store"),
])
.with(CHAT_GROUPS);

pub const COMPLETIONS: Object = fields(&[
    honoured("model", TEXT),
    PROMPT,
    honoured("max_tokens max_completion_tokens", LIMIT)
        .note("without it, the answer may fill the context"),
    CHOICES,
    honoured("stream", Bool),
    STREAM_OPTIONS,
    honoured("logprobs", TOP_LOGPROBS),
    refused("best_of", "ask for n choices with logprobs, and pick one").unless("1"),
    refused("echo", "the prompt is neither returned nor scored").unless("false"),
    refused(
        "suffix",
        "put the model's own tokens for infilling in the prompt",
    )
    .unless(r#""""#),
    no_bearing("user"),
])
.with(&[SAMPLING, OPTIONS]);
