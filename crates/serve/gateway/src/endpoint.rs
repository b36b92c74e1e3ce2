//! The routes that reach a model. llama-server's other routes are not exposed.

use crate::failure::Dialect;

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

    pub fn computes(self) -> bool {
        !matches!(self, Self::CountTokens | Self::Tokenize)
    }

    pub fn generates(self) -> bool {
        self.computes() && !matches!(self, Self::Embeddings | Self::Rerank)
    }
}
