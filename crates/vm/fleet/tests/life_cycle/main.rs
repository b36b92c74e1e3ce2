//! The fleet's life cycle, against a fake driver and a paused clock.

mod fake;
mod gpu;
mod memory;
mod named;
mod prompt_cache;
mod queueing;
mod restarts;

use std::sync::Arc;
use std::time::Duration;

use fleet::{ActiveRequest, Catalog, Fleet, Refusal, RequestSize, SlotRequest};
use home::{Config, Home, PinnedModel, Record, Registry, Settings, Target};
use models::{Model, Task};
use prompts::{Fingerprint, Tenant, Wanted};
use tempfile::TempDir;
use tokio::task::JoinHandle;

use fake::FakeDriver;

const SIZE: RequestSize = RequestSize {
    text_bytes: 100,
    media_bytes: 0,
    computes: true,
};

fn request(tenant: &str, text: &str) -> Option<SlotRequest> {
    let wanted = Wanted {
        tenant: Tenant(tenant.into()),
        text: Fingerprint::of(text),
    };
    Some(SlotRequest {
        wanted,
        reuses: true,
    })
}

/// Waits for a place in the target's VM.
async fn admit(
    fleet: &Arc<Fleet>,
    target: &Target,
    size: RequestSize,
    slot: Option<SlotRequest>,
) -> Result<ActiveRequest, Refusal> {
    let tenant = slot
        .as_ref()
        .map_or(Tenant::keyless(), |slot| slot.wanted.tenant.clone());
    Ok(fleet.enqueue(target, tenant)?.admit(size, slot).await?.0)
}

/// The public fleet of an empty home.
struct World {
    fleet: Arc<Fleet>,
    driver: Arc<FakeDriver>,
    dir: TempDir,
}

impl World {
    fn new(mut config: Config) -> Self {
        let (dir, driver) = (tempfile::tempdir().unwrap(), Arc::<FakeDriver>::default());
        config.pressure_file = Some(dir.path().join("pressure"));
        let home = Home::new(dir.path().into(), dir.path().join("cache"));
        let catalog = Catalog::new(home, Settings::default());
        let fleet = Fleet::public(catalog, config, driver.clone()).unwrap();
        Self { fleet, driver, dir }
    }

    fn new_record(&self, name: &str, target: Target) -> Record {
        let home = self.fleet.home();
        let (model, _) = PinnedModel::import(&home.store, &target.model).unwrap();
        Record::new(home, name, model, target.settings).unwrap()
    }

    /// Records a named VM that starts with the gateway.
    fn autostart(&self, name: &str) {
        let mut record = self.new_record(name, self.target(name));
        record.autostart = true;
        let staged = Registry::new(self.fleet.home()).stage(&record);
        staged.unwrap().commit().unwrap();
    }

    /// A plain model with a file of its own.
    fn target(&self, name: &str) -> Target {
        let path = self.dir.path().join(format!("{name}.gguf"));
        std::fs::write(&path, name).unwrap();
        let model = Model {
            name: name.into(),
            shards: vec![path.clone()],
            path,
            bytes: 1,
            architecture: "llama".into(),
            quantization: "Q8_0".into(),
            task: Task::Generation,
            projector: None,
            origin: None,
        };
        Target::new(model, Settings::default())
    }

    async fn ask(&self, target: &Target) -> Result<ActiveRequest, Refusal> {
        admit(&self.fleet, target, SIZE, request("", "")).await
    }

    /// Asks in the background, and returns once the request is in a queue or has been refused.
    async fn ask_later(&self, target: &Target) -> JoinHandle<Result<ActiveRequest, Refusal>> {
        self.admit_later(target, SIZE, request("", "")).await
    }

    async fn admit_later(
        &self,
        target: &Target,
        size: RequestSize,
        slot: Option<SlotRequest>,
    ) -> JoinHandle<Result<ActiveRequest, Refusal>> {
        let (fleet, target) = (Arc::clone(&self.fleet), target.clone());
        let request = tokio::spawn(async move { admit(&fleet, &target, size, slot).await });
        tokio::task::yield_now().await;
        request
    }

    /// The rows of `ps`, such as `a running, b suspended`.
    fn ps(&self) -> String {
        let row = |vm: fleet::Status| format!("{} {}", vm.name, vm.phase.into_str());
        Vec::from_iter(self.fleet.statuses().into_iter().map(row)).join(", ")
    }
}

async fn pass(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}
