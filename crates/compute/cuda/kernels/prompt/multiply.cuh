// A product for many tokens. The grid is tiles of tokens by tiles of rows.
//
// Each warp has a strip of 16 rows. It copies their units to shared memory as they are, and unpacks them into
// registers. The input, which all warps share, goes through a ring of stages that they refill in turn.
#pragma once

#include "input.cuh"

template <u32 WARPS_, u32 TOKENS_, u32 STAGES_>
struct Tile {
    static constexpr u32 WARPS = WARPS_, TOKENS = TOKENS_, STAGES = STAGES_, THREADS = 32 * WARPS;
    static constexpr u32 ROW_BYTES = HOPPER ? 688 : 544;  // for the units of one row
    using Sums = float[TOKENS / 8][4];

    u8 inputs[STAGES][TOKENS * 128];
    float scales[STAGES][TOKENS];
    u8 weights[WARPS][16 * ROW_BYTES];
    Barrier full[STAGES], empty[STAGES];
};

template <class T>
struct InputRing {
    // The stages that are on their way. The other slots let a warp run ahead of the slowest.
    static constexpr u32 AHEAD = (T::STAGES + 1) / 2;
    T& tile;
    const PromptProduct& job;
    u32 warp, stages;

    static DEVICE u32 slot(u32 stage) { return stage % T::STAGES; }
    static DEVICE u32 parity(u32 stage) { return stage / T::STAGES % 2; }

    DEVICE void start() const {
        await_previous_kernel();
        NO_UNROLL for (u32 stage = 0; stage < AHEAD; stage++) fill(stage);
    }

    DEVICE void fill(u32 stage) const {
        if (stage % T::WARPS != warp || stage >= stages) return;
        const u32 first = blockIdx.x * T::TOKENS, at = slot(stage);
        barrier_wait(&tile.empty[at], parity(stage) ^ 1);
        copy_all(&tile.full[at], Reads::OFTEN, [&](auto copy) {
            copy(tile.inputs[at], job.halves + (stage * job.pitch + first) * 128, T::TOKENS * 128);
            // A block's scales come with its last stage.
            const float* scales = job.scales + stage / 4 * job.pitch + first;
            if (stage % 4 == 3) copy((u8*)tile.scales[at], (const u8*)scales, T::TOKENS * 4);
        });
        sync_warp();
    }

    DEVICE const u8* acquire(u32 stage) const {
        barrier_wait(&tile.full[slot(stage)], parity(stage));
        return tile.inputs[slot(stage)];
    }

    DEVICE void release(u32 stage) const { warp_arrive(&tile.empty[slot(stage)]); }
};

// A strip's units, on their way through a ring of the warp's own. Quad `g` copies and unpacks rows `g` and `g + 8`.
template <class T, class Format>
struct StripWeights {
    // The 16-byte pieces that hold a unit, wherever it starts. An odd pitch spreads the rows over the banks.
    static constexpr u32 MOST_SKEW = Format::BYTES % 16 ? 16 - (Format::BYTES & -Format::BYTES) : 0;
    static constexpr u32 PIECES = divide_up(Format::BYTES + MOST_SKEW, 16), PITCH = 16 * (PIECES | HOPPER);
    static constexpr u32 BUFFERS = T::ROW_BYTES / PITCH < 8 ? T::ROW_BYTES / PITCH : 8;
    static_assert(BUFFERS >= 2);

    u8* ring;
    const u8* sources[2];
    u32 units;

    DEVICE StripWeights(u8* memory, const Product& product, u32 strip)
        : ring(memory + lane_index() / 4 * PITCH), units(product.columns / Format::COLUMNS) {
        UNROLL for (u32 half = 0; half < 2; half++) sources[half] =
            HalfStrip(product, strip, half).data(lane_index() / 4);
        for (u32 unit = 0; unit < BUFFERS - 1; unit++) copy(unit);
    }

