//! The launches that rotate a shifted cache.

use lower::{Mismatch, Shift};
use zerocopy::IntoBytes;

use crate::arguments::{self, Address, Rope, narrow};
use crate::limits;
use crate::module::{Kernel, Launch};

/// A shift of the KV cache, bound to the GPU's memory.
#[derive(Debug)]
pub struct CacheShift(pub(crate) Vec<Launch>);

impl CacheShift {
    /// `addresses` has each tensor of the layers' graph.
    pub fn new(layers: &[Shift], addresses: &[Address]) -> Result<Self, Mismatch> {
        let launch = |Shift { keys, rope, .. }: &Shift| {
            let [head_width, heads, cells, _] = keys.layout.ne;
            limits::check_heads(heads, head_width)?;
            let arguments = arguments::Shift {
                rope: Rope::new(rope, addresses),
                keys: addresses[keys.tensor],
                positions: addresses[rope.positions.tensor],
                heads,
                head_width: narrow(head_width),
                is_interleaved: rope.is_interleaved.into(),
            };
            Ok(Launch {
                kernel: Kernel::Shift,
                grid: [narrow(cells), 1],
                shared_bytes: 0,
                arguments: arguments.as_bytes().into(),
            })
        };
        layers
            .iter()
            .map(launch)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}
