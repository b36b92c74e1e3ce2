// The two finish warps, which take strips in turn: they add up the math warps' sums, and publish the outputs.
// During attention they write the KV cache, and merge the ranges of long sequences.
#pragma once

#include "shared.cuh"

template <u32 OCTETS>
struct FinishWarp {
    // A lane has rows `g` and `g + 8` of a strip, for tokens `2t` and `2t + 1` of each octet.
    static constexpr u32 TOKENS = 2 * OCTETS;

    const Decode& step;
    u32 index;
    Control<OCTETS>& control = Control<OCTETS>::get();
    u32 parity = 0;

    DEVICE void run() {
        PhaseReader reader(step);
        for (u32 left = step.phase_count; left > 0; left--) {
            const Phase& phase = reader.read(control.finish_phases[index]);
            finish(phase.product);
            if (!phase.attention.input) continue;
            with_head_width(step.batch, [&](auto width) {
                write_cache<decltype(width)::VALUE>(phase.attention);
                merge_ranges<decltype(width)::VALUE>(phase.attention);
            });
        }
    }

    static DEVICE u32 token(u32 i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

    DEVICE void finish(const Product& product) {
        float squares = 0, norms[TOKENS] = {};
        const u32 lane = lane_index(), tokens = product.tokens;
        float* results = product.output;
        const bool is_gated = product.is_gated;
        for_each_chunk<OCTETS>(product, [&](StripChunk work) {
            if (work.finisher() != index) return;
            const StripOutput output(product, work.strip());
            float addends[TOKENS][2] = {};
            if (work.is_last_chunk && product.addend) receive_addends(product, output, addends);
            auto& carried = control.carried[work.turn % RUN_STRIPS];
            float4 sums[OCTETS] = {};
            UNROLL for (u32 octet = 0; octet < OCTETS; octet++) {
                if (work.chunk > 0) sums[octet] = carried[octet][lane];
            }
            const bool is_first_strip = work.turn == index;
            collect(sums, squares, is_first_strip);
            if (!work.is_last_chunk) {
                UNROLL for (u32 octet = 0; octet < OCTETS; octet++) carried[octet][lane] = sums[octet];
                return;
            }
            if (is_first_strip) {
                const float norm = norm_of(product, squares);
                UNROLL for (u32 i = 0; i < TOKENS; i++) norms[i] = shuffle(norm, token(i));
            }
            UNROLL for (u32 i = 0; i < TOKENS; i++) {
                const float4& four = sums[i / 2];
                const float2 two = {i % 2 ? four.y : four.x, i % 2 ? four.w : four.z};
                output.store(results, is_gated, token(i), token(i) < tokens, two, norms[i], addends[i]);
            }
        });
    }

    static DEVICE void receive_addends(const Product& product, const StripOutput& output, float (&addends)[TOKENS][2]) {
        receive<100>([&](Poll& poll) {
            UNROLL for (u32 i = 0; i < TOKENS; i++) {
                const u32 row = source_row(product, least(token(i), product.tokens - 1));
                output.read(addends[i], product.addend, row, token(i) < product.tokens, poll);
            }
        });
    }

    // Adds the blocks of one chunk, in order.
    DEVICE void collect(float4 (&sums)[OCTETS], float& squares, bool wants_squares) {
        const u32 lane = lane_index();
        barrier_wait(&control.sums_full[index], parity);
        parity ^= 1;
        constexpr u32 BLOCKS = CHUNK_BLOCKS<OCTETS>;
        UNROLL for (u32 warp = 0; warp < MATH_WARPS; warp++) {
            const float4 more = control.sums[index][warp][lane];
            float4& sum = sums[warp / BLOCKS];
            sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
        }
        if (wants_squares) {
            const auto* blocks = control.squares[index] + lane / 8 % OCTETS * BLOCKS;
            UNROLL for (u32 block = 0; block < BLOCKS; block++) squares += blocks[block][lane % 8];
        }
        warp_arrive(&control.sums_empty[index]);
    }

    // Deals out `count` jobs for each token to all the finish warps of the grid.
    template <class F>
    DEVICE void for_each_job(u32 count, F visit) const {
        NO_UNROLL for (u32 job = blockIdx.x + index * gridDim.x; job < step.batch.count * count; job += 2 * gridDim.x) {
            visit(job / count, job % count);
        }
    }

    template <u32 WIDTH>
    DEVICE void write_cache(const Attention& attention) const {
        const Batch& batch = step.batch;
        for_each_job(2 * batch.kv_heads, [&](u32 token, u32 head) {
            Head<WIDTH> vector(batch, attention, token, batch.heads + head);
            u16* to = cache_place<WIDTH>(batch, attention, token, head);
            receive<200>([&](Poll& poll) { vector.read(poll); });
            vector.store(to);
        });
    }

    template <u32 WIDTH>
    DEVICE void merge_ranges(const Attention& attention) const {
        constexpr u32 AT_ONCE = 8;
        const Batch& batch = step.batch;
        for_each_job(batch.ranges > 1 ? batch.heads : 0, [&](u32 token, u32 head) {
            const u32 ranges = control.ranges[token], lane = lane_index();
            if (ranges == 1) return;
            Denominator all;
            float sums[4] = {};
            const u32 column = 4 * lane % WIDTH;
            for (u32 first = 0; first < ranges; first += AT_ONCE) {
                const float* partial = partial_at<WIDTH>(batch, attention, token, head, first);
                float parts[AT_ONCE][4] = {}, top_or_total = 0;
                receive<100>([&](Poll& poll) {
                    top_or_total = poll(partial + lane / 4 * (WIDTH + 4) + WIDTH + lane % 4, first + lane / 4 < ranges);
                    UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                        poll.four(parts[i], partial + i * (WIDTH + 4) + column, first + i < ranges);
                    }
                });
                UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                    if (first + i >= ranges) break;
                    const auto merged = all.merge({shuffle(top_or_total, 4 * i), shuffle(top_or_total, 4 * i + 1)});
                    UNROLL for (u32 j = 0; j < 4; j++) sums[j] = merged(sums[j], parts[i][j]);
                }
            }
            float* to = attention.output + (u64(token) * batch.heads + head) * WIDTH + column;
            UNROLL for (u32 j = 0; j < 4; j++) publish(to + j, sums[j] * all.inverse(), 4 * lane < WIDTH);
        });
    }
};
