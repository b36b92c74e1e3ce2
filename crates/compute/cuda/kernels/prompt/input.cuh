// The kernels that work on each token's row alone. A block has one token.
#pragma once

#include "../product.cuh"

constexpr u32 ROW_WARPS = 8;
// A stage of a prompt's product has this many columns of each token, in 128 bytes.
constexpr u32 STAGE_COLUMNS = 64;

// Visits the blocks of a token's input, and returns its norm. Shared memory needs a float for each block.
template <class F>
DEVICE float for_each_block(const Product& product, u32 token, F visit) {
    float* squares = (float*)shared_memory();
    const float* row = product.input + u64(source_row(product, token)) * product.columns;
    const u32 blocks = divide_up(product.columns, BLOCK_COLUMNS);
    for (u32 index = warp_index(); index < blocks; index += ROW_WARPS) {
        const u32 column = index * BLOCK_COLUMNS + 8 * lane_index();
        float x[8], gains[8];
        load_eight(x, row, column, product.columns, 0);
        load_eight(gains, product.gains, column, product.columns, 1);
        const InputBlock block(x, gains);
        if (lane_index() == 0) squares[index] = block.squares;
        visit(index, block);
    }
    sync_block();
    float total = 0;
    for (u32 index = 0; index < blocks && product.gains; index++) total += squares[index];
    return norm_of(product, total);
}

// Lays out a product's input as the tensor cores read it from shared memory.
KERNEL(stage_input, 32 * ROW_WARPS, 1, PromptProduct) {
    await_previous_kernel();
    allow_next_kernel();
    const u32 token = blockIdx.x, lane = lane_index();
    const float norm = for_each_block(arguments.product, token, [&](u32 index, const InputBlock& block) {
        u8* row = arguments.halves + ((4 * index + lane / 8) * arguments.pitch + token) * 128;
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 piece = lane / 4 % 2 * 4 + i;
            ((Halves*)(row + (piece ^ token % 8) * 16))[lane % 4] = block.halves.pairs[i];
        }
        if (lane == 0) arguments.scales[index * arguments.pitch + token] = block.scale;
    });
    if (threadIdx.x == 0) arguments.norms[token] = norm;

    // The picked addends wait in the output, so that the product need not look up their rows.
    const Product& product = arguments.product;
    for (u32 column = threadIdx.x; column < product.outputs && product.picks; column += 32 * ROW_WARPS) {
        product.output[u64(token) * product.outputs + column] =
            product.addend[u64(product.picks[token]) * product.outputs + column];
    }
}

// Stores a product's input after its norm, as the product's output.
KERNEL(normalize, 32 * ROW_WARPS, 1, Product) {
    await_previous_kernel();
    const u32 token = blockIdx.x, columns = arguments.columns;
    const float norm = for_each_block(arguments, token, [](u32, const InputBlock&) {});
    const float* row = arguments.input + u64(source_row(arguments, token)) * columns;
    for (u32 column = threadIdx.x; column < columns; column += 32 * ROW_WARPS) {
        arguments.output[u64(token) * columns + column] = row[column] * norm * arguments.gains[column];
    }
}
