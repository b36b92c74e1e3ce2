//! The layer that has all of a record but its files. It names nothing on any host.

use control::KernelChoice;
use home::{DriverKind, Record, Settings, limits};
use models::{Model, Origin};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use terminal::{one_line, printable};

const VERSION: u64 = 1;
/// The most of all flags for llama-server. Linux limits one argument to 128 KiB.
const MAX_FLAGS_BYTES: usize = 100_000;
const MAX_NAME_BYTES: usize = 512;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    version: u64,
    /// The VM's name, unless the user chooses another.
    pub name: String,
    /// The pin of the engine. Without one, the VM pins this release's.
    pub engine: Option<String>,
    pub model: ModelName,
    pub draft: Option<ModelName>,
    pub system: Option<String>,
    /// The names of the files that the template and the adapter were made from.
    pub template: Option<String>,
    pub lora: Option<String>,
    pub settings: Settings,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelName {
    pub name: String,
    pub origin: Option<Origin>,
}

impl From<&Model> for ModelName {
    fn from(model: &Model) -> Self {
        Self {
            name: model.name.clone(),
            origin: model.origin.clone(),
        }
    }
}

impl Description {
    pub fn of(record: &Record) -> Self {
        let environment = &record.environment;
        Self {
            version: VERSION,
            name: record.name.clone(),
            engine: Some(record.engine.clone()),
            model: (&record.model).into(),
            draft: environment.draft_model().map(Into::into),
            system: environment.system.clone(),
            template: environment.template.as_ref().map(|it| it.name.clone()),
            lora: environment.lora.as_ref().map(|it| it.name.clone()),
            settings: portable(&record.settings),
        }
    }

    /// The description of an artifact that another tool has made, which has none.
    pub fn of_model(name: &str, model: ModelName) -> Self {
        Self {
            version: VERSION,
            name: name.into(),
            engine: None,
            model,
            draft: None,
            system: None,
            template: None,
            lora: None,
            settings: Settings::default(),
        }
    }

    /// Settings that are not set are left out, so that a later release's new ones change no digest.
    pub fn to_json(&self) -> Value {
        let mut json = serde_json::to_value(self).expect("it has no paths");
        let settings = json["settings"].as_object_mut().expect("they are a struct");
        settings.retain(|_, value| !value.is_null());
        json
    }

    /// The error says why the artifact is refused.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let damaged = |cause| format!("its description is damaged: {cause}");
        let json: Value = serde_json::from_slice(json).map_err(damaged)?;
        // The version first, as the rest of a newer one may have any shape.
        if let Some(version) = json["version"].as_u64().filter(|&it| it > VERSION) {
            return Err(format!(
                "it has version {version}, which is newer than this nearmetal reads; upgrade it"
            ));
        }
        let description = Self::deserialize(&json).map_err(|cause| {
            format!("its description is damaged, or needs a newer nearmetal: {cause}")
        })?;
        // A setting that was passed over would give another VM than the one that was shipped.
        let known = serde_json::to_value(&description.settings).map_err(damaged)?;
        let mut given = json["settings"].as_object().into_iter().flatten();
        if let Some((key, _)) = given.find(|(key, _)| known.get(key).is_none()) {
            return Err(format!(
                "it has the setting {key:?}, which is newer than this nearmetal reads; upgrade it"
            ));
        }
        description.check().map(|()| description)
    }

    /// Refuses what could name a file of the host, choose its programs, or leave the VM.
    pub fn check(&self) -> Result<(), String> {
        let settings = &self.settings;
        if let Some(flag) = local_flags(settings).next() {
            return Err(format!("it sets {flag}, which only a host's own user may"));
        }
        if let Some(name) = limits::broken(settings) {
            return Err(format!("its setting {name} is out of range"));
        }
        if settings.flags.join(" ").len() > MAX_FLAGS_BYTES {
            return Err(format!(
                "its flags for llama-server are over {MAX_FLAGS_BYTES} bytes"
            ));
        }
        let is_text = |text: &String| printable(text.replace('\r', "")) == text.replace('\r', "");
        if !settings.flags.iter().all(is_text) {
            return Err("a flag for llama-server has control characters".into());
        }
        if let Some(flag) = vmm::flags::first_unportable(&settings.flags) {
            return Err(format!(
                "its flag {flag} for llama-server names a file, a program or a key"
            ));
        }
        vmm::check(settings).map_err(|error| error.to_string())?;
        let is_name =
            |text: &str| (1..=MAX_NAME_BYTES).contains(&text.len()) && one_line(text) == text;
        match self.names().find(|name| !is_name(name)) {
            Some(name) => Err(format!("{:.100} is no name", format!("{name:?}"))),
            None => Ok(()),
        }
    }

    /// All the text that is shown as a name.
    fn names(&self) -> impl Iterator<Item = &String> {
        let models = || [&self.model].into_iter().chain(&self.draft);
        let origins = models().flat_map(|it| &it.origin);
        let origins = origins.flat_map(|it| [&it.repository, &it.revision, &it.tag]);
        let files = [&self.engine, &self.template, &self.lora]
            .into_iter()
            .flatten();
        let origins = origins.filter(|it| !it.is_empty());
        models().map(|it| &it.name).chain(origins).chain(files)
    }
}

/// The flags that `settings` has, and that stay on their host.
pub fn local_flags(settings: &Settings) -> impl Iterator<Item = &'static str> {
    let all = [
        ("--driver", settings.driver != DriverKind::Qemu),
        ("--engine", settings.engine.is_some()),
        ("--kernel", settings.kernel.is_some()),
        ("--image", settings.image.is_some()),
        ("--force", settings.force),
    ];
    all.into_iter().filter(|it| it.1).map(|it| it.0)
}

/// The settings without their [`local_flags`].
fn portable(settings: &Settings) -> Settings {
    Settings {
        driver: DriverKind::Qemu,
        engine: None,
        kernel: None,
        image: None,
        force: false,
        // Without our device, llama.cpp's kernels have made the text that is to be kept.
        kernels: match settings.driver.has_device() {
            true => settings.kernels,
            false => KernelChoice::Engine,
        },
        ..settings.clone()
    }
}
