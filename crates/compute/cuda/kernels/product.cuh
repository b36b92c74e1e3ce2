// The arithmetic of a product, which the decode kernel and the prompt kernels share so that they give the same bits.
//
// The input is cut into blocks of 256 columns. Each block of each token is scaled by a power of two to fit F16,
// so no value overflows. The tensor cores sum a block from zero, 16 columns at a time, and the blocks' sums are
// then added in order. The RMS norm's division comes last, as it needs all the blocks.
#pragma once

#include "arguments.cuh"
#include "formats/all.cuh"
#include "vectors.cuh"

constexpr u32 BLOCK_COLUMNS = 256;

// A lane's eight columns of one token's block.
struct InputBlock {
    Eight halves;
    float scale;    // what the halves must be multiplied by
    float squares;  // the sum over the block, before the gains

    DEVICE InputBlock(const float (&x)[8], const float (&gains)[8]) {
        float gained[8], sum = 0;
        u32 top = 0;
        UNROLL for (u32 i = 0; i < 8; i++) {
            gained[i] = x[i] * gains[i];
            top = greatest(top, bits_of(fabsf(gained[i])));
            sum = fmaf(x[i], x[i], sum);
        }
        // The greatest value becomes at least 2^14. The floor keeps the scaled sums clear of subnormal numbers.
        const u32 exponent = greatest(warp_max(top) >> 23, 127 - 60) - 14;
        UNROLL for (float& value : gained) value *= float_of((2 * 127 - exponent) << 23);
        halves = to_eight(gained);
        scale = float_of(exponent << 23);
        squares = sum_over<32>(sum);
    }
};

// Eight floats from `column` on, or `otherwise` if there are none.
DEVICE void load_eight(float (&x)[8], const float* row, u32 column, u32 columns, float otherwise) {
    UNROLL for (u32 i = 0; i < 8; i += 4) {
        float4 four = {otherwise, otherwise, otherwise, otherwise};
        if (row && column < columns) four = *(const float4*)(row + column + i);
        x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    }
}

DEVICE float inverse_rms(float squares, u32 count, float epsilon) { return rsqrtf(squares / float(count) + epsilon); }

DEVICE float norm_of(const Product& product, float squares) {
    return product.gains ? inverse_rms(squares, product.columns, product.epsilon) : 1;
}

DEVICE u32 source_row(const Product& product, u32 token) { return product.picks ? product.picks[token] : token; }

// The tensor cores' first operands for one group of 32 columns, from the rows `g` and `g + 8` of a strip.
template <class Format>
DEVICE void unpack_group(Format (&rows)[2], u32 group, Halves (&first)[4], Halves (&second)[4]) {
    UNROLL for (u32 half = 0; half < 2; half++) {
        const Eight weights = rows[half].unpack(group);
        first[half] = weights.pairs[0], first[half + 2] = weights.pairs[1];
        second[half] = weights.pairs[2], second[half + 2] = weights.pairs[3];
    }
}

// One half of a strip: eight rows of a matrix, some of which may lie past its end. A gated product's strip has
// the same rows of both matrices.
struct HalfStrip {
    const Matrix* matrix;
    u32 first_row;

    DEVICE HalfStrip(const Product& product, u32 strip, u32 half) {
        if (product.is_gated) {
            matrix = &product.matrices[half];
            first_row = strip * 8;
            return;
        }
        const auto has_begun = [&](u32 index) { return u32(strip * 16 >= product.matrices[index].first_output); };
        matrix = &product.matrices[has_begun(1) + has_begun(2)];
        first_row = strip * 16 + half * 8 - matrix->first_output;
    }

    DEVICE u32 rows() const { return least(matrix->rows - least(first_row, matrix->rows), 8); }
    DEVICE const u8* data(u32 row) const {
        return matrix->data + u64(least(first_row + row, matrix->rows - 1)) * matrix->row_bytes;
    }
};

// Turns the sums of rows `g` and `g + 8` of a strip into outputs.
struct StripOutput {
    u32 pitch, column;
    float biases[2];
    bool exists[2];

    DEVICE StripOutput(const Product& product, u32 strip) : pitch(product.outputs) {
        const u32 g = lane_index() / 4;
        column = strip * (product.is_gated ? 8 : 16) + g;
        exists[0] = column < pitch, exists[1] = column + 8 < pitch && !product.is_gated;
        UNROLL for (u32 half = 0; half < 2; half++) {
            const HalfStrip rows(product, strip, half);
            biases[half] = load_relaxed(rows.matrix->bias + rows.first_row + g, rows.matrix->bias && g < rows.rows());
        }
    }

    // `load(address, is_wanted)` reads what is added to a token's outputs, from that row of `addend`.
    template <class F>
    DEVICE void read(float (&addends)[2], const float* addend, u32 row, bool is_wanted, F&& load) const {
        const float* at = addend + column + u64(row) * pitch;
        UNROLL for (u32 half = 0; half < 2; half++) addends[half] = load(at + 8 * half, is_wanted && exists[half]);
    }

    DEVICE void store(float* output, bool is_gated, u32 token, bool is_wanted, float2 sums, float norm,
                      const float (&addends)[2]) const {
        float values[2] = {fmaf(sums.x, norm, biases[0]), fmaf(sums.y, norm, biases[1])};
        if (is_gated) values[0] = values[0] * reciprocal(1 + power_of_two(-LOG2_E * values[0])) * values[1];
        float* at = output + column + u64(token) * pitch;
        UNROLL for (u32 half = 0; half < (is_gated ? 1 : 2); half++) {
            publish(at + 8 * half, values[half] + addends[half], is_wanted && exists[half]);
        }
    }
};
