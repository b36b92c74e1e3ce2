//! The few calls that Apple's Objective-C runtime and GCC's have in common. The `objc2` crate does
//! not support GCC's, which is the one that the tests have.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

pub type Id = *mut c_void;
pub type Selector = *const c_void;
pub type Bool = u8;
pub const YES: Bool = 1;

type Implementation = *const c_void;

// Elsewhere the process that loads us brings the runtime, so that a build needs none.
#[cfg_attr(target_os = "macos", link(name = "objc"))]
unsafe extern "C" {
    fn objc_lookUpClass(name: *const c_char) -> Option<NonNull<c_void>>;
    fn sel_registerName(name: *const c_char) -> Selector;
    fn class_getInstanceMethod(class: Class, selector: Selector) -> Option<NonNull<c_void>>;
    fn method_getImplementation(method: NonNull<c_void>) -> Implementation;
    fn method_setImplementation(method: NonNull<c_void>, new: Implementation) -> Implementation;
    #[cfg(target_os = "macos")]
    fn object_getClass(object: Id) -> Class;
    #[cfg(target_os = "macos")]
    fn dlopen(path: *const c_char, mode: std::ffi::c_int) -> *mut c_void;
}

/// Registers a framework's classes. If that fails, they are not found.
#[cfg(target_os = "macos")]
pub fn load(framework: &CStr) {
    const RTLD_LAZY: std::ffi::c_int = 1;
    // SAFETY: the path is a C string, and the library stays loaded.
    unsafe { dlopen(framework.as_ptr(), RTLD_LAZY) };
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Class(NonNull<c_void>);

impl Class {
    pub fn named(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string.
        unsafe { objc_lookUpClass(name.as_ptr()) }.map(Self)
    }

    /// # Safety
    /// `object` is a live object.
    pub unsafe fn of(object: Id) -> Self {
        #[cfg(target_os = "macos")]
        // SAFETY: the caller's promise.
        return unsafe { object_getClass(object) };
        #[cfg(not(target_os = "macos"))]
        // SAFETY: in GCC's runtime an object starts with its class, and that call is only inline.
        return unsafe { object.cast::<Self>().read() };
    }
}

/// A method that we replace, once. `F` is the type of a pointer to its function.
pub struct Hook<F> {
    name: &'static CStr,
    original: OnceLock<F>,
}

/// A hook's method in one class.
pub struct Method<F: 'static> {
    hook: &'static Hook<F>,
    raw: NonNull<c_void>,
}

impl<F: Copy> Hook<F> {
    pub const fn new(name: &'static CStr) -> Self {
        assert!(size_of::<F>() == size_of::<Implementation>());
        Self {
            name,
            original: OnceLock::new(),
        }
    }

    pub fn find(&'static self, class: Class) -> Option<Method<F>> {
        // SAFETY: the name is a C string, and a class lasts as long as the process.
        let raw = unsafe { class_getInstanceMethod(class, sel_registerName(self.name.as_ptr())) }?;
        Some(Method { hook: self, raw })
    }

    pub fn original(&self) -> F {
        *self.original.wait()
    }
}

impl<F: Copy> Method<F> {
    /// # Safety
    /// `F` is the method's true type.
    pub unsafe fn replace(self, new: F) {
        // SAFETY: the runtime gave us the method, and `F` is a function pointer of its type.
        unsafe {
            let old = method_getImplementation(self.raw);
            // Save the original first, since another thread may call the replacement at once.
            (self.hook.original).get_or_init(|| std::mem::transmute_copy(&old));
            method_setImplementation(self.raw, std::mem::transmute_copy(&new));
        }
    }
}
