//! Fits a conversation to a model's chat template, which may refuse some turns or leave them out.

use serde::Deserialize;
use serde_json::{Value, json};

use super::message::{ToolCall, push};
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
    /// Whether the id of a call need not be nine letters and digits, as Mistral's must.
    takes_any_call_id: bool,
    takes_user_after_tool: bool,
}

#[derive(Clone, Debug, Deserialize)]
struct Capabilities {
    supports_tools: bool,
    supports_tool_calls: bool,
    reasoning_effort_levels: Vec<String>,
    reasoning_effort_rejected: Vec<String>,
}

/// Conversations that show what a template can render, in the order of the fields above. Each turn is the
/// initial of its role, and its text is its number. `c` is a call, and `C` one with a long id.
const PROBES: [&str; 4] = ["suasus", "auu", "uCt", "uctu"];

impl Template {
    /// The bodies for `/apply-template` that show what a template can render.
    pub fn probes() -> [Value; PROBES.len()] {
        PROBES.map(|turns| {
            let id = if turns.contains('C') {
                "call_0123456789"
            } else {
                "012345678"
            };
            let turn = |(number, initial)| {
                let mut message = Message::new(role_of(initial), &probe_text(number));
                match initial {
                    'c' | 'C' => {
                        message
                            .tool_calls
                            .push(ToolCall::new(id.into(), "f".into(), "{}".into()))
                    }
                    't' => message = Message::tool_result(id.into(), message.content),
                    _ => {}
                }
                message
            };
            json!({"messages": Vec::from_iter(turns.char_indices().map(turn))})
        })
    }

    /// Takes llama-server's `/props`, and its answer to each [probe](Self::probes), or null if it has refused.
    pub fn new(props: &Value, answers: &[Value; PROBES.len()]) -> Option<Self> {
        let [late_system, repeated_roles, any_call_id, user_after_tool] =
            std::array::from_fn(|probe| {
                // Many templates leave out the text that comes with a call.
                let turns = PROBES[probe]
                    .char_indices()
                    .filter(|(_, initial)| !matches!(initial, 'c' | 'C'));
                let prompt = answers[probe]["prompt"].as_str().unwrap_or_default();
                let mut texts = turns.map(|(number, _)| probe_text(number));
                texts
                    .try_fold(prompt, |rest, text| Some(rest.split_once(&text)?.1))
                    .is_some()
            });
        Some(Self {
            capabilities: Capabilities::deserialize(&props["chat_template_caps"]).ok()?,
            takes_late_system: late_system,
            takes_repeated_roles: repeated_roles,
            takes_any_call_id: any_call_id,
            takes_user_after_tool: user_after_tool,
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
            if !self.takes_any_call_id {
                message.shorten_call_ids();
            }
            if let Some(result) = fitted.last_mut().filter(|last| last.role == Role::Tool)
                && message.role == Role::User
                && !self.takes_user_after_tool
            {
                result.merge(message);
                continue;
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
            let remedy = "use a model that has tools, or give this one a template with `vm create --template`";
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

fn role_of(initial: char) -> Role {
    match initial {
        's' => Role::System,
        'd' => Role::Developer,
        'u' => Role::User,
        't' => Role::Tool,
        _ => Role::Assistant,
    }
}

fn probe_text(turn: usize) -> String {
    format!("Probe{turn}")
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
        let message = |turn: &str| Message::new(role_of(turn.as_bytes()[0].into()), &turn[2..]);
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
            takes_any_call_id: true,
            takes_user_after_tool: takes_repeated_roles,
        }
        .fit(&mut chat)
        .unwrap();
        let turn = |it: &Message| {
            let text = json!(it.content).as_str().unwrap().replace("\n\n", "+");
            format!("{:.1}:{text}", format!("{:?}", it.role).to_lowercase())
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
        assert_eq!(fit("u:1 a:2 t:3 s:4 u:5", false, false), "u:1 a:2 t:3+4+5");
        assert_eq!(
            fit("s:1 a:2 u:3 u:4 a:5 a:6 u:7", false, false),
            "s:1 u: a:2 u:3+4 a:5+6 u:7"
        );
    }
}
