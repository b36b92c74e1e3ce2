//! The stream. A copy stays queued until a graph comes, or the caller synchronises.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null;

use ggml_sys::backend::*;
use ggml_sys::{Graph, Tensor};

use crate::{cpu, leak, memory, name};

struct Stream {
    cpu: *mut Backend,
    /// Each queued copy's source, destination and size.
    copies: Vec<(*const c_void, *mut c_void, usize)>,
}

pub unsafe extern "C" fn new(device: *mut Device, _: *const c_char) -> *mut Backend {
    // SAFETY: the CPU's device is alive, and that is the type of its named function.
    let cpu = unsafe {
        let (device, registry) = (cpu(), (*cpu()).reg);
        let backend = (*device).iface.init_backend.unwrap()(device, null());
        let named = (*registry).iface.get_proc_address.unwrap();
        let set_threads: extern "C" fn(*mut Backend, c_int) =
            std::mem::transmute(named(registry, c"ggml_backend_set_n_threads".as_ptr()));
        set_threads(backend, 1);
        backend
    };
    leak(Backend {
        guid: b"nearmetal's mock",
        iface: BackendFns {
            get_name: Some(name),
            free: Some(finish),
            set_tensor_async: Some(write),
            get_tensor_async: Some(read),
            cpy_tensor_async: Some(copy),
            synchronize: Some(finish),
            graph_compute: Some(compute),
            graph_optimize: Some(optimize),
            ..BackendFns::default()
        },
        device,
        context: leak(Stream {
            cpu,
            copies: Vec::new(),
        })
        .cast(),
    })
}

/// # Safety
/// `backend` must be ours.
unsafe fn stream<'a>(backend: *mut Backend) -> &'a mut Stream {
    // SAFETY: `new` stored the stream there, and ggml uses a back end from one thread.
    unsafe { &mut *(*backend).context.cast() }
}

unsafe extern "C" fn write(
    backend: *mut Backend,
    to: *mut Tensor,
    from: *const c_void,
    at: usize,
    size: usize,
) {
    // SAFETY: ggml's contract.
    unsafe {
        stream(backend)
            .copies
            .push((from, (*to).data.add(at), size))
    }
}

unsafe extern "C" fn read(
    backend: *mut Backend,
    from: *const Tensor,
    to: *mut c_void,
    at: usize,
    size: usize,
) {
    // SAFETY: ggml's contract.
    unsafe {
        stream(backend)
            .copies
            .push(((*from).data.add(at), to, size))
    }
}

unsafe extern "C" fn copy(
    source: *mut Backend,
    backend: *mut Backend,
    from: *const Tensor,
    to: *mut Tensor,
) -> bool {
    if source == backend {
        // SAFETY: ggml's contract.
        unsafe { read(backend, from, (*to).data, 0, memory::bytes(&*from)) };
    }
    source == backend
}

unsafe extern "C" fn finish(backend: *mut Backend) {
    // SAFETY: ggml's contract, by which both ends of a copy stay alive until now.
    unsafe {
        for (from, to, size) in stream(backend).copies.drain(..) {
            from.copy_to(to, size);
        }
    }
}

unsafe extern "C" fn compute(backend: *mut Backend, graph: *mut Graph) -> Status {
    // SAFETY: ggml's contract.
    unsafe {
        finish(backend);
        let cpu = stream(backend).cpu;
        (*cpu).iface.graph_compute.unwrap()(cpu, graph)
    }
}

/// Keeps the first node's result until the second has run, which changes nothing.
unsafe extern "C" fn optimize(_: *mut Backend, graph: *mut Graph, params: *mut OptimizeParams) {
    // SAFETY: ggml's contract.
    unsafe {
        if let (2.., Some(keep)) = ((*graph).n_nodes, (*params).add_alloc_dep) {
            keep((*params).user_data, *(*graph).nodes, *(*graph).nodes.add(1));
        }
    }
}
