// A whole step of up to 16 tokens in one kernel, with a block on each SM. The launch is cooperative, so all
// blocks run at once.
//
// A product's strips of 16 rows are dealt out to the blocks. Within a block the warps have roles: one loads
// stages of weights or KV cache into a ring in shared memory, 16 compute on them, two finish, and one prefetches.
// A block waits for nothing but the vectors that it reads, which come from earlier phases.
#pragma once

#include "finish.cuh"
#include "load.cuh"
#include "math.cuh"

template <u32 OCTETS>
DEVICE void decode(const Decode& step) {
    auto& control = Control<OCTETS>::get();
    const u32 thread = threadIdx.x;
    if (thread < SLOTS) barrier_init(&control.full[thread], 1), barrier_init(&control.empty[thread], MATH_WARPS);
    if (thread < 2) barrier_init(&control.sums_full[thread], MATH_WARPS), barrier_init(&control.sums_empty[thread], 1);
    if (thread < least(step.batch.count, MAX_DECODE_TOKENS)) {
        control.tokens[thread] = step.batch.tokens[thread];
        control.ranges[thread] = count_ranges(control.tokens[thread].keys);
    }
    if (thread == 0) control.weight_kib = 0;
    fence_for_bulk_copies();
    sync_block();

    const u32 warp = warp_index();
    if (warp < MATH_WARPS) MathWarp<OCTETS>{step, warp}.run();
    else if (warp == LOAD_WARP) LoadWarp<OCTETS>{step}.run();
    else if (warp < PREFETCH_WARP) FinishWarp<OCTETS>{step, warp - FIRST_FINISH_WARP}.run();
#if HOPPER
    else prefetch_weights<OCTETS>(step);
#endif
}

KERNEL(decode_8, DECODE_THREADS, 1, Decode) { decode<1>(arguments); }
KERNEL(decode_16, DECODE_THREADS, 1, Decode) { decode<2>(arguments); }
