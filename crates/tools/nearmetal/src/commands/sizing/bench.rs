//! `bench` and `bench compare`.

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bench::{Local, Remote, Subject, Workload};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand, value_parser};
use gateway::Gateway;
use home::{Destination, DriverKind, Home, Settings, Target};
use models::Task;
use serde::Serialize;
use synthetic::ModelShape;
use vmm::blocking;

use crate::output::{self, OutputFormat};
use crate::settings::{SettingsArgs, length};
use crate::{UsageError, usage_error};

#[derive(Debug, Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
pub struct Bench {
    #[command(subcommand)]
    pub command: Option<BenchCommand>,
    /// The model to run on both sides, or a named VM, with its own settings
    #[arg(required_unless_present_any = ["url", "synthetic"])]
    pub target: Option<String>,
    /// Run a generated model of this shape, with random Q4_K_M weights, in place of a TARGET
    #[arg(long, value_name = "SHAPE", value_parser = shape(), ignore_case = true, conflicts_with_all = ["target", "url"])]
    pub synthetic: Option<ModelShape>,
    /// Print the generated model's path, and measure nothing
    #[arg(long, hide = true, requires = "synthetic", conflicts_with_all = ["target", "url"])]
    pub generate_only: bool,
    #[command(flatten)]
    pub report_args: ReportArgs,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Samples of each side, after a warm-up
    #[arg(long, default_value_t = 6, value_name = "N", value_parser = value_parser!(u32).range(2..=1000), help_heading = "Workload")]
    pub rounds: u32,
    /// Tokens that each client decodes in a round
    #[arg(long, default_value_t = 48, value_name = "N", value_parser = value_parser!(u32).range(2..=8192), help_heading = "Workload")]
    pub tokens: u32,
    /// The length of the timed prompt; 0 skips it
    #[arg(long, default_value = "512", value_name = "N", value_parser = length, help_heading = "Workload")]
    pub prompt_tokens: u32,
    /// Decode with this many tokens in the context, such as 4000 or 8k
    #[arg(long, default_value = "0", value_name = "N", value_parser = length, help_heading = "Workload")]
    pub depth: u32,
    /// Streams that decode at once [default: --parallel if that is given, or else 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256), help_heading = "Workload")]
    pub clients: Option<u16>,
    /// Run this many VMs at once, beside as many native servers, one VM alone and an audio thread
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u16).range(1..=64), conflicts_with = "url", help_heading = "Workload")]
    pub vms: u16,
    /// Also have this many clients take turns, each with its own system prompt of --prompt-tokens, before and after a restart
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256), conflicts_with_all = ["url", "vms"], help_heading = "Workload")]
    pub agents: Option<u16>,
    /// Sample at this temperature, with a fixed seed
    #[arg(long, default_value = "0.8", value_name = "T", value_parser = temperature, help_heading = "Workload")]
    pub temperature: f64,
    /// Decode under a JSON schema
    #[arg(long, conflicts_with = "url", help_heading = "Workload")]
    pub schema: bool,
    #[command(flatten)]
    pub endpoint: Endpoint,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

#[derive(Debug, Subcommand)]
pub enum BenchCommand {
    /// Compare two results of llama-bench, as JSON or JSONL
    ///
    /// The files are UTF-8, or UTF-16 with a byte-order mark, and may have log lines between the tests. Each has
    /// one decode test, one prompt test or both: repeated runs are pooled, a sweep is refused, and -pg tests are
    /// ignored. Their settings must be equal.
    ///
    /// Speeds are medians. The samples are not paired, so the interval is Welch's, and cannot see drift between the
    /// two runs.
    Compare {
        native: PathBuf,
        vm: PathBuf,
        #[command(flatten)]
        report_args: ReportArgs,
    },
}

#[derive(Debug, Args)]
pub struct ReportArgs {
    #[command(flatten)]
    pub format: OutputFormat,
    /// Fail if decode or prompt speed is under this share of native, such as 0.9 or 90%
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub min_share: Option<f64>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Another endpoint")]
pub struct Endpoint {
    /// Measure this OpenAI-compatible endpoint in place of a VM; with a TARGET, against native
    #[arg(long)]
    pub url: Option<String>,
    /// Its name for the model [default: the only one that it lists]
    #[arg(long, value_name = "NAME", requires = "url")]
    pub model: Option<String>,
    /// The environment variable that holds its key
    #[arg(long, value_name = "VAR", requires = "url")]
    pub key_env: Option<String>,
}

fn shape() -> impl TypedValueParser<Value = ModelShape> {
    let listed =
        ModelShape::ALL.map(|shape| PossibleValue::new(shape.name).hide(shape.name == "tiny"));
    PossibleValuesParser::new(listed)
        .try_map(|name| ModelShape::named(&name).ok_or("there is no such shape"))
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok();
    let number = number.filter(|number| (0.0..=2.0).contains(number));
    number.ok_or("it must be from 0 to 2, such as 0.8")
}

fn share(text: &str) -> Result<f64, &'static str> {
    plan::units::share(text)
        .ok_or("it must be a fraction up to 2 or a percentage, such as 0.9 or 90%")
}

