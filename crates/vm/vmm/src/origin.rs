//! What a cached prompt depends on. A VM restores only the prompts whose origin is its own.

use engine::CacheKey;
use home::pins;
use prompts::Origin;

use crate::Error;
use crate::flags::name_of;
use crate::launch::{BootInfo, Launch};
use crate::placement::Placement;
use crate::snapshot::stamp;

/// llama-server's flags that only choose or format tokens, each of which takes one value. Any other flag
/// may change how a prompt is computed.
const HARMLESS: &str = "--temp --temperature --top-k --top-p --min-p --typical --typical-p --top-nsigma --top-n-sigma \
    -s --seed --samplers --repeat-penalty --repeat-last-n --presence-penalty --frequency-penalty -l --logit-bias \
    -n --predict --n-predict --chat-template --chat-template-kwargs --reasoning-format --reasoning-budget";

pub fn of(launch: &Launch<'_>, placement: &Placement, info: &BootInfo) -> Result<Origin, Error> {
    let mut key = stamp(launch.model)?;
    // Such a model rotates its keys differently once the context is longer than it was trained for.
    let tensors = &launch.header.tensors;
    let has_long_rope = tensors
        .iter()
        .any(|it| it.name.contains("rope_factors_long"));
    let parts = [
        env!("CARGO_PKG_VERSION").into(),
        pins::engine(launch.home, launch.settings)?,
        info.kernels.to_string(),
        placement.arguments(),
        placement
            .gpu()
            .map_or(String::new(), |gpu| gpu.info.name.clone()),
        format!("{:?}", has_long_rope.then_some(info.capacity.ctx)),
        format!("{:?}", computing_flags(&launch.settings.flags)),
        format!("{:?}", launch.target.environment.computing_hashes()),
    ];
    key = parts.into_iter().fold(key, CacheKey::bytes);
    Ok(Origin {
        model: launch.model.path.clone(),
        slots: info.capacity.parallel,
        key: key.bytes(engine::cpu_flags()).name(),
    })
}

fn computing_flags(flags: &[String]) -> Vec<&String> {
    let (mut rest, mut kept) = (flags.iter(), Vec::new());
    while let Some(flag) = rest.next() {
        match HARMLESS
            .split_whitespace()
            .any(|name| name == name_of(flag))
        {
            true if !flag.contains('=') => drop(rest.next()),
            true => {}
            false => kept.push(flag),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sampling_flags_are_left_out() {
        let flags = "--temp 0.2 -ctk q8_0 --top_k=4 --rope-scale 2".split(' ');
        let flags = Vec::from_iter(flags.map(String::from));
        assert_eq!(
            computing_flags(&flags),
            ["-ctk", "q8_0", "--rope-scale", "2"]
        );
    }
}
