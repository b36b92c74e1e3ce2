//! Finds the GPU that a VM computes on, if any.

use std::fmt;
use std::io::Seek;
use std::sync::Arc;

pub use control::GpuInfo;
use control::Job;
use engine::{Engine, GpuApi, GpuBackend};
use home::{DeviceKind, Home, Settings};

use crate::Error;
use crate::process::ProcessGroup;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub api: GpuApi,
    pub info: GpuInfo,
    pub(crate) backend: GpuBackend,
}

/// The hardware that computes.
#[derive(Clone, Debug)]
pub enum Hardware {
    Gpu(Gpu),
    /// The CPU, with the reason unless the CPU was asked for.
    Cpu(Option<String>),
}

/// How much time finding the GPU may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// A second or two. A back end that has not been built counts as no GPU.
    Look,
    /// Builds the back end if need be.
    Prepare,
    /// Builds the back end, and measures the GPU's bandwidth.
    Measure,
}

impl Hardware {
    /// Finds the hardware. A GPU that was asked for by name and cannot be had is an error.
    pub fn find(
        home: &Home,
        engine: &Engine,
        kind: DeviceKind,
        effort: Effort,
    ) -> Result<Self, Error> {
        let find = |api| Gpu::find(home, engine, api, effort).map(Self::Gpu);
        match kind {
            DeviceKind::Cpu => Ok(Self::Cpu(None)),
            DeviceKind::Cuda => find(GpuApi::Cuda),
            DeviceKind::Metal => find(GpuApi::Metal),
            DeviceKind::Auto => {
                Ok(find(GpuApi::NATIVE).unwrap_or_else(|error| Self::Cpu(Some(error.to_string()))))
            }
        }
    }

    /// The hardware that would compute, as far as that can be told without building anything. A GPU
    /// whose back end is built is asked with `effort`.
    pub fn without_building(
        home: &Home,
        settings: &Settings,
        effort: Effort,
    ) -> Result<Self, Error> {
        let engine = match &settings.engine {
            Some(dir) => Some(Engine::prebuilt(dir)?),
            None => Engine::cached(&home.cache),
        };
        match (engine, settings.device) {
            (Some(engine), kind) => match Self::find(home, &engine, kind, Effort::Look)? {
                Self::Gpu(_) if effort != Effort::Look => Self::find(home, &engine, kind, effort),
                found => Ok(found),
            },
            (None, DeviceKind::Auto | DeviceKind::Cpu) => Ok(Self::Cpu(None)),
            (None, DeviceKind::Cuda) => Err(Error::GpuUnbuilt(GpuApi::Cuda)),
            (None, DeviceKind::Metal) => Err(Error::GpuUnbuilt(GpuApi::Metal)),
        }
    }

    /// The GPU that was found earlier as `info`, without asking it again.
    pub(crate) fn found(
        home: &Home,
        engine: &Engine,
        kind: DeviceKind,
        info: GpuInfo,
    ) -> Result<Self, Error> {
        let api = match kind {
            DeviceKind::Cuda => GpuApi::Cuda,
            DeviceKind::Metal => GpuApi::Metal,
            DeviceKind::Auto | DeviceKind::Cpu => GpuApi::NATIVE,
        };
        let backend = GpuBackend::ensure(&home.cache, engine, api)?;
        Ok(Self::Gpu(Gpu { api, info, backend }))
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            Self::Cpu(_) => None,
        }
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(gpu) => write!(f, "on {}", gpu.info.name),
            Self::Cpu(None) => write!(f, "on the CPU"),
            Self::Cpu(Some(reason)) => write!(f, "on the CPU. {reason}"),
        }
    }
}

impl Gpu {
    fn find(home: &Home, engine: &Engine, api: GpuApi, effort: Effort) -> Result<Self, Error> {
        let backend = if effort == Effort::Look {
            GpuBackend::cached(&home.cache, engine, api)?.ok_or(Error::GpuUnbuilt(api))?
        } else {
            GpuBackend::ensure(&home.cache, engine, api)?
        };
        let mut answer = platform::shared_memory("survey", 4096)?;
        let out = answer.try_clone()?;
        let command = crate::worker::command(engine, |command| {
            backend.grant(command);
            Job::ProbeGpu {
                engine: engine.dir().into(),
                library: backend.library.clone(),
                measure: effort == Effort::Measure,
                out: command.inherit(out.into()),
            }
        })?;
        let failed = |cause: String| Error::Gpu { api, cause };
        Arc::<ProcessGroup>::default()
            .run("GPU probe", command)
            .map_err(|error| failed(error.to_string()))?;
        answer.rewind()?;
        let mut json = serde_json::Deserializer::from_reader(std::io::BufReader::new(answer));
        Ok(Self {
            api,
            info: serde::Deserialize::deserialize(&mut json)
                .map_err(|error| failed(error.to_string()))?,
            backend,
        })
    }
}
