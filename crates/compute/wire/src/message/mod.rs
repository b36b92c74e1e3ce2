//! The commands that a request holds, and their answers.
//!
//! A request is a list of commands: each a [`CommandHeader`], a fixed part and, for some, a tail.
//! The reply is their answers, back to back. Everything is in the CPU's own byte order, which guest
//! and host share. Nothing here is a pointer: memory is a handle and an offset.

mod codec;

use ggml_sys::{MAX_DIMS, MAX_OP_PARAMS, MAX_SRC};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::channel::CAPACITY;
pub use codec::{Command, Error, Fixed, Request};

pub const VERSION: u32 = 1;

/// How many graphs the device keeps for one guest.
pub const GRAPH_SLOTS: u32 = 16;
/// The most tensors in one graph, nodes and leaves together.
pub const MAX_TENSORS: usize = 32_768;
pub const MAX_DEVICES: usize = 8;
/// The most rows of one [`ReadLogits`].
pub const MAX_LOGIT_ROWS: usize = 64;

/// A row's highest logits, in falling order. Unused places hold [`Candidate::NONE`], as do all the
/// places of a row that has a NaN.
pub type Ranking = [Candidate; 64];

/// Commands start on this boundary.
pub const ALIGN: usize = 8;

macro_rules! plain_data {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        $item
    )*};
}

plain_data! {
    /// A buffer's id. The device assigns handles, and never reuses one.
    #[derive(Hash)]
    pub struct Handle(pub u64);

    /// An address in device memory.
    pub struct Address {
        pub buffer: Handle,
        pub offset: u64,
    }

    /// A tensor, identified by its index in a graph or query. It refers only to earlier tensors.
    pub struct Tensor {
        pub address: Address,
        pub ne: [u64; MAX_DIMS],
        pub nb: [u64; MAX_DIMS],
        pub params: [i32; MAX_OP_PARAMS],
        pub r#type: u32,
        pub op: u32,
        pub flags: u32,
        /// How many nodes read the tensor, including the guest's nodes that are not sent with it.
        pub uses: u32,
        pub src: [u16; MAX_SRC],
        pub view_src: u16,
        /// 1 for a node, which runs in the order of the list; 0 for a leaf.
        pub is_node: u16,
    }

    pub struct CommandHeader {
        pub kind: u32,
        /// Bytes that follow, not counting the padding up to [`ALIGN`].
        pub length: u32,
    }

    /// The first command. Answer: [`Welcome`].
    pub struct Hello {
        pub version: u64,
    }

    /// Answer: [`MemoryInfo`].
    pub struct QueryMemory {
        pub device: u64,
    }

    /// Asks for zeroed memory. Answer: a [`Handle`], which is [`Handle::NONE`] if there is no room.
    pub struct Allocate {
        pub device: u64,
        pub size: u64,
    }

    /// Makes a read-only buffer of a range of an attached file. Answer: a [`Handle`].
    pub struct MapFile {
        pub device: u64,
        pub file: u64,
        pub offset: u64,
        pub size: u64,
    }

    /// Frees a buffer, and drops every graph that uses it.
    pub struct Free {
        pub buffer: Handle,
    }

    /// Passes on ggml's hint of what a buffer is for. It grants nothing.
    pub struct SetUsage {
        pub buffer: Handle,
        pub usage: u64,
    }

    /// Tail: the bytes.
    pub struct Write {
        pub to: Address,
    }

    /// Copies a range of an attached file, for a device that cannot map it.
    pub struct Load {
        pub to: Address,
        pub file: u64,
        pub offset: u64,
        pub size: u64,
    }

    /// Answer: the bytes.
    pub struct Read {
        pub from: Address,
        pub size: u64,
    }

    /// Reads rows of `f32` logits, and has the device rank them. Tail: a [`Draw`] for each row.
    /// Answer: the bytes, and then a [`Ranking`] for each row.
    pub struct ReadLogits {
        pub from: Address,
        pub size: u64,
    }

    /// A hint of how the guest will choose a token from a row of logits. It changes no result.
    pub struct Draw {
        /// 0 for no limit.
        pub top_k: u32,
        /// These three are the bits of an `f32`.
        pub top_p: u32,
        pub min_p: u32,
        pub temperature: u32,
        /// The sampler's next random number, as a fraction of 2^32.
        pub random: u32,
    }

    pub struct Candidate {
        pub token: u32,
        /// The bits of an `f32`.
        pub logit: u32,
    }

    pub struct Fill {
        pub to: Address,
        pub size: u64,
        /// Only the low byte is written.
        pub value: u64,
    }

    pub struct CopyBytes {
        pub from: Address,
        pub to: Address,
        pub size: u64,
    }

    /// Puts a graph in a slot, replacing the slot's graph. Tail: the graph's [`Tensor`]s.
    pub struct Define {
        pub device: u64,
        pub slot: u64,
    }

    pub struct Run {
        pub slot: u64,
    }

    /// Tail: [`Tensor`]s without addresses, of which the last is the node in question.
    /// Answer: a `u64`, 1 or 0.
    pub struct SupportsOp {
        pub device: u64,
    }

    /// Tail: as for [`SupportsOp`]. Answer: a `u64`, the bytes to set aside for the last tensor.
    pub struct AllocSize {
        pub device: u64,
    }

    /// Tail: a graph's [`Tensor`]s, of which only weights have addresses. Answer: [`Optimized`], a
    /// `u16` for each node (the tensors' numbers, in their new order), then each [`Dependency`].
    pub struct Optimize {
        pub device: u64,
    }

    /// A hint for all later tokens, with the fields of a [`Draw`]. Only the drivers in older
    /// snapshots send it, and they read logits with [`Read`].
    pub struct Sampler {
        pub seed: u32,
        pub top_k: u32,
        pub top_p: u32,
        pub min_p: u32,
        pub temperature: u32,
    }

    /// Opens the prompt file that the host has offered last, in place of any earlier one. It holds one
    /// slot's state, and the guest chooses its layout.
    /// Answer: a `u64`, the bytes that may be read or written, which is 0 if there is no such offer.
    pub struct OpenPrompt {
        /// Not 0 to write the file, and 0 to read it.
        pub writes: u64,
    }

    /// Writes to the prompt file. Tail: the bytes.
    pub struct WritePrompt {
        pub offset: u64,
    }

    /// Reads the prompt file. Answer: the bytes.
    pub struct ReadPrompt {
        pub offset: u64,
        pub size: u64,
    }

    /// Copies from a buffer to the prompt file.
    pub struct StorePrompt {
        pub from: Address,
        pub offset: u64,
        pub size: u64,
    }

    /// Copies from the prompt file to a buffer.
    pub struct LoadPrompt {
        pub to: Address,
        pub offset: u64,
        pub size: u64,
    }

    /// Answer: a `u64`, 1 if every write to the prompt file has succeeded, and otherwise 0.
    pub struct CheckPrompt {}

    pub struct Welcome {
        pub count: u64,
        pub devices: [DeviceInfo; MAX_DEVICES],
    }

    pub struct DeviceInfo {
        /// UTF-8, padded with at least one zero.
        pub description: [u8; 64],
        /// For a GPU: its back end's name and then its features, each ended by a zero.
        pub feature_names: [u8; 128],
        pub alignment: u64,
        pub max_buffer_size: u64,
        /// Not 0 if [`AllocSize`] may answer more than a tensor's own size.
        pub pads_tensors: u32,
        /// Not 0 if [`Optimize`] may change anything.
        pub optimizes: u32,
        /// Not 0 if the device takes [`MapFile`]. Otherwise weights reach it by [`Load`].
        pub maps_files: u64,
    }

    pub struct MemoryInfo {
        pub free: u64,
        pub total: u64,
    }

    pub struct Optimized {
        pub dependencies: u64,
    }

    /// `tensor` must stay allocated until the node `until` has run.
    pub struct Dependency {
        pub tensor: u16,
        pub until: u16,
    }
}

