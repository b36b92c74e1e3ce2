// The arithmetic of attention, which the decode kernel and the prompt kernels share so that they give the same bits.
//
// A query's keys are cut into ranges, and those into spans of 64, at places that depend on nothing but the keys'
// numbers. A range is an online softmax over its spans, in base 2, and the ranges are merged in order. A span or
// a range past a query's last key changes no bit.
#pragma once

#include "head.cuh"

constexpr u32 SPAN = 64;

// The first 16 ranges have 256 keys each. From then on there are eight for each doubling.
DEVICE u32 range_start(u32 range) { return range < 16 ? 256 * range : (8 + range % 8) << (range / 8 + 7); }

DEVICE u32 count_ranges(u32 keys) {
    u32 count = 1;
    while (range_start(count) < keys) count++;
    return count;
}

// In `Token::rows`, a row that this token of the decode kernel's step is yet to write. It is its own inverse.
DEVICE i32 new_row(i32 token) { return -2 - token; }

// A span's keys and then its values, in shared memory. The rows are padded to fall in different banks.
template <u32 WIDTH>
struct Span {
    static constexpr u32 PITCH = 2 * WIDTH + 16, VALUES = SPAN * PITCH, BYTES = 2 * VALUES, PIECES = WIDTH / 8;

    u8* to;
    const u16 *keys, *values;
    u32 pitch;

    // A thread copies the same 16 bytes of several rows.
    DEVICE Span(u8* start, const Batch& batch, const Attention& attention, const Token& token, u32 kv_head)
        : to(start + lane_index() % PIECES * 16), pitch(batch.kv_heads * WIDTH) {
        const u32 column = kv_head * WIDTH + lane_index() % PIECES * 8;
        keys = token.cache + attention.table * token.pitch + column, values = keys + token.pitch;
    }

    // Starts to copy a span of consecutive rows.
    template <u32 THREADS>
    DEVICE void copy_from(u32 first_row) const {
        constexpr u32 STEP = THREADS / PIECES;
        const u32 first = opaque(threadIdx.x) % THREADS / PIECES;
        const u16 *key = keys + u64(first_row + first) * pitch, *value = values + u64(first_row + first) * pitch;
        UNROLL_4 for (u32 done = 0; done < SPAN; done += STEP, key += STEP * pitch, value += STEP * pitch) {
            copy_16(to + (first + done) * PITCH, key, true);
            copy_16(to + (first + done) * PITCH + VALUES, value, true);
        }
    }

    // Starts to copy the first `count` keys that `rows` name. The other keys become zeros.
    template <u32 THREADS>
    DEVICE void copy_listed(const i32* rows, u32 count) const {
        constexpr u32 STEP = THREADS / PIECES;
        NO_UNROLL for (u32 start = opaque(threadIdx.x) % THREADS / PIECES; start < SPAN; start += 4 * STEP) {
            i32 found[4];
            UNROLL for (u32 i = 0; i < 4; i++) found[i] = start + i * STEP < count ? rows[start + i * STEP] : NO_ROW;
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u64 at = u64(found[i] < 0 ? 0 : u32(found[i])) * pitch;
                copy_16(to + (start + i * STEP) * PITCH, keys + at, found[i] >= 0);
                copy_16(to + (start + i * STEP) * PITCH + VALUES, values + at, found[i] >= 0);
            }
        }
    }
};

// Hides the keys from `keys` on in a lane's scores of one query, which are of the `8 * N` keys from `first_key`.
template <u32 N>
DEVICE void hide_later_keys(float (&scores)[N][4], u32 half, u32 first_key, u32 keys) {
    if (first_key + 8 * N <= keys) return;
    const u32 left = keys - least(first_key + lane_index() % 4 * 2, keys);
    UNROLL for (u32 i = 0; i < 2 * N; i++) {
        if (i / 2 * 8 + i % 2 >= left) scores[i / 2][2 * half + i % 2] = minus_infinity();
    }
}

// The greatest score so far, and the sum of the weights that are relative to it.
struct Denominator {
    float top = -1e30F, total = 0;

    // The factors on the sums of weighted values, ours and the other's, when the two are merged.
    struct Factors {
        float ours, theirs;

        DEVICE float operator()(float our_sum, float their_sum) const {
            return fmaf(their_sum, theirs, our_sum * ours);
        }
    };