pub async fn bench(home: Home, args: Bench) -> Result<()> {
    if let Some(BenchCommand::Compare {
        native,
        vm,
        report_args,
    }) = args.command
    {
        let speeds = bench::compare(&native, &vm)?;
        return print_and_check(
            &speeds,
            &speeds.warnings,
            |it| speeds.require(it),
            &report_args,
        );
    }
    let named = args.target.as_ref().map(|word| home.named_vm(word));
    let named = named.transpose()?.flatten();
    let mut settings: Settings = match &named {
        None => args.settings.try_into()?,
        Some(vm) if args.settings.is_empty() => vm.settings.clone(),
        Some(_) => bail!(usage_error(
            "a named VM is measured with its own settings; leave the VM settings out, change them with `nearmetal vm set`, or name its model instead"
        )),
    };
    if settings.driver == DriverKind::Lume && args.vms > 1 {
        bail!(usage_error(
            "--vms runs two more VMs than it names, and macOS runs only two macOS guests; use --driver qemu"
        ));
    }
    if args.agents.is_some() && args.prompt_tokens == 0 {
        bail!(usage_error(
            "--agents needs a system prompt; give its length with --prompt-tokens"
        ));
    }
    let workload = Workload {
        rounds: args.rounds,
        tokens: args.tokens,
        prompt_tokens: args.prompt_tokens,
        depth: args.depth,
        clients: args.clients.or(settings.parallel).unwrap_or(1),
        agents: args.agents.unwrap_or(0),
        vms: args.vms,
        schema: args.schema,
        temperature: args.temperature,
    };
    if let Some(file) = &args.html {
        output::check_destination(file, "--html")?;
    }
    let target = match args.synthetic {
        Some(shape) => Some(generate(home.clone(), shape).await?),
        None => args.target,
    };
    if args.generate_only {
        return output::line(target.unwrap_or_default());
    }
    let (remote, gateway) = (remote(args.endpoint)?, Gateway::private(&home, false)?);
    let subject = match (remote, target) {
        (None, target) => {
            let word = target.context("the parser demands a target without --url")?;
            let target = prepare(home, word, named, settings).await?;
            let generates = target.model.task == Task::Generation;
            let local = Local::new(&gateway, target, args.synthetic);
            if !generates {
                return retrieval(local, workload, args.html.is_some(), &args.report_args).await;
            }
            Subject::Local(local)
        }
        (Some(remote), Some(word)) => {
            if named.is_some() {
                settings = bench::native_settings(settings);
            }
            if ![DriverKind::default(), DriverKind::Native].contains(&settings.driver) {
                bail!(usage_error(
                    "--url is compared with the native driver; leave --driver out"
                ));
            }
            settings.driver = DriverKind::Native;
            vmm::check(&settings).map_err(usage_error)?;
            let target = prepare(home, word, named, settings).await?;
            let native = Some(Local::new(&gateway, target, None));
            Subject::Remote { remote, native }
        }
        (Some(_), None)
            if settings != Settings::default() || args.report_args.min_share.is_some() =>
        {
            bail!(usage_error(
                "--min-share and VM settings need a native side; name a TARGET beside --url"
            ))
        }
        (Some(remote), None) => Subject::Remote {
            remote,
            native: None,
        },
    };
    let report = bench::run(subject, workload).await?;
    // One report that cannot be written is no reason to lose the other.
    let saved = args.html.map_or(Ok(()), |path| {
        std::fs::write(&path, report.html())
            .with_context(|| format!("cannot write {}", path.display()))
    });
    let speeds = &report.speeds;
    let checked = print_and_check(
        &report,
        &speeds.warnings,
        |it| speeds.require(it),
        &args.report_args,
    );
    saved.and(checked)
}

async fn retrieval(
    local: Local,
    workload: Workload,
    wants_html: bool,
    report_args: &ReportArgs,
) -> Result<()> {
    if wants_html
        || workload.vms > 1
        || workload.agents > 0
        || workload.schema
        || workload.depth > 0
    {
        bail!(usage_error(
            "an embedder or a reranker has a workload of its own; leave out --html, --vms, --agents, --schema and --depth"
        ));
    }
    let report = bench::run_retrieval(local, workload).await?;
    print_and_check(
        &report,
        &report.warnings,
        |it| report.require(it),
        report_args,
    )
}

/// Prints a report. A share that is too low fails the call even if no one reads the report to its end.
fn print_and_check(
    report: &(impl Display + Serialize),
    warnings: &[String],
    require: impl Fn(f64) -> Result<(), bench::Error>,
    report_args: &ReportArgs,
) -> Result<()> {
    let printed = if report_args.format.json {
        output::json(report)
    } else {
        output::write(report.to_string())
    };
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    if let Some(least) = report_args.min_share {
        require(least)?;
    }
    printed
}

async fn generate(home: Home, shape: ModelShape) -> Result<String> {
    let path = blocking(move || shape.ensure(&home.cache)).await?;
    let path = path.into_os_string().into_string().ok();
    path.context("the cache's path is not UTF-8; set NEARMETAL_CACHE to one that is")
}

/// The model that `word` names, or that of the VM `named`, ready to run with `settings`.
async fn prepare(
    home: Home,
    word: String,
    named: Option<Target>,
    settings: Settings,
) -> Result<Target> {
    blocking(move || {
        let words = Vec::from_iter(named.is_none().then(|| word.clone()));
        let found = vmm::prepare(&home, &words, &settings)?.pop();
        let target = named.or(found.and_then(Destination::target));
        let target = target
            .with_context(|| format!("{word} is a remote; measure its endpoint with --url"))?;
        Ok(target.with_settings(settings))
    })
    .await
}

fn remote(endpoint: Endpoint) -> Result<Option<Remote>, UsageError> {
    let Some(url) = endpoint.url else {
        return Ok(None);
    };
    // The name is not repeated, in case it is the key itself.
    let read = |variable| {
        let key = std::env::var(variable).map(|key| key.trim().to_owned());
        let is_key =
            |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        key.ok().filter(is_key).ok_or_else(|| {
            usage_error(
                "the variable that --key-env names holds no key; export it with just the key as its value",
            )
        })
    };
    let key = endpoint.key_env.map(read).transpose()?;
    let remote = Remote::new(&url, endpoint.model, key);
    remote.map(Some).map_err(usage_error)
}
