//! Calibrates the planner from a report.

use plan::{Calibration, Calibrations, Observation};

use crate::system::cpu_name;
use crate::{Error, Local, Report};

/// Stores a calibration for each local side, unless the run's workload or settings are not those that
/// plans assume.
pub fn store(report: &Report, sides: [Option<&Local>; 2]) -> Result<(), Error> {
    let work = &report.conditions.workload;
    let is_plain = work.clients == 1 && work.vms == 1 && !work.schema;
    let Some(decode) = report.speeds.decode.as_ref().filter(|_| is_plain) else {
        return Ok(());
    };
    let gpu = report.conditions.gpu.as_ref();
    let outside = report.breakdown.map_or(0.0, |step| step.outside_device_ms);
    let seen = [(decode.native_tok_s, 0.0), (Some(decode.vm_tok_s), outside)];
    for (local, (tok_s, fixed_ms)) in sides.into_iter().zip(seen) {
        let local = local.filter(|local| {
            local.settings.flags.is_empty() && local.settings.bandwidth_limit.is_none()
        });
        let Some((local, tok_s)) = local.zip(tok_s) else {
            continue;
        };
        let observation = Observation {
            hardware: gpu.map_or_else(cpu_name, |gpu| gpu.name.clone()),
            is_cpu: gpu.is_none(),
            model: local.model.name.clone(),
            bandwidth: report.bandwidth.probe.bytes_per_s,
            depth: work.depth + work.tokens / 2,
            tok_s,
            fixed_ms,
        };
        let (profile, setup) = local.plan_inputs()?;
        if let Some(calibration) = Calibration::new(&profile, &setup, observation) {
            Calibrations::add(&local.fleet.home().dir, calibration)?;
        }
    }
    Ok(())
}
