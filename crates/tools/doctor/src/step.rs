//! A step of the self-test: its outcome, and the remedy if it failed.

use std::fmt;

use home::DriverKind;
use serde::Serialize;
use serde_json::Value;

#[derive(Debug, Serialize)]
pub struct Step {
    /// `step` or `driver`, with its name.
    #[serde(flatten)]
    pub name: Name,
    /// `result`, which is `works` with `detail` and the step's figures, `failed` with `error`, or `absent` with `reason`.
    #[serde(flatten)]
    pub(crate) outcome: Outcome,
    /// What to do about a failure, or about something that is missing.
    pub(crate) fix: Option<String>,
    /// The log of the step's VM.
    #[serde(skip)]
    pub(crate) log: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Name {
    Step(&'static str),
    Driver(DriverKind),
}

#[derive(Debug, Serialize)]
#[serde(tag = "result", rename_all = "lowercase")]
pub enum Outcome {
    Works {
        detail: String,
        /// An object with the step's figures.
        #[serde(flatten)]
        figures: Value,
    },
    Failed {
        error: String,
    },
    /// This host has nothing for the step to test.
    Absent {
        reason: String,
    },
}

impl Outcome {
    pub fn absent(reason: impl Into<String>) -> Self {
        Self::Absent {
            reason: reason.into(),
        }
    }
}

impl Step {
    pub const COLUMNS: [&str; 3] = ["STEP", "RESULT", "DETAIL"];

    /// A step that has ended. `remedy` is for a failure whose cause has none of its own.
    pub(crate) fn new(name: Name, outcome: anyhow::Result<Outcome>, remedy: &str) -> Self {
        let fix = outcome.as_ref().err();
        Self {
            name,
            fix: fix.map(|error| remedy_for(error).unwrap_or_else(|| remedy.into())),
            outcome: outcome.unwrap_or_else(|error| Outcome::Failed {
                error: error.to_string(),
            }),
            log: String::new(),
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, Outcome::Failed { .. })
    }

    pub fn row(&self) -> [String; 3] {
        let (result, detail) = match &self.outcome {
            Outcome::Works { detail, .. } => ("works", detail),
            Outcome::Failed { error } => ("failed", error),
            Outcome::Absent { reason } => ("absent", reason),
        };
        [self.name.to_string(), result.into(), detail.clone()]
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Step(name) => name.fmt(f),
            Self::Driver(driver) => driver.fmt(f),
        }
    }
}

/// The remedy for what may stop any step: a missing tool, no network, a full disk or too little memory.
fn remedy_for(error: &anyhow::Error) -> Option<String> {
    let (of_engine, of_files) = match error.downcast_ref() {
        Some(vmm::Error::Engine(engine::Error::Files(cause)) | vmm::Error::Files(cause)) => {
            (None, Some(cause))
        }
        Some(vmm::Error::Engine(cause)) => (Some(cause), None),
        _ => (None, error.downcast_ref()),
    };
    let remedy = match (of_engine, of_files, error.downcast_ref()) {
        (Some(engine::Error::MissingTool(tool)), ..) => return Some(tool.install_command()),
        (Some(engine::Error::Download(_) | engine::Error::Package { .. }), ..) => {
            "run this once with a network, or install nearmetal's package or tarball, which needs none"
        }
        (_, Some(files::Error::NoSpace { .. }), _) => {
            "run `nearmetal prune`, or set NEARMETAL_CACHE to a folder on a larger disk"
        }
        (_, Some(files::Error::Io { .. }), _) => {
            "set NEARMETAL_HOME and NEARMETAL_CACHE to folders that you may write, on a disk with 2 GB free"
        }
        (.., Some(fleet::Refusal::NoRoom(_))) => {
            "end what takes most memory, or raise the limit that the error names"
        }
        _ => return None,
    };
    Some(remedy.into())
}