impl Handle {
    /// No buffer. Only a tensor without elements may be there.
    pub const NONE: Self = Self(0);
}

impl Address {
    pub const NONE: Self = Self {
        buffer: Handle::NONE,
        offset: 0,
    };

    #[must_use]
    pub fn plus(self, bytes: usize) -> Self {
        Self {
            offset: self.offset + bytes as u64,
            ..self
        }
    }
}

impl ReadLogits {
    /// The size of the answer for that many rows. `None` unless the logits make so many whole rows,
    /// within the limits on rows and on a message.
    pub fn answer_len(&self, rows: usize) -> Option<usize> {
        let size = usize::try_from(self.size).ok()?;
        let is_whole = (1..=MAX_LOGIT_ROWS).contains(&rows)
            && size > 0
            && size.is_multiple_of(rows * size_of::<f32>());
        let length = size.checked_add(is_whole.then(|| rows * size_of::<Ranking>())?)?;
        (length <= CAPACITY).then_some(length)
    }
}

impl Draw {
    pub const GREEDY: Self = Self {
        top_k: 1,
        top_p: 1f32.to_bits(),
        min_p: 0,
        temperature: 0,
        random: 0,
    };
}

impl Candidate {
    pub const NONE: Self = Self {
        token: u32::MAX,
        logit: f32::NEG_INFINITY.to_bits(),
    };

    pub fn logit(self) -> f32 {
        f32::from_bits(self.logit)
    }
}

impl Tensor {
    /// In `src` and `view_src`: no tensor.
    pub const ABSENT: u16 = u16::MAX;
}
