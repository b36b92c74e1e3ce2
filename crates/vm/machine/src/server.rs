//! llama-server: its command line, and whether it is up.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use models::Task;
use models::gguf::ShardName;
use plan::CHECKPOINTS;
use wire::boot::SERVER_SOCKET;

use crate::Error;
use crate::drivers::Launch;
use crate::placement::Placement;
use crate::socket::set_timeouts;

const PROJECTOR: &str = "projector.gguf";
const OK: &[u8] = b"HTTP/1.1 200";

/// Flags that we set, each group with what to do instead.
const OURS: &[(&str, &str)] = &[
    ("-c --ctx-size", "use --ctx, before the `--`"),
    ("-np --parallel", "use --parallel, before the `--`"),
    (
        "-t --threads -tb --threads-batch",
        "use --threads, before the `--`",
    ),
    (
        "-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file -dr --docker-repo --shard --ple -a --alias",
        "the target names the model",
    ),
    (
        "-mm --mmproj -mmu --mmproj-url",
        "use `nearmetal pull MODEL --projector FILE`",
    ),
    (
        "--host --port --api-prefix --api-key --api-key-file --ssl-key-file --ssl-cert-file --connect --connect-code",
        "only the gateway talks to it",
    ),
    ("--no-slots", "snapshots and the ledger read the slots"),
];

/// Flags that would move work or weights from the device into the guest.
const PLACEMENT: &str = "-dev --device -ngl --gpu-layers --n-gpu-layers -ot --override-tensor -cmoe --cpu-moe -ncmoe \
    --n-cpu-moe -ncffn --n-cpu-ffn -nkvo --no-kv-offload -fit --fit -lzm --lazy-mode --no-warmup --rpc \
    -ts --tensor-split -sm --split-mode -mg --main-gpu -lm --load-mode --check-tensors \
    --no-mmproj-offload -mmdev --mmproj-device";

pub fn check_flags(flags: &[String], on_device: bool) -> Result<(), Error> {
    let placement = on_device.then_some((
        PLACEMENT,
        "the weights and all computing stay on the device",
    ));
    for flag in flags {
        let name = flag_name(flag);
        let mut groups = OURS.iter().copied().chain(placement);
        if let Some((_, reason)) =
            groups.find(|(group, _)| group.split_whitespace().any(|ours| ours == name))
        {
            return Err(Error::Flag {
                flag: flag.clone(),
                reason,
            });
        }
    }
    Ok(())
}

/// llama-server reads `--a_b` as `--a-b`.
fn flag_name(flag: &str) -> String {
    flag.split('=').next().unwrap_or(flag).replace('_', "-")
}

/// The model's files, shards first, each under the name that it has in the server's working
/// directory. llama.cpp finds shards by their names, which a blob does not have.
pub fn files<'a>(launch: &Launch<'a>) -> impl Iterator<Item = (OsString, &'a Path)> {
    let shards = launch.model.shards.iter().map(PathBuf::as_path);
    let projector = projector(launch).map(|path| (PROJECTOR.into(), path));
    shard_names(launch).zip(shards).chain(projector)
}

fn shard_names(launch: &Launch<'_>) -> impl Iterator<Item = OsString> + use<> {
    ShardName::all("model", launch.model.shards.len() as u64).map(|name| name.to_string().into())
}

fn projector<'a>(launch: &Launch<'a>) -> Option<&'a Path> {
    let mut flags = launch.settings.flags.iter().map(|flag| flag_name(flag));
    let declined = flags.any(|name| name == "--no-mmproj" || name == "--no-mmproj-auto");
    launch.model.projector.as_deref().filter(|_| !declined)
}

/// For a server that computes by itself.
pub fn native_arguments(launch: &Launch<'_>) -> Vec<OsString> {
    let threads = launch.threads;
    arguments(
        launch,
        &format!("--host {SERVER_SOCKET} --threads {threads}"),
    )
}

/// For a server in a macOS guest. Only at this level does its log say what the GPU can do.
pub fn lume_arguments(launch: &Launch<'_>, device: &str) -> Vec<OsString> {
    let placement = format!(
        "--threads {} --device {device} --log-verbosity 4",
        launch.threads
    );
    guest_arguments(launch, &placement)
}

