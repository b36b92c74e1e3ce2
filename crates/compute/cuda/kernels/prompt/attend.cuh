// Attention for many tokens.
#pragma once

#include "../attention.cuh"

constexpr u32 HEAD_WARPS = 8, ATTEND_WARPS = 4;

// Stores the queries, and puts the keys and values in the cache. The grid is tokens by groups of heads.
KERNEL(store_heads, 32 * HEAD_WARPS, 1, PromptAttention) {
    const Batch& batch = arguments.batch;
    const u32 token = blockIdx.x, warps = HEAD_WARPS * gridDim.y;
    await_previous_kernel();
    allow_next_kernel();
    with_head_width(batch, [&](auto width) {
        constexpr u32 WIDTH = decltype(width)::VALUE;
        for (u32 head = blockIdx.y * HEAD_WARPS + warp_index(); head < batch.heads + 2 * batch.kv_heads;
             head += warps) {
            Head<WIDTH> vector(batch, arguments.attention, token, head);
            vector.read([](const float* at) { return *at; });
            vector.store(head < batch.heads
                             ? arguments.queries + (u64(token) * batch.heads + head) * WIDTH
                             : cache_place<WIDTH>(batch, arguments.attention, token, head - batch.heads));
        }
    });
}

// The ranges that have been merged so far, for a warp's 16 queries.
template <u32 WIDTH>
struct Merged {
    Denominator denominators[2];
    float sums[WIDTH / 8][4] = {};

    DEVICE void add(const Softmax<WIDTH, 2, WIDTH>& range) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            const auto merged = denominators[half].merge(range.denominator(half));
            UNROLL for (u32 i = 0; i < WIDTH / 4; i++) {
                float& sum = sums[i / 2][2 * half + i % 2];
                sum = merged(sum, range.sums[i / 2][2 * half + i % 2]);
            }
        }
    }

    DEVICE void store(float* row, u32 half, bool is_wanted) const {
        const float factor = denominators[half].inverse();
        UNROLL for (u32 i = 0; i < WIDTH / 4; i++) {
            publish(row + i / 2 * 8 + lane_index() % 4 * 2 + i % 2, sums[i / 2][2 * half + i % 2] * factor, is_wanted);
        }
    }
};

// The grid is heads by groups of queries. The last group, which has the most keys, goes first.
template <u32 WIDTH>
DEVICE void attend(const PromptAttention& job) {
    const Batch& batch = job.batch;
    await_previous_kernel();
    const Group group = job.groups[gridDim.y - 1 - blockIdx.y];
    const u32 lane = lane_index(), head = blockIdx.x, first = group.first, last = group.last;
    const u32 mine = first + 16 * warp_index() + lane / 4;
    const auto keys_of = [&](u32 query) { return batch.tokens[least(first + query, last)].keys; };
    const u32 keys = warp_max(greatest(keys_of(lane), keys_of(lane + 32)));
    const Token owner = batch.tokens[first];
    const u32 kv_head = head / (batch.heads / batch.kv_heads);
    const auto span = [](u32 key) { return shared_memory() + key / SPAN % 2 * Span<WIDTH>::BYTES; };
    const auto copy = [&](u32 key) {
        if (key >= keys) return;
        const Span<WIDTH> rows(span(key), batch, job.attention, owner, kv_head);
        if (key + SPAN <= owner.consecutive) rows.template copy_from<32 * ATTEND_WARPS>(owner.first_row + key);
        else rows.template copy_listed<32 * ATTEND_WARPS>(owner.rows + key, keys - key);
        commit_copies();
    };
    copy(0);

    using Range = Softmax<WIDTH, 2, WIDTH>;
    const u32 tokens[2] = {least(mine, last), least(mine + 8, last)};
    const u32 key_counts[2] = {batch.tokens[tokens[0]].keys, batch.tokens[tokens[1]].keys};
    Halves queries[WIDTH / 16][4];
    UNROLL for (u32 i = 0; i < WIDTH / 4; i++) {
        const u16* query = job.queries + (u64(tokens[i % 2]) * batch.heads + head) * WIDTH;
        queries[i / 4][i % 4] = ((const Halves*)query)[i / 2 * 4 + lane % 4];
    }
    Merged<WIDTH> all;
    for (u32 range = 1, key = 0; key < keys; range++) {
        Range softmax;
        for (const u32 end = least(range_start(range), keys); key < end; key += SPAN) {
            await_copies<0>();
            sync_block();
            copy(key + SPAN);
            float scores[8][4];
            const auto query = [&](u32 k, u32 i) { return queries[k][i]; };
            find_scores<WIDTH>(scores, query, key_counts, job.attention.scale, span(key), key);
            softmax.add(scores, span(key), 0);
        }
        all.add(softmax);
    }
    allow_next_kernel();
    UNROLL for (u32 half = 0; half < 2; half++) {
        const u32 token = mine + 8 * half;
        all.store(job.attention.output + (u64(token) * batch.heads + head) * WIDTH, half, token <= last);
    }
}

KERNEL(attend_64, 32 * ATTEND_WARPS, 2, PromptAttention) { attend<64>(arguments); }
KERNEL(attend_128, 32 * ATTEND_WARPS, 2, PromptAttention) { attend<128>(arguments); }
