// RoPE's angles, and the kernel that rotates cached keys once more when llama.cpp moves them.
#pragma once

#include "arguments.cuh"
#include "warp.cuh"

// The cosine and the sine for a pair of a head.
DEVICE float2 find_rotation(const Rope& rope, i32 position, u32 pair) {
    float plain = float(position) * powf(rope.ratio, float(pair));
    if (rope.divisors) plain /= rope.divisors[pair];
    const float height = (float(pair) - rope.ramp[0]) / fmaxf(rope.ramp[1] - rope.ramp[0], 0.001F);
    const float kept = (1 - fminf(fmaxf(height, 0), 1)) * rope.extrapolation;
    const float angle = rope.stretch * plain * (1 - kept) + plain * kept;
    return {cosf(angle) * rope.magnitude, sinf(angle) * rope.magnitude};
}

DEVICE u32 place_in_head(u32 pair, u32 side, u32 width, bool is_interleaved) {
    return is_interleaved ? 2 * pair + side : pair + side * width / 2;
}

// The result is always finite, so a key that is hidden adds exactly nothing.
DEVICE Halves rotate(float x, float y, float2 by) {
    const auto finite = [](float value) { return fminf(fmaxf(value, -65504.F), 65504.F); };
    return to_halves(finite(fmaf(x, by.x, -y * by.y)), finite(fmaf(x, by.y, y * by.x)));
}

// A block has a cell, and a thread one pair of each of its heads.
KERNEL(shift, 64, 1, Shift) {
    const u32 pair = threadIdx.x, width = arguments.head_width;
    if (2 * pair >= width) return;
    const float2 by = find_rotation(arguments.rope, arguments.positions[blockIdx.x], pair);
    for (u32 head = 0; head < arguments.heads; head++) {
        u16* key = arguments.keys + (u64(blockIdx.x) * arguments.heads + head) * width;
        u16& x = key[place_in_head(pair, 0, width, arguments.is_interleaved)];
        u16& y = key[place_in_head(pair, 1, width, arguments.is_interleaved)];
        const Halves both = rotate(from_half(x), from_half(y), by);
        x = u16(both), y = u16(both >> 16);
    }
}
