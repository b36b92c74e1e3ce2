// The first kernel of a pass: the embeddings, and the angles that all layers use. A block has one token.
#pragma once

#include "head.cuh"

constexpr u32 PREPARE_THREADS = 512;

template <class Format>
DEVICE void embed(const Prepare& step, u32 token) {
    const u8* row = step.embeddings.data + u64(step.batch.tokens[token].word) * step.embeddings.row_bytes;
    const u32 units = u32(step.width) / Format::COLUMNS, t = threadIdx.x % 4;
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

KERNEL(prepare, PREPARE_THREADS, 1, Prepare) {
    const u32 token = blockIdx.x, pair = PREPARE_THREADS - 1 - threadIdx.x;
    const Batch& batch = arguments.batch;
    with_format(arguments.embeddings.type, [&](auto tag) { embed<typename decltype(tag)::Format>(arguments, token); });
    if (pair < batch.head_width / 2) {
        batch.rotations[u64(token) * batch.head_width / 2 + pair] =
            find_rotation(arguments.rope, batch.tokens[token].position, pair);
    }
}
