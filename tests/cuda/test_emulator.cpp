/* Plants faults, to show that the emulator is watching. */
#include "backend/cuda/queue.cuh"

#include <sys/wait.h>
#include <unistd.h>

#include <csetjmp>
#include <cstdarg>
extern "C" {
#include <cmocka.h>
}

namespace
{

constexpr uint32_t THREADS = 64;
using Row = float[THREADS];

struct Call {
    GpuAddress out;
    uint32_t extra; /* What each kernel makes of it. */
};

GpuDevice device;
void *memory, *pinned;

int open_card(void **)
{
    emulator::settings() = {};
    device = {0, 1, 64 << 10};
    return cudaDeviceReset() || cudaStreamCreateWithFlags(&device.stream, cudaStreamNonBlocking) ||
           cudaMalloc(&memory, sizeof(Row)) || cudaHostAlloc(&pinned, sizeof(Row), 0);
}

int close_card(void **)
{
    return cudaDeviceReset() || cudaFree(memory) || cudaFreeHost(pinned) ||
           cudaStreamDestroy(device.stream);
}

cudaError_t launch(void (*kernel)(Call), Grid grid, Call call)
{
    Queue q = {&device};
    start(q, kernel, grid, call);
    return q.error;
}

cudaError_t fetch()
{
    return cudaMemcpyAsync(pinned, memory, sizeof(Row), cudaMemcpyDefault, device.stream);
}

cudaError_t run(void (*kernel)(Call), uint32_t extra = 0, size_t shared_bytes = sizeof(Row))
{
    assert_int_equal(launch(kernel, {1, THREADS, shared_bytes}, {uintptr_t(memory), extra}), 0);
    assert_int_equal(fetch(), cudaSuccess);
    return cudaStreamSynchronize(device.stream);
}

float result(uint32_t i)
{
    return static_cast<float *>(pinned)[i];
}

/* A sanitizer, or else a guard page, stops the process. */
template <typename Action> bool dies(Action action)
{
    pid_t child = fork();
    if (!child) {
        signal(SIGSEGV, SIG_DFL);
        close(STDERR_FILENO);
        action();
        _exit(0);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status != 0;
}

void broadcast(Call c)
{
    wait_for_inputs();
    if (threadIdx.x == 0)
        shared<Row>()[0] = 7;
    if (c.extra)
        __syncthreads();
    global<float>(c.out)[threadIdx.x] = shared<Row>()[0];
}

void a_missing_barrier_fails_in_one_order(void **)
{
    for (int reversed = 0; reversed < 2; reversed++) {
        for (uint32_t barrier = 0; barrier < 2; barrier++) {
            emulator::settings().reversed = reversed;
            assert_int_equal(run(broadcast, barrier), cudaSuccess);
            assert_int_equal(result(THREADS - 1) == 7, barrier || !reversed);
        }
    }
}

void note_block(Call c)
{
    wait_for_inputs();
    *global<float>(c.out) = float(blockIdx.x);
}

void blocks_run_in_both_orders(void **)
{
    for (int reversed = 0; reversed < 2; reversed++) {
        emulator::settings().reversed = reversed;
        assert_false(launch(note_block, {5, 1, 0}, {uintptr_t(memory)}) || fetch());
        assert_int_equal(cudaStreamSynchronize(device.stream), cudaSuccess);
        assert_true(result(0) == (reversed ? 0 : 4));
    }
}

void write_global(Call c)
{
    wait_for_inputs();
    global<float>(c.out)[threadIdx.x + c.extra] = 1;
}

[[maybe_unused]] void write_shared(Call c)
{
    wait_for_inputs();
    (&shared<float>())[threadIdx.x + c.extra] = 1;
}

[[maybe_unused]] void read_vector(Call c)
{
    wait_for_inputs();
    shared<float>() = reinterpret_cast<const float4 *>(global<float>(c.out) + c.extra)->x;
}

void an_overrun_fails(void **)
{
    assert_false(dies([] { run(write_global, 0); }));
    assert_true(dies([] { run(write_global, 1); }));
#ifdef __SANITIZE_ADDRESS__
    assert_false(dies([] { run(write_shared, 0), run(read_vector, 4); }));
    assert_true(dies([] { run(write_shared, 1); }));
    assert_true(dies([] { run(read_vector, 1); }));
#endif
    assert_int_equal(run(broadcast, 1, sizeof(Row) - 1), cudaErrorIllegalAddress);
}

void copy_in(Call c)
{
    wait_for_inputs();
    if (threadIdx.x)
        return;
    copy_async(&shared<uint4>(), global<float>(c.out), true);
    if (c.extra)
        finish_copies();
    global<float>(c.out)[0] = shared<float>();
}

void nothing_arrives_before_its_wait(void **)
{
    assert_false(launch(write_global, {1, THREADS, 0}, {uintptr_t(memory)}) || fetch());
    assert_true(std::isnan(result(0)));
    assert_true(!run(copy_in, 1) && result(0) == 1);
    assert_true(!run(copy_in, 0) && std::isnan(result(0)));
}

void diverge(Call c)
{
    if (c.extra != 0 || threadIdx.x != 5)
        wait_for_inputs();
    if (c.extra != 1 || threadIdx.x != 5)
        __syncwarp();
    if (c.extra != 2 || threadIdx.x < WARP)
        __syncthreads();
}

void no_thread_may_skip_a_wait(void **)
{
    for (uint32_t skipped = 0; skipped < 4; skipped++) {
        assert_int_equal(run(diverge, skipped), skipped < 3 ? cudaErrorLaunchFailure : cudaSuccess);
        cudaDeviceReset();
    }
}

void host_and_device_keep_to_their_own_memory(void **)
{
    Row row;
    assert_int_equal(cudaMemcpyAsync(row, memory, sizeof row, cudaMemcpyDefault, device.stream),
                     cudaErrorInvalidValue);
    assert_int_equal(cudaMemsetAsync(pinned, 0, 4, device.stream), cudaErrorInvalidValue);
    assert_int_equal(cudaMemsetAsync(memory, 0, sizeof row + 1, device.stream),
                     cudaErrorInvalidValue);
    assert_true(dies([] { *static_cast<volatile char *>(memory) = 1; }));
    assert_int_equal(launch(write_global, {1, THREADS, 0}, {uintptr_t(row)}), cudaSuccess);
    assert_int_equal(cudaStreamSynchronize(device.stream), cudaErrorIllegalAddress);
    assert_int_equal(fetch(), cudaErrorIllegalAddress);
}

void launches_have_limits(void **)
{
    Call call = {uintptr_t(memory)};
    emulator::settings().capability = 75;
    assert_int_equal(launch(note_block, {1, 1024, 64 << 10}, call), cudaSuccess);
    assert_int_equal(launch(note_block, {1, 1025, 0}, call), cudaErrorInvalidConfiguration);
    assert_int_equal(launch(note_block, {0, 1, 0}, call), cudaErrorInvalidConfiguration);
    assert_int_equal(launch(note_block, {1, 1, (64 << 10) + 1}, call), cudaErrorInvalidValue);
    device.most_shared_bytes++;
    assert_int_equal(launch(note_block, {1, 1, 50 << 10}, call), cudaErrorInvalidValue);
    cudaLaunchConfig_t config = {{1, 65536}, {1}, 0, device.stream};
    assert_int_equal(cudaLaunchKernelEx(&config, note_block, call), cudaErrorInvalidConfiguration);
    config = {{1}, {1}, (48 << 10) + 1, device.stream};
    assert_int_equal(cudaLaunchKernelEx(&config, write_global, call), cudaErrorInvalidValue);
}

void capture_refuses_waiting_and_allocating(void **)
{
    cudaError_t (*const calls[])() = {[] { return cudaStreamSynchronize(device.stream); },
                                      [] { return cudaFree(memory); },
                                      [] {
                                          void *more;
                                          return cudaMalloc(&more, 1);
                                      }};
    for (auto call : calls) {
        cudaGraph_t graph;
        assert_false(cudaStreamBeginCapture(device.stream, cudaStreamCaptureModeThreadLocal) ||
                     fetch());
        assert_int_equal(call(), cudaErrorStreamCaptureUnsupported);
        assert_int_equal(fetch(), cudaErrorStreamCaptureInvalidated);
        assert_int_equal(cudaStreamEndCapture(device.stream, &graph),
                         cudaErrorStreamCaptureInvalidated);
        assert_null(graph);
    }
}

} // namespace

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_card, close_card)

int main()
{
    const CMUnitTest tests[] = {
        TEST(a_missing_barrier_fails_in_one_order),
        TEST(blocks_run_in_both_orders),
        TEST(an_overrun_fails),
        TEST(nothing_arrives_before_its_wait),
        TEST(no_thread_may_skip_a_wait),
        TEST(host_and_device_keep_to_their_own_memory),
        TEST(launches_have_limits),
        TEST(capture_refuses_waiting_and_allocating),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
