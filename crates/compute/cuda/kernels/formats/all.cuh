// The list of formats, by ggml's numbers. `src/limits.rs` has the same list.
#pragma once

#include "floats.cuh"
#include "k_quants.cuh"
#include "small_blocks.cuh"
#include "tables.cuh"

template <class F>
struct Tag {
    using Format = F;
};

// Calls `use` with the `Tag` of a type's format.
template <class F>
DEVICE void with_format(u32 type, F use) {
    // The two commonest come first, as the jump through a table is slow.
    if (type == 12) return use(Tag<Q4K>());
    if (type == 14) return use(Tag<Q6K>());
    switch (type) {
    case 0: return use(Tag<F32>());
    case 1: return use(Tag<F16>());
    case 2: return use(Tag<Linear<4, false>>());
    case 3: return use(Tag<Linear<4, true>>());
    case 6: return use(Tag<Linear<5, false>>());
    case 7: return use(Tag<Linear<5, true>>());
    case 8: return use(Tag<Q8>());
    case 10: return use(Tag<Q2K>());
    case 11: return use(Tag<Q3K>());
    case 13: return use(Tag<Q5K>());
    case 20: return use(Tag<IQ4NL>());
    case 23: return use(Tag<IQ4XS>());
    case 30: return use(Tag<BF16>());
    case 39: return use(Tag<MXFP4>());
    default: trap();
    }
}
