// The K quants: blocks of 256 weights, with a small scale for each 16 or 32 of them.
#pragma once

#include "unit.cuh"

struct Q2K {
    static constexpr u32 COLUMNS = 256, BYTES = 84;
    Bytes<4> block;
    u32 t;

    DEVICE Q2K(const u8* at, u32 t) : block{at}, t(t) {}

    DEVICE Eight unpack(u32 group) const {
        const u32 both = block.byte(2 * group + t / 2);
        const Halves factors = multiply(small_integers(both % 16, both / 16, 0), *(const Halves*)(block.start + 80));
        const uint2 quants = field<2>(block.eight(16 + group / 4 * 32, t), group % 4 * 2);
        return widen(quants, 0, spread(factors, false), negate(spread(factors, true)));
    }
};

struct Q3K {
    static constexpr u32 COLUMNS = 256, BYTES = 110;
    Bytes<2> block;
    u32 t;

    DEVICE Q3K(const u8* at, u32 t) : block{at}, t(t) {}

    DEVICE Eight unpack(u32 group) const {
        const u32 low = block.byte(96 + group % 4 * 2 + t / 2) >> group / 4 * 4 & 15;
        const u32 high = block.byte(104 + group % 2 * 2 + t / 2) >> group / 2 * 2 & 3, scale = low + 16 * high;
        const uint2 quants =
            join(field<2>(block.eight(32 + group / 4 * 32, t), group % 4 * 2), field<1>(block.eight(0, t), group, 2));
        return widen(quants, 4, multiply(small_integers(scale, scale, 32), block.half(108)));
    }
};

// The start of a Q4_K or Q5_K block. Lane `t` works out the factors of groups `2t` and `2t + 1` for its quad.
struct ScalesAndMins {
    Halves scales, offsets;

    DEVICE ScalesAndMins(const u8* block, u32 t) {
        const uint4 head = *(const uint4*)block;
        const u32 upper = t / 2, pair = t % 2 ? 0x4342 : 0x4140;
        const u32 scale_bytes = and_or(upper ? head.w : head.y, 0x0f0f0f0f, head.y >> 2 * upper & 0x30303030);
        const u32 min_bytes = and_or(upper ? head.w >> 4 : head.z, 0x0f0f0f0f, head.z >> 2 * upper & 0x30303030);
        scales = multiply(subtract(permute(scale_bytes, 0x64646464, pair), above_1024(0)), spread(head.x, false));
        offsets = multiply(subtract(above_1024(0), permute(min_bytes, 0x64646464, pair)), spread(head.x, true));
    }
};

// The factors of two neighbouring groups, which are fetched for the first.
struct GroupFactors {
    Halves scales = 0, offsets = 0;

    DEVICE void fetch(const ScalesAndMins& all, u32 group) {
        if (group % 2 == 1) return;
        scales = shuffle_in_quad(all.scales, group / 2);
        offsets = shuffle_in_quad(all.offsets, group / 2);
    }
};

struct Q4K {
    static constexpr u32 COLUMNS = 256, BYTES = 144;
    Bytes<16> block;
    u32 t;
    ScalesAndMins all;
    GroupFactors two;
    uint2 quants = {};

    DEVICE Q4K(const u8* at, u32 t) : block{at}, t(t), all(at, t) {}

    DEVICE Eight unpack(u32 group) {
        const bool is_odd = group % 2;
        two.fetch(all, group);
        if (!is_odd) quants = block.eight(16 + group * 16, t);
        return widen_nibbles(quants, is_odd, 0, spread(two.scales, is_odd), spread(two.offsets, is_odd));
    }
};

struct Q5K {
    static constexpr u32 COLUMNS = 256, BYTES = 176;
    Bytes<16> block;
    u32 t;
    ScalesAndMins all;
    GroupFactors two;
    uint2 high, low = {};

    DEVICE Q5K(const u8* at, u32 t) : block{at}, t(t), all(at, t), high(block.eight(16, t)) {}

    DEVICE Eight unpack(u32 group) {
        const bool is_odd = group % 2;
        two.fetch(all, group);
        if (!is_odd) low = block.eight(48 + group * 16, t);
        const uint2 quants = join(field<4>(low, group % 2 * 4), field<1>(high, group, 4));
        return widen(quants, 0, spread(two.scales, is_odd), spread(two.offsets, is_odd));
    }
};

struct Q6K {
    static constexpr u32 COLUMNS = 256, BYTES = 210;
    Bytes<2> block;
    u32 t;
    Halves factor, scales = 0;
    uint2 high = {}, low[2] = {};

    DEVICE Q6K(const u8* at, u32 t) : block{at}, t(t), factor(block.half(208)) {}

    DEVICE Eight unpack(u32 group) {
        if (group % 4 == 0) high = block.eight(128 + group * 8, t);
        if (group % 4 < 2) low[group % 2] = block.eight(group / 4 * 64 + group % 2 * 32, t);
        if (group % 2 == 0) {
            const u32 at = 192 + 2 * group + t / 2;
            const Halves biased = permute(block.byte(at), block.byte(at + 2), 0x5410) ^ above_1024(128);
            scales = multiply(subtract(biased, above_1024(128)), factor);
        }
        const uint2 quants = join(field<4>(low[group % 2], group % 4 / 2 * 4), field<2>(high, group % 4 * 2, 4));
        return widen(quants, 32, spread(scales, group % 2));
    }
};
