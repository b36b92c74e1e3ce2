//! The figures that `bench` has measured on this host, stored for `plan`.

use std::path::Path;

use files::{Error, Format, Lock};
use serde::{Deserialize, Serialize};

use crate::speed::DecodeStep;
use crate::{DriverKind, Machine, ModelProfile, Processor, Setup, Source};

const FILE: &str = "calibration.json";
const FORMAT: Format = Format {
    version: 1,
    remedy: "run `nearmetal bench MODEL` to replace it",
};

/// The smallest useful model: a smaller one runs from the CPU's caches, and predicts nothing.
const MIN_BYTES: f64 = 64e6;

/// The measurements of one side of a benchmark with one client.
#[derive(Clone, Debug)]
pub struct Observation {
    /// The name of the CPU or the GPU.
    pub hardware: String,
    pub is_cpu: bool,
    pub model: String,
    /// The memory bandwidth, in bytes a second.
    pub bandwidth: f64,
    pub depth: u32,
    pub tok_s: f64,
    /// The part of a token's time that was spent outside the device.
    pub fixed_ms: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Calibration {
    hardware: String,
    driver: DriverKind,
    #[serde(default)]
    has_own_kernels: bool,
    threads: u16,
    model: String,
    bandwidth: f64,
    /// The efficiency. On a CPU, it is normalised to Q4_K weights.
    efficiency: f64,
    fixed_ms: f64,
}

impl Calibration {
    /// Solves the speed's formula for the efficiency. `None` if the run is no guide to others.
    pub fn new(model: &ModelProfile, setup: &Setup, seen: Observation) -> Option<Self> {
        let step = DecodeStep::new(model, setup, seen.depth, 1);
        let reading = 1.0 / seen.tok_s - seen.fixed_ms / 1000.0;
        let excess = (reading * seen.bandwidth / step.bytes - 1.0).max(0.0);
        let work = if seen.is_cpu {
            step.work / step.bytes
        } else {
            1.0
        };
        let calibration = Self {
            hardware: seen.hardware,
            driver: setup.driver,
            has_own_kernels: setup.runs_own_kernels(model, !seen.is_cpu),
            threads: setup.threads,
            model: seen.model,
            bandwidth: seen.bandwidth,
            efficiency: 1.0 / (1.0 + excess / work),
            fixed_ms: seen.fixed_ms,
        };
        (step.bytes >= MIN_BYTES && calibration.is_valid()).then_some(calibration)
    }

    fn is_valid(&self) -> bool {
        (1e6..1e15).contains(&self.bandwidth)
            && (1e-6..=1.0).contains(&self.efficiency)
            && (0.0..1e6).contains(&self.fixed_ms)
            && self.threads > 0
    }
}

/// The latest run for each driver and kind of kernels on each piece of hardware, the newest first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Calibrations {
    version: u32,
    runs: Vec<Calibration>,
}

impl Calibrations {
    /// Loads the stored runs. There are none before the first benchmark.
    pub fn load(home: &Path) -> Result<Self, Error> {
        let path = home.join(FILE);
        let stored: Self = FORMAT.read(&path)?.unwrap_or_default();
        if !stored.runs.iter().all(Calibration::is_valid) {
            return Err(FORMAT.damaged(&path, "it has a figure that is out of range"));
        }
        Ok(stored)
    }

    pub fn add(home: &Path, run: Calibration) -> Result<(), Error> {
        let _lock = Lock::acquire(&home.join("calibration.lock"), "another benchmark")?;
        let mut runs = match Self::load(home) {
            Err(Error::Damaged { .. }) => Vec::new(),
            loaded => loaded?.runs,
        };
        let kind = |it: &Calibration| (it.hardware.clone(), it.driver, it.has_own_kernels);
        runs.retain(|old| kind(old) != kind(&run));
        runs.insert(0, run);
        let text = serde_json::to_vec_pretty(&Self {
            version: FORMAT.version,
            runs,
        });
        let text = text.expect("numbers and text are always JSON");
        files::write_atomic(home.join(FILE), text)
    }

    /// `hardware` as it was measured, if it has been. Another driver's run gives all but the fixed
    /// cost, which is then left as assumed.
    pub fn machine(
        &self,
        hardware: &str,
        processor: Processor,
        model: &ModelProfile,
        setup: &Setup,
    ) -> Option<Machine> {
        let is_gpu = processor != Processor::Cpu;
        let has_own_kernels = setup.runs_own_kernels(model, is_gpu);
        // On a GPU, one kind of kernels says nothing of the other.
        let is_guide = |run: &&Calibration| {
            run.hardware == hardware && (!is_gpu || run.has_own_kernels == has_own_kernels)
        };
        let runs = self.runs.iter().filter(is_guide);
        let own = runs.clone().find(|run| run.driver == setup.driver);
        // Of runs that are equally unlike, this takes the first.
        let run = runs.min_by_key(|run| {
            (
                run.has_own_kernels != has_own_kernels,
                run.driver != setup.driver,
            )
        })?;
        let mut machine = Machine::new(processor, Source::Measured.of(run.bandwidth));
        machine.calibrated_with = Some(run.model.clone());
        machine.efficiency = Source::Measured.of(run.efficiency);
        if processor == Processor::Cpu && setup.threads != run.threads {
            let slower = f64::from(run.threads) / f64::from(setup.threads);
            // Fewer threads also draw less bandwidth, and more cannot draw more than there is.
            let time = slower.max(1.0) + (1.0 / run.efficiency - 1.0) * slower;
            machine.efficiency = Source::Assumed.of(1.0 / time);
        }
        if let Some(own) = own {
            machine.fixed_ms = Source::Measured.of(own.fixed_ms);
        }
        Some(machine)
    }
}
