//! The manual's page of commands, from their `--help`.

use std::fmt::{self, Write};

use clap::{Arg, Command};

use crate::settings::HEADING as VM_SETTINGS;

const INTRODUCTION: &str = "\
# Commands

This page is generated from `--help`. [JSON output](json.md) has the keys of `--json`.
";

const NEEDS_DEVICE: &str = "\
Only the `qemu` and `process` drivers have our device, which `--prompt-cache`, `--shares`, `--bandwidth-limit`, \
`--device-memory` and `--graph-timeout` need.";

/// The page docs/reference/commands.md.
pub fn commands(mut root: Command) -> Result<String, fmt::Error> {
    root.build();
    let mut page = format!("{INTRODUCTION}\n{}\n\n", about(&root));
    let commands = descendants(&root);
    let links = commands.iter().map(|command| {
        let name = name(command);
        format!("[`{name}`](#{})", name.replace(' ', "-"))
    });
    writeln!(page, "{}", Vec::from_iter(links).join(" · "))?;
    for &command in &commands {
        let usage = command.clone().render_usage().to_string();
        let usage = usage.lines().next().unwrap_or_default();
        writeln!(page, "\n## {}\n", name(command))?;
        writeln!(page, "```text\n{}\n```\n", usage.replace("Usage: ", ""))?;
        writeln!(page, "{}", about(command))?;
        table(&mut page, arguments(command).filter(|it| !is_setting(it)))?;
        if arguments(command).any(is_setting) {
            writeln!(page, "\nIt takes the [{VM_SETTINGS}](#vm-settings) too.")?;
        }
    }
    writeln!(page, "\n## {VM_SETTINGS}\n\n{NEEDS_DEVICE}")?;
    let serve = root.find_subcommand("serve").into_iter();
    let settings = serve.flat_map(arguments).filter(|it| is_setting(it));
    table(&mut page, settings)?;
    Ok(page)
}

/// The commands under `parent` that do something themselves, and are not only a group.
fn descendants(parent: &Command) -> Vec<&Command> {
    let children = parent.get_subcommands();
    children
        .filter(|child| !child.is_hide_set() && child.get_name() != "help")
        .flat_map(|child| {
            let own = Some(child).filter(|it| !it.is_subcommand_required_set());
            own.into_iter().chain(descendants(child))
        })
        .collect()
}

fn name(command: &Command) -> &str {
    let path = command.get_bin_name().unwrap_or_default();
    path.trim_start_matches("nearmetal ")
}

fn about(command: &Command) -> String {
    let about = command.get_long_about().or(command.get_about());
    about.map(ToString::to_string).unwrap_or_default()
}

/// The arguments that have more to say than the usage line.
fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    let shown = |arg: &&Arg| !arg.is_hide_set() && arg.get_id() != "help";
    let described = |arg: &&Arg| !meaning(arg).is_empty() || !arg.is_positional();
    command.get_arguments().filter(shown).filter(described)
}

fn is_setting(arg: &Arg) -> bool {
    arg.get_help_heading() == Some(VM_SETTINGS)
}

fn table<'a>(page: &mut String, arguments: impl Iterator<Item = &'a Arg>) -> fmt::Result {
    for (index, arg) in arguments.enumerate() {
        if index == 0 {
            writeln!(page, "\n| argument | meaning |\n| --- | --- |")?;
        }
        let short = arg.get_short().map(|letter| format!("-{letter}, "));
        let dashes = arg.is_last_set().then(|| "-- ".into());
        let prefix: String = short.or(dashes).unwrap_or_default();
        writeln!(page, "| `{prefix}{arg}` | {} |", meaning(arg))?;
    }
    Ok(())
}

/// An argument's help, with its values and its default.
fn meaning(arg: &Arg) -> String {
    let help = arg.get_long_help().or(arg.get_help());
    let help = help.map(|help| help.to_string().replace("\n\n", ". "));
    let mut parts = Vec::from_iter(help);
    if arg.get_action().takes_values() {
        let values = arg.get_possible_values();
        let values = Vec::from_iter(values.iter().map(|it| format!("`{}`", it.get_name())));
        parts.extend((!values.is_empty()).then(|| format!("[values: {}]", values.join(", "))));
        let defaults = arg.get_default_values().iter();
        parts.extend(defaults.map(|it| format!("[default: {}]", it.display())));
    }
    parts.join(" ")
}
