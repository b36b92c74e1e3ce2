// What the formats of weights share.
//
// A format unpacks one unit of one row to F16: `COLUMNS` weights in `BYTES` bytes. The four lanes of a quad
// work on the same unit. `unpack(group)` gives lane `t` the weights `8t` to `8t + 7` of that group of 32.
#pragma once

#include "../warp.cuh"

// Eight numbers in the order 0, 2, 1, 3, 4, 6, 5, 7, in which bytes are cheapest to widen.
struct Eight {
    Halves pairs[4];
};

DEVICE Eight to_eight(const float (&x)[8]) {
    return {{to_halves(x[0], x[2]), to_halves(x[1], x[3]), to_halves(x[4], x[6]), to_halves(x[5], x[7])}};
}

// The F16 number 1024 + n has the bits of 1024, plus n.
DEVICE constexpr Halves above_1024(u32 n) { return (0x6400 + n) * 0x10001; }
DEVICE Halves negate(Halves x) { return x ^ 0x80008000; }
DEVICE Halves splat(float x) { return to_halves(x, x); }

// The integers `low - zero` and `high - zero`, for arguments under 1024.
DEVICE Halves small_integers(u32 low, u32 high, u32 zero) {
    return subtract(permute(low, high, 0x5410) | above_1024(0), above_1024(zero));
}

// A unit's bytes, at an address that is a multiple of `ALIGNMENT`. Words may be read at any offset.
template <u32 ALIGNMENT>
struct Bytes {
    const u8* start;

    DEVICE u32 byte(u32 offset) const { return start[offset]; }
    DEVICE Halves half(u32 offset) const { return spread(*(const u16*)(start + offset), false); }

    // The eight bytes at `offset + 8 * index`. `offset` should be a constant.
    DEVICE uint2 eight(u32 offset, u32 index) const {
        if (ALIGNMENT >= 8 && offset % 8 == 0) return *(const uint2*)(start + offset + 8 * index);
        const u32 skew = (ALIGNMENT >= 4 ? 0 : u32(u64(start)) % 4) + offset % 4;
        const u32* words = (const u32*)(start + offset + 8 * index - skew % 4);
        if (ALIGNMENT >= 4 && skew == 0) return {words[0], words[1]};
        return {funnel_shift(words[0], words[1], 8 * skew), funnel_shift(words[1], words[2], 8 * skew)};
    }
};

// Bits `from` on of each byte, `COUNT` of them, moved to bit `to`.
template <u32 COUNT>
DEVICE uint2 field(uint2 bytes, u32 from, u32 to = 0) {
    const u32 mask = ((1U << COUNT) - 1) * 0x01010101 << to;
    if (from < to) return {bytes.x << (to - from) & mask, bytes.y << (to - from) & mask};
    return {bytes.x >> (from - to) & mask, bytes.y >> (from - to) & mask};
}

DEVICE uint2 join(uint2 a, uint2 b) { return {a.x | b.x, a.y | b.y}; }

// `(byte - zero) * scale + offset` for eight bytes.
DEVICE Eight widen(uint2 bytes, u32 zero, Halves scale, Halves offset = 0) {
    Eight weights;
    UNROLL for (u32 i = 0; i < 4; i++) {
        const Halves biased = permute(i < 2 ? bytes.x : bytes.y, 0x64646464, i % 2 ? 0x4341 : 0x4240);
        weights.pairs[i] = multiply_add(subtract(biased, above_1024(zero)), scale, offset);
    }
    return weights;
}

// The same for each byte's low or high nibble, which need not be moved first: 64 + n has n in bits 4 to 7.
DEVICE Eight widen_nibbles(uint2 bytes, bool is_high, u32 zero, Halves scale, Halves offset = 0) {
    const u32 mask = is_high ? 0x00f000f0 : 0x000f000f, bias = is_high ? 0x54005400 : above_1024(0);
    Eight weights;
    UNROLL for (u32 i = 0; i < 4; i++) {
        const Halves biased = and_or((i < 2 ? bytes.x : bytes.y) >> i % 2 * 8, mask, bias);
        weights.pairs[i] = multiply_add(subtract(biased, bias + (zero * 0x11111111 & mask)), scale, offset);
    }
    return weights;
}
