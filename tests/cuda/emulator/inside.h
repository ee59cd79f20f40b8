/* What the emulator's own files share. */
#ifndef EMULATOR_INSIDE_H
#define EMULATOR_INSIDE_H

#include "emulator.h"

#include <functional>
#include <mutex>

namespace emulator
{

/* Every entry point holds this. */
using Lock = std::lock_guard<std::recursive_mutex>;
std::recursive_mutex &mutex();

/* Says why on standard error, since a status alone would leave a test's author guessing. */
cudaError_t refuse(cudaError_t error, const char *why);

/* Why the current device cannot be used: no driver, or a fault, which lasts. */
cudaError_t device_status();
int current_device();
void lose_device(int device, cudaError_t error);
size_t most_shared_memory();

struct Counts {
    size_t kernels, direct_kernels, graph_launches, captures, mma, cublas, peak_memory;
};
Counts &counts();

bool is_idle();
bool is_device_range(const void *start, size_t size, int device);
void expose_device_memory(bool exposed);

using Work = std::function<cudaError_t()>;
cudaError_t enqueue(cudaStream_t stream, Work work);
cudaError_t finish_all_streams();
/* For calls that a capture on this thread forbids. A refusal also ruins the capture. */
cudaError_t check_not_capturing();

void check_shared_vector(const uint4 *vector);
cudaError_t run_grid(dim3 grid, dim3 block, size_t bytes, const std::function<void()> &body);

} // namespace emulator

#endif
