// The kernels' arguments. `src/arguments.rs` has the same structures, and says what the host promises of them.
#pragma once

#include <ptx.cuh>

struct Matrix {
    const u8* data;
    const float* bias;  // or null
    u64 row_bytes;
    u32 type;  // ggml's number for it
    u32 rows;
    u32 block_bytes;   // for 256 columns
    u32 first_output;  // its place in a row of the product's output
};

// `output = matrices · norm(input) + addend`, for each token. A gated one is `SiLU(first) * second`.
struct Product {
    const float* input;
    const float* gains;   // of the RMS norm, or null for no norm
    const float* addend;  // or null
    float* output;
    const u32* picks;  // for each token, its row of `input` and `addend`; or null for its own
    u32 tokens;
    u32 columns;
    u32 outputs;
    u32 strips;  // of 16 rows, in all the matrices
    u32 is_gated;
    float epsilon;
    Matrix matrices[3];
};

// One layer's attention. Its input has the queries, keys and values of each token, before norms and RoPE.
struct Attention {
    const float* input;
    float* output;
    float* partials;           // for the decode kernel: a `Partial` for each token, head and range
    const float* query_gains;  // or null
    const float* key_gains;    // or null
    u64 table;                 // the layer's keys, among a KV cache's tables. Its values are the next
    float epsilon;
    float scale;
};

// Each token brings its own KV cache, so tokens of any VMs can share a batch.
struct Token {
    u16* cache;       // tables with a row of F16 for each cell
    u64 pitch;        // the elements from one table to the next
    const i32* rows;  // for each key: its row, or a `new_row`. Only those past the last consecutive span are there
    // So many of the first keys are in consecutive rows, from `first_row`, and are not new.
    u32 consecutive, first_row;
    u32 keys;  // how many it attends to
    u32 row;   // where its own key and value go
    u32 word;
    i32 position;
};

// What all layers know of the tokens.
struct Batch {
    const Token* tokens;
    float2* rotations;  // a cosine and a sine for each token and pair, which `prepare` finds
    u32 count;
    u32 ranges;  // into which the most keys are cut
    u32 heads;
    u32 kv_heads;
    u32 head_width;
    u32 is_interleaved;  // whether RoPE pairs neighbours, and not the two halves
};

constexpr u32 MAX_DECODE_TOKENS = 16;
constexpr i32 NO_ROW = -1;

struct Rope {
    const float* divisors;  // or null
    float ratio;
    float stretch;
    float extrapolation;
    float ramp[2];
    float magnitude;
};

struct Shift {
    Rope rope;
    u16* keys;
    const i32* positions;
    u64 heads;
    u32 head_width;
    u32 is_interleaved;
};

struct Prepare {
    Batch batch;
    Matrix embeddings;
    Rope rope;
    float* embedded;
    u64 width;
};

// A product, and the attention that follows it unless its `input` is null.
struct Phase {
    Product product;
    Attention attention;
};

struct Decode {
    Batch batch;
    const Phase* phases;
    u32 phase_count;
    u32 shared_bytes;
    u32 prefetch_pace;  // the cycles that an SM's share of the bandwidth takes for 1 KiB
    u32 prefetch_kib;   // how far each SM reads ahead of its ring
};

// A product of a prompt, with the place for its input as the tensor cores take it.
struct PromptProduct {
    Product product;
    u8* halves;     // for each 64 columns and each token, 128 swizzled bytes
    float* scales;  // for each 256 columns and each token
    float* norms;   // for each token
    u64 pitch;      // the tokens, rounded up to whole tiles
};

// Up to 64 consecutive tokens that have one list of rows.
struct Group {
    u32 first, last;
};

struct PromptAttention {
    Batch batch;
    Attention attention;
    const Group* groups;
    u16* queries;
};
