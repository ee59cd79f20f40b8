/* Runs a grid. Each warp goes as far as it can before the next starts, so that a missing barrier
 * gives a wrong result in one of the two orders. */
#include "inside.h"

#include <boost/context/detail/fcontext.hpp>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator
{
namespace
{

namespace context = boost::context::detail;

constexpr size_t STACK_BYTES = 128 << 10;

struct Copy {
    uint4 *to;
    const uint4 *from;
};

enum class Stop { READY, AT_WARP_OPERATION, AT_BARRIER, DONE };

struct Fiber {
    context::fcontext_t context;
    char *stack;
    const void *bottom; /* Of the stack, for the sanitizer. */
    size_t size;
    uint3 index;
    Stop stop;
    Combine *combine;
    void *operands;
    std::vector<Copy> copies;
    bool has_waited;
};

/* `host` is the thread that runs the grid. It hands over to a warp's first lane, each lane to the
 * next, and the last one back. */
Fiber all[1 + MOST_THREADS], *const fibers = all + 1; /* Reversed, a warp ends before its first. */
Fiber host, *running = &host, *previous;
Fiber *next_lane, *end_lane;
ptrdiff_t direction;
const std::function<void()> *kernel;
void *shared;
size_t shared_bytes;
cudaError_t failure;

/* AddressSanitizer must be told of every change of stack, and says where the host's is. */
void arrive(context::transfer_t from, [[maybe_unused]] void *fake_stack)
{
    previous->context = from.fctx;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(fake_stack, &previous->bottom, &previous->size);
#endif
}

void hand_over()
{
    while (next_lane != end_lane && next_lane->stop != Stop::READY)
        next_lane += direction;
    previous = running;
    running = next_lane == end_lane || failure ? &host : next_lane;
    if (running != &host)
        next_lane += direction;
    if (running == previous)
        return;
    threadIdx = running->index;
    void *fake_stack = nullptr;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&fake_stack, running->bottom, running->size);
#endif
    arrive(context::jump_fcontext(running->context, nullptr), fake_stack);
}

void pause(Stop stop)
{
    running->stop = stop;
    hand_over();
}

/* A fiber serves the same thread of every block. */
[[noreturn]] void serve(context::transfer_t from)
{
    arrive(from, nullptr);
    for (;;) {
        running->has_waited = false;
        (*kernel)();
        if (!running->has_waited)
            fault(cudaErrorLaunchFailure, "a thread never calls wait_for_inputs()");
        pause(Stop::DONE);
    }
}

/* A fiber that a fault left in the middle of a kernel starts anew. */
void prepare(Fiber &fiber, unsigned i)
{
    if (!fiber.stack) {
        void *stack =
            mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (stack == MAP_FAILED)
            abort();
        fiber.bottom = fiber.stack = static_cast<char *>(stack);
        fiber.size = STACK_BYTES;
    }
    if (!fiber.context || fiber.stop != Stop::DONE) {
        ASAN_UNPOISON_MEMORY_REGION(fiber.stack, STACK_BYTES);
        size_t stagger = i % 64 * 320; /* Or all tops would share a few sets of the cache. */
        fiber.context = context::make_fcontext(fiber.stack + STACK_BYTES - stagger,
                                               STACK_BYTES - stagger, serve);
    }
    fiber.index = i < blockDim.x ? uint3{i, 0, 0}
                                 : uint3{i % blockDim.x, i / blockDim.x % blockDim.y,
                                         i / blockDim.x / blockDim.y};
    fiber.stop = Stop::READY;
    fiber.copies.clear();
}

size_t in_order(size_t i, size_t n)
{
    return direction < 0 ? n - 1 - i : i;
}

/* Until every lane has ended or stands at a barrier. */
void run_warp(Fiber *lanes, size_t n)
{
    for (;;) {
        next_lane = lanes + in_order(0, n);
        end_lane = next_lane + direction * ptrdiff_t(n);
        hand_over();
        size_t waiting = std::count_if(
            lanes, lanes + n, [](const Fiber &f) { return f.stop == Stop::AT_WARP_OPERATION; });
        if (!waiting || failure)
            return;
        void *operands[WARP];
        for (size_t i = 0; i < WARP; i++) {
            if (waiting != WARP || lanes[i].combine != lanes[0].combine) {
                failure = refuse(cudaErrorLaunchFailure, "part of a warp skips a warp operation");
                return;
            }
            operands[i] = lanes[i].operands;
            lanes[i].stop = Stop::READY;
        }
        lanes[0].combine(operands);
    }
}

void run_block(size_t threads)
{
    memset(shared, 0xff, shared_bytes); /* NaN in every float format. */
    for (unsigned i = 0; i < threads; i++)
        prepare(fibers[i], i);
    for (size_t warps = (threads + WARP - 1) / WARP; !failure;) {
        for (size_t i = 0; i < warps && !failure; i++) {
            size_t first = in_order(i, warps) * WARP;
            run_warp(fibers + first, std::min<size_t>(WARP, threads - first));
        }
        size_t done = std::count_if(fibers, fibers + threads,
                                    [](const Fiber &f) { return f.stop == Stop::DONE; });
        if (done == threads || failure)
            return;
        if (done)
            failure = refuse(cudaErrorLaunchFailure, "part of a block skips a barrier");
        for (size_t i = 0; i < threads; i++)
            fibers[i].stop = Stop::READY;
    }
}

} // namespace

