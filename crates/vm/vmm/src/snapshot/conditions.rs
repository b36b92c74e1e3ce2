//! The conditions that must be unchanged for a saved state to be resumed.

use std::collections::{BTreeMap, BTreeSet};

use engine::CacheKey;
use home::{Home, Target, pins};
use models::Model;
use plan::Capacity;
use serde::{Deserialize, Serialize};

use crate::gpu::Gpu;
use crate::{Accel, Error, flags};

const CTX: &str = "--ctx";
const PARALLEL: &str = "--parallel";
/// The conditions that are left out when a VM has no such file.
const PINNED_FILES: [&str; 3] = ["--template", "--lora", "--draft"];
const MODEL_HASH: &str = "the model's SHA-256";
const MODEL_STAMP: &str = "the stamp of the model's files";

/// The conditions, each under the name that a user is told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conditions(BTreeMap<String, String>);

impl Conditions {
    /// The conditions that are known without looking at the hardware.
    pub fn of(home: &Home, target: &Target) -> Result<Self, Error> {
        let (model, settings) = (&target.model, &target.settings);
        // A VM starts only if its files have the pinned hashes.
        let files = match &target.record {
            Some(record) => (MODEL_HASH, record.model_sha256.join(" ")),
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
            (
                "what follows --",
                format!("{:?}", flags::without_sharing(&settings.flags)),
            ),
        ];
        let environment = &target.environment;
        let template = environment.template.as_ref().map(|it| it.sha256.clone());
        let pinned = environment.computing_hashes().into_iter();
        let pinned = pinned.chain([("--template", template)]);
        let all = all
            .into_iter()
            .chain(pinned.filter_map(|(name, hash)| Some((name, hash?))));
        let conditions = Self(all.map(|(name, value)| (name.into(), value)).collect());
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
        Ok(others.fold(stamp(model)?, |key, (name, value)| {
            key.bytes(name).bytes(value)
        }))
    }

    /// The differences, in the pinned files and among the other conditions that both have.
    pub(crate) fn differences(&self, now: &Self) -> Vec<String> {
        let shared = self.0.keys().filter(|name| now.0.contains_key(*name));
        let names = BTreeSet::from_iter(shared.map(String::as_str).chain(PINNED_FILES));
        let difference = |name: &str| {
            let [then, now] = [self, now].map(|it| it.0.get(name).map_or("none", String::as_str));
            (then != now).then(|| format!("{name} was {then}, and is now {now}"))
        };
        names.into_iter().filter_map(difference).collect()
    }
}

pub(crate) fn stamp(model: &Model) -> Result<CacheKey, engine::Error> {
    model.files().try_fold(CacheKey::default(), CacheKey::file)
}
