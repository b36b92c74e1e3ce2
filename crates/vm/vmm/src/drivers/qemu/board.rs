//! What differs between QEMU's machines for x86-64 and for arm64.

use engine::Arch;
use engine::tool::Tool;

#[derive(Debug)]
pub struct Board {
    pub qemu: Tool,
    /// The machine type. QEMU takes the plain name for the newest version that it has.
    pub(super) name: &'static str,
    pub(super) options: &'static str,
    pub(super) emulated_cpu: &'static str,
}

const PURPOSE: &str = "run a VM, unless you choose another --driver";

const PC: Board = Board {
    qemu: Tool {
        program: "qemu-system-x86_64",
        package: "qemu-system-x86",
        purpose: PURPOSE,
    },
    name: "q35",
    options: "sata=off,smbus=off,vmport=off",
    // An emulator runs `rep movsb` a byte at a time, so the guest must not think it fast.
    emulated_cpu: "max,-erms,-fsrm,-la57",
};

const VIRT: Board = Board {
    qemu: Tool {
        program: "qemu-system-aarch64",
        package: "qemu-system-arm",
        purpose: PURPOSE,
    },
    name: "virt",
    options: "gic-version=3",
    // Later CPUs sign their pointers, which is slow to emulate.
    emulated_cpu: "cortex-a72",
};

impl Board {
    pub fn of(arch: Arch) -> &'static Self {
        match arch {
            Arch::X86_64 => &PC,
            Arch::Arm64 => &VIRT,
        }
    }
}
