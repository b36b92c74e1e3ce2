// The formats with blocks of 32 weights. A unit is two blocks.
#pragma once

#include "unit.cuh"

// A lane's quants from the 16 bytes at `offset`, whose low nibbles are a block's first half.
template <u32 ALIGNMENT>
DEVICE uint2 nibbles(Bytes<ALIGNMENT> bytes, u32 offset, u32 t) {
    return field<4>(bytes.eight(offset, t % 2), t / 2 * 4);
}

// Q4_0, Q4_1, Q5_0 and Q5_1. A block has a scale, perhaps an offset, perhaps 32 fifth bits, and the nibbles.
template <u32 BITS, bool HAS_OFFSET>
struct Linear {
    static constexpr u32 HEAD = HAS_OFFSET ? 4 : 2, BLOCK = HEAD + 4 * BITS, COLUMNS = 64, BYTES = 2 * BLOCK;
    Bytes<4> unit;
    u32 t;

    DEVICE Linear(const u8* at, u32 t) : unit{at}, t(t) {}

    DEVICE Eight unpack(u32 group) const {
        const u32 block = group * BLOCK;
        uint2 quants = nibbles(unit, block + BLOCK - 16, t);
        if (BITS == 5) {
            // The product puts each of four bits in a byte of its own.
            const u32 fifths = unit.byte(block + HEAD + t), fan_out = 0x02040810;
            quants = join(quants, {fifths % 16 * fan_out & 0x10101010, fifths / 16 * fan_out & 0x10101010});
        }
        if (HAS_OFFSET) return widen(quants, 0, unit.half(block), unit.half(block + 2));
        return widen(quants, 1 << (BITS - 1), unit.half(block));
    }
};

struct Q8 {
    static constexpr u32 COLUMNS = 64, BYTES = 68;
    Bytes<4> unit;
    u32 t;

    DEVICE Q8(const u8* at, u32 t) : unit{at}, t(t) {}

    DEVICE Eight unpack(u32 group) const {
        const uint2 quants = unit.eight(group * 34 + 2, t);
        return widen({quants.x ^ 0x80808080, quants.y ^ 0x80808080}, 128, unit.half(group * 34));
    }
};
