// The load warp, which fills the ring, and the prefetch warp. Neither depends on a result, so both read on
// while the other warps wait for their input.
#pragma once

#include "shared.cuh"

// The rows of one stage of weights, in global memory.
struct StageRows {
    const u8* halves[2];
    u32 counts[2];
    u32 row_bytes, bytes;

    // Calls `visit` with each row's number, and an aligned range that covers it. One warp issues an instruction
    // only every few cycles, so the usual case takes as few as it can.
    template <class F>
    DEVICE void for_each(F visit) const {
        const u32 size = (row_bytes | bytes) % 16 == 0 ? bytes : (bytes + 14 + 15) / 16 * 16;
        const auto visit_row = [&](u32 half, u32 row) {
            visit(8 * half + row, (const u8*)((u64(halves[half]) + row * row_bytes) / 16 * 16), size);
        };
        if (HOPPER && counts[1] == 8) {
            UNROLL for (u32 row = 0; row < 16; row++) visit_row(row / 8, row % 8);
            return;
        }
        UNROLL for (u32 half = 0; half < 2; half++) {
            NO_UNROLL for (u32 row = 0; row < counts[half]; row++) visit_row(half, row);
        }
    }
};

template <u32 OCTETS>
DEVICE u32 ring_bytes(const Decode& step) {
    return step.shared_bytes - u32(sizeof(Control<OCTETS>));
}

// Visits this block's stages of a product, of which two fit the ring.
template <u32 OCTETS, class F>
DEVICE void for_each_weights_stage(const Decode& step, const Product& product, F visit) {
    const u32 most_bytes = ring_bytes<OCTETS>(step) / 2;
    // With room to align both ends, and so that neighbouring rows fall in different banks.
    const auto pitch_of = [](u32 bytes) { return (bytes + 32 + 95) / 128 * 128 + 32; };
    for_each_chunk<OCTETS>(product, [&](StripChunk work) {
        const HalfStrip half(product, work.strip(), lane_index() % 2);
        const u32 row_bytes = uniform(u32(half.matrix->row_bytes)), block_bytes = uniform(half.matrix->block_bytes);
        const u32 start = work.chunk * CHUNK_BLOCKS<OCTETS> * block_bytes, count = half.rows();
        const u8* from = half.data(0) + start;
        StageRows rows = {{shuffle(from, 0), shuffle(from, 1)}, {shuffle(count, 0), shuffle(count, 1)}, row_bytes, 0};
        u32 blocks = CHUNK_BLOCKS<OCTETS>, left = least(CHUNK_BLOCKS<OCTETS> * block_bytes, row_bytes - start);
        while (blocks > 1 && 16 * pitch_of(least(blocks * block_bytes, left)) > most_bytes) blocks /= 2;
        NO_UNROLL for (u32 first = 0; left > 0; first += blocks) {
            rows.bytes = least(left, blocks * block_bytes);
            left -= rows.bytes;
            const WeightsTask task = {half.matrix->type,
                                      pitch_of(rows.bytes),
                                      {u8(u64(rows.halves[0])), u8(u64(rows.halves[1]))},
                                      u8(row_bytes),
                                      u8(work.finisher()),
                                      u8(first),
                                      u8(blocks),
                                      left == 0,
                                      work.chunk};
            visit(task, work.ends_run && task.ends_chunk, rows);
            UNROLL for (const u8*& next : rows.halves) next += rows.bytes;
        }
    });
}

template <u32 OCTETS>
struct LoadWarp {
    const Decode& step;
    Control<OCTETS>& control = Control<OCTETS>::get();
    // The next stage, and the oldest that may still be in use.
    u32 stage = 0, oldest = 0;
    u32 lap = 0, used = 0, weight_kib = 0, copy = 0;

    DEVICE void run() {
        PhaseReader reader(step);
        for (u32 left = step.phase_count; left > 0; left--) {
            const Phase& phase = reader.read(control.load_phases[copy]);
            const u32 first_stage = stage;
            load_weights(phase.product);
            if (phase.attention.input) {
                with_head_width(step.batch, [&](auto width) { load_cache<decltype(width)::VALUE>(phase.attention); });
            }
            if (stage != first_stage) copy = (copy + 1) % (SLOTS + 2);
        }
        reserve(Task::Kind::STOP, true, 0);
        warp_arrive(full());
        commit_copies();
        await_copies<0>();
    }

    DEVICE Task& task() const { return control.tasks[stage % SLOTS]; }
    DEVICE Barrier* full() const { return &control.full[stage % SLOTS]; }

    // Waits for room in the ring, and begins the stage's task.
    DEVICE u8* reserve(Task::Kind kind, bool ends_run, u32 bytes) {
        const u32 size = ring_bytes<OCTETS>(step);
        if (used + bytes > size) used = 0, lap += size;
        const u32 start = used;
        used += bytes;
        const auto behind = [&](u32 earlier) { return lap + used - control.starts[earlier % SLOTS]; };
        for (; oldest < stage && (behind(oldest) > size || stage - oldest == SLOTS); oldest++) {
            await_stage(control.empty, oldest);
        }
        sync_warp();
        const u32 offset = u32(sizeof control) + start;
        if (lane_index() == 0) {
            control.starts[stage % SLOTS] = lap + start;
            task().phase = copy, task().offset = offset, task().kind = kind, task().ends_run = ends_run;
        }
        return shared_memory() + uniform(offset);
    }

