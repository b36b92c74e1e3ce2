//! Makes the fuzzers' seeds, by acting as the device for llama.cpp's own suites.
//!
//! Usage: record DRIVER CORPUS

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use control::{DeviceConfig, Kernels};
use device::Session;
use fuzz::{Case, Guest, engine, signature, use_packed_weight, work};
use ggml_sys::Op;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use wire::channel::{self, Channel};
use wire::message::{Command, Request, Tensor};
use wire::{boot, mailbox};

/// The models: dense, mixture of experts, and recurrent.
const MODELS: &str = "^(llama|gpt-oss|qwen35)$";
const SEEDS_PER_SIGNATURE: usize = 2;
const MAX_NODE_WORK: u64 = 1 << 26;
const MAX_REQUEST: usize = 4096;

fn main() {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let [driver, corpus] = &arguments[..] else {
        eprintln!("usage: record DRIVER CORPUS");
        process::exit(2);
    };
    let mut seeds = Seeds::default();
    // Asking about each case takes seconds, where computing them all takes many minutes.
    let device = format!("{}0", boot::DEVICE_PREFIX);
    seeds.record(driver, "test-backend-ops", &["support", "-b", &device]);
    seeds.record(
        driver,
        "test-llama-archs",
        &["-s", "1", "-a", MODELS, "-b", &device],
    );

    let cases = seeds.cases();
    let mut guest = Guest::start(Kernels::Auto);
    let cases: Vec<_> = cases.into_iter().filter(|case| guest.play(case)).collect();
    report(&cases);
    save(&corpus.join("device"), cases.iter().map(Case::encode));
    save(
        &corpus.join("wire"),
        seeds.requests.into_values().chain([http_reply()]),
    );
}

#[derive(Default)]
struct Seeds {
    /// The cheapest nodes of each signature.
    nodes: BTreeMap<u64, Vec<(u64, Case)>>,
    /// Whole graphs, by their number of tensors.
    models: BTreeMap<usize, Case>,
    /// Requests, by their first command and their length.
    requests: BTreeMap<(u8, usize), Vec<u8>>,
}

impl Seeds {
    fn record(&mut self, driver: &Path, program: &str, arguments: &[&str]) {
        let memory = memfd_create("mailbox", MemfdFlags::empty()).unwrap();
        ftruncate(&memory, mailbox::BYTES as u64).unwrap();
        let (near, far) = UnixStream::pair().unwrap();
        fcntl_setfd(&far, FdFlags::empty()).unwrap();
        channel::announce(&far, &mailbox::IN_ORDER).unwrap();
        let scratch = tempfile::tempdir().unwrap();
        let driver = driver.canonicalize().unwrap().into();
        let mut suite = process::Command::new(engine().join(program))
            .args(arguments)
            .envs(boot::driver_environment(
                driver,
                memory.as_raw_fd(),
                far.as_raw_fd(),
                &[],
            ))
            .env("LD_LIBRARY_PATH", engine())
            .current_dir(scratch.path())
            .stdout(Stdio::null())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run the engine's {program}: {error}"));
        drop(far);

        let config = DeviceConfig {
            engine: engine(),
            files: Vec::new(),
            threads: 1,
            kernels: Kernels::Auto,
            memory_quota: 1 << 36,
            gpu: None,
        };
        let mut session = Session::new(&config, None, None).unwrap();
        let mut channel = Channel::device(&memory, near.into()).unwrap();
        let mut request = Request::default();
        while let Ok(length) = channel.receive() {
            let mut bytes = vec![0; length];
            channel.read(0, &mut bytes);
            request.replace(length).copy_from_slice(&bytes);
            self.note(&request, bytes);
            session
                .handle(&request, &mut |answer| channel.write(answer))
                .unwrap();
            channel.send().unwrap();
        }
        assert!(suite.wait().unwrap().success(), "{program} failed");
    }

    fn note(&mut self, request: &Request, bytes: Vec<u8>) {
        for command in request.commands().flatten() {
            match command {
                Command::SupportsOp(_, tensors) => self.add_node(Case::new(tensors)),
                Command::Define(_, tensors) => self.add_model(tensors),
                _ => {}
            }
        }
        if bytes.len() <= MAX_REQUEST {
            let kind = bytes.first().copied().unwrap_or(0);
            self.requests.entry((kind, bytes.len())).or_insert(bytes);
        }
    }

    fn add_model(&mut self, tensors: &[Tensor]) {
        self.models
            .entry(tensors.len())
            .or_insert_with(|| Case::new(tensors));
    }

    fn add_node(&mut self, case: Case) {
        let Some(topology) = case.topology() else {
            return;
        };
        let (tensors, cost) = (topology.tensors(), work(&topology));
        if let Some(node) = tensors.last().filter(|_| cost <= MAX_NODE_WORK) {
            let cheapest = self.nodes.entry(signature(node, tensors)).or_default();
            cheapest.push((cost, case));
            cheapest.sort_by_key(|&(cost, _)| cost);
            cheapest.dedup_by_key(|&mut (cost, _)| cost);
            cheapest.truncate(SEEDS_PER_SIGNATURE);
        }
    }

    /// Single nodes, whole models and short runs of them, and their products with packed weights.
    fn cases(&self) -> Vec<Case> {
        let mut cases: Vec<Case> = self
            .nodes
            .values()
            .flatten()
            .map(|(_, case)| case.clone())
            .collect();
        let mut runs = BTreeSet::new();
        for model in self.models.values() {
            cases.push(model.clone());
            for end in 1..=model.entries.len() {
                let run = model.crop(end.saturating_sub(8)..end);
                let ops: Vec<_> = run
                    .entries
                    .iter()
                    .rev()
                    .take(2)
                    .map(|entry| entry.tensor.op)
                    .collect();
                if runs.insert(ops) {
                    cases.push(run);
                }
            }
        }
        let mut rng = fastrand::Rng::with_seed(1);
        let packed = |mut case: Case| {
            let last = case.entries.len() - 1;
            use_packed_weight(&mut case, last, &mut rng).map(|()| case)
        };
        let products: Vec<_> = cases.iter().cloned().filter_map(packed).collect();
        [cases, products].concat()
    }
}

fn report(cases: &[Case]) {
    let nodes = cases
        .iter()
        .flat_map(Case::tensors)
        .filter(|tensor| tensor.is_node != 0);
    let seen: BTreeSet<u32> = nodes.map(|node| node.op).collect();
    let missing = Op::ALL
        .iter()
        .filter(|&&op| check::allows(op) && !op.is_empty() && !seen.contains(&(op as u32)));
    let models = cases.iter().filter(|case| case.entries.len() > 64).count();
    println!("{} seeds run, {models} of them whole models", cases.len());
    missing.for_each(|op| println!("no seed has {op}"));
}

/// Frames of data, credit and closing, for the HTTP link's first stream.
fn http_reply() -> Vec<u8> {
    let frame = |kind: u32, bytes: u32| {
        [
            &1u64.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &bytes.to_ne_bytes(),
        ]
        .concat()
    };
    [frame(2, 8), b"HTTP/1.1".into(), frame(3, 0), frame(4, 0)].concat()
}

fn save(dir: &Path, seeds: impl Iterator<Item = Vec<u8>>) {
    fs::create_dir_all(dir).unwrap();
    for (number, seed) in seeds.enumerate() {
        fs::write(dir.join(format!("seed-{number}")), seed).unwrap();
    }
}
