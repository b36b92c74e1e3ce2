//! The flags that a user passes to llama-server, after `--`.

use crate::Error;

/// Flags that we set, each group with what to do instead.
const OURS: &[(&str, &str)] = &[
    ("-c --ctx-size", "use --ctx, before the `--`"),
    ("-np --parallel", "use --parallel, before the `--`"),
    (
        "-t --threads -tb --threads-batch",
        "use --threads, before the `--`",
    ),
    (
        "-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file -dr --docker-repo --shard --ple -a --alias \
         --embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec \
         --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default --gpt-oss-120b-default \
         --vision-gemma-4b-default --vision-gemma-12b-default",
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
    (
        "--lora --lora-scaled",
        "use --lora FILE with `vm create` or `vm set`, before the `--`",
    ),
    (
        "--chat-template-file",
        "use --template FILE with `vm create` or `vm set`, before the `--`",
    ),
    (
        "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
        "use --draft MODEL with `vm create` or `vm set`, before the `--`",
    ),
    (
        "--control-vector --control-vector-scaled --grammar-file -jf --json-schema-file -lcs --lookup-cache-static \
         -lcd --lookup-cache-dynamic --media-path --models-dir --models-preset --mcp-servers-config",
        "it can read no file but the VM's own",
    ),
    (
        "-h --help --usage --version -cl --cache-list --completion-bash --list-devices",
        "it would end without serving",
    ),
    ("--no-slots", "snapshots and the ledger read the slots"),
];

/// Flags that would move work or weights from the device into the guest.
const PLACEMENT: &str = "-dev --device -ngl --gpu-layers --n-gpu-layers -ot --override-tensor -cmoe --cpu-moe -ncmoe \
    --n-cpu-moe -ncffn --n-cpu-ffn -nkvo --no-kv-offload -fit --fit -lzm --lazy-mode --no-warmup --rpc \
    -ts --tensor-split -sm --split-mode -mg --main-gpu -lm --load-mode --check-tensors \
    --no-mmproj-offload -mmdev --mmproj-device -devd --device-draft --spec-draft-device -ngld --gpu-layers-draft \
    --n-gpu-layers-draft --spec-draft-ngl -otd --override-tensor-draft --spec-draft-override-tensor -cmoed \
    --cpu-moe-draft --spec-draft-cpu-moe -ncmoed --n-cpu-moe-draft --spec-draft-ncmoe --spec-draft-n-cpu-moe";

/// Flags that name a file, a program or a key. A host's own user may give them, but they do not travel.
const UNPORTABLE: &str = "--log-file --log-prompts-dir --path --slot-save-path --ui-config-file --webui-config-file \
    --video-ffmpeg-dir --tts-voice --tools --tools-runtime --mcp-servers-json -ag --agent -hft --hf-token";

/// The kinds of n-gram drafting whose tables outlast a request, and the kind that has no table: it
/// searches the request's own tokens.
const NGRAM_TABLES: [&str; 4] = ["ngram-mod", "ngram-cache", "ngram-map-k", "ngram-map-k4v"];
const NGRAM_SEARCH: &str = "ngram-simple";

pub fn check(flags: &[String], on_device: bool) -> Result<(), Error> {
    let reason = "the weights and all computing stay on the device";
    let placement = on_device.then_some((PLACEMENT, reason));
    for flag in flags {
        let name = name_of(flag);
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

/// The name of the first flag that an exported environment may not have.
pub fn first_unportable(flags: &[String]) -> Option<String> {
    let mut names = flags.iter().map(|flag| name_of(flag));
    names.find(|name| UNPORTABLE.split_whitespace().any(|it| it == name))
}

/// llama-server reads `--a_b` as `--a-b`.
pub fn name_of(flag: &str) -> String {
    flag.split('=').next().unwrap_or(flag).replace('_', "-")
}

pub fn has(flags: &[String], names: &[&str]) -> bool {
    flags.iter().any(|flag| names.contains(&&*name_of(flag)))
}

/// Whether the flags choose how a draft model is used.
pub fn names_draft_method(flags: &[String]) -> bool {
    let mut types = flags
        .windows(2)
        .filter(|pair| name_of(&pair[0]) == "--spec-type");
    types.any(|pair| pair[1].split(',').any(|it| it.starts_with("draft-")))
}

/// The flags without what would let one key learn of another's text: the server's own prompt cache, and
/// n-gram tables. Drafts from those show in an answer's time, and in its count of drafted tokens.
pub fn without_sharing(flags: &[String]) -> Vec<String> {
    let (mut rest, mut kept) = (flags.iter().peekable(), Vec::new());
    while let Some(flag) = rest.next() {
        match name_of(flag).as_str() {
            "-cram" | "--cache-ram" if rest.next_if(|size| *size != "0").is_some() => {}
            "--spec-default" => kept.extend(["--spec-type".into(), NGRAM_SEARCH.into()]),
            "--spec-type" => {
                let own = |kind| {
                    if NGRAM_TABLES.contains(&kind) {
                        NGRAM_SEARCH
                    } else {
                        kind
                    }
                };
                let types = rest
                    .next()
                    .map(|it| Vec::from_iter(it.split(',').map(own)).join(","));
                kept.extend([flag.clone()].into_iter().chain(types));
            }
            _ => kept.push(flag.clone()),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(flags: &str, on_device: bool) -> Result<(), String> {
        super::check(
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

    #[test]
    fn nothing_that_keys_would_share_is_passed_on() {
        let passed = |flags: &str| {
            without_sharing(&Vec::from_iter(flags.split(' ').map(String::from))).join(" ")
        };
        assert_eq!(
            passed("--cache_ram 512 --temp 0 -cram 0"),
            "--temp 0 -cram 0"
        );
        assert_eq!(passed("--spec-default"), "--spec-type ngram-simple");
        assert_eq!(
            passed("--spec_type ngram-mod,draft-simple --spec-type ngram-cache"),
            "--spec_type ngram-simple,draft-simple --spec-type ngram-simple"
        );
    }
}
