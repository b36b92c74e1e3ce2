//! Parses a kernel image. Offsets are those of Linux's boot protocols.

use crate::{Arch, compression};

const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const VERSION_POINTER: usize = 0x20e;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR: usize = 512;
const ARM64_MAGIC: usize = 0x38;

/// The type and owner of the ELF note through which QEMU enters a kernel directly.
const PVH_NOTE: &[u8] = b"\x12\0\0\0Xen\0";

/// The kernel's `uname -r` and its fastest-booting form, or `None` if QEMU cannot boot it.
pub fn read(file: Vec<u8>, arch: Arch) -> Option<(String, Vec<u8>)> {
    let release = |text: &[u8]| {
        let word = text.split(|&byte| byte == b' ' || byte == 0).next()?;
        Some(String::from_utf8_lossy(word).into_owned())
    };
    let kernel = match arch {
        Arch::X86_64 if file.get(MAGIC..)?.starts_with(b"HdrS") => {
            let text = file.get(SECTOR + number::<2>(&file, VERSION_POINTER)?..)?;
            return Some((release(text)?, uncompressed(&file).unwrap_or(file)));
        }
        Arch::X86_64 => Some(file).filter(|file| boots_directly(file))?,
        Arch::Arm64 => (compression::decompress(&file).ok())
            .filter(|image| image.get(ARM64_MAGIC..ARM64_MAGIC + 4) == Some(b"ARMd"))?,
    };
    Some((release(bytes_after(&kernel, b"Linux version ")?)?, kernel))
}

/// The ELF file inside a bzImage, if QEMU can boot it. An emulated CPU takes a second to unpack it.
fn uncompressed(kernel: &[u8]) -> Option<Vec<u8>> {
    let start =
        (number::<1>(kernel, SETUP_SECTORS)? + 1) * SECTOR + number::<4>(kernel, PAYLOAD_OFFSET)?;
    let payload = kernel
        .get(start..)?
        .get(..number::<4>(kernel, PAYLOAD_LENGTH)?)?;
    compression::decompress(payload)
        .ok()
        .filter(|elf| boots_directly(elf))
}

fn boots_directly(kernel: &[u8]) -> bool {
    kernel.starts_with(b"\x7fELF") && bytes_after(kernel, PVH_NOTE).is_some()
}

fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(
        bytes
            .get(offset..offset + N)?
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | usize::from(byte)),
    )
}

pub fn bytes_after<'a>(bytes: &'a [u8], marker: &[u8]) -> Option<&'a [u8]> {
    bytes
        .windows(marker.len())
        .position(|window| window == marker)
        .map(|start| &bytes[start + marker.len()..])
}
