//! A request's hold on a VM, from the queue to its last token.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::UnixStream;

use crate::admission::{Permits, RequestSize, TooLarge};
use crate::{Fleet, Target, Vm};

/// Why a request did not reach a VM.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "{waiting} requests are waiting for it already; try again later, or raise --parallel, or max_queue in config.toml"
    )]
    Full { waiting: u16, retry_after: Duration },
    #[error("it keeps failing, and is not started again for {} s: {cause}", .retry_after.as_secs() + 1)]
    Resting {
        cause: String,
        retry_after: Duration,
    },
    #[error("{0}")]
    NoRoom(String),
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
}

/// While it lasts, the VM is neither idle nor stopped for another.
#[derive(Debug)]
pub struct QueuedRequest(Arc<Vm>);

impl QueuedRequest {
    /// `None` if the VM takes no more requests.
    pub(crate) fn take(vm: &Arc<Vm>, queue: u16) -> Option<Result<Self, Refusal>> {
        let mut demand = vm.demand();
        if demand.retired.is_some() || vm.has_ended() {
            return None;
        }
        let slots = vm.target.settings.parallel();
        if demand.leases >= usize::from(queue) + usize::from(slots) {
            return Some(Err(Refusal::Full {
                waiting: queue,
                // About when the queue next moves.
                retry_after: demand.last_turn / u32::from(slots),
            }));
        }
        demand.leases += 1;
        Some(Ok(Self(Arc::clone(vm))))
    }

    pub fn vm(&self) -> &Arc<Vm> {
        &self.0
    }

    /// Waits for its turn. The VM must be [ready](Vm::ready).
    async fn seat(self, size: RequestSize) -> Result<ActiveRequest, TooLarge> {
        let admission = self.0.admission.get();
        let admission = admission.expect("it is set before the VM is ready");
        let ticket = admission.admit(size).await?;
        let busy = self.0.busy();
        let share = size.computes.then(|| self.0.demand().shares.join(busy));
        Ok(ActiveRequest {
            share,
            since: Instant::now(),
            _ticket: ticket,
            lease: self,
        })
    }
}

impl Drop for QueuedRequest {
    fn drop(&mut self) {
        let mut demand = self.0.demand();
        demand.leases -= 1;
        demand.last = Instant::now();
    }
}

/// The right to have one request in a VM's llama-server.
#[derive(Debug)]
pub struct ActiveRequest {
    /// Its number among those who share the device, if it computes.
    share: Option<u64>,
    since: Instant,
    _ticket: Permits,
    lease: QueuedRequest,
}

impl ActiveRequest {
    pub fn vm(&self) -> &Arc<Vm> {
        self.lease.vm()
    }

    /// How many of the requests that compute beside it were there before it.
    pub fn rank(&self) -> Option<usize> {
        self.vm().demand().shares.rank(self.share?)
    }

    /// Returns its share of the device's time, if there is a device.
    pub fn leave(mut self) -> Option<Duration> {
        let time = self.settle();
        self.vm().meter().map(|_| time)
    }

    fn settle(&mut self) -> Duration {
        let Some(share) = self.share.take() else {
            return Duration::ZERO;
        };
        let busy = self.vm().busy();
        let mut demand = self.vm().demand();
        demand.last_turn = self.since.elapsed();
        demand.shares.leave(share, busy)
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        self.settle();
    }
}

impl Fleet {
    /// Waits until the target's VM is up and has room for the request, and connects to it.
    pub async fn seat(
        &self,
        target: &Target,
        size: RequestSize,
    ) -> Result<(ActiveRequest, UnixStream), Refusal> {
        let mut is_first = true;
        loop {
            let lease = self.lease(target)?;
            let vm = Arc::clone(lease.vm());
            vm.ready().await?;
            let seat = lease.seat(size).await?;
            let symptom = match vm.connect().await {
                Ok(stream) => return Ok((seat, stream)),
                Err(symptom) => symptom.to_string(),
            };
            drop(seat);
            let cause = vm.cause_of_death().await.unwrap_or(symptom);
            // It crashed before it saw this request, which may just as well go to the next one.
            if !(std::mem::take(&mut is_first) && vm.failure().is_some()) {
                return Err(Refusal::Failed(cause));
            }
        }
    }
}
