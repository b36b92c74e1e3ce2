//! The chat on a terminal.

use std::io::{self, ErrorKind};

use anyhow::Result;
use api::{Client, Message, Role};
use rustyline::error::ReadlineError;

use super::answer;
use super::editor::LineEditor;
use crate::{output, signals};

const HELP: &str = "Ctrl-C stops an answer; /clear starts afresh; /bye or Ctrl-D leaves.";

/// Chats, from the `messages` that `/clear` goes back to.
pub async fn chat(client: &Client, target: &str, mut messages: Vec<Message>) -> Result<()> {
    let editor = LineEditor::new()?;
    signals::claim_interrupt();
    tracing::info!("Type a message. {HELP}");
    let opening = messages.len();
    loop {
        match editor.read(">>> ").await {
            Ok(line) => match line.trim() {
                "/bye" => return Ok(()),
                "/clear" => messages.truncate(opening),
                "" => {}
                // Pasted code keeps the indentation of its first line.
                _ => take_turn(client, target, &mut messages, line.trim_end()).await?,
            },
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => tracing::info!("{HELP}"),
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                tracing::error!("that input is not UTF-8; set the terminal to send UTF-8");
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// Adds a question and its answer to `messages`. A stopped answer counts as far as it was shown.
async fn take_turn(
    client: &Client,
    target: &str,
    messages: &mut Vec<Message>,
    question: &str,
) -> Result<()> {
    messages.push(Message::new(Role::User, question));
    let mut text = String::new();
    let outcome = tokio::select! {
        biased;
        stopped = tokio::signal::ctrl_c() => {
            stopped?;
            output::line("")
        }
        outcome = answer::print(client, target, messages, &mut text) => outcome,
    };
    match outcome {
        Ok(()) if !text.is_empty() => messages.push(Message::new(Role::Assistant, &text)),
        Ok(()) => drop(messages.pop()),
        // Nobody reads the answers any more.
        Err(error) if error.is::<io::Error>() => return Err(error),
        // The conversation so far is worth keeping.
        Err(error) => {
            tracing::error!("{error}");
            messages.pop();
        }
    }
    Ok(())
}
