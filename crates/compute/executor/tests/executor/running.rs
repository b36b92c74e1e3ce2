//! An executor on a thread of the test.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::JoinHandle;

use control::turn::Demand;
use control::{Attachment, CudaDriver, ExecutorConfig, Link, Member, Terms};
use executor::{Error, Server};

pub const TERMS: Terms = Terms {
    demand: Demand {
        shares: 1,
        threads: 2,
        min_threads: 0,
    },
    memory_quota: u64::MAX / 2,
    bytes_per_s: 0,
};

/// A driver's path, after which `,portable` chooses the sm_80 path.
pub fn driver(text: &str) -> CudaDriver {
    CudaDriver {
        path: text.trim_end_matches(",portable").into(),
        is_portable: text.ends_with(",portable"),
    }
}

/// The GPUs that `NEARMETAL_TEST_CUDA` lists.
pub fn cards() -> Vec<CudaDriver> {
    let list = std::env::var("NEARMETAL_TEST_CUDA").expect("`make test` sets NEARMETAL_TEST_CUDA");
    list.split(':').map(driver).collect()
}

/// The CPU, and then each of those GPUs.
pub fn all_hardware() -> Vec<Option<CudaDriver>> {
    let cards = if cfg!(target_os = "linux") {
        cards()
    } else {
        Vec::new()
    };
    [None]
        .into_iter()
        .chain(cards.into_iter().map(Some))
        .collect()
}

pub struct Running {
    pub config: ExecutorConfig,
    members: Option<UnixStream>,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Running {
    pub fn start(file: Option<&Path>, gpu: Option<CudaDriver>) -> Self {
        let files = Vec::from_iter(file.map(|path| Attachment {
            path: path.into(),
            pack: None,
        }));
        let config = ExecutorConfig {
            files,
            gpu,
            threads: 2,
            no_spare_cpu: true,
        };
        let ((ours, theirs), its_config) = (UnixStream::pair().unwrap(), config.clone());
        let thread = std::thread::spawn(move || Server::new(&its_config)?.serve(&theirs));
        Self {
            config,
            members: Some(ours),
            thread: Some(thread),
        }
    }

    /// A new VM's end of its link.
    pub fn join(&self, terms: Terms) -> Link {
        let [ours, link] = Link::pair().unwrap();
        Member { link, terms }
            .send(self.members.as_ref().unwrap())
            .unwrap();
        ours
    }
}

impl Drop for Running {
    /// Fails the test if the executor has not lasted until now.
    fn drop(&mut self) {
        self.members.take();
        let outcome = self.thread.take().unwrap().join();
        if !std::thread::panicking() {
            outcome.unwrap().unwrap();
        }
    }
}