cudaError_t run_grid(dim3 grid, dim3 block, size_t bytes, const std::function<void()> &body)
{
    gridDim = grid;
    blockDim = block;
    direction = settings().reversed ? -1 : 1;
    kernel = &body;
    failure = cudaSuccess;
    shared_bytes = bytes;
    if (posix_memalign(&shared, 16, std::max<size_t>(bytes, 1)))
        abort();
    size_t blocks = size_t{grid.x} * grid.y * grid.z;
    for (size_t i = 0; i < blocks && !failure; i++) {
        size_t at = in_order(i, blocks);
        blockIdx = {unsigned(at % grid.x), unsigned(at / grid.x % grid.y),
                    unsigned(at / grid.x / grid.y)};
        run_block(size_t{block.x} * block.y * block.z);
    }
    free(shared);
    return failure;
}

void fault(cudaError_t error, const char *why)
{
    failure = refuse(error, why);
    pause(Stop::READY);
    abort(); /* Nothing resumes it. */
}

void *shared_memory(size_t size)
{
    if (size > shared_bytes)
        fault(cudaErrorIllegalAddress, "a kernel uses more shared memory than its launch gave");
    return shared;
}

void block_barrier()
{
    pause(Stop::AT_BARRIER);
}

void warp_operation(Combine *combine, void *operands)
{
    running->combine = combine;
    running->operands = operands;
    pause(Stop::AT_WARP_OPERATION);
}

void note_wait()
{
    running->has_waited = true;
}

void check_shared_vector(const uint4 *vector)
{
    size_t offset = uintptr_t(vector) - uintptr_t(shared);
    if (offset % sizeof *vector || offset >= shared_bytes)
        fault(cudaErrorIllegalAddress, "an address is not that of a vector in shared memory");
}

void copy_async(uint4 *to, const void *from, bool present)
{
    check_shared_vector(to);
    if (uintptr_t(from) % sizeof *to)
        fault(cudaErrorMisalignedAddress, "an asynchronous copy is misaligned");
    memset(to, 0xff, sizeof *to);
    running->copies.push_back({to, present ? static_cast<const uint4 *>(from) : nullptr});
}

void finish_copies()
{
    for (const Copy &copy : running->copies)
        *copy.to = copy.from ? *copy.from : uint4{};
    running->copies.clear();
}

} // namespace emulator
