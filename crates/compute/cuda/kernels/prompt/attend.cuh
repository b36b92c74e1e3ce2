// Attention for many tokens.
#pragma once

#include "../attention.cuh"

constexpr u32 HEAD_WARPS = 8, ATTEND_WARPS = 4, BLOCK_QUERIES = 16 * ATTEND_WARPS;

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

// The grid is heads by groups of one sequence's queries. The last group, which has the most keys, goes first.
template <u32 WIDTH>
DEVICE void attend(const PromptAttention& job) {
    const Batch& batch = job.batch;
    const u32 lane = lane_index(), head = blockIdx.x, group = gridDim.y - 1 - blockIdx.y;
    const u32 groups = divide_up(batch.per_sequence, BLOCK_QUERIES), sequence = group / groups;
    const u32 first = sequence * batch.per_sequence + group % groups * BLOCK_QUERIES;
    const u32 last = (sequence + 1) * batch.per_sequence - 1, mine = first + 16 * warp_index() + lane / 4;
    await_previous_kernel();
    const auto keys_of = [&](u32 query) { return batch.tokens[least(first + query, last)].keys; };
    const u32 keys = warp_max(greatest(keys_of(lane), keys_of(lane + 32)));
    const Token& newest = batch.tokens[least(first + BLOCK_QUERIES - 1, last)];
    const u32 consecutive = newest.consecutive, first_row = newest.first_row,
              kv_head = head / (batch.heads / batch.kv_heads);
    const auto span = [](u32 key) { return shared_memory() + key / SPAN % 2 * Span<WIDTH>::BYTES; };
    const auto copy = [&](u32 key) {
        if (key >= keys) return;
        const Span<WIDTH> rows(span(key), batch, job.attention, kv_head);
        if (key + SPAN <= consecutive) rows.template copy_from<32 * ATTEND_WARPS>(first_row + key);
        else rows.template copy_listed<32 * ATTEND_WARPS>(rows_of(batch, first) + key, keys - key);
        commit_copies();
    };
    copy(0);

    using Range = Softmax<WIDTH, 2, WIDTH>;
    const auto mask_of = [&](u32 token) { return Mask(least(token, last), batch.tokens[least(token, last)]); };
    const Mask masks[2] = {mask_of(mine), mask_of(mine + 8)};
    Halves queries[WIDTH / 16][4];
    UNROLL for (u32 i = 0; i < WIDTH / 4; i++) {
        const u16* query = job.queries + (u64(masks[i % 2].token) * batch.heads + head) * WIDTH;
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
            find_scores<WIDTH>(scores, batch, query, masks, job.attention.scale, span(key), key);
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
