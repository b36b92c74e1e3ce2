//! ggml's threads, which our kernels borrow by running a graph of one custom op.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use ggml_sys::{CustomParams, FLAG_COMPUTE, Graph, N_TASKS_MAX, Op, Tensor};
use kernels::Threads;
use libloading::os::unix::Library;

use crate::backend::Backend;

type ThreadFn<'a> = &'a (dyn Fn(usize, usize) + Sync);

impl Threads for Backend {
    fn run(&self, mut work: ThreadFn<'_>) {
        unsafe extern "C" fn call(_: *mut Tensor, index: c_int, count: c_int, work: *mut c_void) {
            let [index, count] = [index, count].map(|n| n.try_into().expect("ggml counts from 0"));
            platform::pin_thread(index, count);
            // SAFETY: `work` is the `userdata` below, which outlives the graph's run.
            unsafe { (*work.cast::<ThreadFn<'_>>())(index, count) }
        }
        assert!(!self.is_gpu(), "only a CPU has threads");
        let mut node = Tensor {
            ne: [1; 4],
            op: Op::Custom as u32,
            flags: FLAG_COMPUTE,
            ..Tensor::ZERO
        };
        let params = CustomParams {
            fun: call,
            n_tasks: N_TASKS_MAX,
            userdata: (&raw mut work).cast(),
        };
        let mut nodes = [&raw mut node];
        // SAFETY: a tensor's parameters have room for `params`, and ggml's custom op only calls the
        // function. It touches no buffer.
        let outcome = unsafe {
            (&raw mut (*nodes[0]).op_params)
                .cast::<CustomParams>()
                .write_unaligned(params);
            self.compute(&mut Graph::of(&mut nodes))
        };
        // Unpins the leader, as a team of one: it has other work, and threads that it starts later
        // would inherit its affinity. The helpers stay pinned, so that each wakes on its own CPU.
        platform::pin_thread(0, 1);
        outcome.expect("the op needs no memory, and nothing interrupts it");
    }
}

/// Stops OpenMP's threads, which spin for milliseconds after a graph, on another device's cores.
pub fn release_threads() {
    type Pause = unsafe extern "C" fn(c_int) -> c_int;
    const SOFT: c_int = 1;
    static PAUSE: LazyLock<Option<Pause>> = LazyLock::new(|| {
        let find = |name| {
            // SAFETY: with `RTLD_NOLOAD` nothing is loaded or run, ggml keeps the library for good,
            // and that is the function's type.
            unsafe {
                let library =
                    Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
                Some(*library.get::<Pause>(b"omp_pause_resource_all").ok()?)
            }
        };
        ["libgomp.so.1", "libomp.so.5", "libomp.so"]
            .into_iter()
            .find_map(find)
    });
    if let Some(pause) = *PAUSE {
        // SAFETY: no graph is running, and OpenMP starts the threads again when one does.
        unsafe { pause(SOFT) };
    }
}
