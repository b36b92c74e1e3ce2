//! Finds a request's images, sound and video, wherever llama-server would look for them.
//!
//! The search builds no tree, and keeps out of tools and their arguments, where a URL is only text.

use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Media {
    /// The size of the inline media.
    pub bytes: usize,
    /// Whether llama-server would try to fetch a URL or open a file.
    pub has_link: bool,
}

impl Media {
    pub fn find(fields: &[(String, &RawValue)]) -> Self {
        let mut media = Self::default();
        for (name, value) in fields {
            if let "messages" | "input" | "prompt" | "query" | "documents" | "texts" = name.as_str()
            {
                let visitor = MediaVisitor(&mut media, JsonContext::Content);
                if visitor.deserialize(*value).is_err() {
                    // The value is nested too deeply, or has half a character. Be safe about the rest.
                    media.has_link |= value.get().contains("http") || value.get().contains("file:");
                }
            }
        }
        media
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum JsonContext {
    /// Messages and their parts.
    Content,
    /// Anthropic's word both for an image and for where a quotation is from.
    Source,
    Medium,
}

impl JsonContext {
    /// The context inside the field `name`.
    fn inside(self, name: &str) -> Option<Self> {
        match (self, name) {
            (Self::Content, "content" | "output") => Some(Self::Content),
            (Self::Content, "source") => Some(Self::Source),
            (
                Self::Content,
                "image" | "image_url" | "video_url" | "input_audio" | "input_video"
                | "multimodal_data",
            )
            | (Self::Source | Self::Medium, "url" | "data") => Some(Self::Medium),
            _ => None,
        }
    }
}

struct MediaVisitor<'a>(&'a mut Media, JsonContext);

impl<'de> DeserializeSeed<'de> for MediaVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

macro_rules! ignore_scalars {
    ($($method:ident($($type:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for MediaVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    ignore_scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64)
    );

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        if self.1 == JsonContext::Medium {
            self.0.has_link |= text.starts_with("http") || text.starts_with("file:");
            self.0.bytes += text.len();
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items
            .next_element_seed(MediaVisitor(self.0, self.1))?
            .is_some()
        {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            match self.1.inside(&name) {
                Some(context) => fields.next_value_seed(MediaVisitor(self.0, context))?,
                None => fields.next_value::<IgnoredAny>().map(drop)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(part: &str) -> Media {
        let messages =
            format!(r#"[{{"role": "user", "n": [1, null], "content": [null, 1.5, {part}]}}]"#);
        Media::find(&[("messages".into(), serde_json::from_str(&messages).unwrap())])
    }

    #[test]
    fn links_are_found_in_every_apis_shape() {
        for part in [
            r#"{"image_url": {"url": "https://a"}}"#,
            r#"{"image\u005furl": "\u0066ile:///a"}"#,
            r#"{"input_audio": {"data": "http://a"}}"#,
            r#"{"content": [{"source": {"url": "http://a"}}]}"#,
            r#"{"output": [{"image": ["AAAA", "http://a"]}]}"#,
            r#""\ud800", {"image": "http://a"}"#,
        ] {
            assert!(find(part).has_link, "{part}");
        }
    }

    #[test]
    fn text_and_tool_arguments_are_not_media() {
        for part in [
            r#"{"text": "http://a"}"#,
            r#"{"type": "tool_use", "input": {"image_url": "http://a"}}"#,
            r#"{"type": "search_result", "source": "http://a"}"#,
        ] {
            assert_eq!(find(part), Media::default(), "{part}");
        }
        assert_eq!(
            find(r#"{"source": {"type": "base64", "data": "AAAA"}}"#).bytes,
            4
        );
    }
}
