// The formats whose four bits pick one of 16 levels.
#pragma once

#include "small_blocks.cuh"

// Four levels as bytes, each 128 too high.
DEVICE constexpr u32 levels(i32 a, i32 b, i32 c, i32 d) {
    return u32(a + 128) | u32(b + 128) << 8 | u32(c + 128) << 16 | u32(d + 128) << 24;
}

DEVICE u32 look_up(u32 indices, uint4 table) {
    const u32 selectors = permute(indices | indices >> 4, 0, 0x4420), within = selectors & 0x7777;
    return permute(permute(table.x, table.y, within), permute(table.z, table.w, within),
                   and_or(selectors >> 1, 0x4444, 0x3210));
}

DEVICE Eight widen_levels(uint2 indices, uint4 table, Halves scale) {
    return widen({look_up(indices.x, table), look_up(indices.y, table)}, 128, scale);
}

DEVICE uint4 iq4_levels() {
    return {levels(-127, -104, -83, -65), levels(-49, -35, -22, -10), levels(1, 13, 25, 38), levels(53, 69, 89, 113)};
}

struct IQ4NL {
    static constexpr u32 COLUMNS = 64, BYTES = 36;
    Bytes<4> unit;
    u32 t;

    DEVICE IQ4NL(const u8* at, u32 t) : unit{at}, t(t) {}

    DEVICE Eight unpack(u32 group) const {
        return widen_levels(nibbles(unit, group * 18 + 2, t), iq4_levels(), unit.half(group * 18));
    }
};

struct IQ4XS {
    static constexpr u32 COLUMNS = 256, BYTES = 136;
    Bytes<8> block;
    u32 t;
    uint2 head;

    DEVICE IQ4XS(const u8* at, u32 t) : block{at}, t(t), head(block.eight(0, 0)) {}

    DEVICE Eight unpack(u32 group) const {
        const u32 scale = (head.y >> 4 * group & 15) + 16 * (head.x >> (16 + 2 * group) & 3);
        const Halves factor = multiply(small_integers(scale, scale, 32), spread(head.x, false));
        return widen_levels(nibbles(block, 8 + group * 16, t), iq4_levels(), factor);
    }
};

struct MXFP4 {
    static constexpr u32 COLUMNS = 64, BYTES = 34;
    Bytes<1> unit;
    u32 t;

    DEVICE MXFP4(const u8* at, u32 t) : unit{at}, t(t) {}

    DEVICE Eight unpack(u32 group) const {
        // The levels are doubled, to be whole numbers.
        const uint4 table = {levels(0, 1, 2, 3), levels(4, 6, 8, 12), levels(0, -1, -2, -3), levels(-4, -6, -8, -12)};
        const Halves scale = splat(0.5F * float_of(unit.byte(group * 17) << 23));
        return widen_levels(nibbles(unit, group * 17 + 1, t), table, scale);
    }
};
