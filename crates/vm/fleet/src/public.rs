//! What only the fleet of the home's gateway does: it starts VMs with the gateway, schedules other
//! commands' devices, and relieves memory pressure.

use std::sync::{Arc, Weak};
use std::time::Duration;

use home::{Config, Registry, Target};
use plan::HostMemory;
use plan::units::show;
use scheduler::Scheduler;
use vmm::blocking;

use crate::vm::{AfterDrain, StartReason, State};
use crate::{Catalog, Error, Fleet, Launcher, SnapshotCache, Vm, tags};

const PRESSURE_POLL: Duration = Duration::from_secs(1);

/// An agent between two of its calls is not idle.
const LEAST_IDLE: Duration = Duration::from_secs(5);

impl Fleet {
    /// The fleet of the home's gateway, whose lock the caller holds. It blocks.
    pub fn public(
        catalog: Catalog,
        config: Config,
        launcher: Arc<dyn Launcher>,
    ) -> Result<Arc<Self>, Error> {
        let bandwidth = config.reserve_bandwidth.map(unreserved).transpose()?;
        let scheduler = Scheduler::new(config.reserve_cores, bandwidth);
        scheduler.listen(&catalog.home.dir)?;
        // What a killed gateway was writing. `prune` reports what cannot be removed.
        drop(tags::sweep_drafts(&catalog.home));
        drop(SnapshotCache::new(&catalog.home).sweep_drafts());
        let fleet = Arc::new(Self {
            is_public: true,
            ..Self::new(catalog, config, scheduler, launcher)
        });
        tokio::spawn(relieve_pressure(Arc::downgrade(&fleet)));
        Ok(fleet)
    }

    /// Starts the VMs that `serve` was given and those with `--autostart`, and waits until they serve.
    pub async fn start_given(self: &Arc<Self>) -> Result<(), Error> {
        let given = self.catalog.given().iter();
        let given = given.filter_map(|name| self.catalog.resolve(name).ok()??.target());
        let named = Registry::new(self.home()).list().into_iter().flatten();
        let start = |target: Target| {
            let queued = self.enqueue_for(&target, StartReason::Command, None);
            async move {
                let ready = async { queued?.vm().ready().await }.await;
                ready.map_err(|refusal| Error::Start {
                    name: target.name().into(),
                    cause: refusal.to_string(),
                })
            }
        };
        let given = Vec::from_iter(given.map(start));
        let autostarted = Vec::from_iter(
            named
                .map(Target::from)
                .filter(Target::autostarts)
                .map(start),
        );
        for ready in given {
            ready.await?;
        }
        for ready in autostarted {
            // One VM that is broken must not keep all the others down after a reboot.
            if let Err(error) = ready.await {
                tracing::warn!("{error}");
            }
        }
        Ok(())
    }
}

/// The bytes a second that VMs may read, once the host has its own.
fn unreserved(reserved: u64) -> Result<u64, Error> {
    let probe = bandwidth::measure(HostMemory::available()).map_err(vmm::Error::from)?;
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    let all = probe.bytes_per_s as u64;
    let Some(left @ 1..) = all.checked_sub(reserved) else {
        return Err(Error::Bandwidth { reserved, all });
    };
    tracing::info!(
        "This host reads {}/s, of which VMs get {}/s",
        show(all),
        show(left)
    );
    Ok(left)
}

/// While there is pressure, takes cached prompts out of memory, and after them idle VMs: one at a time,
/// and the longest idle first.
async fn relieve_pressure(fleet: Weak<Fleet>) {
    let mut had_pressure = false;
    while let Some(fleet) = fleet.upgrade() {
        let (pressure, vms) = blocking(move || match fleet.pressure() {
            Some(sign) if fleet.prompts.memory_bytes() > 0 => {
                fleet.prompts.spill_to(0);
                (Some(sign), Vec::new())
            }
            pressure => (pressure, fleet.vms()),
        })
        .await;
        match (pressure, had_pressure) {
            (Some(sign), false) => {
                tracing::warn!("{sign}; idle VMs are suspended, and no other is started")
            }
            (None, true) => tracing::info!("The memory pressure has passed"),
            _ => {}
        }
        had_pressure = pressure.is_some();
        let idle = vms.into_iter().filter(|vm| is_idle(vm));
        if let Some((sign, vm)) = pressure.zip(idle.min_by_key(|vm| vm.demand().last_used)) {
            vm.drain(AfterDrain::Suspend, &sign.to_string());
        }
        tokio::time::sleep(PRESSURE_POLL).await;
    }
}

fn is_idle(vm: &Vm) -> bool {
    let is_running = *vm.state.borrow() == State::Running;
    let demand = vm.demand();
    is_running
        && !vm.target.stays_up()
        && demand.requests() == 0
        && demand.last_used.elapsed() >= LEAST_IDLE
}
