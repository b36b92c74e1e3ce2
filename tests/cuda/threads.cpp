// A fortified `_longjmp` refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "threads.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned LANES = 32, STACK_BYTES = 64 << 10, MOST_SHARED_BYTES = 228 << 10;

struct Block {
    Index index = {};
    // By whether the barrier is the whole block's.
    unsigned arrived[2] = {}, passed[2] = {};
    struct alignas(1024) {
        std::uint8_t bytes[MOST_SHARED_BYTES];
    } shared = {};
};

enum class Stop { SYNC, YIELD, END };

struct Lane {
    jmp_buf registers;
    unsigned exchanges = 0;
};

struct Warp {
    Exchange exchanges[2] = {};
    Lane lanes[LANES] = {};
    Block* block = nullptr;
    unsigned index = 0;
    Stop stop = Stop::END;  // the first lane's latest
};

struct Launch {
    const Kernel* kernel;
    const void* arguments;
    unsigned shared_bytes;
    bool has_trapped;
};

// They outlast a launch, as making a fiber is slow.
std::deque<Warp> warps;
std::deque<Block> blocks;
Launch launch;
Warp* warp;
jmp_buf scheduler;

[[gnu::noinline]] void jump(jmp_buf from, jmp_buf to) {
    if (_setjmp(from) == 0) _longjmp(to, 1);
}

void pass_on(Stop stop) {
    const unsigned lane = threadIdx.x % LANES, next = (lane + 1) % LANES;
    if (lane == 0) warp->stop = stop;
    if (warp->stop != stop) {
        std::fprintf(stderr, "the lanes of warp %u have diverged in %s\n", warp->index, launch.kernel->name);
        trap();
    }
    threadIdx.x = warp->index * LANES + next;
    jump(warp->lanes[lane].registers, next == 0 && stop != Stop::SYNC ? scheduler : warp->lanes[next].registers);
}

void fiber() {
    jump(warp->lanes[threadIdx.x].registers, scheduler);
    for (;;) {
        launch.kernel->run(launch.arguments);
        pass_on(Stop::END);
    }
}

void add_warp() {
    warp = &warps.emplace_back();
    for (threadIdx.x = 0; threadIdx.x < LANES; threadIdx.x++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        // Stacks of one size would all fall in the same sets of the CPU's cache.
        context.uc_stack.ss_size = STACK_BYTES - threadIdx.x * 320;
        makecontext(&context, fiber, 0);
        if (_setjmp(scheduler) == 0) setcontext(&context);
    }
}

void run_blocks(unsigned first, unsigned count) {
    const unsigned per_block = launch.kernel->threads / LANES;
    while (warps.size() < size_t(count) * per_block) add_warp();
    blocks.resize(std::max<size_t>(blocks.size(), count));
    std::vector<Warp*> running;
    for (unsigned i = 0; i < count; i++) {
        blocks[i].index = {(first + i) % gridDim.x, (first + i) / gridDim.x};
        // NaNs, so that a result shows if it depends on what was there.
        std::memset(blocks[i].shared.bytes, 0xfe, launch.shared_bytes);
        for (unsigned index = 0; index < per_block; index++) {
            Warp& next = warps[running.size()];
            next.block = &blocks[i], next.index = index;
            running.push_back(&next);
        }
    }
    while (!running.empty()) {
        for (Warp* next : running) {
            warp = next, blockIdx = warp->block->index, threadIdx.x = warp->index * LANES;
            jump(scheduler, warp->lanes[0].registers);
            if (launch.has_trapped) return;
        }
        std::erase_if(running, [](Warp* it) { return it->stop == Stop::END; });
    }
}

void await_warps(unsigned barrier, unsigned count) {
    Block& block = *warp->block;
    const unsigned passed = block.passed[barrier];
    sync_warp();
    if (threadIdx.x % LANES == 0 && ++block.arrived[barrier] == count)
        block.arrived[barrier] = 0, block.passed[barrier]++;
    while (block.passed[barrier] == passed) yield_warp();
}

}  // namespace

bool run_grid(const Kernel& kernel, Index grid, unsigned shared_bytes, bool is_cooperative, const void* arguments) {
    launch = {&kernel, arguments, shared_bytes, false};
    gridDim = grid;
    const unsigned count = grid.x * grid.y, at_once = is_cooperative ? count : 1;
    for (unsigned first = 0; first < count && !launch.has_trapped; first += at_once) run_blocks(first, at_once);
    return !launch.has_trapped;
}

void trap() {
    launch.has_trapped = true;
    _longjmp(scheduler, 1);
}

std::uint8_t* shared_memory() { return warp->block->shared.bytes; }

bool is_in_shared_memory(const void* start, unsigned bytes) {
    const auto offset = static_cast<const std::uint8_t*>(start) - shared_memory();
    return offset >= 0 && offset + bytes <= launch.shared_bytes;
}

// Two in turn, as the first lane is at the next exchange before the last lane has read this one.
Exchange& next_exchange() { return warp->exchanges[warp->lanes[threadIdx.x % LANES].exchanges++ % 2]; }

void sync_warp() { pass_on(Stop::SYNC); }
void yield_warp() { pass_on(Stop::YIELD); }
void sync_threads(unsigned threads) { await_warps(0, threads / LANES); }
void sync_block() { await_warps(1, launch.kernel->threads / LANES); }
