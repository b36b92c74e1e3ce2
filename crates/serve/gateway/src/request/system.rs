//! Adds a system prompt to a body that is otherwise passed on unparsed.

use api::Endpoint;
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::{Fields, rewrite};

#[derive(Deserialize)]
struct Turn {
    role: Option<String>,
}

/// The body with the system prompt `text`. `None` if it has one, or is not of a chat.
pub fn add(route: Endpoint, body: &[u8], text: &str) -> Option<String> {
    let (list, own_field) = match route {
        Endpoint::Chat => ("messages", None),
        Endpoint::Messages | Endpoint::CountTokens => ("messages", Some("system")),
        Endpoint::Responses => ("input", Some("instructions")),
        _ => return None,
    };
    let fields = Fields::of_checked(body);
    let list_json = fields.get(list).unwrap_or_default();
    let turns: Vec<Turn> = serde_json::from_str(list_json).unwrap_or_default();
    let is_system = |turn: &Turn| matches!(turn.role.as_deref(), Some("system" | "developer"));
    let change = match own_field {
        _ if turns.iter().any(is_system) => return None,
        Some(name) if fields.get(name).is_some_and(|json| json != "null") => return None,
        Some(name) => (name, Value::from(text).to_string()),
        None if turns.is_empty() => return None,
        None => {
            let turn = json!({"role": "system", "content": text});
            (list, format!("[{turn},{}", list_json.strip_prefix('[')?))
        }
    };
    Some(rewrite(body, &[change]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_api_gets_the_prompt_in_its_own_place_unless_it_has_one() {
        let add = |route, body: Value| {
            let added = add(route, body.to_string().as_bytes(), "Be \"brief\"")?;
            serde_json::from_str::<Value>(&added).ok()
        };
        let (user, own) = (json!({"role": "user"}), json!({"role": "developer"}));
        let system = json!({"role": "system", "content": "Be \"brief\""});
        assert_eq!(
            add(Endpoint::Chat, json!({"messages": [user]})),
            Some(json!({"messages": [system, user]}))
        );
        assert_eq!(
            add(
                Endpoint::Messages,
                json!({"messages": [user], "system": null})
            ),
            Some(json!({"messages": [user], "system": system["content"]}))
        );
        assert_eq!(
            add(Endpoint::Responses, json!({"input": "Hi"})),
            Some(json!({"input": "Hi", "instructions": system["content"]}))
        );
        for (route, body) in [
            (Endpoint::Chat, json!({"messages": [user, own]})),
            (
                Endpoint::Messages,
                json!({"messages": [user], "system": "Own"}),
            ),
            (Endpoint::Responses, json!({"input": [own, user]})),
            (Endpoint::Completions, json!({"prompt": "Hi"})),
        ] {
            assert_eq!(add(route, body), None);
        }
    }
}
