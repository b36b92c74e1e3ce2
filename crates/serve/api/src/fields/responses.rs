//! The fields of OpenAI's responses.

use super::Kind::{Bool, Either, Json, List, Schema, Tagged, Word};
use super::engine::{CHAT_GROUPS, EXTRA_PARAMS, TOP_LOGPROBS};
use super::openai::{ACCOUNT, BREAKPOINT, CACHING, EFFORT, MODERATION, TOOL_MODE, VERBOSITY};
use super::{
    Field, Kind, LIMIT, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, NAME, Object, TEXT, fields, honoured,
    no_bearing, object, refused, required, variant,
};

const PART: Kind = Tagged(&[
    variant(
        "input_text output_text text",
        &[
            required("text", TEXT),
            no_bearing("annotations logprobs"),
            BREAKPOINT,
        ],
    ),
    variant("refusal", &[required("refusal", TEXT)]),
    variant(
        "input_image",
        &[
            refused(
                "file_id",
                "there are no stored files; send the image inline",
            ),
            required("image_url", TEXT).note("inline, in base64"),
            no_bearing("detail"),
            BREAKPOINT,
        ],
    ),
]);

const CONTENT: Kind = Either(&[TEXT, List(&PART, MAX_PARTS)]);
const THOUGHTS: Kind = List(
    &object(&[required("text", TEXT), no_bearing("type")]),
    MAX_PARTS,
);
const CALL_DETAILS: Field = no_bearing("async caller id status");

const ITEM: Kind = Tagged(&[
    variant(
        "message",
        &[
            required("role", Word("system developer user assistant")),
            required("content", CONTENT),
            no_bearing("id phase status"),
        ],
    )
    .by_default(),
    variant(
        "function_call",
        &[
            required("call_id name", NAME),
            honoured("namespace", NAME),
            required("arguments", TEXT),
            CALL_DETAILS,
        ],
    ),
    variant(
        "custom_tool_call",
        &[
            required("call_id name", NAME),
            honoured("namespace", NAME),
            required("input", TEXT),
            CALL_DETAILS,
        ],
    ),
    variant(
        "function_call_output custom_tool_call_output",
        &[
            required("call_id", NAME),
            required("output", CONTENT),
            no_bearing("name namespace"),
            CALL_DETAILS,
        ],
    ),
    variant(
        "reasoning",
        &[
            honoured("content summary", THOUGHTS),
            no_bearing("encrypted_content id status"),
        ],
    ),
    variant(
        "item_reference",
        &[required("id", NAME).note("an item of a stored response")],
    ),
    variant(
        "additional_tools",
        &[required("tools", TOOLS), no_bearing("id role")],
    ),
]);

const TOOL_DETAILS: Field = no_bearing("allowed_callers async defer_loading output_schema strict")
    .note("every tool is loaded, and called directly");

const FUNCTION: Object = variant(
    "function",
    &[
        required("name", NAME),
        honoured("description", TEXT),
        honoured("parameters", Schema),
        TOOL_DETAILS,
    ],
);

const CUSTOM: Object = variant(
    "custom",
    &[
        required("name", NAME),
        honoured("description", TEXT),
        honoured(
            "format",
            Tagged(&[
                variant("text", &[]),
                variant(
                    "grammar",
                    &[
                        required("syntax", Word("lark regex")),
                        required("definition", TEXT)
                            .note("shown to the model, which is not held to it"),
                    ],
                ),
            ]),
        ),
        TOOL_DETAILS,
    ],
);

const TOOLS: Kind = List(
    &Tagged(&[
        FUNCTION,
        CUSTOM,
        variant(
            "namespace",
            &[
                required("name", NAME),
                honoured("description", TEXT),
                required("tools", List(&Tagged(&[FUNCTION, CUSTOM]), MAX_TOOLS)),
            ],
        ),
        variant(
            "web_search",
            &[
                honoured("external_web_access", Bool)
                    .note("it must be false, and then nothing is ever found"),
                no_bearing(
                    "filters image_settings search_content_types search_context_size user_location",
                ),
            ],
        ),
    ]),
    MAX_TOOLS,
);

const NAMED_TOOL: Object = variant(
    "function custom",
    &[required("name", NAME), honoured("namespace", NAME)],
);

const TOOL_CHOICE: Kind = Tagged(&[
    NAMED_TOOL,
    variant(
        "allowed_tools",
        &[
            required("mode", Word("auto required")),
            required("tools", List(&Tagged(&[NAMED_TOOL]), MAX_TOOLS)),
        ],
    ),
]);

const FORMAT: Kind = Tagged(&[
    variant("text", &[]).by_default(),
    variant("json_object", &[]),
    variant(
        "json_schema",
        &[
            required("schema", Schema),
            honoured("name", NAME),
            no_bearing("description strict"),
        ],
    ),
]);

pub const RESPONSES: Object = fields(&[
    honoured("model", TEXT),
    honoured("input", Either(&[TEXT, List(&ITEM, MAX_MESSAGES)])),
    honoured("instructions", TEXT),
    honoured("previous_response_id", NAME),
    honoured("store stream", Bool),
    honoured("max_output_tokens max_tokens", LIMIT),
    honoured("tools", TOOLS),
    honoured("tool_choice", Either(&[TOOL_MODE, TOOL_CHOICE])),
    honoured("parallel_tool_calls", Bool),
    honoured("text", object(&[honoured("format", FORMAT), VERBOSITY])),
    honoured(
        "reasoning",
        object(&[
            honoured("effort", EFFORT),
            no_bearing("generate_summary summary").note("the reasoning comes whole"),
            no_bearing("context experimental mode"),
        ]),
    ),
    honoured("truncation", Word("auto disabled")),
    honoured("include", List(&NAME, 16))
        .note("only message.output_text.logprobs has anything to add"),
    honoured("top_logprobs", TOP_LOGPROBS),
    honoured("metadata", Json(16 << 10)),
    EXTRA_PARAMS,
    refused("background background_options", "stream the answer instead").unless("false"),
    refused("conversation", "use previous_response_id"),
    refused("prompt", "there are no stored prompts; use instructions"),
    refused(
        "context_management",
        "nothing is compacted; truncation auto drops old turns",
    ),
    MODERATION,
    CACHING,
    ACCOUNT,
    no_bearing("max_tool_calls").note("it counts only hosted tools"),
    no_bearing("access_programs image storage_routing stream_options"),
])
.with(CHAT_GROUPS);
