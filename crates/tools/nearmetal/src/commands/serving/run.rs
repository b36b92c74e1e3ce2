//! `run`.

use std::io::{IsTerminal, Write};

use anyhow::{Result, bail};
use clap::Args;
use gateway::remote::Remotes;
use gateway::{Client, Config, Gateway};
use machine::{Fleet, Home, Settings, Target};
use serde_json::{Value, json};
use terminal::printable;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, stdin};

use crate::commands::{blocking, warn_of_missing_protections};
use crate::settings::SettingsArgs;
use crate::{WrongCall, output};

/// Far more than any context holds.
const MAX_TEXT_BYTES: u64 = 8 << 20;

#[derive(Debug, Args)]
pub struct Run {
    /// [default: the gateway's only target, or else the default model]
    pub target: Option<String>,
    /// Read from a pipe if left out
    pub prompt: Option<String>,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

pub async fn run(home: Home, args: Run) -> Result<()> {
    // A running gateway has settings of its own, and might not even use a VM.
    let may_share = args.settings == SettingsArgs::default();
    if let Some(vm) = args
        .target
        .as_ref()
        .map_or(Ok(None), |word| home.named(word))?
    {
        args.settings.check_absent(vm.name())?;
    }
    let settings: Settings = args.settings.try_into()?;
    let prompt = match args.prompt {
        None if !std::io::stdin().is_terminal() => Some(piped_prompt().await?),
        prompt => prompt,
    };
    if prompt
        .as_ref()
        .is_some_and(|prompt| prompt.trim().is_empty())
    {
        bail!(WrongCall(
            "the prompt is empty; call `nearmetal run TARGET \"PROMPT\"`, or pipe the prompt in"
                .into()
        ));
    }
    let (client, target, _private) = connect(home, args.target, settings, may_share).await?;
    match prompt {
        Some(prompt) => answer(&client, &target, &[message("user", &prompt)])
            .await
            .map(drop),
        None => chat(&client, &target).await,
    }
}

/// The running gateway if it can serve this call, and otherwise one of our own.
async fn connect(
    home: Home,
    target: Option<String>,
    settings: Settings,
    may_share: bool,
) -> Result<(Client, String, Option<Gateway>)> {
    let running = Client::find(&home.dir).await.ok().filter(|_| may_share);
    let target = match (target, &running) {
        (None, Some(client)) => client.default_target().await?,
        (target, _) => target,
    };
    let target = target.unwrap_or_else(|| models::DEFAULT_MODEL.into());
    let name = super::gateway_name(&home, &target);
    if let Some(client) = running
        && client.knows(&name).await?
    {
        return Ok((client, name, None));
    }
    let dir = home.dir.clone();
    let (fleet, name) = blocking(move || own_fleet(home, target, settings)).await?;
    let gateway = Gateway::recorded(&dir, fleet)?;
    gateway.start().await?;
    Ok((gateway.client()?, name, Some(gateway)))
}

/// Also returns what it calls the target.
fn own_fleet(home: Home, word: String, settings: Settings) -> Result<(Fleet, String)> {
    let vm = home.named(&word)?;
    if vm.is_none() && Remotes::new(&home.dir).get(&word)?.is_some() {
        return Ok((Fleet::new(home, settings, Vec::new())?, word));
    }
    warn_of_missing_protections();
    let target = match vm {
        Some(vm) => home.prepare(&[], &vm.settings).map(|_| vm)?,
        None => Target::new(home.prepare(&[word], &settings)?.remove(0), settings),
    };
    let (name, limits) = (target.name().into(), Config::load(&home.dir)?.limits());
    Ok((Fleet::clone_of(limits, home, target), name))
}

async fn piped_prompt() -> Result<String> {
    let mut bytes = Vec::new();
    stdin()
        .take(MAX_TEXT_BYTES + 1)
        .read_to_end(&mut bytes)
        .await?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        bail!("the prompt is over the limit of {MAX_TEXT_BYTES} bytes");
    }
    let Some(text) = gateway::text::decode(&bytes) else {
        bail!("the piped prompt is not UTF-8 or UTF-16 text; convert it, with iconv for example")
    };
    Ok(text.replace("\r\n", "\n").trim_end_matches('\n').into())
}

async fn chat(client: &Client, target: &str) -> Result<()> {
    tracing::info!("Type a message. /clear starts afresh; /bye or Ctrl-D leaves.");
    let mut lines = BufReader::new(stdin()).lines();
    let mut messages = Vec::new();
    loop {
        std::io::stderr().write_all(b">>> ")?;
        match lines.next_line().await?.as_deref().map(str::trim) {
            None | Some("/bye") => return Ok(()),
            Some("") => {}
            Some("/clear") => messages.clear(),
            Some(line) => {
                messages.push(message("user", line));
                match answer(client, target, &messages).await {
                    Ok(text) => messages.push(message("assistant", &text)),
                    // The conversation so far is worth keeping.
                    Err(error) => {
                        tracing::error!("{error}");
                        messages.pop();
                    }
                }
            }
        }
    }
}

/// Prints the answer as it comes, and returns it.
async fn answer(client: &Client, target: &str, messages: &[Value]) -> Result<String> {
    let mut chat = client.chat(target, messages).await?;
    let mut whole = String::new();
    while let Some(piece) = chat.next().await? {
        // The model is untrusted, and even a pipe may end at a terminal.
        output::write(printable(&piece).as_bytes())?;
        whole.push_str(&piece);
        if whole.len() as u64 > MAX_TEXT_BYTES {
            bail!("the answer is over the limit of {MAX_TEXT_BYTES} bytes");
        }
    }
    if !whole.ends_with('\n') {
        output::line("")?;
    }
    if chat.cut_short {
        tracing::warn!(
            "the answer was cut short by the limit on its length; --ctx raises the context",
        );
    }
    Ok(whole)
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}
