//! The conditions that must be unchanged for a saved state to be resumed.

use std::collections::BTreeMap;

use engine::CacheKey;
use home::{Home, Target, pins};
use models::Model;
use plan::Capacity;
use serde::{Deserialize, Serialize};

use crate::gpu::Gpu;
use crate::{Accel, Error};

const CTX: &str = "--ctx";
const PARALLEL: &str = "--parallel";
const MODEL_HASH: &str = "the model's SHA-256";
const MODEL_STAMP: &str = "the stamp of the model's files";

/// The conditions, each under the name that a user is told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conditions(BTreeMap<String, String>);

impl Conditions {
    /// The conditions that are known without looking at the hardware.
    pub fn of(home: &Home, target: &Target) -> Result<Self, Error> {
        let (model, settings) = (&target.model, &target.settings);
        // Only a named VM is worth the time that it takes to read a whole model.
        let files = match target.record {
            Some(_) => (MODEL_HASH, pins::model(home, model)?.join(" ")),
            None => (MODEL_STAMP, stamp(model)?.name()),
        };
        fn shown(value: Option<impl ToString>) -> String {
            value.map_or("the default".into(), |value| value.to_string())
        }
        let all = [
            files,
            ("the engine", pins::engine(home, settings)?),
            ("the device's protocol", wire::message::VERSION.to_string()),
            ("--driver", settings.driver.to_string()),
            ("--kernels", settings.kernels.to_string()),
            ("--arch", settings.arch().to_string()),
            (CTX, shown(settings.ctx)),
            (
                "--kernel",
                shown(settings.kernel.as_ref().map(|it| it.display())),
            ),
            ("--guest-memory", shown(settings.guest_memory)),
            ("--device-memory", shown(settings.device_memory)),
            ("what follows --", format!("{:?}", settings.flags)),
        ];
        let conditions = Self(all.map(|(name, value)| (name.into(), value)).into());
        // Unless a number of slots is given, a guest resumes with those that it has.
        Ok(settings
            .parallel
            .into_iter()
            .fold(conditions, Self::with_slots))
    }

    pub(crate) fn with_slots(mut self, slots: u16) -> Self {
        self.0.insert(PARALLEL.into(), slots.to_string());
        self
    }

    /// The capacity of a guest whose snapshot records no other.
    pub(crate) fn capacity(&self, trained: Option<u64>) -> Capacity {
        let default = Capacity::stored_default().within(trained);
        let text = |name| self.0.get(name).map_or("", String::as_str);
        Capacity {
            ctx: text(CTX).parse().unwrap_or(default.ctx),
            parallel: text(PARALLEL).parse().unwrap_or(default.parallel),
        }
    }

    pub(crate) fn with_gpu(mut self, gpu: Option<&Gpu>) -> Self {
        let name = gpu.map_or("the CPU", |gpu| &gpu.info.name);
        self.0.insert("the device".into(), name.into());
        self
    }

    /// Adds the CPU's features. Unless it is emulated, a guest relies on the very features that this CPU has.
    pub(crate) fn with_cpu(mut self, accel: Accel) -> Self {
        if accel != Accel::Emulated {
            let features = CacheKey::default().bytes(engine::cpu_flags());
            self.0.insert("the CPU's features".into(), features.name());
        }
        self
    }

    /// A cache key. It is the same for a named VM as for its plain model, so they share a boot snapshot.
    pub(crate) fn key(&self, model: &Model) -> Result<CacheKey, Error> {
        let others = self
            .0
            .iter()
            .filter(|(name, _)| ![MODEL_HASH, MODEL_STAMP].contains(&name.as_str()));
        Ok(others.fold(stamp(model)?, |key, (_, value)| key.bytes(value)))
    }

    /// The differences, among the conditions that both have.
    pub(crate) fn differences(&self, now: &Self) -> Vec<String> {
        let difference = |(name, then): (&String, &String)| {
            let now = now.0.get(name).filter(|&now| now != then)?;
            Some(format!("{name} was {then}, and is now {now}"))
        };
        self.0.iter().filter_map(difference).collect()
    }
}

pub(crate) fn stamp(model: &Model) -> Result<CacheKey, engine::Error> {
    model.files().try_fold(CacheKey::default(), CacheKey::file)
}
