//! llama-server's command line.

use std::ffi::OsString;
use std::path::Path;

use models::gguf::ShardName;
use models::{Model, Task};
use plan::{CHECKPOINTS, Capacity};
use wire::boot::{SERVER_SOCKET, SLOT_FOLDER};

use crate::flags;
use crate::launch::Launch;
use crate::placement::Placement;

const MODEL: &str = "model";
const DRAFT: &str = "draft";
const PROJECTOR: &str = "projector.gguf";
const LORA: &str = "lora.gguf";

/// All the files that the server can read, [shards](Launch::shards) first, each under the name that it has
/// in the server's working directory. llama.cpp finds shards by their names, which a blob does not have.
pub fn files<'a>(launch: &Launch<'a>) -> impl Iterator<Item = (OsString, &'a Path)> {
    let environment = &launch.target.environment;
    let draft = environment.draft_model().into_iter();
    let names = shard_names(MODEL, launch.model).chain(draft.flat_map(|it| shard_names(DRAFT, it)));
    let projector = projector(launch).map(|path| (PROJECTOR.into(), path));
    let lora = environment.lora.as_ref().map(|it| (LORA.into(), &*it.path));
    names.zip(launch.shards()).chain(projector).chain(lora)
}

fn shard_names(prefix: &'static str, model: &Model) -> impl Iterator<Item = OsString> + use<> {
    ShardName::all(prefix, model.shards.len() as u64).map(|name| name.to_string().into())
}

fn projector<'a>(launch: &Launch<'a>) -> Option<&'a Path> {
    let declined = flags::has(&launch.settings.flags, &["--no-mmproj", "--no-mmproj-auto"]);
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
    let draft = launch.target.environment.draft.as_ref();
    // Above warnings there are two lines for each input, which double an emulated guest's time on short ones.
    let verbosity = match launch.model.task {
        Task::Generation => "",
        Task::Embedding | Task::Reranking => "--log-verbosity 2",
    };
    let placement = format!(
        "--host {SERVER_SOCKET} {} {} --fit off --lazy-mode off --threads 1 {verbosity}",
        placement.arguments(),
        draft.map_or(String::new(), |_| placement.draft_arguments())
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
    let given = flags::without_sharing(&launch.settings.flags);
    arguments.extend(given.into_iter().map(Into::into));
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

/// The arguments that name the model and its environment.
fn model_arguments(launch: &Launch<'_>) -> Vec<OsString> {
    let environment = &launch.target.environment;
    let mut arguments = vec!["--model".into()];
    arguments.extend(shard_names(MODEL, launch.model).next());
    if projector(launch).is_some() {
        arguments.extend(["--mmproj", PROJECTOR].map(Into::into));
    }
    // As text, since a guest's disk has zeros after the end of its file.
    if let Some(template) = launch.template {
        arguments.extend(["--chat-template", template].map(Into::into));
    }
    if environment.lora.is_some() {
        arguments.extend(["--lora", LORA].map(Into::into));
    }
    if let Some(draft) = environment.draft_model() {
        arguments.push("--model-draft".into());
        arguments.extend(shard_names(DRAFT, draft).next());
        if !flags::names_draft_method(&launch.settings.flags) {
            arguments.extend(["--spec-type", "draft-simple"].map(Into::into));
        }
    }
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
    let batch = launch.header.batch(launch.options.capacity.ctx);
    format!("{mode} --batch-size {batch} --ubatch-size {batch}")
}
