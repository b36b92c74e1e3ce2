// One head's query, key or value, from a product's output to F16: its norm and its RoPE.
#pragma once

#include "product.cuh"
#include "rope.cuh"

// A warp holds a head of `WIDTH` elements, and each lane whole pairs of them.
template <u32 WIDTH>
struct Head {
    static constexpr u32 PAIRS = WIDTH / 64;
    u32 places[PAIRS][2];
    float values[PAIRS][2] = {}, gains[PAIRS][2];
    float2 rotations[PAIRS];
    const float* source;
    bool has_norm;
    float epsilon;

    // `head` counts a token's queries, then its keys, then its values.
    DEVICE Head(const Batch& batch, const Attention& attention, u32 token, u32 head)
        : source(attention.input + (u64(token) * (batch.heads + 2 * batch.kv_heads) + head) * WIDTH),
          epsilon(attention.epsilon) {
        const bool is_value = head >= batch.heads + batch.kv_heads;
        const float* all_gains = is_value ? nullptr : head < batch.heads ? attention.query_gains : attention.key_gains;
        has_norm = all_gains != nullptr;
        UNROLL for (u32 i = 0; i < PAIRS; i++) {
            const u32 pair = lane_index() + 32 * i;
            rotations[i] = is_value ? float2{1, 0} : batch.rotations[u64(token) * WIDTH / 2 + pair];
            UNROLL for (u32 side = 0; side < 2; side++) {
                places[i][side] = place_in_head(pair, side, WIDTH, batch.is_interleaved);
                gains[i][side] = has_norm ? all_gains[places[i][side]] : 1;
            }
        }
    }

    template <class F>
    DEVICE void read(F&& load) {
        UNROLL for (u32 i = 0; i < 2 * PAIRS; i++) values[i / 2][i % 2] = load(source + places[i / 2][i % 2]);
    }

    DEVICE void store(u16* to) const {
        float norm = 1, squares = 0;
        if (has_norm) {
            UNROLL for (const auto& pair : values) squares = fmaf(pair[1], pair[1], fmaf(pair[0], pair[0], squares));
            norm = inverse_rms(sum_over<32>(squares), WIDTH, epsilon);
        }
        UNROLL for (u32 i = 0; i < PAIRS; i++) {
            const float x = values[i][0] * norm * gains[i][0], y = values[i][1] * norm * gains[i][1];
            const Halves both = rotate(x, y, rotations[i]);
            to[places[i][0]] = u16(both);
            to[places[i][1]] = u16(both >> 16);
        }
    }
};

// The place in the KV cache of a token's key or value. `head` counts the keys, then the values.
template <u32 WIDTH>
DEVICE u16* cache_place(const Batch& batch, const Attention& attention, u32 token, u32 head) {
    const Token& owner = batch.tokens[token];
    u16* table = owner.cache + (attention.table + head / batch.kv_heads) * owner.pitch;
    return table + (u64(owner.row) * batch.kv_heads + head % batch.kv_heads) * WIDTH;
}

template <u32 N>
struct Width {
    static constexpr u32 VALUE = N;
};

template <class F>
DEVICE void with_head_width(const Batch& batch, F use) {
    if (batch.head_width == 128) use(Width<128>());
    else use(Width<64>());
}