    DEVICE u8* buffer(u32 unit, u32 half) const { return ring + (unit % BUFFERS * 16 + 8 * half) * PITCH; }
    DEVICE u32 skew(u32 unit, u32 half) const {
        return MOST_SKEW > 0 ? (u32(u64(sources[half])) + unit * Format::BYTES) % 16 : 0;
    }

    // A unit past the end becomes zeros, which fill up the last block.
    DEVICE void copy(u32 unit) const {
        const u32 mine = lane_index() % 4 * 16;
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u8* from =
                sources[half] + (unit < units ? unit * Format::BYTES : 0) - skew(unit < units ? unit : 0, half);
            UNROLL for (u32 at = 0; at < 16 * PIECES; at += 64) {
                if (at + mine >= 16 * PIECES) continue;
                copy_16(buffer(unit, half) + at + mine, from + at + mine, unit < units);
            }
        }
        commit_copies();
    }

    DEVICE void await() const {
        await_copies<BUFFERS - 2>();
        sync_warp();
    }

    DEVICE Format row(u32 unit, u32 half) const { return {buffer(unit, half) + skew(unit, half), lane_index() % 4}; }
};

// Multiplies by one stage of the input. On Hopper it only starts to, and waits for the stage before.
template <class T>
DEVICE void multiply_stage(typename T::Sums& sums, Halves (&weights)[4][4], const u8* input, bool is_first) {
#if HOPPER
    UNROLL for (u32 i = 0; i < 16; i++) pin(weights[i / 4][i % 4]);
    wgmma_begin();
    UNROLL for (u32 step = 0; step < 4; step++) wgmma(sums, weights[step], input, step, !is_first || step > 0);
    wgmma_commit();
    await_wgmma<1>();
#else
    const u32 lane = lane_index(), row = lane % 8 + lane / 16 * 8;
    if (is_first) {
        UNROLL for (u32 i = 0; i < T::TOKENS / 2; i++) sums[i / 4][i % 4] = 0;
    }
    UNROLL for (u32 step = 0; step < 4; step++) {
        UNROLL for (u32 n = 0; n < T::TOKENS / 8; n += 2) {
            const uint4 b = load_matrices(input + (8 * n + row) * 128 + ((2 * step + lane / 8 % 2) ^ lane % 8) * 16);
            mma(sums[n], weights[step], b.x, b.y);
            mma(sums[n + 1], weights[step], b.z, b.w);
        }
    }
#endif
}

template <class T>
DEVICE void add_block(typename T::Sums& totals, typename T::Sums& sums, const float* scales) {
#if HOPPER
    await_wgmma<0>();
    UNROLL for (u32 i = 0; i < T::TOKENS / 2; i++) pin(sums[i / 4][i % 4]);
#endif
    UNROLL for (u32 n = 0; n < T::TOKENS / 8; n++) {
        const float2 two = ((const float2*)scales)[4 * n + lane_index() % 4];
        // The product is exact, so this rounds as the decode kernel's separate sum does.
        UNROLL for (u32 i = 0; i < 4; i++) totals[n][i] = fmaf(sums[n][i], i % 2 ? two.y : two.x, totals[n][i]);
    }
}

template <class T, class Format>
DEVICE void multiply_strip(const InputRing<T>& input, u32 strip, typename T::Sums& totals) {
    constexpr u32 UNITS = BLOCK_COLUMNS / Format::COLUMNS, UNIT_STAGES = Format::COLUMNS / STAGE_COLUMNS;
    const StripWeights<T, Format> weights(input.tile.weights[input.warp], input.job.product, strip);
    typename T::Sums sums = {};
    Halves unpacked[2][4][4];
    weights.await();
    input.start();
    Format rows[2] = {weights.row(0, 0), weights.row(0, 1)};
    // Unpacks the weights of a stage, while the tensor cores are busy with the stage before.
    const auto unpack = [&](u32 unit, u32 part, Halves(&steps)[4][4]) {
        unpack_group(rows, 2 * part, steps[0], steps[1]);
        unpack_group(rows, 2 * part + 1, steps[2], steps[3]);
        // Into the buffer of the unit before.
        if (part == (HOPPER ? UNIT_STAGES / 2 : 0)) weights.copy(unit + weights.BUFFERS - 1);
    };
    unpack(0, 0, unpacked[0]);
    NO_UNROLL for (u32 block = 0; 4 * block < input.stages; block++) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 stage = 4 * block + i, unit = block * UNITS + (i + 1) / UNIT_STAGES, part = (i + 1) % UNIT_STAGES;
            multiply_stage<T>(sums, unpacked[i % 2], input.acquire(stage), i == 0);
            if (i > 0) input.release(stage - 1);
            input.fill(stage + input.AHEAD);
            if (part == 0) {
                weights.await();
                rows[0] = weights.row(unit, 0), rows[1] = weights.row(unit, 1);
            }
            unpack(unit, part, unpacked[(i + 1) % 2]);
        }
        add_block<T>(totals, sums, input.tile.scales[input.slot(4 * block + 3)]);
        input.release(4 * block + 3);
    }
    commit_copies();
    await_copies<0>();
}

