//! Hidden commands, for the tests and the Makefile.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use control::KernelChoice;
use engine::{Arch, Bundle, Engine, Image, Kernel, Programs};
use files::At;
use home::{DeviceKind, Home, Settings};
use vmm::drivers::lume::metal::GpuLevel;
use vmm::drivers::process;

use crate::{manual, output, settings};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Do a job in a jail
    Worker { job: i32 },
    /// Be the executor of a model, in a jail
    Executor { job: i32 },
    /// Build the pinned engine, and print its folder
    Engine {
        /// With llama.cpp's test suites
        #[arg(long)]
        conformance: bool,
        /// Print the folder of its source instead
        #[arg(long, conflicts_with = "conformance")]
        source: bool,
    },
    /// Print the default model for this host
    DefaultModel,
    /// Make a Linux guest's image, and print the paths of its kernel and its initramfs
    Image {
        #[arg(long, value_parser = settings::one_of::<Arch>())]
        arch: Option<Arch>,
    },
    /// Copy the engine and the guest's files to where a package's program looks for them
    Bundle {
        prefix: PathBuf,
        /// For every CPU of this architecture, and not only for this host's
        #[arg(long, value_parser = settings::one_of::<Arch>())]
        portable: Option<Arch>,
    },
    /// Print the manual's page of commands
    Commands,
    /// Print the manual's page of request fields
    Fields {
        #[arg(long)]
        json: bool,
    },
    /// Say whether llama.cpp's log shows a capped, an unlocked or a native Metal GPU
    Metal { log: PathBuf },
    /// Run one of llama.cpp's test programs against the device
    Attach {
        #[arg(long, default_value = "cpu", value_parser = settings::one_of::<DeviceKind>())]
        device: DeviceKind,
        #[arg(long, default_value = "own", value_parser = settings::one_of::<KernelChoice>())]
        kernels: KernelChoice,
        /// A prebuilt engine that holds the suite
        #[arg(long)]
        engine: Option<PathBuf>,
        /// The device's thread count
        #[arg(long, default_value_t = 1)]
        threads: u16,
        /// A model that the program maps, and the device too
        #[arg(long)]
        map: Option<PathBuf>,
        /// A file that the program may read
        #[arg(long)]
        read: Vec<PathBuf>,
        program: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

pub fn run(home: &Home, command: Command, cli: clap::Command) -> Result<ExitCode> {
    match command {
        Command::Worker { job } => device::worker::main(job)?,
        Command::Executor { job } => executor::main(job)?,
        Command::Engine { source: true, .. } => {
            output::line(engine::source_tree(&home.cache)?.display())?
        }
        Command::Engine { conformance, .. } => {
            let programs = if conformance {
                Programs::Conformance
            } else {
                Programs::Serving
            };
            output::line(Engine::pinned(&home.cache, programs)?.dir().display())?;
        }
        Command::DefaultModel => output::line(vmm::default_model(home, &Settings::default())?)?,
        Command::Commands => output::write(manual::commands(cli)?)?,
        Command::Fields { json: false } => output::write(api::fields::manual())?,
        Command::Fields { json: true } => output::line(api::fields::json())?,
        Command::Image { arch } => {
            let arch = arch.unwrap_or(Arch::HOST);
            arch.check()?;
            let kernel = Kernel::default(&home.cache, arch)?;
            let image = Image::ensure(&home.cache, &vmm::engine(home, None)?, &kernel)?;
            output::line(image.kernel.display())?;
            output::line(image.initramfs.display())?;
        }
        Command::Bundle { prefix, portable } => {
            let programs = portable.map_or(Programs::Serving, Programs::Portable);
            Bundle::write(&home.cache, programs, &prefix)?;
        }
        Command::Metal { log } => {
            let text = std::fs::read(&log).at("read", &log)?;
            output::line(GpuLevel::from_log(&String::from_utf8_lossy(&text)))?;
        }
        Command::Attach {
            device,
            kernels,
            engine,
            threads,
            map,
            read,
            program,
            arguments,
        } => {
            let engine = match engine {
                Some(dir) => vmm::engine(home, Some(&dir))?,
                None => Engine::pinned(&home.cache, Programs::Conformance)?,
            };
            let mut command = engine.command(&program);
            command.args(arguments);
            for file in read {
                command.read(&file);
            }
            let settings = Settings {
                device,
                kernels,
                threads: Some(threads),
                ..Settings::default()
            };
            let (status, log) = process::attach(home, &engine, &settings, map, command)?;
            tracing::info!("{}", log.trim_end());
            if !status.success() {
                return Ok(ExitCode::FAILURE);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
