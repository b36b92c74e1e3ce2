// The first kernel of a graph: the embeddings, and the tables that all layers use. A block has one token.
//
// It alone reads the guest's indices, which the host has just checked. Later kernels use its copies, which no
// output can overwrite.
#pragma once

#include "attention.cuh"

constexpr u32 PREPARE_THREADS = 512;

template <class Format>
DEVICE void embed(const Prepare& step, u32 token) {
    const u8* row = step.embeddings.data + u64(step.words[token]) * step.embeddings.row_bytes;
    const u32 units = step.width / Format::COLUMNS, t = threadIdx.x % 4;
    for (u32 first = warp_index() * 8; first < units; first += PREPARE_THREADS / 4) {
        const u32 unit = first + lane_index() / 4;
        Format format(row + least(unit, units - 1) * Format::BYTES, t);
        float* to = step.embedded + u64(token) * step.width + unit * Format::COLUMNS + 8 * t;
        UNROLL for (u32 group = 0; group < Format::COLUMNS / 32; group++) {
            const Eight weights = format.unpack(group);
            UNROLL for (u32 i = 0; i < 8; i++) {
                const Halves pair = weights.pairs[i / 4 * 2 + i % 2];
                publish(to + 32 * group + i, from_half(u16(i & 2 ? pair >> 16 : pair)), unit < units);
            }
        }
    }
}

DEVICE i32 find_row(const Prepare& step, u32 sequence, u32 key) {
    const i32 cell = step.cells ? step.cells[u64(sequence) * step.batch.keys + key] : i32(key);
    return cell < 0 ? NO_ROW : i32(step.first_row + sequence * step.sequence_rows) + cell;
}

// A key's entry in `Batch::rows`.
DEVICE i32 find_entry(const Prepare& step, u32 sequence, u32 key) {
    const i32 row = find_row(step, sequence, key);
    i32 entry = row;
    for (u32 token = 0; token < step.batch.count && step.batch.count <= MAX_DECODE_TOKENS; token++) {
        if (i32(step.rows[token]) == row) entry = new_row(i32(token));
    }
    return entry;
}

DEVICE u32 block_max(u32 x, u32* scratch) {
    scratch[threadIdx.x / 32] = warp_max(x);
    sync_block();
    return warp_max(scratch[threadIdx.x % (PREPARE_THREADS / 32)]);
}

DEVICE void describe_token(const Prepare& step, u32 token) {
    constexpr u16 SHUT = 0xfc00;
    const Batch& batch = step.batch;
    const u32 sequence = token / batch.per_sequence, first_row = u32(find_row(step, sequence, 0));
    u32 open = batch.keys, keys = 0, consecutive = batch.keys;
    for (u32 key = threadIdx.x; key < batch.keys; key += PREPARE_THREADS) {
        const u16 mask = batch.mask[u64(token) * batch.keys + key];
        const i32 entry = find_entry(step, sequence, key);
        if (token % batch.per_sequence == 0) batch.rows[u64(sequence) * batch.keys + key] = entry;
        if (entry == NO_ROW || mask != 0) open = least(open, key);
        if (entry != NO_ROW && mask != SHUT) keys = key + 1;
        if (entry < 0 || u32(entry) != first_row + key) consecutive = least(consecutive, key);
    }
    constexpr u32 WARPS = PREPARE_THREADS / 32;
    u32* scratch = (u32*)shared_memory();
    open = ~block_max(~open, scratch);
    keys = block_max(keys, scratch + WARPS);
    consecutive = least(~block_max(~consecutive, scratch + 2 * WARPS), keys);
    if (threadIdx.x == 0) batch.tokens[token] = {u32(step.rows[token]), open, keys, consecutive, first_row};
}

KERNEL(prepare, PREPARE_THREADS, 1, Prepare) {
    const u32 token = blockIdx.x, pair = PREPARE_THREADS - 1 - threadIdx.x;
    const Batch& batch = arguments.batch;
    with_format(arguments.embeddings.type, [&](auto tag) { embed<typename decltype(tag)::Format>(arguments, token); });
    if (pair < batch.head_width / 2) {
        batch.rotations[u64(token) * batch.head_width / 2 + pair] =
            find_rotation(arguments.rope, arguments.positions[token], pair);
    }
    if (threadIdx.x == 0 && token < arguments.pick_count) arguments.picks_copy[token] = arguments.picks[token];
    describe_token(arguments, token);
}