    DEVICE void load_weights(const Product& product) {
        const auto load = [&](const WeightsTask& weights, bool ends_run, const StageRows& rows) {
            u8* to = reserve(Task::Kind::WEIGHTS, ends_run, 16 * weights.pitch);
            weight_kib += weights.kib();
            if (lane_index() == 0) {
                task().weights = weights;
                control.weight_kib = weight_kib;
            }
            sync_warp();
            copy_all(&control.full[uniform(stage % SLOTS)], Reads::ONCE, [&](auto copy) {
                rows.for_each([&](u32 row, const u8* from, u32 bytes) { copy(to + row * weights.pitch, from, bytes); });
            });
            stage++;
        };
        for_each_weights_stage<OCTETS>(step, product, load);
    }

    // This block's share of attention. The last blocks have the fewest strips, so they go first.
    template <u32 WIDTH>
    DEVICE void load_cache(const Attention& attention) {
        const Batch& batch = step.batch;
        const u32 group = batch.heads / batch.kv_heads, passes = divide_up(group, PASS_HEADS) * batch.kv_heads;
        u32 item = gridDim.x - 1 - blockIdx.x;
        for (u32 token = 0; token < batch.count; token++) {
            const u32 items = control.ranges[token] * passes;
            for (; item < items; item += gridDim.x) {
                const u32 range = item / passes, kv_head = item % batch.kv_heads;
                const u32 done = item % passes / batch.kv_heads * PASS_HEADS;
                const u32 end = least(range_start(range + 1), control.tokens[token].keys);
                SpanTask span = {token, kv_head * group + done, least(group - done, PASS_HEADS),
                                 range, range_start(range),     false,
                                 {}};
                do {
                    load_span<WIDTH>(attention, span, kv_head, end);
                    span.first_key += SPAN;
                } while (span.first_key < end);
            }
            item -= items;
        }
    }

    template <u32 WIDTH>
    DEVICE void load_span(const Attention& attention, SpanTask span, u32 kv_head, u32 end) {
        const Token& token = control.tokens[span.token];
        const u32 lane = lane_index(), count = end - span.first_key;
        const bool is_consecutive = span.first_key + SPAN <= token.consecutive;
        const Span<WIDTH> to(reserve(Task::Kind::SPAN, count <= SPAN, Span<WIDTH>::BYTES), step.batch, attention, token,
                             kv_head);
        UNROLL for (u8& place : span.new_rows) place = SpanTask::NOT_HERE;
        if (lane == 0) task().span = span;
        if (is_consecutive) {
            to.template copy_from<32>(token.first_row + span.first_key);
        } else {
            const i32* rows = token.rows + span.first_key;
            sync_warp();
            UNROLL for (u32 key = lane; key < SPAN; key += 32) {
                if (key >= count || rows[key] >= NO_ROW) continue;
                task().span.new_rows[new_row(rows[key])] = u8(key);
                task().span.has_new_rows = true;
            }
            to.template copy_listed<32>(rows, count);
        }
        barrier_expect_copies(full());
        warp_arrive(full());
        stage++;
    }
};

#if HOPPER
// Pulls the weights after the ring's into L2. It keeps to the memory's rate, so it gains on the load warp only
// while the ring is full.
template <u32 OCTETS>
DEVICE void prefetch_weights(const Decode& step) {
    u32 done = 0, due = cycles();
    const auto prefetch = [&](const WeightsTask& weights, bool, const StageRows& rows) {
        u32 started = 0;
        wait_until<300>([&] {
            started = uniform(Control<OCTETS>::get().weight_kib);
            return done < started || (done < started + step.prefetch_kib && warp_any(i32(cycles() - due) >= 0));
        });
        due = cycles() + weights.kib() * step.prefetch_pace;
        done += weights.kib();
        if (done <= started || !is_elected()) return;
        if (rows.bytes < rows.row_bytes) {
            return rows.for_each([&](u32, const u8* from, u32 bytes) { prefetch_bulk(from, bytes, Reads::ONCE); });
        }
        // Whole rows lie end to end.
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 bytes = rows.counts[half] * rows.bytes / 16 * 16;
            if (bytes > 0) prefetch_bulk((const u8*)(u64(rows.halves[half]) / 16 * 16), bytes, Reads::ONCE);
        }
    };
    PhaseReader reader(step);
    for (u32 left = step.phase_count; left > 0; left--) {
        const Phase& phase = reader.read(Control<OCTETS>::get().prefetch_phase);
        const Product& product = phase.product;
        if (product.gains && blockIdx.x == gridDim.x - 1 && is_elected()) {
            prefetch_bulk((const u8*)product.gains, 4 * product.columns, Reads::OFTEN);
        }
        for_each_weights_stage<OCTETS>(step, product, prefetch);
    }
}
#endif
