//! The routes that reach a model. llama-server's others are not exposed.

use crate::failure::Dialect;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
    Responses,
    Messages,
    CountTokens,
    Embeddings,
    Rerank,
    /// llama-server's own, as is the next.
    Completion,
    Tokenize,
}

impl Endpoint {
    pub const ALL: [Self; 9] = [
        Self::Chat,
        Self::Completions,
        Self::Responses,
        Self::Messages,
        Self::CountTokens,
        Self::Embeddings,
        Self::Rerank,
        Self::Completion,
        Self::Tokenize,
    ];

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::CountTokens => "/v1/messages/count_tokens",
            Self::Embeddings => "/v1/embeddings",
            Self::Rerank => "/v1/rerank",
            Self::Completion => "/completion",
            Self::Tokenize => "/tokenize",
        }
    }

    /// What follows a remote's URL, unless only llama-server has this route.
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

    pub fn computes(self) -> bool {
        !matches!(self, Self::CountTokens | Self::Tokenize)
    }

    pub fn generates(self) -> bool {
        self.computes() && !matches!(self, Self::Embeddings | Self::Rerank)
    }
}
