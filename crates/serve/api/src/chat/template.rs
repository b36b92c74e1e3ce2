//! Fits a conversation to a model's chat template, which may refuse some turns or leave them out.

use serde::Deserialize;
use serde_json::{Value, json};

use super::message::push;
use super::{Chat, Message, Role, ToolMode};
use crate::Invalid;

const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

/// What a chat template can render.
#[derive(Clone, Debug)]
pub struct Template {
    capabilities: Capabilities,
    /// Whether a system turn may come after other turns, and stays where it is.
    takes_late_system: bool,
    /// Whether the user and the assistant need not take turns.
    takes_repeated_roles: bool,
}

#[derive(Clone, Debug, Deserialize)]
struct Capabilities {
    supports_tools: bool,
    supports_tool_calls: bool,
    reasoning_effort_levels: Vec<String>,
    reasoning_effort_rejected: Vec<String>,
}

const LATE_SYSTEM: [(Role, &str); 6] = [
    (Role::System, "Aardvark"),
    (Role::User, "Badger"),
    (Role::Assistant, "Cheetah"),
    (Role::System, "Dingo"),
    (Role::User, "Echidna"),
    (Role::System, "Ferret"),
];
const REPEATED_ROLES: [(Role, &str); 3] = [
    (Role::Assistant, "Aardvark"),
    (Role::User, "Badger"),
    (Role::User, "Cheetah"),
];

impl Template {
    /// The bodies for `/apply-template` that show what a template can render.
    pub fn probes() -> [Value; 2] {
        [&LATE_SYSTEM[..], &REPEATED_ROLES].map(|turns| {
            json!({"messages": Vec::from_iter(turns.iter().map(|&(role, text)| Message::new(role, text)))})
        })
    }

    /// Takes llama-server's `/props`, and its answer to each [probe](Self::probes), or null if it has refused.
    pub fn new(props: &Value, [late_system, repeated_roles]: [Value; 2]) -> Option<Self> {
        let shows_in_order = |answer: Value, turns: &[(Role, &str)]| {
            let mut texts = turns.iter().map(|(_, text)| text);
            let prompt = answer["prompt"].as_str().unwrap_or_default();
            texts
                .try_fold(prompt, |rest, text| Some(rest.split_once(text)?.1))
                .is_some()
        };
        Some(Self {
            capabilities: Capabilities::deserialize(&props["chat_template_caps"]).ok()?,
            takes_late_system: shows_in_order(late_system, &LATE_SYSTEM),
            takes_repeated_roles: shows_in_order(repeated_roles, &REPEATED_ROLES),
        })
    }

    pub fn fit(&self, chat: &mut Chat) -> Result<(), Invalid> {
        self.fit_tools(chat)?;
        if let Some(effort) = chat.options.engine.get_mut("reasoning_effort") {
            self.fit_effort(effort);
        }
        let (mut fitted, mut follows_system) = (Vec::<Message>::new(), false);
        for mut message in std::mem::take(&mut chat.messages) {
            let is_opening = fitted
                .last()
                .is_none_or(|last| last.role.is_system() && fitted.len() == 1);
            let is_moved =
                message.role.is_system() && !fitted.is_empty() && !self.takes_late_system;
            if is_moved {
                // As the user's turn it stays in place, and so does the cached prompt before it.
                message.role = if is_opening {
                    fitted[0].role
                } else {
                    Role::User
                };
            }
            if is_opening && message.role == Role::Assistant && !self.takes_repeated_roles {
                fitted.push(Message::new(Role::User, ""));
            }
            push(
                &mut fitted,
                message,
                is_moved || follows_system || !self.takes_repeated_roles,
            );
            follows_system = is_moved;
        }
        chat.messages = fitted;
        Ok(())
    }

