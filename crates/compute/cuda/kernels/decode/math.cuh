// The math warps, which do what the ring's tasks say.
#pragma once

#include "multiply.cuh"

template <u32 OCTETS>
struct MathWarp {
    // In attention, four warps find the scores of 16 keys each, while the four before them weigh a quarter of
    // the values' columns each for the span before. The others prepare a query each.
    static constexpr u32 FIRST_SCORING_WARP = 4, FIRST_QUERY_WARP = 8;

    const Decode& step;
    u32 warp;
    Control<OCTETS>& control = Control<OCTETS>::get();
    u32 stage = 0;
    // A bit for each finish warp's `sums_empty`, and then one for the buffer of scores.
    u32 parities = 3;

    DEVICE void run() {
        for (acquire(); task().kind != Task::Kind::STOP; acquire()) {
            if (task().kind == Task::Kind::WEIGHTS) multiply();
            else with_head_width(step.batch, [&](auto width) { attend<decltype(width)::VALUE>(); });
        }
    }

    DEVICE const Task& task() const { return control.tasks[stage % SLOTS]; }
    DEVICE const Phase& phase() const { return control.load_phases[task().phase]; }
    DEVICE u8* bytes() const { return shared_memory() + task().offset; }
    DEVICE void acquire() { await_stage(control.full, stage); }
    DEVICE void release() { warp_arrive(&control.empty[stage++ % SLOTS]); }

    DEVICE u32 flip(u32 bit) {
        parities ^= 1 << bit;
        return ~parities >> bit & 1;
    }

    DEVICE void multiply() {
        constexpr u32 BLOCKS = CHUNK_BLOCKS<OCTETS>;
        const u32 mine = OCTETS == 1 ? warp : warp % BLOCKS, first_token = OCTETS == 1 ? 0 : warp / BLOCKS * 8;
        const u32 column = (task().weights.chunk * BLOCKS + mine) * BLOCK_COLUMNS;
        const BlockProduct block(phase().product, column, first_token, control.inputs[warp]);
        float4 sums = {};
        for (;; acquire()) {
            const WeightsTask weights = task().weights;
            const bool ends_run = task().ends_run;
            if (const u32 index = mine - weights.first_block; block.columns > 0 && index < weights.blocks) {
                with_format(weights.type, [&](auto tag) {
                    sums = block.template multiply<typename decltype(tag)::Format>(bytes(), weights, index);
                });
            }
            release();
            if (!weights.ends_chunk) continue;
            const u32 finisher = weights.finisher, lane = lane_index();
            barrier_wait(&control.sums_empty[finisher], flip(finisher));
            control.sums[finisher][warp][lane] = sums;
            if (lane < 8) control.squares[finisher][warp][lane] = block.squares;
            warp_arrive(&control.sums_full[finisher]);
            if (ends_run) return;
        }
    }

    // One range of keys, for the heads of one token that share them.
    template <u32 WIDTH>
    DEVICE void attend() {
        constexpr u32 COLUMNS = WIDTH / FIRST_SCORING_WARP;
        const Batch& batch = step.batch;
        const Attention& attention = phase().attention;
        const u32 token = task().span.token, first_head = task().span.first_head, heads = task().span.heads;
        const u32 range = task().span.range, g = lane_index() / 4, t = lane_index() % 4;
        if (const u32 head = warp - FIRST_QUERY_WARP; head < heads) {
            Head<WIDTH> query(batch, attention, token, first_head + head);
            receive<0>([&](Poll& poll) { query.read(poll); });
            query.store(control.queries[head]);
        }
        Softmax<WIDTH, 1, COLUMNS> softmax;
        for (bool is_first = true;; is_first = false, acquire()) {
            const bool ends_run = task().ends_run;
            if (is_first || task().span.has_new_rows) {
                add_new_rows<WIDTH>(attention);
                sync_threads(32 * MATH_WARPS);
            }
            auto& shared_scores = control.scores[flip(2)];
            if (warp >= FIRST_SCORING_WARP && warp < FIRST_QUERY_WARP) score<WIDTH>(attention, shared_scores);
            sync_threads(32 * MATH_WARPS);
            if (warp < FIRST_SCORING_WARP) {
                float scores[8][4] = {};
                UNROLL for (u32 n = 0; n < 8; n++) {
                    const float2 two = shared_scores[n][lane_index()];
                    scores[n][0] = two.x, scores[n][1] = two.y;
                }
                softmax.add(scores, bytes(), warp * COLUMNS);
            } else if (warp == FIRST_QUERY_WARP) {
                fence_for_bulk_copies();
            }
            release();
            if (ends_run) break;
        }
        if (warp >= FIRST_SCORING_WARP) return;

        const Denominator denominator = softmax.denominator(0);
        const bool is_whole = control.ranges[token] == 1;
        const float factor = is_whole ? denominator.inverse() : 1;
        float* to = is_whole ? attention.output + (u64(token) * batch.heads + first_head + g) * WIDTH
                             : partial_at<WIDTH>(batch, attention, token, first_head + g, range);
        UNROLL for (u32 i = 0; i < COLUMNS / 4; i++) {
            publish(to + warp * COLUMNS + i / 2 * 8 + 2 * t + i % 2, softmax.sums[i / 2][i % 2] * factor, g < heads);
        }
        publish(to + WIDTH + t, t == 0 ? denominator.top : denominator.total, !is_whole && g < heads && warp == 0);
    }

    // A query past the last head holds anything, and its result is dropped.
    template <u32 WIDTH>
    DEVICE void score(const Attention& attention, float2 (&to)[SPAN / 8][32]) {
        const u32 lane = lane_index(), part = warp - FIRST_SCORING_WARP, token = task().span.token;
        const Halves* mine = (const Halves*)control.queries[lane / 4] + lane % 4;
        const auto query = [&](u32 k, u32 i) { return i % 2 ? 0 : mine[8 * k + 2 * i]; };
        const u32 keys[1] = {control.tokens[token].keys};
        float scores[2][4];
        find_scores<WIDTH>(scores, query, keys, attention.scale, bytes() + 16 * part * Span<WIDTH>::PITCH,
                           task().span.first_key + 16 * part);
        UNROLL for (u32 n = 0; n < 2; n++) to[2 * part + n][lane] = {scores[n][0], scores[n][1]};
    }

    // Puts into the span the keys and values of this step, which are not in the cache yet. A warp has one token's.
    template <u32 WIDTH>
    DEVICE void add_new_rows(const Attention& attention) {
        const Batch& batch = step.batch;
        const u32 token = warp ^ FIRST_SCORING_WARP, place = task().span.new_rows[token];
        if (place == SpanTask::NOT_HERE) return;
        const u32 head = batch.heads + task().span.first_head / (batch.heads / batch.kv_heads);
        Head<WIDTH> key(batch, attention, token, head), value(batch, attention, token, head + batch.kv_heads);
        receive<0>([&](Poll& poll) { key.read(poll), value.read(poll); });
        u8* to = bytes() + place * Span<WIDTH>::PITCH;
        key.store((u16*)to);
        value.store((u16*)(to + Span<WIDTH>::VALUES));
        fence_for_bulk_copies();
    }
};
