//! The stream of work: graphs, and the reads that follow them.

use std::ffi::{c_char, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use ggml_sys::backend::{Backend, BackendFns, Device, OptimizeParams, STATUS_SUCCESS, Status};
use ggml_sys::{Graph, Tensor};
use wire::message::{Define, Dependency, Optimize, Optimized};
use zerocopy::{FromBytes, IntoBytes};

use crate::host_device::{self, HostDevice};
use crate::slots::Lookup;
use crate::{Driver, buffer, driver, encode, fatal, logits, threads};

static GUID: [u8; 16] = *b"nearmetal device";

pub unsafe extern "C" fn init(device: *mut Device, _: *const c_char) -> *mut Backend {
    // SAFETY: ggml's contract.
    let optimizes = unsafe { HostDevice::of(device) }.info.optimizes != 0;
    let iface = BackendFns {
        get_name: Some(name),
        free: Some(free),
        set_tensor_async: Some(buffer::set_tensor),
        get_tensor_async: Some(get_tensor_async),
        synchronize: Some(synchronize),
        graph_compute: Some(compute),
        graph_optimize: optimizes.then_some(optimize),
        ..BackendFns::default()
    };
    Box::into_raw(Box::new(Backend {
        guid: &raw const GUID,
        iface,
        device,
        context: null_mut(),
    }))
}

unsafe extern "C" fn name(backend: *mut Backend) -> *const c_char {
    // SAFETY: ggml's contract.
    unsafe { host_device::name((*backend).device) }
}

unsafe extern "C" fn free(backend: *mut Backend) {
    synchronize(backend);
    // SAFETY: `init` boxed the back end, and ggml frees it once.
    drop(unsafe { Box::from_raw(backend) });
}

unsafe extern "C" fn get_tensor_async(
    _: *mut Backend,
    tensor: *const Tensor,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: ggml's contract, by which `size` bytes at `data` are ours until it synchronises.
    unsafe {
        let (tensor, from) = (&*tensor, buffer::address(&*tensor).plus(offset));
        if tensor.span() != Some(size as u64) || !logits::read_later(tensor, from, data.cast()) {
            driver().link.read_later(from, data.cast(), size);
        }
    }
}

extern "C" fn synchronize(_: *mut Backend) {
    driver().link.wait();
}

/// Queues the graph without ringing, so that the reads of its outputs travel with it.
unsafe extern "C" fn compute(backend: *mut Backend, graph: *mut Graph) -> Status {
    threads::isolate_decoder();
    let Driver {
        link,
        encoder,
        slots,
        ..
    } = &mut *driver();
    // SAFETY: ggml's contract.
    let (device, graph) = unsafe { (HostDevice::of((*backend).device).number, &*graph) };
    let slot = match slots.lookup(graph.uid) {
        Lookup::Hit(slot) => slot,
        Lookup::Miss(slot) => {
            // SAFETY: ggml's contract.
            link.queue(
                &Define { device, slot },
                unsafe { encoder.graph(graph, true) }.as_bytes(),
            );
            slot
        }
    };
    link.run(slot);
    STATUS_SUCCESS
}

unsafe extern "C" fn optimize(
    backend: *mut Backend,
    graph: *mut Graph,
    params: *mut OptimizeParams,
) {
    let Driver { link, encoder, .. } = &mut *driver();
    // SAFETY: ggml's contract.
    let (answer, nodes, params) = unsafe {
        let device = HostDevice::of((*backend).device).number;
        let answer = link.ask_bytes(
            &Optimize { device },
            encoder.graph(&*graph, false).as_bytes(),
        );
        (answer, &mut *encode::nodes(&*graph), &*params)
    };
    let (order, dependencies) = decode_optimized(&answer, nodes.len())
        .unwrap_or_else(|| fatal("an optimised graph has the wrong size"));
    let addresses = encoder.addresses();
    let tensor = |number: u16| with_exposed_provenance_mut(addresses[usize::from(number)]);
    for (node, &number) in nodes.iter_mut().zip(order) {
        *node = tensor(number);
    }
    if let Some(add) = params.add_alloc_dep {
        for dependency in dependencies {
            // SAFETY: both are tensors of the graph that ggml passed.
            unsafe {
                add(
                    params.user_data,
                    tensor(dependency.tensor),
                    tensor(dependency.until),
                )
            };
        }
    }
}

fn decode_optimized(answer: &[u8], nodes: usize) -> Option<(&[u16], &[Dependency])> {
    let (head, rest) = Optimized::read_from_prefix(answer).ok()?;
    let (order, rest) = <[u16]>::ref_from_prefix_with_elems(rest, nodes).ok()?;
    Some((
        order,
        <[Dependency]>::ref_from_bytes_with_elems(rest, head.dependencies.try_into().ok()?).ok()?,
    ))
}
