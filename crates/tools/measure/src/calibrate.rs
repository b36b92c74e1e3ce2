//! What a report teaches the planner.

use machine::fit;
use plan::{Anatomy, Calibration, Calibrations, Observation};

use crate::{Error, Local, Report};

/// Stores what each local side showed, unless its run was of a kind that plans do not start from.
pub fn store(report: &Report, sides: [Option<&Local>; 2]) -> Result<(), Error> {
    let work = &report.conditions.workload;
    let is_plain = work.clients == 1 && work.vms == 1 && !work.schema;
    let Some(decode) = report.speeds.decode.as_ref().filter(|_| is_plain) else {
        return Ok(());
    };
    let card = report.conditions.card.as_ref();
    let outside = report.breakdown.map_or(0.0, |step| step.outside_device_ms);
    let seen = [(decode.native_tok_s, 0.0), (Some(decode.vm_tok_s), outside)];
    for (local, (tok_s, fixed_ms)) in sides.into_iter().zip(seen) {
        let local = local.filter(|local| {
            local.settings.flags.is_empty() && local.settings.bandwidth_limit.is_none()
        });
        let Some((local, tok_s)) = local.zip(tok_s) else {
            continue;
        };
        let header = local.model.header()?;
        let observation = Observation {
            hardware: card.map_or_else(crate::cpu_name, |card| card.name.clone()),
            is_cpu: card.is_none(),
            model: local.model.name.clone(),
            bandwidth: report.bandwidth.probe.bytes_per_s,
            depth: work.depth + work.tokens / 2,
            tok_s,
            fixed_ms,
        };
        let anatomy = Anatomy::new(&local.model, &header);
        let setup = fit::setup(&local.settings, Some(&header));
        if let Some(calibration) = Calibration::new(&anatomy, &setup, observation) {
            Calibrations::add(&local.home.dir, calibration)?;
        }
    }
    Ok(())
}
