//! Reranking, in the shape of Cohere and Jina, or of TEI.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::{Map, Value, json};

use super::tokenizing::text;
use super::{Batch, cut, may_truncate, numbers, size};
use crate::Invalid;
use crate::answer::write_json;

#[derive(Debug)]
pub struct Rerank {
    model: String,
    query: Value,
    documents: Vec<Value>,
    is_tei: bool,
    top_n: usize,
    returns_documents: bool,
    may_truncate: bool,
    /// The query and the document as they have been cut, by the document's index.
    truncated: HashMap<usize, [Value; 2]>,
    /// Whether the pairs go to llama-server as token ids, and each score comes back as an embedding.
    uses_token_ids: bool,
    scores: Vec<f64>,
}

impl Rerank {
    pub fn new(model: &str, mut body: Map<String, Value>) -> Result<Self, Invalid> {
        let is_tei = body.contains_key("texts");
        let documents = match body.remove("documents").or_else(|| body.remove("texts")) {
            Some(Value::Array(documents)) if !documents.is_empty() => documents,
            _ => {
                return Err(Invalid::new(
                    "documents",
                    "is required, and must not be empty",
                ));
            }
        };
        let top_n = body.get("top_n").or(body.get("top_k"));
        Ok(Self {
            model: model.into(),
            top_n: top_n
                .and_then(|it| it.as_u64()?.try_into().ok())
                .unwrap_or(usize::MAX),
            query: body.remove("query").unwrap_or_default(),
            documents,
            is_tei,
            returns_documents: body.get("return_documents").or(body.get("return_text"))
                == Some(&true.into()),
            may_truncate: may_truncate(&body),
            truncated: HashMap::new(),
            uses_token_ids: false,
            scores: Vec::new(),
        })
    }

    fn result(&self, index: usize) -> Value {
        let (score, document) = (self.scores[index], &self.documents[index]);
        let mut result =
            json!({"index": index, if self.is_tei { "score" } else { "relevance_score" }: score});
        match (self.returns_documents, self.is_tei) {
            (false, _) => {}
            (true, true) => result["text"] = document.get("text").unwrap_or(document).clone(),
            (true, false) if document.is_object() => result["document"] = document.clone(),
            (true, false) => result["document"] = json!({"text": document}),
        }
        result
    }
}

impl Batch for Rerank {
    fn field(&self) -> &'static str {
        if self.is_tei { "texts" } else { "documents" }
    }

    fn sizes(&self) -> Vec<usize> {
        let query = size(&self.query);
        self.documents
            .iter()
            .map(|document| query + size(document))
            .collect()
    }

    fn may_truncate(&self) -> bool {
        self.may_truncate
    }

    fn use_token_ids(&mut self) -> bool {
        let mut all = self.documents.iter().chain([&self.query]);
        self.uses_token_ids = all.all(|it| text(it).is_some());
        self.uses_token_ids
    }

    fn body(&self, inputs: Range<usize>) -> Value {
        match self
            .truncated
            .get(&inputs.start)
            .filter(|_| inputs.len() == 1)
        {
            Some([query, document]) => json!({"query": query, "documents": [document]}),
            None => json!({"query": self.query, "documents": self.documents[inputs]}),
        }
    }

    fn accept(&mut self, answer: Value, count: usize) -> Option<()> {
        for index in 0..count {
            let item = |list: &str| {
                answer[list]
                    .as_array()?
                    .iter()
                    .find(|it| it["index"] == index)
            };
            self.scores.push(match self.uses_token_ids {
                true => (*numbers(item("data")?)?
                    .first()
                    .filter(|it| it.is_finite())?)
                .into(),
                false => item("results")?["relevance_score"].as_f64()?,
            });
        }
        self.truncated.clear();
        Some(())
    }

    fn answer_bytes(&self) -> Result<usize, Invalid> {
        Ok(if self.returns_documents {
            self.documents.iter().map(size).sum()
        } else {
            0
        })
    }

    fn truncate(&mut self, input: usize, tokens: usize, room: usize) -> bool {
        let whole = || [self.query.clone(), self.documents[input].clone()];
        let [query, document] = self.truncated.entry(input).or_insert_with(whole);
        let total = size(query) + size(document);
        let longer = if size(query) > size(document) {
            query
        } else {
            document
        };
        self.may_truncate && cut(longer, total, tokens, room)
    }

    fn finish(&mut self, tokens: u64) -> Vec<u8> {
        let mut order = Vec::from_iter(0..self.scores.len());
        order.sort_by(|&a, &b| self.scores[b].total_cmp(&self.scores[a]));
        let mut answer = Value::from_iter(
            order
                .into_iter()
                .take(self.top_n)
                .map(|index| self.result(index)),
        );
        if !self.is_tei {
            let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
            answer =
                json!({"model": self.model, "object": "list", "usage": usage, "results": answer});
        }
        let mut out = Vec::new();
        write_json(&mut out, &answer);
        out
    }
}
