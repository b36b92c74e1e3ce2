//! The flags that set up a VM, alike on every command that starts one.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use control::{KernelChoice, Sharing};
use engine::Arch;
use home::{DeviceKind, DriverKind, HumanDuration, Idle, Settings, limits};
use strum::VariantArray;

use crate::{UsageError, usage_error};

pub const HEADING: &str = "VM settings";

#[derive(Debug, Default, PartialEq, Args)]
#[command(next_help_heading = HEADING)]
pub struct SettingsArgs {
    /// Where llama-server runs: in a Linux VM, in a jail on our device, in a jail on the hardware, or in a macOS VM [default: qemu]
    #[arg(long, value_parser = one_of::<DriverKind>())]
    driver: Option<DriverKind>,
    /// What computes: a GPU if one can be used, or the one named [default: auto]
    #[arg(long, value_parser = one_of::<DeviceKind>())]
    device: Option<DeviceKind>,
    /// Whose kernels compute: ours where they have been timed, ours wherever we have them, or only llama.cpp's, for its very bits [default: auto]
    #[arg(long, value_parser = one_of::<KernelChoice>())]
    kernels: Option<KernelChoice>,
    /// Whether it may share passes over the weights with other VMs of its model [default: shared]
    #[arg(long, value_parser = one_of::<Sharing>())]
    executor: Option<Sharing>,
    /// A prebuilt llama.cpp, or `current` for the pinned one
    #[arg(long, value_name = "DIR")]
    engine: Option<PathBuf>,
    /// A `qemu` guest's kernel [default: the pinned one]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// A `qemu` guest's instruction set; another than the host's is emulated [default: the host's]
    #[arg(long, value_parser = one_of::<Arch>())]
    arch: Option<Arch>,
    /// A macOS guest's system: IMAGE:TAG, `tahoe`, PRESET=FILE.ipsw, or a VM of Lume's [default: macos-tahoe-cua:26.5.2]
    #[arg(long)]
    image: Option<String>,
    /// Tokens of context for each request, such as 8192 or 8k [default: the model's own, up to 32k, as far as memory allows]
    #[arg(long, value_name = "N", value_parser = tokens)]
    ctx: Option<u32>,
    /// Requests answered at once; more are queued [default: 4, as far as memory allows]
    #[arg(long, value_name = "N", value_parser = count(limits::PARALLEL))]
    parallel: Option<u16>,
    /// Room for the prompts that are not in a slot, or 0 for none [default: 8GiB, or a quarter of the host's memory if less]
    #[arg(long, value_name = "SIZE", value_parser = size_or_zero)]
    prompt_cache: Option<u64>,
    /// Threads that compute [default: one for each performance core, or fewer while other VMs are busy]
    #[arg(long, value_name = "N", value_parser = count(limits::THREADS))]
    threads: Option<u16>,
    /// The guest's memory, such as 512MiB [default: by vocabulary, context and --parallel, up to a quarter of the host's]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| size(text, limits::GUEST_MEMORY))]
    guest_memory: Option<u64>,
    /// The most that the device allocates: of a GPU, or else of the host's memory, weights aside [default: all of a GPU, half of the host's]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| size(text, limits::DEVICE_MEMORY))]
    device_memory: Option<u64>,
    /// The longest that one graph may run before its VM is stopped [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = time)]
    graph_timeout: Option<HumanDuration>,
    /// Its weight against other VMs that want the hardware, up to 10000 [default: 1]
    #[arg(long, value_name = "N", value_parser = count(limits::SHARES))]
    shares: Option<u16>,
    /// The most that its device reads from memory, such as 10GB/s, or `none`
    #[arg(long, value_name = "RATE", value_parser = |text: &str| or_none(text, rate))]
    bandwidth_limit: Option<OrNone<u64>>,
    /// Suspend the VM after this long without a request, such as 5m, or `never` [default: 5m, or never for the targets given to `serve`]
    #[arg(long, value_name = "TIME", value_parser = idle)]
    idle: Option<Idle>,
    /// Start it even if it would take the host past 90% of its memory
    #[arg(long)]
    force: bool,
    /// Passed to llama-server
    #[arg(last = true)]
    flags: Vec<String>,
}

/// The value of a flag that also takes `none`, for no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OrNone<T>(pub Option<T>);

pub fn or_none<T, E>(text: &str, parse: fn(&str) -> Result<T, E>) -> Result<OrNone<T>, E> {
    let limit = (!text.eq_ignore_ascii_case("none")).then(|| parse(text));
    limit.transpose().map(OrNone)
}

impl SettingsArgs {
    pub fn names_engine(&self) -> bool {
        self.engine.is_some()
    }

