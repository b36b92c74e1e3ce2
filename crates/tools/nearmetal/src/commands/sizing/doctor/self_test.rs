//! Tries each driver on this host, and writes down what happened for someone who was not there.

use anyhow::Result;
use machine::drivers::lume::Installed;
use machine::{DeviceKind, DriverKind, Home, Kernels, Settings};
use measure::Tried;
use serde::Serialize;

use super::super::bench::prepare;
use super::{Check, Report};

#[derive(Serialize)]
pub struct Attempt {
    pub driver: DriverKind,
    #[serde(flatten)]
    outcome: Outcome,
    #[serde(skip)]
    log: String,
}

#[derive(Serialize)]
#[serde(tag = "result", rename_all = "lowercase")]
enum Outcome {
    Works {
        #[serde(flatten)]
        tried: Tried,
        /// `None` if the native driver failed.
        same_as_native: Option<bool>,
    },
    Failed {
        error: String,
    },
    /// This host is not meant to run it.
    Absent {
        reason: String,
    },
}

pub async fn run(home: &Home, model: &str) -> Result<Vec<Attempt>> {
    use DriverKind::{Lume, Native, Process, Qemu};
    // Every Mac has Metal, so there a fall back to the CPU is a failure.
    let device = if cfg!(target_os = "macos") {
        DeviceKind::Metal
    } else {
        DeviceKind::Auto
    };
    let settings = |driver| Settings {
        driver,
        device,
        // So that each driver's text can be compared with native's.
        kernels: Kernels::Engine,
        ..Settings::default()
    };
    // A model that cannot be had is no driver's fault.
    let plain = Settings {
        device: DeviceKind::Cpu,
        ..settings(Native)
    };
    prepare(home.clone(), model.into(), None, plain).await?;
    let (mut attempts, mut native) = (Vec::new(), None);
    for driver in [Native, Qemu, Process, Lume] {
        let mut log = String::new();
        let outcome = if let Some(reason) = absence(driver) {
            Outcome::Absent { reason }
        } else {
            tracing::info!("Trying the {driver} driver");
            let tried = async {
                let local = prepare(home.clone(), model.into(), None, settings(driver)).await?;
                let trial = local.try_out().await;
                log = trial.log;
                anyhow::Ok(trial.outcome?)
            };
            match tried.await {
                Ok(tried) => {
                    native = native.or_else(|| (driver == Native).then(|| tried.text.clone()));
                    Outcome::Works {
                        same_as_native: native.as_ref().map(|text| *text == tried.text),
                        tried,
                    }
                }
                Err(error) => Outcome::Failed {
                    error: format!("{error:#}"),
                },
            }
        };
        attempts.push(Attempt {
            driver,
            outcome,
            log,
        });
    }
    Ok(attempts)
}

fn absence(driver: DriverKind) -> Option<String> {
    match driver {
        DriverKind::Process if !cfg!(target_os = "linux") => Some("it needs a Linux host".into()),
        DriverKind::Lume if !Installed::exists() => Some("it needs Lume, on a Mac".into()),
        _ => None,
    }
}

impl Attempt {
    pub const COLUMNS: [&str; 3] = ["DRIVER", "RESULT", "DETAIL"];

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, Outcome::Failed { .. })
    }

    pub fn row(&self) -> [String; 3] {
        let (result, detail) = match &self.outcome {
            Outcome::Failed { error } => ("failed", error.clone()),
            Outcome::Absent { reason } => ("absent", reason.clone()),
            Outcome::Works {
                tried,
                same_as_native,
            } => {
                let (start, speed) = (tried.start_s, tried.decode_tok_s);
                let mut facts = vec![format!("started in {start:.1} s, about {speed:.0} tok/s")];
                facts.extend(tried.accel.clone().filter(|accel| accel != "none"));
                if self.driver != DriverKind::Native {
                    let text = |same| {
                        if same {
                            "native's text"
                        } else {
                            "NOT native's text"
                        }
                    };
                    facts.extend(same_as_native.map(text).map(String::from));
                }
                facts.extend(tried.warnings.iter().cloned());
                ("works", facts.join("; "))
            }
        };
        [self.driver.to_string(), result.into(), detail]
    }
}

/// Logs and errors are a guest's words too, so all of them are set as code.
pub fn markdown(report: &Report) -> String {
    let section = |title: &str, text: &str| {
        let lines = text.split(['\n', '\r']).map(|line| format!("    {line}\n"));
        format!("\n## {title}\n\n{}", lines.collect::<String>())
    };
    let table = |rows: Vec<[String; 3]>| {
        let lines = rows
            .iter()
            .map(|[name, verdict, detail]| format!("{name:20} {verdict:7} {detail}"));
        lines.collect::<Vec<_>>().join("\n")
    };
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    let mut text = format!(
        "# nearmetal's self-test\n\nnearmetal {} with llama.cpp {}, on {os} for {arch}: {}\n",
        env!("CARGO_PKG_VERSION"),
        engine::COMMIT,
        measure::cpu_name()
    );
    text += &section(
        "Drivers",
        &table(report.drivers.iter().map(Attempt::row).collect()),
    );
    text += &section(
        "The host",
        &table(report.checks.iter().map(Check::row).collect()),
    );
    for attempt in report.drivers.iter().filter(|it| !it.log.is_empty()) {
        text += &section(
            &format!("The log of {}", attempt.driver),
            attempt.log.trim_end(),
        );
    }
    text
}
