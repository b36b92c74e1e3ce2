//! The flags of `plan`.

use clap::value_parser;
use plan::{KnownMachine, units};

use crate::output::OutputFormat;
use crate::settings::{SettingsArgs, length};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A stored model, a GGUF file, or org/repo[:QUANT], of which only the headers are fetched [default: a dense one of 4.2GB]
    pub model: Option<String>,
    /// Plan for a dense model of this size, such as 4.2GB, in place of a MODEL
    #[arg(long, value_name = "SIZE", value_parser = units::size, conflicts_with = "model")]
    pub model_size: Option<u64>,
    /// VMs that decode at once
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u16).range(1..=255))]
    pub vms: u16,
    /// Give the speed with this many tokens in the context, such as 4000 or 8k
    #[arg(long, default_value = "0", value_name = "N", value_parser = length)]
    pub depth: u32,
    /// Say how much bandwidth this decode speed takes, and whether it is possible
    #[arg(long, value_name = "N", value_parser = speed)]
    pub measured_tok_s: Option<f64>,
    #[command(flatten)]
    pub format: OutputFormat,
    #[command(flatten)]
    pub machine: MachineArgs,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The machine [default: this one]")]
pub struct MachineArgs {
    /// A Mac or a GPU, such as m4-max or rtx-4090
    #[arg(long, value_name = "NAME", value_parser = hardware)]
    pub hardware: Option<KnownMachine>,
    /// Its memory bandwidth, such as 400GB/s
    #[arg(long, value_name = "RATE", value_parser = units::rate)]
    pub bandwidth: Option<u64>,
    /// The host's memory, such as 64GiB
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub memory: Option<u64>,
    /// The share of the bandwidth that decoding reaches, such as 0.7 or 70%
    #[arg(long, value_name = "SHARE", value_parser = efficiency)]
    pub efficiency: Option<f64>,
    /// The share of the bandwidth that the VM takes, such as 0.05 or 5% [default: 0]
    #[arg(long, value_name = "SHARE", value_parser = tax)]
    pub tax: Option<f64>,
    /// The time that each token takes besides, such as 1.2ms
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    pub fixed_cost: Option<f64>,
}

fn hardware(text: &str) -> Result<KnownMachine, String> {
    KnownMachine::find(text).ok_or_else(|| {
        let names = KnownMachine::ALL.map(|hardware| hardware.name).join(", ");
        format!("give its --bandwidth instead, or name one of {names}")
    })
}

fn efficiency(text: &str) -> Result<f64, &'static str> {
    let share = units::share(text).filter(|share| (0.001..=1.0).contains(share));
    share.ok_or("it must be from 0.1% to 100%, such as 0.7 or 70%")
}

fn tax(text: &str) -> Result<f64, &'static str> {
    let share = units::share(text).filter(|&share| share < 1.0);
    share.ok_or("it must be under 100%, such as 0.05 or 5%")
}

fn speed(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches("tok/s").trim().parse().ok();
    let number = number.filter(|speed| (1e-6..1e9).contains(speed));
    number.ok_or("it must be a number of tokens a second, such as 41.5")
}

fn milliseconds(text: &str) -> Result<f64, &'static str> {
    let time = humantime::parse_duration(text.trim());
    time.map(|time| time.as_secs_f64() * 1000.0).or(Err(
        "it must be a time with its unit, such as 1.2ms or 500us",
    ))
}

impl MachineArgs {
    /// Whether the plan is for this host and its memory.
    pub fn is_this_host(&self) -> bool {
        self.hardware.is_none() && self.bandwidth.is_none() && self.memory.is_none()
    }
}
