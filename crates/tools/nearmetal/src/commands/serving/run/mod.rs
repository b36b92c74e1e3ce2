//! `run`.

mod answer;
mod chat;
mod editor;

use std::io::IsTerminal;

use anyhow::{Result, anyhow, bail};
use api::{Client, Message, Role};
use clap::Args;
use fleet::{CloneOptions, VmClone};
use gateway::Gateway;
use home::{Destination, Home, Settings};
use tokio::io::{AsyncReadExt, stdin};

use crate::settings::SettingsArgs;
use crate::usage_error;

/// The limit on a prompt or an answer, which is far more than any context holds.
const MAX_TEXT_BYTES: u64 = 8 << 20;

#[derive(Debug, Args)]
pub struct Run {
    /// [default: the gateway's only target, or else the default model]
    pub target: Option<String>,
    /// Read from a pipe if left out
    pub prompt: Option<String>,
    /// The system prompt, in place of a named VM's own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

pub async fn run(home: Home, args: Run) -> Result<()> {
    // A running gateway has settings of its own, and might not even use a VM.
    let may_share = args.settings.is_empty();
    if let Some(word) = &args.target
        && let Some(vm) = home.named_vm(word)?
        && !may_share
    {
        let vm = vm.name();
        bail!(usage_error(format!(
            "{vm} is a named VM, and has its own settings; change them with `nearmetal vm set {vm}`"
        )));
    }
    let settings: Settings = args.settings.try_into()?;
    let prompt = match args.prompt {
        None if !std::io::stdin().is_terminal() => Some(piped_prompt().await?),
        prompt => prompt,
    };
    if prompt.as_deref().map(str::trim) == Some("") {
        bail!(usage_error(
            "the prompt is empty; call `nearmetal run TARGET \"PROMPT\"`, or pipe the prompt in"
        ));
    }
    let (client, target, _private) = connect(home, args.target, settings, may_share).await?;
    let mut messages = Vec::from_iter(args.system.map(|text| Message::new(Role::System, &text)));
    match prompt {
        Some(prompt) => {
            messages.push(Message::new(Role::User, &prompt));
            answer::print(&client, &target, &messages, &mut String::new()).await
        }
        None => chat::chat(&client, &target, messages).await,
    }
}

/// This process's own gateway, and its one VM unless the target is a remote.
type Private = (Gateway, Option<VmClone>);

/// The running gateway if it can serve this call, and otherwise one of our own. Also returns that
/// gateway's name for the target.
async fn connect(
    home: Home,
    target: Option<String>,
    settings: Settings,
    may_share: bool,
) -> Result<(Client, String, Option<Private>)> {
    let running = Client::if_running(&home).await?.filter(|_| may_share);
    let target = match (target, &running) {
        (None, Some(client)) => client.default_target().await?,
        (target, _) => target,
    };
    let word = match target {
        Some(word) => word,
        None => {
            let (home, settings) = (home.clone(), settings.clone());
            vmm::blocking(move || vmm::default_model(&home, &settings))
                .await?
                .into()
        }
    };
    let name = home.absolute_name(&word);
    if let Some(client) = running
        && client.knows(&name).await?
    {
        return Ok((client, name, None));
    }
    let gateway = Gateway::private(&home, true)?;
    let mut prepared = vmm::blocking(move || vmm::prepare(&home, &[word], &settings)).await?;
    let (name, clone) = match prepared.remove(0) {
        Destination::Remote(remote) => (remote.name, None),
        Destination::Vm(target) => {
            let clone = gateway.fleet().add_clone(&target, CloneOptions::default());
            clone.ready().await?;
            (clone.id(), Some(clone))
        }
    };
    Ok((gateway.client().clone(), name, Some((gateway, clone))))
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
    let text =
        files::decode(&bytes).map_err(|cause| anyhow!("the piped prompt is refused: {cause}"))?;
    Ok(text.replace("\r\n", "\n").trim_end_matches('\n').into())
}
