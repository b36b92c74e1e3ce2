//! The model that a plan is for: one on this host, or one on the hub.

use anyhow::{Result, anyhow};
use home::{Home, Settings, Target};
use models::Task;
use models::gguf::Header;
use plan::ModelProfile;
use serde::Serialize;

pub struct Subject {
    pub name: String,
    pub quantization: String,
    pub task: Task,
    pub header: Header,
    pub profile: ModelProfile,
    /// `None` if the model is on this host.
    pub pull: Option<PullCost>,
}

/// What it takes to pull a model.
#[derive(Clone, Copy, Serialize)]
pub struct PullCost {
    pub download_bytes: u64,
    /// The most disk space that the pull takes while it runs.
    pub disk_bytes: u64,
    pub fits_on_disk: bool,
}

impl Subject {
    /// A model on this host, with a named VM's adapter and draft model.
    pub fn of_target(target: &Target) -> Result<Self> {
        let (model, header) = (&target.model, target.model.header()?);
        Ok(Self {
            profile: target.profile(&header)?,
            header,
            name: model.name.clone(),
            quantization: model.quantization.clone(),
            task: model.task,
            pull: None,
        })
    }

    /// Finds a model. Of one that has not been pulled, it downloads the headers alone.
    pub fn find(home: &Home, name: &str) -> Result<Self> {
        if let Some(model) = home.store.find(name)? {
            return Self::of_target(&Target::new(model, Settings::default()));
        }
        let preview = home.store.preview(name).map_err(|error| {
            if error.is_network() {
                anyhow!("{error}, or plan for the model's size alone with --model-size")
            } else {
                error.into()
            }
        })?;
        Ok(Self {
            quantization: preview.quantization().into(),
            task: preview.task(),
            profile: ModelProfile::of_preview(&preview),
            pull: Some(PullCost {
                download_bytes: preview.download_bytes,
                disk_bytes: preview.disk_bytes,
                fits_on_disk: home.store.check_space_for(&preview).is_ok(),
            }),
            name: preview.name,
            header: preview.header,
        })
    }
}
