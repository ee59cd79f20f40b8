/* A stand-in for an NVIDIA card and its runtime, for tests. Kernels run from their own source, one
 * block at a time and one fiber to a thread. Work waits in its stream until somebody waits for it,
 * and only then can device memory be touched. */
#ifndef EMULATOR_EMULATOR_H
#define EMULATOR_EMULATOR_H

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace emulator
{

enum { WARP = 32, MOST_THREADS = 1024 };

/* The machine to imitate. Each field has a variable, CUDA_EMULATOR_ and its name in capitals. */
struct Settings {
    long driver = CUDART_VERSION; /* 0 for none. */
    long devices = 1;
    long capability = 90;
    long kernel_image = 1; /* Whether the module has code for this card. */
    long processors = 2;
    long memory = 8L << 30;
    long reversed = 0;  /* Runs blocks, warps and lanes from the last to the first. */
    long fail_at = 0;   /* The kernel, counted from 1, with which the card is lost. */
    long wrong_mma = 0; /* Faults that only hardware could have. */
    long wrong_cublas = 0;
    long wrong_graphs = 0;
    long cublas = 1; /* Whether cuBLASLt starts. */
    long idle = 0;   /* Past so many bytes of memory, work is checked and counted but not done. */
    long report = 0; /* Prints counts at exit. */
};
Settings &settings();

/* What a running kernel calls. */

[[noreturn]] void fault(cudaError_t error, const char *why);
void *shared_memory(size_t size);
void *device_pointer(uint64_t address);
void block_barrier();
void note_wait(); /* Every thread must wait for the kernel before its own. */

/* Waits for the whole warp, and then has `combine` called once with every lane's operands. */
using Combine = void(void *const operands[WARP]);
void warp_operation(Combine *combine, void *operands);

/* As in src/backend/cuda/hardware.cuh. A copy happens only when its thread waits for it. */
void copy_async(uint4 *to, const void *from, bool present);
void finish_copies();
void load_matrices(uint32_t (&m)[4], const uint4 *row);
void load_matrices_transposed(uint32_t (&m)[4], const uint4 *row);
void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b);
void mma_f16_k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_tf32_k8(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

} // namespace emulator

#endif
