//! Parses the spellings of `org/repo:QUANT`.

use std::fmt;

use crate::gguf::ShardName;

pub(crate) const DEFAULT_TAG: &str = "Q4_K_M";
/// Ollama's tag for the default quantisation.
const LATEST: &str = "LATEST";
const PREFIXES: [&str; 5] = [
    "hf://",
    "hf.co/",
    "huggingface.co/",
    "https://hf.co/",
    "https://huggingface.co/",
];

/// One quantisation of one repository. Both parts are safe in a URL.
#[derive(Clone, Debug)]
pub(crate) struct Reference {
    /// `org/repo`, in the case that it was given in.
    pub(crate) repository: String,
    /// The tag in upper case. `None` leaves the choice to us.
    pub(crate) tag: Option<String>,
}

impl Reference {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let link = without_prefix(text).map(|rest| rest.trim_end_matches('/'));
        let text = link.unwrap_or(text);
        let (repository, tag) = match link.and_then(page) {
            Some(parts) => parts,
            None => text.split_once(':').unwrap_or((text, LATEST)),
        };
        let (owner, name) = repository.split_once('/')?;
        let tag = ShardName::stem(tag).unwrap_or(tag).to_ascii_uppercase();
        // An owner has no dot, which tells `hf.co/org` and `example.com/model` from a repository.
        let valid =
            !owner.contains('.') && [owner, name].into_iter().chain(tag.split('/')).all(is_word);
        valid.then(|| Self {
            repository: repository.to_owned(),
            tag: (tag != LATEST).then_some(tag),
        })
    }

    pub(crate) fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or(DEFAULT_TAG)
    }

    /// Whether `text` cannot be taken for a relative path: it has the hub's address or a tag.
    pub(crate) fn is_explicit(text: &str) -> bool {
        without_prefix(text).is_some() || text.contains(':')
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.repository, self.tag())
    }
}

fn without_prefix(text: &str) -> Option<&str> {
    PREFIXES.iter().find_map(|prefix| {
        let (start, rest) = text.split_at_checked(prefix.len())?;
        start.eq_ignore_ascii_case(prefix).then_some(rest)
    })
}

/// The repository and the tag in the URL of a repository's page or file.
fn page(link: &str) -> Option<(&str, &str)> {
    if let Some(repository) = link.strip_suffix("/tree/main") {
        return Some((repository, LATEST));
    }
    let (repository, path) = ["/blob/main/", "/resolve/main/"]
        .into_iter()
        .find_map(|route| link.split_once(route))?;
    Some((repository, path.split(['?', '#']).next()?))
}

fn is_word(word: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=96).contains(&word.len()) && !word.starts_with(['.', '-']) && word.bytes().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::Reference;

    #[test]
    fn every_spelling_gives_one_name() {
        for text in [
            "Org/m",
            "Org/m:q4_k_m",
            "Org/m:latest",
            "hf.co/Org/m",
            "HF://Org/m:Q4_K_M",
            "https://huggingface.co/Org/m/",
            "https://huggingface.co/Org/m/tree/main",
        ] {
            assert_eq!(Reference::parse(text).unwrap().to_string(), "Org/m:Q4_K_M");
        }
    }

    #[test]
    fn a_link_to_a_file_names_it_as_the_tag() {
        for text in [
            "https://huggingface.co/Org/m/blob/main/m-q8_0.gguf",
            "hf.co/Org/m/resolve/main/m-q8_0-00001-of-00002.gguf?download=true",
            "Org/m:m-q8_0-00002-of-00002.gguf",
        ] {
            assert_eq!(Reference::parse(text).unwrap().to_string(), "Org/m:M-Q8_0");
        }
        let inner = Reference::parse("hf.co/Org/m/blob/main/old/m.gguf").unwrap();
        assert_eq!(inner.tag(), "OLD/M");
    }

    #[test]
    fn paths_and_other_addresses_are_no_references() {
        for text in [
            "",
            "m",
            "./m",
            "../m",
            "/o/m",
            "o/..",
            "o/m/",
            "o/m/x",
            "o/m:",
            "o/m?x",
            "é/é",
            "hf.co/o",
            "o/m/blob/main/m.gguf",
            "hf.co/o/m/blob/v2/m.gguf",
            "https://example.com/o/m",
        ] {
            assert!(Reference::parse(text).is_none(), "{text}");
        }
    }
}
