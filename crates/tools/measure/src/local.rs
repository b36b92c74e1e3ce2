//! Starts a side's servers on this host, and learns what starting them shows.

use std::time::Instant;

use gateway::{Config, Gateway};
use machine::{DriverKind, Fleet, Home, Idle, Limits, Settings};
use models::Model;

use crate::report::Footprint;
use crate::side::{Request, Servers, Side, Status};
use crate::threads::blocking;
use crate::{Error, Shape, system};

/// A model that has been prepared on this host.
#[derive(Clone, Debug)]
pub struct Local {
    pub home: Home,
    pub model: Model,
    pub settings: Settings,
    /// What the model was generated from, if it was.
    pub synthetic: Option<Shape>,
}

/// Dropping it stops its servers.
#[derive(Debug)]
pub struct Running {
    servers: Servers,
    _gateways: Vec<Gateway>,
}

impl Running {
    pub fn servers(&self) -> Servers {
        self.servers.clone()
    }
}

/// The same engine and settings on the hardware, without those that only a VM or our device has.
pub fn native_settings(settings: Settings) -> Settings {
    Settings {
        driver: DriverKind::Native,
        kernel: None,
        arch: None,
        image: None,
        guest_memory: None,
        device_memory: None,
        graph_timeout: None,
        shares: None,
        bandwidth_limit: None,
        ..settings
    }
}

impl Local {
    pub(crate) fn to_native(&self) -> Self {
        let mut native = self.clone();
        native.settings = native_settings(native.settings);
        native
    }

    /// One VM with the slots of `vms`.
    pub(crate) fn batched(&self, vms: u16) -> Self {
        let mut batched = self.clone();
        batched.settings.parallel = Some(self.settings.parallel().saturating_mul(vms));
        batched
    }

    /// Those of a start that may resume. The snapshots go into the user's home, so their budget is
    /// the user's; nothing else in `config.toml` bears on a run.
    pub(crate) fn warm_limits(&self) -> Result<Limits, Error> {
        Ok(Limits {
            snapshot_budget: Config::load(&self.home.dir)?.limits().snapshot_budget,
            ..Limits::default()
        })
    }

    /// `count` servers that can work at once.
    pub(crate) async fn start(&self, count: u16, limits: Limits) -> Result<Running, Error> {
        let copy = |number: u16| {
            let mut model = self.model.clone();
            if number > 1 {
                model.name = format!("{}#{number}", model.name);
            }
            (model.name.clone(), model)
        };
        let copies: Vec<_> = (1..=count).map(copy).collect();
        let settings = Settings {
            // Each waits while the others are sampled.
            idle: Some(Idle::Never),
            ..self.settings.clone()
        };
        // VMs take their turns from their fleet's scheduler. Native servers have none, and start
        // one by one, as their warm-ups would fight over the cores.
        let in_a_fleet = match settings.driver {
            DriverKind::Native => 1,
            _ => copies.len(),
        };
        let (mut gateways, mut servers) = (Vec::new(), Vec::new());
        for named in copies.chunks(in_a_fleet) {
            let fleet = Fleet::within(limits, self.home.clone(), settings.clone(), named.to_vec())?;
            let gateway = Gateway::private(&self.home.dir, fleet)?;
            gateway.start().await?;
            for (name, _) in named {
                let (client, name) = (gateway.client()?, name.clone());
                servers.push(Side::Ours { client, name });
            }
            gateways.push(gateway);
        }
        Ok(Running {
            servers: servers.into(),
            _gateways: gateways,
        })
    }

    /// One server, from nothing. Its time goes into `footprint`.
    pub(crate) async fn start_cold(&self, footprint: &mut Footprint) -> Result<Running, Error> {
        let start = Instant::now();
        let running = self.start(1, cold_limits()).await?;
        footprint.cold_start_s = Some(start.elapsed().as_secs_f64());
        Ok(running)
    }

    /// Boots VMs for their ready snapshots, so that later starts are all alike, and soon. Each has
    /// a name of its own, and so a snapshot of its own.
    pub(crate) async fn leave_snapshots(&self, count: u16, limits: Limits) -> Result<(), Error> {
        if self.settings.driver == DriverKind::Qemu && limits.snapshot_budget > 0 {
            self.start(count, limits).await?;
        }
        Ok(())
    }

    /// Starts that are not timed, and fill every cache for the one that is. It is also when memory
    /// is read: with both sides up, each would be charged half of the pages that they share.
    pub(crate) async fn rehearse(&self, vms: u16) -> Result<Footprint, Error> {
        tracing::info!("Starting the {} side", self.settings.driver);
        if vms == 1 {
            return self.weigh(1, cold_limits()).await;
        }
        let limits = self.warm_limits()?;
        self.leave_snapshots(vms, limits).await?;
        let one = self.weigh(1, limits).await?;
        let all = self.weigh(vms, limits).await?;
        Ok(Footprint {
            one_server_bytes: one.host_memory_bytes,
            ..all
        })
    }

    async fn weigh(&self, count: u16, limits: Limits) -> Result<Footprint, Error> {
        let running = self.start(count, limits).await?;
        let servers = running.servers();
        blocking(move || {
            let (mut pids, mut last) = (Vec::new(), (None, Status::default()));
            for server in servers.iter() {
                let answer = server.complete(Request {
                    tokens: 4,
                    ..Request::one_token("Once upon a time")
                })?;
                last = (answer.fingerprint, server.status()?);
                pids.append(&mut last.1.pids);
            }
            let (fingerprint, status) = last;
            Ok(Footprint {
                host_memory_bytes: system::resident(&pids),
                guest_memory_bytes: status.guest_memory_bytes,
                accel: status.accel,
                kernels: status.kernels,
                instructions: status.instructions,
                // llama-server calls itself bNUMBER-COMMIT.
                engine_commit: fingerprint.and_then(|build| Some(build.split_once('-')?.1.into())),
                ..Footprint::default()
            })
        })
        .await
    }
}

/// Those of a start that neither resumes from a snapshot nor leaves one.
pub fn cold_limits() -> Limits {
    Limits {
        snapshot_budget: 0,
        ..Limits::default()
    }
}
