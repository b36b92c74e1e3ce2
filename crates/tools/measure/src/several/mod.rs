//! A run with `--vms N`: N VMs at once, beside all else that could do their work.

mod audio;
mod planned;
mod report;
mod table;
mod trial;

use machine::{DriverKind, Limits};

pub use report::Several;

use crate::local::{Running, cold_limits};
use crate::probe::Probe;
use crate::report::{Conditions, Report, Sides};
use crate::rounds::Lineup;
use crate::stats::median;
use crate::threads::blocking;
use crate::{Error, Local};
use audio::Audio;
use planned::Planned;

pub async fn bench(
    mut native: Local,
    mut vm: Local,
    probe: Probe,
    mut conditions: Conditions,
) -> Result<Report, Error> {
    let (workload, limits) = (conditions.workload, vm.warm_limits()?);
    let vms = workload.vms;
    let mut footprints = Sides {
        native: native.rehearse(vms).await?,
        vm: vm.rehearse(vms).await?,
    };
    let planned = Planned::new(&vm, &footprints.vm, &probe, &conditions)?;
    let choice = trial::choose_threads(&native, workload).await?;
    native.start_cold(&mut footprints.native).await?;

    // In a fleet of its own, so that it pays nothing for the others' being there.
    let one_vm = vm.start_cold(&mut footprints.vm).await?;
    // It may need more memory, or more slots, than there are, which is no reason to lose the rest.
    let batched = vm.batched(vms).start(1, cold_limits()).await;
    let warning = batched.as_ref().err().map(|cause| {
        format!("one VM with the slots of all {vms} is left out of the comparison: {cause}")
    });
    native.settings.threads = Some(choice.threads);
    if vm.settings.driver == DriverKind::Native {
        vm.settings.threads = Some(choice.threads);
        conditions.threads = Some(choice.threads);
    }
    let all = vm.start(vms, limits).await?;
    // Last, as they alone take their whole KV caches at once.
    let natives = native.start(vms, limits).await?;
    let lineup = Lineup {
        native: natives.servers(),
        vm: all.servers(),
        one_vm: one_vm.servers(),
        batched: batched.as_ref().map(Running::servers).unwrap_or_default(),
    };
    let samples = lineup.sample(workload).await?;
    drop((natives, one_vm, batched));

    let reserved = if conditions.cores > 1 {
        let limits = Limits {
            reserve_cores: 1,
            ..limits
        };
        vm.leave_snapshots(vms, limits).await?;
        Some(vm.start(vms, limits).await?)
    } else {
        None
    };
    let seconds = median(samples.decode.vm.iter().map(|sample| sample.seconds));
    let (busy, beside) = (all.servers(), reserved.as_ref().map(Running::servers));
    let audio = blocking(move || {
        Audio::measure(&busy, beside.as_deref(), workload, seconds.unwrap_or(0.0))
    })
    .await?;

    let mut report = Report::new(samples, &footprints, probe, conditions);
    report.several = Some(Several::new(&report, &footprints, planned, choice, audio));
    report.speeds.warnings.extend(warning);
    Ok(report)
}
