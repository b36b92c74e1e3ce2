//! The entry point of a jailed process that calls ggml.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::RawFd;

use control::Job;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{Error, Ggml, Links, pack, probe, serve};

/// Memory allowed beyond the quota, for the kernels' working memory, stacks and cached graphs.
const HEADROOM: u64 = 2 << 30;
const STACK: u64 = 8 << 20;

/// Does the job that the inherited descriptor `description` holds.
pub fn main(description: RawFd) -> Result<(), Error> {
    let take = |fd| {
        jail::take_inherited(fd)
            .map_err(io::Error::other)
            .map_err(Error::io("inherit a descriptor"))
    };
    match serde_json::from_reader(BufReader::new(File::from(take(description)?)))
        .map_err(Error::io("read the job"))?
    {
        Job::CheckEngine { engine } => drop(Ggml::load(&engine)?),
        Job::ProbeGpu {
            engine,
            library,
            measure,
            out,
        } => {
            let info = probe::gpu(&engine, &library, measure)?;
            serde_json::to_writer(File::from(take(out)?), &info)
                .map_err(Error::io("describe the GPU"))?;
        }
        Job::Pack {
            engine,
            model,
            weights,
            kernels,
            out,
        } => pack::write(&engine, &model, weights, kernels, take(out)?.into())?,
        Job::Serve {
            config,
            memory,
            doorbell,
            meter,
            control,
            resumes,
            scheduler,
            offers,
            executor,
        } => {
            let limit = Some(
                config
                    .memory_quota
                    .saturating_add(HEADROOM + STACK * u64::from(config.threads)),
            );
            // This fails if the user's own limit is lower. A Mac refuses the limit or ignores it.
            let _ = setrlimit(
                Resource::Data,
                Rlimit {
                    current: limit,
                    maximum: limit,
                },
            );
            let link = |[doorbell, memory]: [RawFd; 2]| {
                let (doorbell, memory) = (take(doorbell)?.into(), take(memory)?.into());
                Ok::<_, Error>(control::Link { doorbell, memory })
            };
            let links = Links {
                executor: executor.map(link).transpose()?,
                memory: take(memory)?,
                doorbell: take(doorbell)?,
                meter: take(meter)?.into(),
                control: control.map(take).transpose()?.map(Into::into),
                resumes,
                scheduler: scheduler.map(take).transpose()?.map(Into::into),
                offers: Some(take(offers)?.into()),
            };
            serve(&config, links)?;
        }
    }
    Ok(())
}
