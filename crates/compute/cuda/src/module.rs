//! The loaded kernels, and how each is launched.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use crate::driver::{Error, Handle, LaunchAttribute, LaunchConfig};
use crate::{Context, Image};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    Prepare,
    Shift,
    Decode8,
    Decode16,
    StageInput,
    Normalize,
    StoreHeads,
    Attend64,
    Attend128,
    Multiply32,
    Multiply64,
    /// Only on Hopper.
    Multiply128,
}

#[derive(Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 2],
    pub shared_bytes: u32,
    pub arguments: Vec<u8>,
}

#[derive(Debug)]
pub struct Module {
    /// In the order of [`Kernel`].
    functions: Vec<Handle>,
    pub image: Image,
}

/// Each kernel's name and warps, in the order of [`Kernel`].
const KERNELS: [(&CStr, u32); 12] = [
    (c"prepare", 16),
    (c"shift", 2),
    (c"decode_8", 20),
    (c"decode_16", 20),
    (c"stage_input", 8),
    (c"normalize", 8),
    (c"store_heads", 8),
    (c"attend_64", 4),
    (c"attend_128", 4),
    (c"multiply_32", 4),
    (c"multiply_64", 8),
    (c"multiply_128", 8),
];

impl Module {
    pub fn load(context: &Context, image: Image) -> Result<Self, Error> {
        const MAX_DYNAMIC_SHARED_BYTES: i32 = 8;
        let (driver, mut module) = (&context.driver, null_mut());
        // The driver wants an aligned image, which an embedded one need not be.
        let bytes = image.bytes.to_vec();
        // SAFETY: the image is whole, and NVRTC has ended PTX with a zero.
        unsafe { driver.load_module(&raw mut module, bytes.as_ptr()) }?;
        let find = |&(name, _): &(&CStr, _)| {
            let mut function = null_mut();
            // SAFETY: the module is alive, and so is the function then.
            unsafe {
                driver.function(&raw mut function, module, name.as_ptr())?;
                driver.set_attribute(function, MAX_DYNAMIC_SHARED_BYTES, context.shared_bytes)?;
            }
            Ok(function)
        };
        let kernels = &KERNELS[..KERNELS.len() - usize::from(!image.is_hopper)];
        Ok(Self {
            functions: kernels.iter().map(find).collect::<Result<_, Error>>()?,
            image,
        })
    }

    /// # Safety
    /// The launch's arguments must be of its kernel's type, and keep the promises of [`crate::arguments`].
    pub unsafe fn launch(&self, context: &Context, launch: &Launch) -> Result<(), Error> {
        const COOPERATIVE: u64 = 2;
        const MAY_START_EARLY: u64 = 6;
        let attribute = match launch.kernel {
            Kernel::Prepare | Kernel::Shift => None,
            Kernel::Decode8 | Kernel::Decode16 => Some(COOPERATIVE),
            _ => self.image.is_hopper.then_some(MAY_START_EARLY),
        };
        let attributes = attribute.map(|id| LaunchAttribute { id, value: [1; 16] });
        let number = launch.kernel as usize;
        let config = LaunchConfig {
            grid: [launch.grid[0], launch.grid[1], 1],
            block: [32 * KERNELS[number].1, 1, 1],
            shared_bytes: launch.shared_bytes,
            stream: context.stream,
            attributes: attributes.as_slice().as_ptr(),
            attribute_count: attributes.is_some().into(),
        };
        let (function, arguments) = (self.functions[number], [launch.arguments.as_ptr()]);
        // SAFETY: as the caller promises. The driver copies the arguments.
        unsafe { (context.driver).launch(&raw const config, function, arguments.as_ptr(), null()) }
    }
}
