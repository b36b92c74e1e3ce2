// Weights that are not quantised. They are rounded to F16 like the others.
#pragma once

#include "unit.cuh"

template <u32 SIZE>
struct Floats {
    static constexpr u32 COLUMNS = 64, BYTES = 64 * SIZE;
    const u8* mine;

    DEVICE Floats(const u8* at, u32 t) : mine(at + 8 * SIZE * t) {}

    DEVICE uint4 words(u32 group, u32 index = 0) const { return ((const uint4*)(mine + 32 * SIZE * group))[index]; }
};

struct F16 : Floats<2> {
    using Floats::Floats;

    DEVICE Eight unpack(u32 group) const {
        const uint4 w = words(group);
        return {{permute(w.x, w.y, 0x5410), permute(w.x, w.y, 0x7632), permute(w.z, w.w, 0x5410),
                 permute(w.z, w.w, 0x7632)}};
    }
};

struct BF16 : Floats<2> {
    using Floats::Floats;

    DEVICE Eight unpack(u32 group) const {
        const uint4 w = words(group);
        const auto low = [](u32 word) { return float_of(word << 16); };
        const auto high = [](u32 word) { return float_of(word & 0xffff0000); };
        return to_eight({low(w.x), high(w.x), low(w.y), high(w.y), low(w.z), high(w.z), low(w.w), high(w.w)});
    }
};

struct F32 : Floats<4> {
    using Floats::Floats;

    DEVICE Eight unpack(u32 group) const {
        const uint4 a = words(group, 0), b = words(group, 1);
        return to_eight({float_of(a.x), float_of(a.y), float_of(a.z), float_of(a.w), float_of(b.x), float_of(b.y),
                         float_of(b.z), float_of(b.w)});
    }
};
