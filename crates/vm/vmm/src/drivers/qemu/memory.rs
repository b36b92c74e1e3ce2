//! How a guest's memory is laid out.

use engine::Arch;
use home::host_memory;
use models::gguf::Header;
use models::{Model, Task};
use plan::Setup;

use crate::launch::Launch;
use crate::{Error, MEDIA_BYTES, text_budget};

const MIB: u64 = 1 << 20;

/// The size of the memory that the device can map. The mailbox is half of it, since the firmware and
/// the kernel take some of every NUMA node.
pub const SHARED: u64 = 32 * MIB;

/// The guest size that is allowed on any host.
const ALWAYS_ALLOWED: u64 = 416 * MIB;

/// Whether a guest of the `given` size, or else of one that the host allows, has room for `setup`.
pub fn has_room(header: &Header, setup: &Setup, given: Option<u64>, host: u64) -> bool {
    needed(header, setup, false) <= given.unwrap_or(most(host))
}

/// Whether a guest of the `given` size, or else of one that the host allows, has this much private memory.
pub fn allows_memory(private: u64, given: Option<u64>) -> bool {
    private <= MemoryLayout::of(given.unwrap_or(most(host_memory()))).private
}

fn needed(header: &Header, setup: &Setup, has_media: bool) -> u64 {
    let allowance = plan::RequestLimits {
        text_bytes: text_budget(setup.ctx, setup.parallel),
        media_bytes: if has_media { MEDIA_BYTES } else { 0 },
    };
    plan::guest_bytes(header, setup, allowance)
}

/// The largest default guest. A header is untrusted, so it cannot ask for more than a part of the host.
fn most(host: u64) -> u64 {
    (host / 4).max(ALWAYS_ALLOWED)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLayout {
    pub private: u64,
}

impl MemoryLayout {
    pub fn for_launch(launch: &Launch<'_>) -> Result<Self, Error> {
        let draft = launch.target.environment.draft_model();
        let draft = draft.map(Model::header).transpose()?;
        let has_media = launch.model.projector.is_some();
        let by_default = || {
            let setup = launch.setup();
            // A slot keeps its last grammar. Real ones are small, so they do not decide `has_room`.
            let generates = launch.model.task == Task::Generation;
            let grammars = u64::from(if generates { setup.parallel } else { 0 })
                * wire::boot::MAX_GRAMMAR_BYTES as u64;
            let draft = draft.map_or(0, |header| plan::guest_model_bytes(&header, &setup));
            (needed(launch.header, &setup, has_media) + grammars + draft).min(most(host_memory()))
        };
        Ok(Self::of(
            launch.settings.guest_memory.unwrap_or_else(by_default),
        ))
    }

    fn of(total: u64) -> Self {
        Self {
            private: total.saturating_sub(SHARED).next_multiple_of(8 * MIB),
        }
    }

    pub fn total(self) -> u64 {
        self.private + SHARED
    }

    /// The guest's physical address of the shared part, which comes last.
    pub fn shared_base(self, arch: Arch) -> u64 {
        let gap = match arch {
            // A q35 machine this large keeps 2 GiB low and the rest above 4 GiB.
            Arch::X86_64 if self.total() >= 0xb000_0000 => 2 << 30,
            Arch::X86_64 => 0,
            // The first GiB is for devices.
            Arch::Arm64 => 1 << 30,
        };
        self.private + gap
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shared_part_moves_above_the_hole_in_a_large_guest() {
        assert_eq!(
            MemoryLayout::of(320 * MIB).shared_base(Arch::X86_64),
            288 * MIB
        );
        assert_eq!(
            MemoryLayout::of(2808 * MIB).shared_base(Arch::X86_64),
            2776 * MIB
        );
        assert_eq!(
            MemoryLayout::of(2816 * MIB).shared_base(Arch::X86_64),
            (2784 + 2048) * MIB
        );
    }
}