/// For a server that computes on the device.
pub fn device_arguments(launch: &Launch<'_>, placement: &Placement) -> Vec<OsString> {
    let placement = format!(
        "--host {SERVER_SOCKET} {} --fit off --lazy-mode off --threads 1",
        placement.arguments()
    );
    guest_arguments(launch, &placement)
}

/// The prompt cache would not fit a guest.
fn guest_arguments(launch: &Launch<'_>, placement: &str) -> Vec<OsString> {
    let caches = format!("--cache-ram 0 --no-cache-idle-slots --ctx-checkpoints {CHECKPOINTS}");
    arguments(launch, &format!("{placement} {caches}"))
}

fn arguments(launch: &Launch<'_>, placement: &str) -> Vec<OsString> {
    let parallel = launch.settings.parallel();
    let total = u64::from(launch.ctx()) * u64::from(parallel);
    let fixed = format!(
        "--ctx-size {total} --parallel {parallel} --no-ui --offline --log-colors off \
         {placement} {}",
        task_arguments(launch)
    );
    let mut arguments: Vec<OsString> = fixed.split_whitespace().map(Into::into).collect();
    arguments.extend(launch.settings.flags.iter().map(Into::into));
    arguments.push("--model".into());
    arguments.extend(shard_names(launch).next());
    if projector(launch).is_some() {
        arguments.extend(["--mmproj", PROJECTOR].map(Into::into));
    }
    // A comma would make two names of one.
    arguments.extend(["--alias".into(), launch.model.name.replace(',', "_").into()]);
    arguments
}

fn task_arguments(launch: &Launch<'_>) -> String {
    let mode = match launch.model.task {
        Task::Generation => return String::new(),
        Task::Reranking => "--reranking",
        Task::Embedding if launch.header.declares_pooling() => "--embedding",
        // Without pooling there is a vector for each token, which OpenAI's API cannot return.
        Task::Embedding => "--embedding --pooling mean",
    };
    let batch = launch.header.batch(launch.ctx());
    format!("{mode} --batch-size {batch} --ubatch-size {batch}")
}

pub fn is_up(socket: &Path) -> bool {
    get(socket, "/health", OK.len()).is_ok_and(|answer| answer.starts_with(OK))
}

/// Whether it has finished with every request, also those that were cancelled. Its main loop
/// answers this itself, so it is not in the middle of a graph either.
pub fn is_at_rest(socket: &Path) -> bool {
    const MAX_BYTES: usize = 16 << 20;
    get(socket, "/slots", MAX_BYTES).is_ok_and(|answer| {
        answer.starts_with(OK)
            && !String::from_utf8_lossy(&answer).contains(r#""is_processing":true"#)
    })
}

/// The start of the answer, with its head. A guest cannot draw it out.
fn get(socket: &Path, path: &str, most: usize) -> std::io::Result<Vec<u8>> {
    let deadline = Instant::now() + Duration::from_secs(2);
    let mut stream = UnixStream::connect(socket)?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    let (mut answer, mut piece) = (Vec::new(), [0; 4096]);
    while answer.len() < most {
        set_timeouts(&stream, deadline - Instant::now())?;
        match stream.read(&mut piece)? {
            0 => break,
            count => answer.extend_from_slice(&piece[..count]),
        }
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(flags: &str, on_device: bool) -> Result<(), String> {
        check_flags(
            &flags.split(' ').map(String::from).collect::<Vec<_>>(),
            on_device,
        )
        .map_err(|error| error.to_string())
    }

    #[test]
    fn flags_that_would_undo_ours_are_refused_by_name() {
        assert_eq!(check("--temp 0 --no-repack", true), Ok(()));
        assert_eq!(check("-ngl 0", false), Ok(()));
        assert!(
            check("--temp 0 -ngl 0", true)
                .unwrap_err()
                .starts_with("-ngl cannot")
        );
        assert!(
            check("--no_kv_offload", true)
                .unwrap_err()
                .contains("stay on the device")
        );
        assert!(
            check("--ctx-size=8", false)
                .unwrap_err()
                .contains("use --ctx")
        );
    }
}