    fn fit_tools(&self, chat: &mut Chat) -> Result<(), Invalid> {
        let lacks = |field, what| {
            let remedy =
                "use a model that has tools, or give this one a template with `-- --chat-template`";
            Err(Invalid::new(
                field,
                format!("cannot be used: the model's chat template has no {what}; {remedy}"),
            ))
        };
        let Capabilities {
            supports_tools,
            supports_tool_calls,
            ..
        } = self.capabilities;
        let has_tools = supports_tools && supports_tool_calls;
        if !has_tools && !chat.tools.is_empty() {
            if chat.tool_mode != ToolMode::None {
                return lacks("tools", "tools");
            }
            chat.tools.clear();
        }
        match !supports_tool_calls && chat.messages.iter().any(|it| !it.tool_calls.is_empty()) {
            true => lacks("tool_calls", "tool calls"),
            false => Ok(()),
        }
    }

    /// Replaces an effort that the template refuses with the nearest that it has.
    fn fit_effort(&self, effort: &mut Value) {
        let rank = |level: &str| EFFORTS.iter().position(|it| *it == level);
        let Capabilities {
            reasoning_effort_levels: levels,
            reasoning_effort_rejected: refused,
            ..
        } = &self.capabilities;
        let Some(wanted) = refused
            .iter()
            .find(|it| effort == *it)
            .and_then(|it| rank(it))
        else {
            return;
        };
        let known = levels
            .iter()
            .filter_map(|level| Some((rank(level)?.abs_diff(wanted), level)));
        if let Some((_, nearest)) = known.min_by_key(|(distance, _)| *distance) {
            *effort = nearest.as_str().into();
        }
    }
}

impl Chat {
    /// Whether every template renders this chat as it is: a system prompt at most, and then turn by turn.
    pub fn fits_any_template(&self) -> bool {
        let first = usize::from(self.messages.first().is_some_and(|it| it.role.is_system()));
        let mut turns = self.messages[first..]
            .iter()
            .zip([Role::User, Role::Assistant].into_iter().cycle());
        turns.all(|(turn, role)| turn.role == role && turn.tool_calls.is_empty())
            && self.tools.is_empty()
            && !self.options.engine.contains_key("reasoning_effort")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fits turns that are written as a role's initial and the text, such as `s:a u:b`.
    fn fit(turns: &str, takes_late_system: bool, takes_repeated_roles: bool) -> String {
        let roles = [
            ("s", Role::System),
            ("d", Role::Developer),
            ("u", Role::User),
            ("a", Role::Assistant),
            ("t", Role::Tool),
        ];
        let message = |turn: &str| {
            Message::new(
                roles.iter().find(|it| turn.starts_with(it.0)).unwrap().1,
                &turn[2..],
            )
        };
        let mut chat = Chat::new(
            turns.split(' ').map(message).collect(),
            Vec::new(),
            Default::default(),
        )
        .unwrap();
        let capabilities = Capabilities {
            supports_tools: true,
            supports_tool_calls: true,
            reasoning_effort_levels: Vec::new(),
            reasoning_effort_rejected: Vec::new(),
        };
        Template {
            capabilities,
            takes_late_system,
            takes_repeated_roles,
        }
        .fit(&mut chat)
        .unwrap();
        let turn = |it: &Message| {
            let text = json!(it.content).as_str().unwrap().replace("\n\n", "+");
            format!(
                "{}:{text}",
                roles.iter().find(|role| role.1 == it.role).unwrap().0
            )
        };
        Vec::from_iter(chat.messages.iter().map(turn)).join(" ")
    }

    #[test]
    fn a_late_system_turn_stays_in_place_as_the_users() {
        let turns = "s:1 d:2 u:3 s:4 u:5 a:6 t:7 t:8 d:9";
        assert_eq!(fit(turns, true, true), turns);
        assert_eq!(fit(turns, false, true), "s:1+2 u:3+4+5 a:6 t:7 t:8 u:9");
    }

    #[test]
    fn a_strict_template_gets_turn_by_turn() {
        assert_eq!(
            fit("s:1 a:2 u:3 u:4 a:5 a:6 u:7", false, false),
            "s:1 u: a:2 u:3+4 a:5+6 u:7"
        );
    }
}
