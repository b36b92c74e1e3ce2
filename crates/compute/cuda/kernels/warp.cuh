// A thread's place, sums over a warp, and waiting.
//
// As in the tensor cores' fragments, a warp is eight quads: lane `4g + t` is lane `t` of quad `g`.
#pragma once

#include <ptx.cuh>

constexpr float LOG2_E = 1.44269504F;

// The tries after which a wait traps, which ends the kernel and its process. They take seconds.
constexpr u32 MAX_TRIES = 1U << 24;

DEVICE u32 lane_index() { return opaque(threadIdx.x) % 32; }
// A value that all lanes have, in a form by which the compiler knows that.
DEVICE u32 uniform(u32 x) { return shuffle(x, 0); }
DEVICE u32 warp_index() { return uniform(threadIdx.x / 32); }

DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }
DEVICE u32 greatest(u32 a, u32 b) { return a > b ? a : b; }
DEVICE constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE float minus_infinity() { return float_of(0xff800000); }

DEVICE float shuffle(float x, u32 lane) { return float_of(shuffle(bits_of(x), lane)); }
DEVICE const u8* shuffle(const u8* at, u32 lane) {
    return (const u8*)(u64(shuffle(u32(u64(at) >> 32), lane)) << 32 | shuffle(u32(u64(at)), lane));
}
DEVICE float shuffle_xor(float x, u32 mask) { return float_of(shuffle_xor(bits_of(x), mask)); }

// The sum over each `LANES` neighbouring lanes, in all of them.
template <u32 LANES>
DEVICE float sum_over(float x) {
    UNROLL for (u32 mask = 1; mask < LANES; mask *= 2) x += shuffle_xor(x, mask);
    return x;
}

template <u32 NAP_NANOSECONDS, class F>
DEVICE void wait_until(F is_done) {
    NO_UNROLL for (u32 tries = 0; !is_done(); tries++) {
        if (tries == MAX_TRIES) trap();
        nap<NAP_NANOSECONDS>();
    }
}

DEVICE void barrier_wait(Barrier* barrier, u32 parity) {
    wait_until<HOPPER ? 0 : 20>([&] { return barrier_has_passed(barrier, parity); });
}

// One arrival for the whole warp.
DEVICE void warp_arrive(Barrier* barrier) {
    sync_warp();
    if (lane_index() == 0) barrier_arrive(barrier);
}

// Starts copies to shared memory, and arrives at a barrier that passes when they are there. `list` calls its
// argument with each copy's target, source and bytes, which are multiples of 16 and the same in all lanes.
template <class F>
DEVICE void copy_all(Barrier* barrier, [[maybe_unused]] Reads reads, F list) {
#if HOPPER
    if (!is_elected()) return;
    u32 total = 0;
    list([&](u8* to, const u8* from, u32 bytes) {
        copy_bulk(to, from, bytes, barrier, reads);
        total += bytes;
    });
    barrier_expect_bytes(barrier, total);
    barrier_arrive(barrier);
#else
    list([&](u8* to, const u8* from, u32 bytes) {
        const u32 mine = 16 * lane_index();
        NO_UNROLL for (u32 start = mine; start < bytes; start += 5 * 512) {
            UNROLL for (u32 at = 0; at < 5 * 512; at += 512) {
                if (at < bytes - start) copy_16(to + start + at, from + start + at, true);
            }
        }
    });
    barrier_expect_copies(barrier);
    warp_arrive(barrier);
#endif
}
