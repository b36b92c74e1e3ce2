// The kernels' `ptx.cuh`, on the CPU. Copies finish at once, and the tensor cores round each sum once.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "threads.h"
#include "types.cuh"

#define DEVICE inline
#define UNROLL
#define UNROLL_4
#define NO_UNROLL
#define KERNEL(name, threads, blocks, Arguments)                                                               \
    void name(const Arguments& arguments);                                                                     \
    const bool name##_is_listed = list({#name, threads, [](const void* it) { name(*(const Arguments*)it); }}); \
    void name(const Arguments& arguments)

inline std::vector<Kernel> kernels;

inline bool list(Kernel kernel) {
    kernels.push_back(kernel);
    return true;
}

template <class T>
struct alignas(2 * sizeof(T)) Two {
    T x, y;
};

template <class T>
struct alignas(4 * sizeof(T)) Four {
    T x, y, z, w;
};

using uint2 = Two<u32>;
using uint4 = Four<u32>;
using float2 = Two<float>;
using float4 = Four<float>;

inline void require(bool holds) {
    if (!holds) trap();
}

inline u32 cycles() {
    static u32 now;
    return now += 1000;
}

template <u32 NANOSECONDS>
void nap() {
    yield_warp();
}

// Numbers

inline u32 bits_of(float x) { return std::bit_cast<u32>(x); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 funnel_shift(u32 low, u32 high, u32 bits) { return u32((u64(high) << 32 | low) >> bits % 32); }
inline u32 and_or(u32 x, u32 mask, u32 set) { return (x & mask) | set; }
inline float power_of_two(float x) { return exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

inline u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (u32 i = 0; i < 4; i++) result |= u32((u64(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

inline float from_half(u16 half) { return float(std::bit_cast<_Float16>(half)); }
inline float half_of(Halves both, u32 index) { return from_half(u16(both >> 16 * index)); }

inline Halves to_halves(float low, float high) {
    return std::bit_cast<u16>(_Float16(low)) | u32(std::bit_cast<u16>(_Float16(high))) << 16;
}

inline Halves multiply_add(Halves a, Halves b, Halves c) {
    const auto one = [&](u32 i) { return half_of(a, i) * half_of(b, i) + half_of(c, i); };
    return to_halves(one(0), one(1));
}

inline Halves subtract(Halves a, Halves b) { return multiply_add(b, to_halves(-1, -1), a); }
inline Halves multiply(Halves a, Halves b) { return multiply_add(a, b, 0); }
inline Halves spread(Halves both, bool is_high) { return (is_high ? both >> 16 : both & 0xffff) * 0x10001; }

// Warps

// Every lane's `value`.
template <class T>
const std::array<T, 32>& gather(const T& value) {
    static_assert(32 * sizeof(T) <= sizeof(Exchange));
    auto& all = *(std::array<T, 32>*)&next_exchange();
    all[threadIdx.x % 32] = value;
    sync_warp();
    return all;
}

inline u32 shuffle(u32 x, u32 lane) { return gather(x)[lane % 32]; }
inline u32 shuffle_in_quad(u32 x, u32 lane) { return shuffle(x, threadIdx.x / 4 * 4 + lane); }
inline u32 shuffle_xor(u32 x, u32 mask) { return shuffle(x, threadIdx.x ^ mask); }
inline u32 warp_max(u32 x) { return std::ranges::max(gather(x)); }
inline bool is_elected() { return shuffle(threadIdx.x, 0) == threadIdx.x; }
inline bool warp_any(bool is_so) { return warp_max(is_so); }

// Tensor cores

template <class F>
uint4 load_four_matrices(const u8* row, F element) {
    require(is_in_shared_memory(row, 16) && u64(row) % 16 == 0);
    const auto& rows = gather(*(const std::array<u16, 8>*)row);
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto word = [&](size_t i) {
        return element(&rows[8 * i], g, 2 * t) | element(&rows[8 * i], g, 2 * t + 1) << 16;
    };
    return {word(0), word(1), word(2), word(3)};
}

inline uint4 load_matrices(const u8* row) {
    return load_four_matrices(row, [](auto* matrix, u32 g, u32 column) -> u32 { return matrix[g][column]; });
}

inline uint4 load_transposed(const u8* row) {
    return load_four_matrices(row, [](auto* matrix, u32 g, u32 column) -> u32 { return matrix[column][g]; });
}

// The rows of the first operand, and then the columns of the second.
struct Operands {
    float lines[16 + 8][16];

    static const Operands& gather(const Halves (&a)[4], Halves b0, Halves b1) {
        auto& all = *(Operands*)&next_exchange();
        const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        for (u32 i = 0; i < 8; i++) all.lines[g + i / 2 % 2 * 8][i / 4 * 8 + 2 * t + i % 2] = half_of(a[i / 2], i % 2);
        for (u32 i = 0; i < 4; i++) all.lines[16 + g][i / 2 * 8 + 2 * t + i % 2] = half_of(i < 2 ? b0 : b1, i % 2);
        sync_warp();
        return all;
    }

    // Adds to the lane's sums of column `2t + side`.
    void add(float (&c)[4], u32 side, const float (&column)[16]) const {
        for (u32 half = 0; half < 2; half++) {
            const auto& row = lines[threadIdx.x % 32 / 4 + 8 * half];
            double sums[4] = {};
            for (u32 k = 0; k < 16; k++) sums[k % 4] += row[k] * column[k];
            c[2 * half + side] = float(c[2 * half + side] + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
        }
    }
};

inline void mma(float (&c)[4], const Halves (&a)[4], Halves b0, Halves b1) {
    const Operands& all = Operands::gather(a, b0, b1);
    for (u32 side = 0; side < 2; side++) all.add(c, side, all.lines[16 + threadIdx.x % 4 * 2 + side]);
}

template <u32 N>
void wgmma(float (&c)[N][4], const Halves (&a)[4], const u8* b, u32 step, bool adds) {
    const Operands& all = Operands::gather(a, 0, 0);
    if (!adds) std::memset(c, 0, sizeof c);
    for (u32 i = 0; i < 2 * N; i++) {
        const u64 start = u64(b) + u64(32) * step + u64(128) * (i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
        float column[16];
        for (u64 k = 0; k < 16; k++) column[k] = from_half(*(const u16*)((start + 2 * k) ^ (start / 128 % 8 * 16)));
        all.add(c[i / 2], i % 2, column);
    }
}

// Memory

inline float load_relaxed(const float* at, bool is_wanted) { return is_wanted ? *at : 0; }

inline void load_four_relaxed(float* to, const float* at, bool is_wanted) {
    if (!is_wanted) return;
    require(u64(at) % 16 == 0);
    std::memcpy(to, at, 16);
}

inline void store_relaxed(float* at, u32 word, bool is_wanted) {
    if (is_wanted) *at = float_of(word);
}

struct BarrierState {
    u8 arrivals, pending;
    u16 parity;
    i32 bytes;

    static BarrierState& of(Barrier* barrier) {
        require(is_in_shared_memory(barrier, sizeof *barrier));
        return *(BarrierState*)barrier;
    }
};

inline void barrier_init(Barrier* barrier, u32 arrivals) {
    BarrierState::of(barrier) = {u8(arrivals), u8(arrivals), 0, 0};
}
inline bool barrier_has_passed(Barrier* barrier, u32 parity) { return BarrierState::of(barrier).parity != parity; }
inline void barrier_expect_bytes(Barrier* barrier, u32 bytes) { BarrierState::of(barrier).bytes += i32(bytes); }

inline void barrier_arrive(Barrier* barrier) {
    BarrierState& state = BarrierState::of(barrier);
    if (--state.pending > 0) return;
    require(state.bytes == 0);
    state.pending = state.arrivals, state.parity ^= 1;
}

inline void copy_aligned(u8* to, const void* from, u32 bytes) {
    require(is_in_shared_memory(to, bytes) && (u64(to) | u64(from) | bytes) % 16 == 0);
    std::memcpy(to, from, bytes);
}

inline void copy_16(u8* to, const void* from, bool is_wanted) {
    const uint4 zeros = {};
    copy_aligned(to, is_wanted ? from : &zeros, 16);
}

inline void copy_bulk(u8* to, const u8* from, u32 bytes, Barrier* barrier, Reads) {
    copy_aligned(to, from, bytes);
    BarrierState::of(barrier).bytes -= i32(bytes);
}

// What changes only speed, or waits for what is done already

inline u32 opaque(u32 x) { return x; }
inline void prefetch_line(const void*) {}
inline void prefetch_bulk(const u8*, u32, Reads) {}
inline void commit_copies() {}
inline void barrier_expect_copies(Barrier*) {}
inline void fence_for_bulk_copies() {}
inline void await_previous_kernel() {}
inline void allow_next_kernel() {}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
inline void pin(auto&) {}

template <u32>
void await_copies() {}
template <u32>
void await_wgmma() {}
