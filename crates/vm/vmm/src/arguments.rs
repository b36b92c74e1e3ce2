//! llama-server's command line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use models::Task;
use models::gguf::{Header, ShardName};
use plan::{CHECKPOINTS, Capacity};
use wire::boot::{SERVER_SOCKET, SLOT_FOLDER};

use crate::Error;
use crate::launch::Launch;
use crate::placement::Placement;

const PROJECTOR: &str = "projector.gguf";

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
    let reason = "the weights and all computing stay on the device";
    let placement = on_device.then_some((PLACEMENT, reason));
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
pub fn flag_name(flag: &str) -> String {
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

/// The arguments for a server that computes by itself.
pub fn for_native(launch: &Launch<'_>) -> Vec<OsString> {
    let placement = format!("--host {SERVER_SOCKET} --threads {}", launch.threads());
    common(launch, &placement)
}

/// The arguments for a benchmark's baseline: the model, the socket, and what the user has given.
pub fn for_plain(launch: &Launch<'_>) -> Vec<OsString> {
    let settings = launch.settings;
    // Where slots are asked for, llama-server divides the context among them.
    let total = |ctx| u64::from(ctx) * u64::from(settings.parallel.unwrap_or(1));
    let given = [
        ("--ctx-size", settings.ctx.map(total)),
        ("--parallel", settings.parallel.map(u64::from)),
        ("--threads", settings.threads.map(u64::from)),
    ];
    let mut arguments = model_arguments(launch);
    arguments.extend(["--host", SERVER_SOCKET].map(Into::into));
    for (flag, number) in given {
        arguments.extend(
            number
                .into_iter()
                .flat_map(|it| [flag.into(), it.to_string().into()]),
        );
    }
    arguments.extend(settings.flags.iter().map(Into::into));
    arguments
}

/// The arguments for a server in a macOS guest. Only at this level does its log say what the GPU can do.
pub fn for_lume(launch: &Launch<'_>, device: &str) -> Vec<OsString> {
    let threads = launch.threads();
    let placement = format!("--threads {threads} --device {device} --log-verbosity 4");
    for_guest(launch, &placement)
}

/// The arguments for a server that computes on the device.
pub fn for_device(launch: &Launch<'_>, placement: &Placement) -> Vec<OsString> {
    let placement = format!(
        "--host {SERVER_SOCKET} {} --fit off --lazy-mode off --threads 1",
        placement.arguments()
    );
    for_guest(launch, &placement)
}

fn for_guest(launch: &Launch<'_>, placement: &str) -> Vec<OsString> {
    common(
        launch,
        &format!("{placement} --ctx-checkpoints {CHECKPOINTS}"),
    )
}

fn common(launch: &Launch<'_>, placement: &str) -> Vec<OsString> {
    let Capacity { ctx, parallel } = launch.options.capacity;
    let total = u64::from(ctx) * u64::from(parallel);
    let fixed = format!(
        "--ctx-size {total} --parallel {parallel} --no-ui --offline --log-colors off \
         {placement} {}",
        task_arguments(launch)
    );
    let mut arguments: Vec<OsString> = fixed.split_whitespace().map(Into::into).collect();
    arguments.extend(launch.settings.flags.iter().map(Into::into));
    // These come last, and so hold. The server's own prompt cache would serve one key's prompt to another.
    let caches = [
        "--cache-ram",
        "0",
        "--no-cache-idle-slots",
        "--slot-save-path",
        SLOT_FOLDER,
    ];
    arguments.extend(caches.map(Into::into));
    arguments.extend(model_arguments(launch));
    // A comma would make two names of one.
    arguments.extend(["--alias".into(), launch.model.name.replace(',', "_").into()]);
    arguments
}

fn model_arguments(launch: &Launch<'_>) -> Vec<OsString> {
    let mut arguments = vec!["--model".into()];
    arguments.extend(shard_names(launch).next());
    if projector(launch).is_some() {
        arguments.extend(["--mmproj", PROJECTOR].map(Into::into));
    }
    arguments
}

/// Whether the user has asked for the server's own prompt cache, which a VM never has.
pub fn asks_for_own_cache(flags: &[String]) -> bool {
    flags
        .iter()
        .any(|flag| matches!(flag_name(flag).as_str(), "-cram" | "--cache-ram"))
}

/// Whether the model's file or a flag gives a chat template.
pub fn has_chat_template(header: &Header, flags: &[String]) -> bool {
    let is_given = |flag: &String| {
        matches!(
            flag_name(flag).as_str(),
            "--chat-template" | "--chat-template-file"
        )
    };
    header.metadata.contains_key("tokenizer.chat_template") || flags.iter().any(is_given)
}

fn task_arguments(launch: &Launch<'_>) -> String {
    let mode = match launch.model.task {
        Task::Generation => return String::new(),
        Task::Reranking => "--reranking",
        Task::Embedding if launch.header.declares_pooling() => "--embedding",
        // Without pooling there is a vector for each token, which OpenAI's API cannot return.
        Task::Embedding => "--embedding --pooling mean",
    };
    let batch = launch.header.batch(launch.options.capacity.ctx);
    format!("{mode} --batch-size {batch} --ubatch-size {batch}")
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
