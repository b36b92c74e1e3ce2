//! The routes that reach a model. llama-server's other routes are not exposed.

use models::Task;

/// The family of APIs whose errors have one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    /// OpenAI's shape, but with events of its own.
    Responses,
    Anthropic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
pub enum Endpoint {
    #[strum(serialize = "/v1/chat/completions")]
    Chat,
    #[strum(serialize = "/v1/completions")]
    Completions,
    #[strum(serialize = "/v1/responses")]
    Responses,
    #[strum(serialize = "/v1/messages")]
    Messages,
    #[strum(serialize = "/v1/messages/count_tokens")]
    CountTokens,
    #[strum(serialize = "/v1/embeddings")]
    Embeddings,
    #[strum(serialize = "/v1/rerank")]
    Rerank,
    /// A route of llama-server's own, as is the next.
    #[strum(serialize = "/completion")]
    Completion,
    #[strum(serialize = "/tokenize")]
    Tokenize,
}

impl Endpoint {
    pub fn path(self) -> &'static str {
        self.into()
    }

    /// The path after a remote's base URL. `None` if only llama-server has this route.
    pub fn remote_path(self) -> Option<&'static str> {
        self.path().strip_prefix("/v1")
    }

    pub fn dialect(self) -> Dialect {
        match self {
            Self::Messages | Self::CountTokens => Dialect::Anthropic,
            Self::Responses => Dialect::Responses,
            _ => Dialect::OpenAi,
        }
    }

    /// The kind of model that this route needs. Any model can tokenise.
    pub fn task(self) -> Option<Task> {
        match self {
            Self::Tokenize => None,
            Self::Embeddings => Some(Task::Embedding),
            Self::Rerank => Some(Task::Reranking),
            _ => Some(Task::Generation),
        }
    }

    pub fn generates(self) -> bool {
        self.task() == Some(Task::Generation) && self != Self::CountTokens
    }
}
