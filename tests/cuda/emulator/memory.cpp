/* Device memory and pinned memory. Each allocation lies between guard pages and begins with NaN. */
#include "inside.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

namespace emulator
{
namespace
{

constexpr int PINNED = -1;
constexpr size_t ALIGNMENT = 256, MOST_FILLED = 512 << 10;
const size_t PAGE = sysconf(_SC_PAGESIZE);

struct Allocation {
    uintptr_t start;
    char *pages;
    size_t page_bytes, size;
    int device;
};

/* Never destroyed, since a program may free memory while it exits. */
auto &allocations = *new std::map<uintptr_t, Allocation>;

/* Those that kernels have used since memory was last exposed. */
constexpr size_t RECENT = 64;
struct Range {
    uintptr_t start;
    size_t size;
} recent[RECENT];

size_t round_up(size_t n, size_t step)
{
    return (n + step - 1) / step * step;
}

const Allocation *find(const void *start, size_t size)
{
    auto after = allocations.upper_bound(uintptr_t(start));
    if (after == allocations.begin())
        return nullptr;
    const auto &[base, allocation] = *--after;
    return uintptr_t(start) - base + size <= allocation.size ? &allocation : nullptr;
}

size_t used(int device)
{
    size_t total = 0;
    for (const auto &[base, allocation] : allocations)
        total += allocation.device == device ? allocation.size : 0;
    return total;
}

cudaError_t allocate(void **out, size_t size, int device)
{
    Lock lock(mutex());
    if (cudaError_t error = device_status() ? device_status() : check_not_capturing())
        return error;
    if (device != PINNED && size > settings().memory - used(device))
        return cudaErrorMemoryAllocation;
    size_t bytes = round_up(size, PAGE);
    void *mapping = mmap(nullptr, bytes + 2 * PAGE, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return cudaErrorMemoryAllocation;
    char *pages = static_cast<char *>(mapping) + PAGE;
    char *start = pages + bytes - round_up(size, ALIGNMENT);
    mprotect(pages, bytes, PROT_READ | PROT_WRITE);
    memset(start, 0xff, std::min(size, MOST_FILLED));
    ASAN_POISON_MEMORY_REGION(pages, start - pages);
    ASAN_POISON_MEMORY_REGION(start + size, pages + bytes - (start + size));
    allocations[uintptr_t(start)] = {uintptr_t(start), pages, bytes, size, device};
    if (device != PINNED) {
        mprotect(pages, bytes, PROT_NONE);
        counts().peak_memory = std::max(counts().peak_memory, used(device));
    }
    *out = start;
    return cudaSuccess;
}

cudaError_t release(void *memory, bool pinned)
{
    Lock lock(mutex());
    if (cudaError_t error = check_not_capturing())
        return error;
    if (!memory)
        return device_status();
    auto found = allocations.find(uintptr_t(memory));
    if (found == allocations.end() || (found->second.device == PINNED) != pinned)
        return refuse(cudaErrorInvalidValue, "freeing what was not allocated so");
    cudaError_t error = finish_all_streams();
    const Allocation &a = found->second;
    if (a.page_bytes) {
        ASAN_UNPOISON_MEMORY_REGION(a.pages, PAGE);
        ASAN_UNPOISON_MEMORY_REGION(a.pages + a.page_bytes - PAGE, PAGE);
    }
    munmap(a.pages - PAGE, a.page_bytes + 2 * PAGE);
    allocations.erase(found);
    return error;
}

bool is_reachable(const void *start, size_t size)
{
    return is_device_range(start, size, current_device()) || is_device_range(start, size, PINNED);
}

} // namespace

bool is_idle()
{
    return settings().idle && counts().peak_memory > size_t(settings().idle);
}

bool is_device_range(const void *start, size_t size, int device)
{
    const Allocation *allocation = find(start, size);
    return allocation && allocation->device == device;
}

void expose_device_memory(bool exposed)
{
    std::fill_n(recent, RECENT, Range{});
    for (const auto &[base, a] : allocations)
        if (a.device != PINNED)
            mprotect(a.pages, a.page_bytes, exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

/* Stricter than CUDA, whose kernels reach pinned memory too. */
void *device_pointer(uint64_t address)
{
    void *pointer = reinterpret_cast<void *>(address); // NOLINT(performance-no-int-to-ptr)
    Range &range = recent[(address >> 12) % RECENT];
    if (address - range.start < range.size)
        return pointer;
    const Allocation *allocation = find(pointer, 0);
    if (!allocation || allocation->device != current_device())
        fault(cudaErrorIllegalAddress, "a kernel is given an address that is not its device's");
    range = {allocation->start, allocation->size};
    return pointer;
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    return allocate(devPtr, size, current_device());
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned /* flags */)
{
    return allocate(pHost, size, PINNED);
}

cudaError_t cudaFree(void *devPtr)
{
    return release(devPtr, false);
}

cudaError_t cudaFreeHost(void *ptr)
{
    return release(ptr, true);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    Lock lock(mutex());
    if (cudaError_t error = device_status())
        return error;
    *total = settings().memory;
    *free = *total - used(current_device());
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    Lock lock(mutex());
    if (!is_device_range(devPtr, count, current_device()))
        return refuse(cudaErrorInvalidValue, "filling what is not device memory");
    return enqueue(stream, [=] {
        if (!is_idle())
            memset(devPtr, value, count);
        return cudaSuccess;
    });
}

/* Stricter than CUDA, which also takes pageable memory, but may then block. */
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    Lock lock(mutex());
    if (kind != cudaMemcpyDefault || !is_reachable(src, count) || !is_reachable(dst, count))
        return refuse(cudaErrorInvalidValue, "a copy leaves device memory and pinned memory");
    if (uintptr_t(dst) < uintptr_t(src) + count && uintptr_t(src) < uintptr_t(dst) + count)
        return refuse(cudaErrorInvalidValue, "a copy's ranges overlap");
    return enqueue(stream, [=] {
        if (!is_idle())
            memcpy(dst, src, count);
        else if (is_device_range(dst, count, PINNED))
            memset(dst, 0, count);
        return cudaSuccess;
    });
}
