//! The fields of Anthropic's messages, those in beta among them.

use super::Kind::{Bool, Either, Json, List, Schema, Tagged, Word};
use super::engine::{CHAT_GROUPS, EXTRA_PARAMS, STOPS};
use super::openai::EFFORT;
use super::{
    COUNT, Field, Kind, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, NAME, Object, TEXT, fields, honoured,
    no_bearing, object, refused, required, variant,
};

const CACHING: Field = no_bearing("cache_control");
const CITATIONS: Field =
    refused("citations", "answers have no citations").unless(r#"{"enabled":false}"#);
const ONE_CALL: Field = honoured("disable_parallel_tool_use", Bool);
const DISPLAY: Field = no_bearing("block_binding display").note("the thinking comes whole");

const TEXT_BLOCK: Object = variant(
    "text",
    &[required("text", TEXT), no_bearing("citations"), CACHING],
);
const TEXTS: Kind = List(&Tagged(&[TEXT_BLOCK]), MAX_PARTS);

const IMAGE: Object = variant(
    "image",
    &[
        required(
            "source",
            Tagged(&[variant(
                "base64",
                &[required("data", TEXT), no_bearing("media_type")],
            )]),
        ),
        no_bearing("transformations"),
        CACHING,
    ],
);

const DOCUMENT: Object = variant(
    "document",
    &[
        required(
            "source",
            Tagged(&[
                variant("text", &[required("data", TEXT), no_bearing("media_type")]),
                variant(
                    "content",
                    &[required(
                        "content",
                        Either(&[TEXT, List(&Tagged(&[TEXT_BLOCK, IMAGE]), MAX_PARTS)]),
                    )],
                ),
            ]),
        ),
        honoured("title context", TEXT),
        CITATIONS,
        CACHING,
    ],
);

const SEARCH_RESULT: Object = variant(
    "search_result",
    &[
        required("title source", TEXT),
        required("content", TEXTS),
        CITATIONS,
        CACHING,
    ],
);

const RESULT_BLOCK: Kind = Tagged(&[
    TEXT_BLOCK,
    IMAGE,
    DOCUMENT,
    SEARCH_RESULT,
    variant("tool_reference", &[required("tool_name", NAME), CACHING]),
]);

const BLOCK: Kind = Tagged(&[
    TEXT_BLOCK,
    IMAGE,
    DOCUMENT,
    SEARCH_RESULT,
    variant(
        "thinking redacted_thinking",
        &[honoured("thinking", TEXT), no_bearing("data signature")],
    ),
    variant(
        "tool_use",
        &[
            required("id name", NAME),
            required("input", Json(1 << 20)),
            no_bearing("caller toolset_name"),
            CACHING,
        ],
    ),
    variant(
        "tool_result",
        &[
            required("tool_use_id", NAME),
            honoured("content", Either(&[TEXT, List(&RESULT_BLOCK, MAX_PARTS)])),
            honoured("is_error", Bool),
            no_bearing("status toolset_name"),
            CACHING,
        ],
    ),
]);

const MESSAGE: Kind = object(&[
    required("role", Word("user assistant system")),
    required("content", Either(&[TEXT, List(&BLOCK, MAX_PARTS)])),
    honoured("clear_at", Word("next_user_message never")),
    honoured("output_config", object(&[honoured("effort", EFFORT)])),
]);

const TOOL: Kind = Tagged(&[variant(
    "custom",
    &[
        required("name", NAME),
        honoured("description", TEXT),
        honoured("input_schema", Schema),
        honoured("input_examples", List(&Json(64 << 10), 64)),
        honoured("defer_loading", Bool)
            .note("the tool is left out until a tool_reference names it"),
        no_bearing("allowed_callers eager_input_streaming strict"),
        CACHING,
    ],
)
.by_default()]);

const TOOL_CHOICE: Kind = Tagged(&[
    variant("auto", &[ONE_CALL]),
    variant("any", &[ONE_CALL]),
    variant("tool", &[required("name", NAME), ONE_CALL]),
    variant("none", &[]),
]);

const THINKING: Kind = Tagged(&[
    variant("enabled", &[honoured("budget_tokens", COUNT), DISPLAY]),
    variant("adaptive between_tools", &[DISPLAY]),
    variant("disabled", &[]),
]);

const OUTPUT_FORMAT: Kind = Tagged(&[variant("json_schema", &[required("schema", Schema)])]);

const CONTEXT_EDIT: Kind = Tagged(&[variant(
    "clear_thinking_20251015",
    &[no_bearing("keep").note("the chat template decides which thinking it keeps")],
)]);

pub const MESSAGES: Object = fields(&[
    honoured("model", TEXT),
    required("messages", List(&MESSAGE, MAX_MESSAGES)),
    honoured("system", Either(&[TEXT, TEXTS])),
    honoured("max_tokens", COUNT),
    honoured("stop_sequences", STOPS),
    honoured("stream", Bool),
    honoured("tools", List(&TOOL, MAX_TOOLS)),
    honoured("tool_choice", TOOL_CHOICE),
    honoured("thinking", THINKING),
    honoured(
        "output_config",
        object(&[
            honoured("format", OUTPUT_FORMAT),
            honoured("effort", EFFORT),
            refused("task_budget", "use max_tokens"),
        ]),
    ),
    honoured("output_format", OUTPUT_FORMAT),
    honoured(
        "context_management",
        object(&[honoured("edits", List(&CONTEXT_EDIT, 16))]),
    ),
    EXTRA_PARAMS,
    refused(
        "container mcp_servers",
        "a VM runs no tools, and has no network",
    ),
    refused("compaction thread", "send the whole conversation"),
    no_bearing("fallback_credit_token fallbacks")
        .note("they are for refusals, of which there are none"),
    no_bearing("betas billing_policy cache_control diagnostics inference_geo metadata resumption"),
    no_bearing("server_timeout_minutes service_tier speed user_profile_id workspace_id"),
])
.with(CHAT_GROUPS);
