//! Makes a macOS guest's GPU report the abilities that it has, to the process that loads this.
//!
//! Apple's paravirtual GPU says that it is of family Apple 5, so llama.cpp avoids its fast kernels.
//! This changes two answers and nothing else: the Apple families up to 9 are supported, and a
//! threadgroup has 64 KB. It must not claim Metal 3, since programs then ask for residency sets,
//! which that GPU cannot make.
//!
//! The device's class is private and comes with the driver. But each device calls one method of
//! their common base class as it is made, and that is where its class is learnt.

mod objc;

use std::ffi::CStr;
use std::io::Write;
use std::ops::RangeInclusive;
use std::sync::Once;

use objc::{Bool, Class, Hook, Id, Selector};

/// `MTLGPUFamilyApple1` to `MTLGPUFamilyApple9`.
const APPLE_FAMILIES: RangeInclusive<isize> = 1001..=1009;
const THREADGROUP_BYTES: usize = 64 << 10;

const BASE_CLASS: &CStr = c"_MTLDevice";

static SET_UP: Hook<unsafe extern "C-unwind" fn(Id, Selector)> = Hook::new(c"initGPUFamilySupport");
static FAMILY: Hook<unsafe extern "C-unwind" fn(Id, Selector, isize) -> Bool> =
    Hook::new(c"supportsFamily:");
static THREADGROUP: Hook<unsafe extern "C-unwind" fn(Id, Selector) -> usize> =
    Hook::new(c"maxThreadgroupMemoryLength");

#[used]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    // llama.cpp loads its Metal back end much later.
    #[cfg(target_os = "macos")]
    objc::load(c"/System/Library/Frameworks/Metal.framework/Metal");
    match Class::named(BASE_CLASS).and_then(|class| SET_UP.find(class)) {
        // SAFETY: the method takes no arguments and returns nothing.
        Some(method) => unsafe { method.replace(set_up) },
        None => log("this Metal makes its devices in an unknown way, so nothing is changed"),
    }
}

unsafe extern "C-unwind" fn set_up(device: Id, selector: Selector) {
    static FIRST_DEVICE: Once = Once::new();
    // SAFETY: the runtime passes a method its live receiver.
    FIRST_DEVICE.call_once(|| install_hooks(unsafe { Class::of(device) }));
    // SAFETY: the arguments are this call's own.
    unsafe { SET_UP.original()(device, selector) }
}

/// Replaces both methods or neither: the kernels of a newer family need the larger threadgroups.
fn install_hooks(class: Class) {
    let (Some(family), Some(threadgroup)) = (FAMILY.find(class), THREADGROUP.find(class)) else {
        return log("this device lacks a method that is needed, so nothing is changed");
    };
    // SAFETY: the hooks' types are those of the `MTLDevice` protocol.
    unsafe {
        family.replace(supports_family);
        threadgroup.replace(threadgroup_bytes);
    }
    log("the GPU reports Apple family 9 and 64 KB of threadgroup memory");
}

unsafe extern "C-unwind" fn supports_family(device: Id, selector: Selector, family: isize) -> Bool {
    if APPLE_FAMILIES.contains(&family) {
        return objc::YES;
    }
    // SAFETY: the arguments are this call's own.
    unsafe { FAMILY.original()(device, selector, family) }
}

unsafe extern "C-unwind" fn threadgroup_bytes(device: Id, selector: Selector) -> usize {
    // SAFETY: the arguments are this call's own.
    unsafe { THREADGROUP.original()(device, selector) }.max(THREADGROUP_BYTES)
}

fn log(text: &str) {
    // A closed stderr is no reason to end someone else's process.
    drop(writeln!(std::io::stderr(), "metal shim: {text}"));
}
