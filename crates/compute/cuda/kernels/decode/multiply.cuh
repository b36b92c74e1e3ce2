// A math warp's part of a product: one block of columns, for up to eight tokens. They are the tensor cores' columns.
#pragma once

#include "shared.cuh"

struct BlockProduct {
    // Between polls. More frequent ones only delay the stores that they wait for.
    static constexpr u32 NAP_NANOSECONDS = 300;

    uint4 halves[8];       // quad `g` has token `g`
    float scales[2] = {};  // of tokens `2t` and `2t + 1`
    float squares = 0;     // of the token with this lane's number
    u32 columns;           // of the block that exist, or 0 if the warp has nothing to do

    // Waits for the block that starts at `column`, of the tokens from `first` on.
    DEVICE BlockProduct(const Product& product, u32 column, u32 first, uint4* scratch)
        : columns(first < product.tokens ? product.columns - least(column, product.columns) : 0) {
        if (columns == 0) return;
        column += 8 * lane_index();
        float gains[8];
        load_eight(gains, product.gains, column, product.columns, 1);
        // A round trip takes as many tokens as there are registers for.
        const u32 end = least(product.tokens, first + 8);
        if (end == first + 1) receive_tokens<1, true>(product, first, column, gains, scratch);
        else receive_tokens<4, true>(product, first, column, gains, scratch);
        NO_UNROLL for (first += 4; first < end; first += 2)
            receive_tokens<2, false>(product, first, column, gains, scratch);
    }

    template <u32 COUNT, bool ARE_FIRST>
    DEVICE void receive_tokens(const Product& product, u32 first, u32 column, const float (&gains)[8], uint4* scratch) {
        float x[COUNT][8] = {};
        const u32 count = least(product.tokens - first, COUNT);
        const bool exists = column < product.columns;
        const float* input = product.input + column;
        u32 rows[COUNT];
        UNROLL for (u32 i = 0; i < COUNT; i++) rows[i] = source_row(product, first + least(i, count - 1));
        const auto read = [&](Poll& poll, u32 from, u32 to) {
            UNROLL for (u32 i = from; i < to; i++) {
                const float* row = input + u64(rows[i]) * product.columns;
                poll.four(x[i], row, exists && i < count);
                poll.four(x[i] + 4, row + 4, exists && i < count);
            }
        };
        // Polling for several tokens would crowd out the weights, so it waits for the first alone.
        if (ARE_FIRST) receive<NAP_NANOSECONDS>([&](Poll& poll) { read(poll, 0, 1); });
        if (COUNT > 1) receive<NAP_NANOSECONDS>([&](Poll& poll) { read(poll, ARE_FIRST, COUNT); });
        UNROLL for (u32 i = 0; i < COUNT; i++) {
            if (i == 0 || i < count) keep((first + i) % 8, ARE_FIRST && i == 0, InputBlock(x[i], gains), scratch);
        }
    }

    // Moves a token's block from all the lanes to its own quad. The first token also fills the spare quads.
    DEVICE void keep(u32 token, bool is_first, const InputBlock& block, uint4* scratch) {
        const u32 lane = lane_index(), t = lane % 4;
        const Halves* pairs = block.halves.pairs;
        sync_warp();
        scratch[lane] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        sync_warp();
        if (is_first || lane / 4 == token) {
            UNROLL for (u32 group = 0; group < 8; group++) halves[group] = scratch[4 * group + t];
        }
        UNROLL for (u32 i = 0; i < 2; i++) scales[i] = token == 2 * t + i ? block.scale : scales[i];
        if (lane == token) squares = block.squares;
    }

    // Multiplies by the `index`th block of each row in a stage.
    template <class Format>
    DEVICE float4 multiply(const u8* stage, const WeightsTask& task, u32 index) const {
        constexpr u32 UNITS = BLOCK_COLUMNS / Format::COLUMNS, GROUPS = Format::COLUMNS / 32;
        const u32 g = lane_index() / 4, t = lane_index() % 4;
        const u8* starts[2];
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 skew = Format::BYTES % 16 ? (task.skews[half] + g * task.skew_step) % 16 : 0;
            starts[half] = stage + (8 * half + g) * task.pitch + skew + index * UNITS * Format::BYTES;
        }
        float sums[4] = {};
        UNROLL for (u32 unit = 0; unit < UNITS; unit++) {
            if (unit > 0 && unit * Format::COLUMNS >= columns) break;
            Format rows[2] = {{starts[0] + unit * Format::BYTES, t}, {starts[1] + unit * Format::BYTES, t}};
            UNROLL for (u32 group = 0; group < GROUPS; group++) {
                Halves first[4], second[4];
                unpack_group(rows, group, first, second);
                const uint4& x = halves[unit * GROUPS + group];
                mma(sums, first, x.x, x.y);
                mma(sums, second, x.z, x.w);
            }
        }
        return {sums[0] * scales[0], sums[1] * scales[1], sums[2] * scales[0], sums[3] * scales[1]};
    }
};
