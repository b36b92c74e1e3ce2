//! Jobs that call ggml, and so run in a jailed copy of this program.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::RawFd;
use std::path::PathBuf;

use device::pack::Weight;
use engine::Engine;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::{Error, Host, Kernels};

/// The arguments that make this program call [`main`], before the descriptor's number.
pub const ARGUMENTS: [&str; 2] = ["internal", "worker"];

/// What the device may take beyond its quota: the kernels' working memory, stacks and cached graphs.
const HEADROOM: u64 = 2 << 30;
const STACK: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    /// Fails unless the engine has our ABI.
    Probe { engine: PathBuf },
    /// Writes a [`device::Survey`] of the GPU as JSON.
    Survey {
        engine: PathBuf,
        library: PathBuf,
        measure: bool,
        out: RawFd,
    },
    Pack {
        engine: PathBuf,
        model: PathBuf,
        weights: Vec<Weight>,
        kernels: Kernels,
        out: RawFd,
    },
    Serve {
        config: device::Config,
        memory: RawFd,
        doorbell: RawFd,
        meter: RawFd,
        control: Option<RawFd>,
        resumes: bool,
        scheduler: Option<RawFd>,
    },
}

impl Job {
    /// A command for the job that `describe` returns, after granting the command what that needs.
    pub(crate) fn command(
        host: &Host,
        engine: &Engine,
        describe: impl FnOnce(&mut jail::Command) -> Self,
    ) -> Result<jail::Command, Error> {
        let mut command = jail::Command::new(host.program()?);
        let job = describe(command.read(engine.dir()));
        let description = platform::sealed(
            "job",
            &serde_json::to_vec(&job).map_err(std::io::Error::other)?,
        )?;
        let number = command.inherit(description);
        command.args(ARGUMENTS).arg(number.to_string());
        Ok(command)
    }
}

/// Does the job that the inherited descriptor `description` holds.
pub fn main(description: RawFd) -> Result<(), Error> {
    let take = jail::take_inherited;
    match serde_json::from_reader(BufReader::new(File::from(take(description)?)))
        .map_err(std::io::Error::other)?
    {
        Job::Probe { engine } => drop(device::Ggml::load(&engine)?),
        Job::Survey {
            engine,
            library,
            measure,
            out,
        } => {
            let survey = device::Survey::take(&engine, &library, measure)?;
            serde_json::to_writer(File::from(take(out)?), &survey)
                .map_err(std::io::Error::other)?;
        }
        Job::Pack {
            engine,
            model,
            weights,
            kernels,
            out,
        } => device::pack::write(&engine, &model, weights, kernels, take(out)?.into())?,
        Job::Serve {
            config,
            memory,
            doorbell,
            meter,
            control,
            resumes,
            scheduler,
        } => {
            let limit = Some(
                config
                    .memory_quota
                    .saturating_add(HEADROOM + STACK * u64::from(config.threads)),
            );
            // It fails if the user's own limit is lower still. A Mac refuses it or does not keep it.
            let _ = setrlimit(
                Resource::Data,
                Rlimit {
                    current: limit,
                    maximum: limit,
                },
            );
            let links = device::Links {
                memory: take(memory)?,
                doorbell: take(doorbell)?,
                meter: take(meter)?.into(),
                control: control.map(take).transpose()?.map(Into::into),
                resumes,
                scheduler: scheduler.map(take).transpose()?.map(Into::into),
            };
            device::serve(&config, links)?;
        }
    }
    Ok(())
}