    /// Whether no VM setting was given.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Applies the flags over `old`, whose other settings stay. Paths are made absolute, as they may be stored.
    pub fn over(self, old: Settings) -> Result<Settings, UsageError> {
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        let settings = Settings {
            driver: self.driver.unwrap_or(old.driver),
            device: self.device.unwrap_or(old.device),
            kernels: self.kernels.unwrap_or(old.kernels),
            executor: self.executor.unwrap_or(old.executor),
            engine: prebuilt(self.engine.or(old.engine)).map(absolute),
            kernel: self.kernel.or(old.kernel).map(absolute),
            arch: self.arch.or(old.arch),
            image: self.image.or(old.image),
            ctx: self.ctx.or(old.ctx),
            parallel: self.parallel.or(old.parallel),
            most_capacity: old.most_capacity,
            prompt_cache: self.prompt_cache.or(old.prompt_cache),
            threads: self.threads.or(old.threads),
            guest_memory: self.guest_memory.or(old.guest_memory),
            device_memory: self.device_memory.or(old.device_memory),
            graph_timeout: self.graph_timeout.or(old.graph_timeout),
            shares: self.shares.or(old.shares),
            bandwidth_limit: self
                .bandwidth_limit
                .map_or(old.bandwidth_limit, |limit| limit.0),
            idle: self.idle.or(old.idle),
            force: self.force || old.force,
            flags: if self.flags.is_empty() {
                old.flags
            } else {
                self.flags
            },
            is_plain: false,
        };
        vmm::check(&settings).map_err(usage_error)?;
        Ok(settings)
    }
}

impl TryFrom<SettingsArgs> for Settings {
    type Error = UsageError;

    fn try_from(args: SettingsArgs) -> Result<Self, UsageError> {
        args.over(Self::default())
    }
}

pub fn prebuilt(engine: Option<PathBuf>) -> Option<PathBuf> {
    engine.filter(|dir| dir.as_os_str() != "current")
}

/// Parses an enum by its variants' names.
pub fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantArray + Into<&'static str> + Copy + Send + Sync + 'static,
{
    let all = || T::VARIANTS.iter().copied();
    let find = move |text: String| {
        all()
            .find(|&it| it.into() == text)
            .ok_or("it is none of these")
    };
    PossibleValuesParser::new(all().map(Into::<&str>::into)).try_map(find)
}

/// Parses a number of tokens, which may be 0.
pub fn length(text: &str) -> Result<u32, String> {
    let (digits, unit) = text
        .strip_suffix(['k', 'K'])
        .map_or((text, 1), |digits| (digits, 1024));
    let count = digits.trim().parse::<u32>().ok();
    let count = count.and_then(|count| count.checked_mul(unit));
    let most = *limits::CTX.end();
    count.filter(|&count| count <= most).ok_or(format!(
        "it must be a number of tokens up to {most}, such as 512 or 8k"
    ))
}

fn tokens(text: &str) -> Result<u32, String> {
    Some(length(text)?)
        .filter(|&count| count > 0)
        .ok_or("the number of tokens cannot be 0".into())
}

fn count(allowed: RangeInclusive<u16>) -> impl TypedValueParser<Value = u16> {
    value_parser!(u16).range(i64::from(*allowed.start())..=i64::from(*allowed.end()))
}

fn size(text: &str, allowed: RangeInclusive<u64>) -> Result<u64, String> {
    let (least, most) = (ByteSize(*allowed.start()), ByteSize(*allowed.end()));
    let size = plan::units::size(text).ok();
    size.filter(|size| allowed.contains(size)).ok_or(format!(
        "it must be a size from {least} to {most}, such as 512MiB or 4GB"
    ))
}

fn size_or_zero(text: &str) -> Result<u64, String> {
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    if number.trim().parse() == Ok(0.0) {
        return Ok(0);
    }
    size(text, limits::PROMPT_CACHE).map_err(|rule| format!("{rule}, or 0"))
}

fn rate(text: &str) -> Result<u64, &'static str> {
    match plan::units::rate(text)? {
        rate if limits::BANDWIDTH_LIMIT.contains(&rate) => Ok(rate),
        _ => Err("it must be at least 1MB/s"),
    }
}

fn time(text: &str) -> Result<HumanDuration, &'static str> {
    match humantime::parse_duration(text) {
        Ok(time) if limits::TIME.contains(&time) => Ok(HumanDuration(time)),
        _ => Err("it must be a second or more, with its unit, such as 90s or 10m"),
    }
}

fn idle(text: &str) -> Result<Idle, String> {
    if text.eq_ignore_ascii_case("never") {
        return Ok(Idle::Never);
    }
    time(text)
        .map(Idle::After)
        .map_err(|rule| format!("{rule}, or `never`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_parse_as_people_type_them() {
        assert_eq!(
            [tokens("8k"), tokens("8K"), tokens("8192")],
            [Ok(8192), Ok(8192), Ok(8192)]
        );
        assert!(
            ["0", "-1", "k", "1.5k", "99999999k"]
                .map(tokens)
                .iter()
                .all(Result::is_err)
        );
        let size = |text| size(text, limits::GUEST_MEMORY);
        assert_eq!(
            [size("4.2 gb"), size("512MiB")],
            [Ok(4_200_000_000), Ok(512 << 20)]
        );
        assert!(size("512").unwrap_err().contains("such as 512MiB"));
    }
}
