// A `libcuda` that runs our kernels' own source on the CPU, for hosts without a GPU.
//
// With `HOPPER` it is a tiny H100, and without it a tiny consumer card. Memory starts dirty, and ends at a page
// that faults. The card that `CUDA_VISIBLE_DEVICES=1` names fails at its first prompt, and card 2 has an old driver.

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "all.cu"

namespace {

enum Status : int { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, LAUNCH_FAILED = 719 };

constexpr u32 MULTIPROCESSORS = 3, SHARED_BYTES = (HOPPER ? 227 : 99) << 10;
// It is a multiple of any host's page.
constexpr size_t PAGE = 64 << 10, TOTAL_BYTES = size_t(4) << 30;

struct LaunchAttribute {
    u32 id, padding, value[16];
};

struct LaunchConfig {
    u32 grid[3], block[3], shared_bytes;
    void* stream;
    const LaunchAttribute* attributes;
    u32 attribute_count;
};

// Tests run on several threads.
std::mutex mutex;
std::map<u8*, size_t> allocations;
Status fault = SUCCESS;

size_t free_bytes() {
    size_t left = TOTAL_BYTES;
    for (const auto& [start, bytes] : allocations) left -= bytes;
    return left;
}

std::string_view card() {
    const char* named = std::getenv("CUDA_VISIBLE_DEVICES");
    return named ? named : "0";
}

size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Status cuInit(u32) { return SUCCESS; }
Status cuDeviceGet(int*, int) { return SUCCESS; }
Status cuDevicePrimaryCtxRetain(void**, int) { return SUCCESS; }
Status cuCtxSetCurrent(void*) { return SUCCESS; }
Status cuMemHostRegister_v2(void*, size_t, u32) { return SUCCESS; }
Status cuMemHostUnregister(void*) { return SUCCESS; }
Status cuStreamCreate(void**, u32) { return SUCCESS; }
Status cuStreamSynchronize(void*) { return fault; }
Status cuModuleLoadData(void**, const void*) { return SUCCESS; }
Status cuFuncSetAttribute(void*, int, u32) { return SUCCESS; }

Status cuGetErrorString(int code, const char** text) {
    *text = code == LAUNCH_FAILED ? "unspecified launch failure" : "invalid argument";
    return SUCCESS;
}

Status cuDriverGetVersion(int* version) {
    *version = card() == "2" ? 11040 : 12080;
    return SUCCESS;
}

Status cuDeviceGetName(char* name, int room, int) {
    std::snprintf(name, room, "Emulated GPU");
    return SUCCESS;
}

Status cuDeviceGetAttribute(u32* value, int attribute, int) {
    const std::map<int, u32> values = {
        {13, 1'000'000}, {16, MULTIPROCESSORS}, {36, 1'000'000},      {37, 256},
        {38, 1 << 20},   {75, HOPPER ? 9 : 8},  {76, HOPPER ? 0 : 6}, {97, SHARED_BYTES}};
    *value = values.at(attribute);
    return SUCCESS;
}

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
    const std::lock_guard lock(mutex);
    *free = free_bytes(), *total = TOTAL_BYTES;
    return fault;
}

Status cuMemAlloc_v2(u8** address, size_t bytes) {
    const std::lock_guard lock(mutex);
    if (bytes > free_bytes()) return OUT_OF_MEMORY;
    bytes = (bytes + 255) / 256 * 256;
    const size_t mapped = whole_pages(bytes);
    auto* start = (u8*)mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    mprotect(start + mapped, PAGE, PROT_NONE);
    *address = start + mapped - bytes;
    std::memset(*address, 0xfe, bytes);
    allocations[*address] = bytes;
    return fault;
}

Status cuMemFree_v2(u8* address) {
    const std::lock_guard lock(mutex);
    const size_t bytes = allocations.at(address), mapped = whole_pages(bytes);
    allocations.erase(address);
    munmap(address + bytes - mapped, mapped + PAGE);
    return fault;
}

Status cuMemAllocHost_v2(void** address, size_t bytes) {
    *address = std::malloc(bytes);
    return fault;
}

Status cuMemFreeHost(void* address) {
    std::free(address);
    return fault;
}

Status cuMemcpyAsync(void* to, const void* from, size_t bytes, void*) {
    std::memcpy(to, from, bytes);
    return fault;
}

Status cuMemsetD8Async(void* to, u8 value, size_t bytes, void*) {
    std::memset(to, value, bytes);
    return fault;
}

Status cuModuleGetFunction(const Kernel** function, void*, const char* name) {
    const auto found = std::ranges::find(kernels, std::string_view(name), &Kernel::name);
    if (found == kernels.end()) return NOT_FOUND;
    *function = &*found;
    return SUCCESS;
}

Status cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, void** arguments, void**) {
    constexpr u32 COOPERATIVE = 2;
    const std::lock_guard lock(mutex);
    if (fault != SUCCESS) return fault;
    const Index grid = {config->grid[0], config->grid[1]};
    const bool is_cooperative = config->attribute_count > 0 && config->attributes->id == COOPERATIVE;
    const bool fits = config->block[0] == kernel->threads && config->shared_bytes <= SHARED_BYTES && grid.x > 0 &&
                      grid.y > 0 && grid.y < 65536 && (!is_cooperative || grid.x <= MULTIPROCESSORS);
    if (!fits) return INVALID_VALUE;
    const bool is_faulty = card() == "1" && std::string_view(kernel->name) == "store_heads";
    if (is_faulty || !run_grid(*kernel, grid, config->shared_bytes, is_cooperative, arguments[0]))
        fault = LAUNCH_FAILED;
    return SUCCESS;
}
}
#pragma GCC visibility pop
