// The threads of a kernel, as fibers of one thread of the host.
//
// A warp's lanes take turns. Each runs until the next instruction that involves the whole warp.
#pragma once

#include <cstdint>

struct Index {
    unsigned x, y;
};

// Those of the fiber that is running.
extern Index threadIdx, blockIdx, gridDim;

struct Kernel {
    const char* name;
    unsigned threads;
    void (*run)(const void* arguments);
};

// Returns false if a thread has trapped. With `is_cooperative`, all blocks run at once.
bool run_grid(const Kernel& kernel, Index grid, unsigned shared_bytes, bool is_cooperative, const void* arguments);

[[noreturn]] void trap();

std::uint8_t* shared_memory();
bool is_in_shared_memory(const void* start, unsigned bytes);

// Space in which a warp's lanes leave values for each other, before they call `sync_warp`.
struct alignas(64) Exchange {
    std::uint8_t bytes[2048];
};
Exchange& next_exchange();

void sync_warp();
// Lets the other warps run.
void yield_warp();
void sync_threads(unsigned threads);
void sync_block();