    DEVICE Factors merge(Denominator other) {
        const float next = fmaxf(top, other.top);
        const Factors factors = {power_of_two(top - next), power_of_two(other.top - next)};
        top = next;
        total = factors(total, other.total);
        return factors;
    }

    DEVICE float inverse() const { return total == 0 ? 0 : reciprocal(total); }
};

// The scores, in base 2, of `8 * HALVES` queries and `8 * N` keys. Quad `g` has query `g` of each half.
// `query(k, i)` is register `i` of the queries' fragment for the 16 columns from `16k`.
template <u32 WIDTH, u32 HALVES, u32 N, class F>
DEVICE void find_scores(float (&scores)[N][4], F query, const u32 (&key_counts)[HALVES], float scale, const u8* rows,
                        u32 first_key) {
    constexpr u32 PITCH = Span<WIDTH>::PITCH;
    const u32 lane = lane_index();
    const u8* keys = rows + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 16;
    UNROLL for (u32 i = 0; i < 4 * N; i++) scores[i / 4][i % 4] = 0;
    UNROLL for (u32 k = 0; k < WIDTH / 16; k++) {
        const Halves queries[4] = {query(k, 0), query(k, 1), query(k, 2), query(k, 3)};
        UNROLL for (u32 n = 0; n < N; n += 2) {
            const uint4 b = load_matrices(keys + n * 8 * PITCH + k * 32);
            mma(scores[n], queries, b.x, b.y);
            mma(scores[n + 1], queries, b.z, b.w);
        }
    }
    UNROLL for (u32 half = 0; half < HALVES; half++) {
        UNROLL for (u32 i = 0; i < 2 * N; i++) scores[i / 2][2 * half + i % 2] *= scale * LOG2_E;
        hide_later_keys(scores, half, first_key, key_counts[half]);
    }
}

// One range's softmax, for `8 * HALVES` queries and `COLUMNS` of the values' columns.
template <u32 WIDTH, u32 HALVES, u32 COLUMNS>
struct Softmax {
    Denominator denominators[HALVES];  // with each lane's share of the total
    float sums[COLUMNS / 8][4] = {};

    DEVICE void add(const float (&scores)[8][4], const u8* span, u32 first_column) {
        constexpr u32 PITCH = Span<WIDTH>::PITCH;
        const u32 lane = lane_index();
        Halves weights[4][4] = {};
        UNROLL for (u32 half = 0; half < HALVES; half++) weigh(scores, half, weights);
        const u8* values = span + Span<WIDTH>::VALUES + lane % 16 * PITCH + lane / 16 * 16 + first_column * 2;
        UNROLL for (u32 k = 0; k < 4; k++) {
            UNROLL for (u32 n = 0; n < COLUMNS / 8; n += 2) {
                const uint4 b = load_transposed(values + k * 16 * PITCH + n * 16);
                mma(sums[n], weights[k], b.x, b.y);
                mma(sums[n + 1], weights[k], b.z, b.w);
            }
        }
    }

    DEVICE Denominator denominator(u32 half) const {
        return {denominators[half].top, sum_over<4>(denominators[half].total)};
    }

  private:
    DEVICE void weigh(const float (&scores)[8][4], u32 half, Halves (&weights)[4][4]) {
        Denominator& state = denominators[half];
        float top = state.top, total = 0;
        UNROLL for (const auto& four : scores) top = fmaxf(top, fmaxf(four[2 * half], four[2 * half + 1]));
        UNROLL for (u32 mask = 1; mask < 4; mask *= 2) top = fmaxf(top, shuffle_xor(top, mask));
        UNROLL for (u32 n = 0; n < 8; n++) {
            const float a = power_of_two(scores[n][2 * half] - top), b = power_of_two(scores[n][2 * half + 1] - top);
            total += a + b;
            weights[n / 2][n % 2 * 2 + half] = to_halves(a, b);
        }
        const float fade = power_of_two(state.top - top);
        state = {top, fmaf(state.total, fade, total)};
        UNROLL for (auto& four : sums) {
            four[2 * half] *= fade, four[2 * half + 1] *= fade;
            if (HALVES == 1) four[2] = four[3] = 0;  // so that they take no registers between spans
        }
    }
};
