// The instructions that the kernels use beyond plain C++. Tests replace this file with an emulation.
//
// `HOPPER` is 1 for sm_90a, and 0 for the path that every card from sm_80 on can run. Every function that
// names the warp must be called by all of its lanes.
#pragma once

#include "types.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(name, threads, blocks, Arguments) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Arguments arguments)

extern __shared__ __align__(1024) u8 shared_bytes[];

DEVICE u8* shared_memory() { return shared_bytes; }
DEVICE u32 shared_address(const void* at) { return u32(__cvta_generic_to_shared(at)); }
DEVICE u32 cycles() { return u32(clock()); }

// Hides where a value comes from. Else the compiler works out all that follows from it once, and spills that.
DEVICE u32 opaque(u32 x) {
    asm volatile("" : "+r"(x));
    return x;
}

DEVICE void trap() { asm volatile("trap;"); }

template <u32 NANOSECONDS>
DEVICE void nap() {
    if (NANOSECONDS > 0) __nanosleep(NANOSECONDS);
}

// Numbers

DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 permute(u32 low, u32 high, u32 selectors) { return __byte_perm(low, high, selectors); }
DEVICE u32 funnel_shift(u32 low, u32 high, u32 bits) { return __funnelshift_r(low, high, bits); }

DEVICE u32 and_or(u32 x, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(set));
    return x;
}

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE Halves to_halves(float low, float high) {
    Halves both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

DEVICE float from_half(u16 half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}

DEVICE Halves subtract(Halves a, Halves b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE Halves multiply(Halves a, Halves b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE Halves multiply_add(Halves a, Halves b, Halves c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// One half in both places. In this form it costs no instruction.
DEVICE Halves spread(Halves both, bool is_high) {
    if (is_high) asm("{.reg .f16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(both));
    else asm("{.reg .f16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(both));
    return both;
}

// Warps

DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 shuffle(u32 x, u32 lane) { return __shfl_sync(~0U, x, lane); }
DEVICE u32 shuffle_in_quad(u32 x, u32 lane) { return __shfl_sync(~0U, x, lane, 4); }
DEVICE u32 shuffle_xor(u32 x, u32 mask) { return __shfl_xor_sync(~0U, x, mask); }
DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(~0U, x); }
DEVICE bool warp_any(bool is_so) { return __any_sync(~0U, is_so); }

// Waits for the first `threads` of the block.
DEVICE void sync_threads(u32 threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }
DEVICE void sync_block() { __syncthreads(); }

// Tensor cores

DEVICE uint4 load_matrices(const u8* row) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(shared_address(row))
                 : "memory");
    return r;
}

DEVICE uint4 load_transposed(const u8* row) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(shared_address(row))
                 : "memory");
    return r;
}

DEVICE void mma(float (&c)[4], const Halves (&a)[4], Halves b0, Halves b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Memory that another block may be writing. Each word is read or written whole. These take a predicate, as an
// `if` would become a branch, and put the accesses in series.

// Returns 0 unless the word is wanted.
DEVICE float load_relaxed(const float* at, bool is_wanted) {
    float x = 0;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.f32 %0, [%1];}"
                 : "+f"(x)
                 : "l"(at), "r"(u32(is_wanted)));
    return x;
}

// Leaves `to` as it is, unless the words are wanted.
DEVICE void load_four_relaxed(float* to, const float* at, bool is_wanted) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4];}"
                 : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
                 : "l"(at), "r"(u32(is_wanted)));
}

DEVICE void store_relaxed(float* at, u32 word, bool is_wanted) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.gpu.global.u32 [%0], %1;}" ::"l"(at), "r"(word),
                 "r"(u32(is_wanted)));
}

DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }

// Barriers in shared memory

DEVICE void barrier_init(Barrier* barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(Barrier* barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE bool barrier_has_passed(Barrier* barrier, u32 parity) {
#if HOPPER
#define WAIT "try_wait"
#else
#define WAIT "test_wait"
#endif
    u32 has_passed;
    asm volatile("{.reg .pred p; mbarrier." WAIT ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(has_passed)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
    return has_passed;
}

// Copies to shared memory

// Starts to copy 16 bytes, or to write zeros if they are not wanted. It takes no cache policy: with one, ptxas
// from 12.8 to 13.3 may emit an illegal instruction.
DEVICE void copy_16(u8* to, const void* from, bool is_wanted) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(is_wanted ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <u32 PENDING_GROUPS>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// Makes the barrier wait for this thread's copies too.
DEVICE void barrier_expect_copies(Barrier* barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

#if HOPPER

DEVICE u64 cache_policy(Reads reads) {
    u64 policy;
    if (reads == Reads::ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// True in one lane. The compiler then keeps a bulk copy's operands in the warp's own registers.
DEVICE bool is_elected() {
    u32 is_so;
    asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(is_so));
    return is_so;
}

DEVICE void barrier_expect_bytes(Barrier* barrier, u32 bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

DEVICE void copy_bulk(u8* to, const u8* from, u32 bytes, Barrier* barrier, Reads reads) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(cache_policy(reads))
        : "memory");
}

DEVICE void prefetch_bulk(const u8* from, u32 bytes, Reads reads) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
                 "l"(cache_policy(reads)));
}

// Orders ordinary accesses to shared memory before later bulk copies.
DEVICE void fence_for_bulk_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A kernel may start before the one before it has ended. Until it has waited, it touches only weights.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Products of four warps at once, which run in the background

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <u32 PENDING_GROUPS>
DEVICE void await_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// Keeps the compiler from moving a use of the register across a `wgmma` or its wait.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)); }

// clang-format off
#define TEN(d) "%" #d "0,%" #d "1,%" #d "2,%" #d "3,%" #d "4,%" #d "5,%" #d "6,%" #d "7,%" #d "8,%" #d "9,"
#define C4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define C16(i) C4(i), C4((i) + 1), C4((i) + 2), C4((i) + 3)
// `b` is in rows of 128 swizzled bytes, one for each column of `c`, of which `step` picks 32.
// Without `adds`, `c` starts from zero.
#define WGMMA(N, START, ADDS, OPERANDS, ...) \
    DEVICE void wgmma(float (&c)[(N) / 8][4], const Halves (&a)[4], const u8* b, u32 step, bool adds) { \
        const u32 start = (shared_address(b) >> 4) + 2 * step; \
        asm volatile("{.reg .pred p; .reg .b64 d; setp.ne.u32 p, " ADDS ", 0; mov.b64 d, {" START ", 0x40000040};" \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" OPERANDS ", d, p, 1, 1, 0;}" \
                     : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(start), "r"(u32(adds))); \
    }
WGMMA(32, "%20", "%21", TEN() "%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}", C16(0))
WGMMA(64, "%36", "%37", TEN() TEN(1) TEN(2) "%30,%31}, {%32,%33,%34,%35}", C16(0), C16(4))
WGMMA(128, "%68", "%69", TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63}, {%64,%65,%66,%67}",
      C16(0), C16(4), C16(8), C16(12))
// clang-format on

#else

DEVICE void fence_for_bulk_copies() {}
DEVICE void await_previous_kernel() {}
DEVICE void allow_next_kernel() {}

#endif