template <class T, bool IS_GATED>
DEVICE void store_strip(const PromptProduct& job, u32 strip, const typename T::Sums& totals) {
    constexpr u32 COUNT = T::TOKENS / 4;
    const Product& product = job.product;
    const StripOutput output(product, strip);
    const u32 first = blockIdx.x * T::TOKENS + lane_index() % 4 * 2;
    const auto token = [&](u32 i) { return first + i / 2 * 8 + i % 2; };
    float norms[COUNT], addends[COUNT][2] = {};
    UNROLL for (u32 i = 0; i < COUNT; i += 2) {
        const float2 two = *(const float2*)(job.norms + first + 4 * i);
        norms[i] = two.x, norms[i + 1] = two.y;
    }
    if (const float* addend = product.picks ? product.output : product.addend; !IS_GATED && addend) {
        const auto load = [](const float* at, bool is_wanted) { return load_relaxed(at, is_wanted); };
        UNROLL for (u32 i = 0; i < COUNT; i++)
            output.read(addends[i], addend, token(i), token(i) < product.tokens, load);
    }
    UNROLL for (u32 i = 0; i < COUNT; i++) {
        const float2 sums = {totals[i / 2][i % 2], totals[i / 2][2 + i % 2]};
        output.store(product.output, IS_GATED, token(i), token(i) < product.tokens, sums, norms[i], addends[i]);
    }
}

template <class T>
DEVICE void multiply_tile(const PromptProduct& job) {
    T& tile = *(T*)shared_memory();
    if (threadIdx.x < T::STAGES) {
        barrier_init(&tile.full[threadIdx.x], 1);
        barrier_init(&tile.empty[threadIdx.x], T::WARPS);
    }
    fence_for_bulk_copies();
    sync_block();
    const u32 warp = warp_index(), strip = blockIdx.y * T::WARPS + warp;
    const InputRing<T> input = {tile, job, warp, divide_up(job.product.columns, BLOCK_COLUMNS) * 4};
    typename T::Sums totals = {};
    with_format(uniform(HalfStrip(job.product, strip, 0).matrix->type),
                [&](auto tag) { multiply_strip<T, typename decltype(tag)::Format>(input, strip, totals); });
    allow_next_kernel();
    if (job.product.is_gated) store_strip<T, true>(job, strip, totals);
    else store_strip<T, false>(job, strip, totals);
}

// `src/schedule/tiles.rs` has the same sizes.
using SmallTile = Tile<4, 32, 8>;
using MediumTile = Tile<8, 64, HOPPER ? 8 : 3>;
KERNEL(multiply_32, SmallTile::THREADS, 3, PromptProduct) { multiply_tile<SmallTile>(arguments); }
KERNEL(multiply_64, MediumTile::THREADS, 1, PromptProduct) { multiply_tile<MediumTile>(arguments); }
#if HOPPER
using LargeTile = Tile<8, 128, 8>;
KERNEL(multiply_128, LargeTile::THREADS, 1, PromptProduct) { multiply_tile<LargeTile>(arguments); }
#endif
