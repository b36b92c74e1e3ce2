// What the decode kernel's warps share: their roles, the order of the work, and the ring of stages.
#pragma once

#include "../attention.cuh"

constexpr u32 MATH_WARPS = 16, LOAD_WARP = 16, FIRST_FINISH_WARP = 17, PREFETCH_WARP = 19, DECODE_THREADS = 20 * 32;
// The most stages in the ring.
constexpr u32 SLOTS = 8;
// A math warp holds one block of input for an octet of tokens, and there are one or two `OCTETS`. A chunk is
// the blocks that all the math warps hold.
template <u32 OCTETS>
constexpr u32 CHUNK_BLOCKS = MATH_WARPS / OCTETS;
// The strips that use one chunk of the input before the next chunk is fetched.
constexpr u32 RUN_STRIPS = 8;
// The most query heads that share a pass over one KV head.
constexpr u32 PASS_HEADS = 8;

// Up to a chunk of one strip's weights.
struct alignas(16) WeightsTask {
    u32 type;
    u32 pitch;
    u8 skews[2];   // modulo 16: how far each half's first row lies from the start of its copy,
    u8 skew_step;  // and how much further each next row
    u8 finisher;
    u8 first_block;  // of the chunk
    u8 blocks;
    bool ends_chunk;
    u32 chunk;

    DEVICE u32 kib() const { return divide_up(16 * pitch, 1024); }
};

// A span of one KV head, for one token.
struct SpanTask {
    static constexpr u8 NOT_HERE = 0xff;
    u32 token, first_head, heads, range, first_key;
    bool has_new_rows;
    u8 new_rows[MAX_DECODE_TOKENS];  // for each token of the step, the place of its key in the span
};

// What the math warps are to do with a stage. A run of stages has one chunk of input, or is one range of keys.
struct alignas(16) Task {
    enum class Kind : u8 { WEIGHTS, SPAN, STOP };
    u32 phase;   // among the load warp's copies
    u32 offset;  // in shared memory
    Kind kind;
    bool ends_run;
    WeightsTask weights;
    SpanTask span;
};

// The start of shared memory. The ring follows.
template <u32 OCTETS>
struct alignas(128) Control {
    // From the math warps to each finish warp.
    float4 sums[2][MATH_WARPS][32];
    float squares[2][MATH_WARPS][8];
    Barrier sums_full[2], sums_empty[2];

    float4 carried[RUN_STRIPS][OCTETS][32];  // a finish warp's sums over the earlier chunks
    uint4 inputs[MATH_WARPS][32];            // where a math warp rearranges a block of input
    u16 queries[PASS_HEADS][128 + 8];
    float2 scores[2][SPAN / 8][32];  // of this span and the next

    // Copies, as the table in global memory would keep falling out of L1. The math warps use the load warp's,
    // of which they may be reading one more than the ring has stages.
    Phase load_phases[SLOTS + 2], finish_phases[2], prefetch_phase;

    Task tasks[SLOTS];
    Barrier full[SLOTS], empty[SLOTS];
    u32 starts[SLOTS];  // in the ring, counting on through its laps
    Token tokens[MAX_DECODE_TOKENS];
    u32 ranges[MAX_DECODE_TOKENS];
    volatile u32 weight_kib;  // of the stages that have been started; only a hint for the prefetch

    static DEVICE Control& get() { return *(Control*)shared_memory(); }
};

DEVICE void await_stage(Barrier (&barriers)[SLOTS], u32 stage) {
    barrier_wait(&barriers[stage % SLOTS], stage / SLOTS % 2);
}

// Copies the phases to shared memory, one after the other. The next one waits in the warp's registers.
struct PhaseReader {
    static constexpr u32 WORDS = sizeof(Phase) / sizeof(u64);
    static_assert(WORDS <= 32);
    const u64* source;
    u64 next;

    DEVICE explicit PhaseReader(const Decode& step) : source((const u64*)step.phases + lane_index()), next(*source) {}

    DEVICE const Phase& read(Phase& copy) {
        sync_warp();
        if (lane_index() < WORDS) ((u64*)&copy)[lane_index()] = next;
        source += WORDS;
        next = *source;
        sync_warp();
        return copy;
    }
};

// One chunk of the block's `turn`th strip.
struct StripChunk {
    u32 turn, chunk;
    bool is_last_chunk, ends_run;

    DEVICE u32 strip() const { return blockIdx.x + turn * gridDim.x; }
    DEVICE u32 finisher() const { return turn % 2; }
};

// This block's share of a product, in order.
template <u32 OCTETS, class F>
DEVICE void for_each_chunk(const Product& product, F visit) {
    const u32 turns = (product.strips + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    const u32 chunks = divide_up(product.columns, CHUNK_BLOCKS<OCTETS> * BLOCK_COLUMNS),
              run = chunks == 1 ? turns : RUN_STRIPS;
    for (u32 first = 0; first < turns; first += run) {
        const u32 end = least(first + run, turns);
        for (u32 chunk = 0; chunk < chunks; chunk++) {
            NO_UNROLL for (u32 turn = first; turn < end; turn++) {
                visit(StripChunk{turn, chunk, chunk + 1 == chunks, turn + 1 == end});
            }
        }
    }
}

// One range's result for one head, in `Attention::partials`: the sums, the top score and the total.
template <u32 WIDTH>
DEVICE float* partial_at(const Batch& batch, const Attention& attention, u32 token, u32 head, u32 range) {
    return attention.partials + ((u64(token) * batch.heads + head) * batch.ranges + range) * (WIDTH + 4);
}
