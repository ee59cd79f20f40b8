/* Takes the place of src/backend/cuda/hardware.cuh, and of what nvcc declares by itself. */
#ifndef BACKEND_CUDA_HARDWARE_CUH
#define BACKEND_CUDA_HARDWARE_CUH

#include "launch.h"
#include "quant/half.h"

#include <cmath>

#define DEVICE static inline
#define UNROLLED_FOR for
#define ROLLED_FOR for
/* As on a card, threads share one copy of the parameters. */
#undef __grid_constant__
#define __grid_constant__ &/* NOLINT(bugprone-macro-parentheses) */
#define __launch_bounds__(...)
#define __noinline__ __attribute__((unused))

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

template <typename T> DEVICE T *global(uint64_t address)
{
    return static_cast<T *>(emulator::device_pointer(address));
}

template <typename T> DEVICE T &shared()
{
    return *static_cast<T *>(emulator::shared_memory(sizeof(T)));
}

DEVICE bool is_ampere_or_later()
{
    return emulator::settings().capability >= 80;
}

DEVICE void wait_for_inputs()
{
    emulator::note_wait();
}

DEVICE void prefetch(const void *pointer)
{
    emulator::device_pointer(uintptr_t(pointer));
}

DEVICE float from_half(uint32_t bits)
{
    return f16_to_float(uint16_t(bits));
}

DEVICE uint32_t to_halves(float low, float high)
{
    return f16_from_float(low) | uint32_t{f16_from_float(high)} << 16;
}

DEVICE uint32_t to_tf32(float value)
{
    return std::isnan(value) ? 0x7fffffff : (float_to_bits(value) + 0x1000) & ~0x1fffu;
}

using emulator::copy_async;
using emulator::finish_copies;
using emulator::load_matrices;
using emulator::load_matrices_transposed;
using emulator::mma_f16_k16;
using emulator::mma_f16_k8;
using emulator::mma_tf32_k8;

DEVICE void __syncthreads()
{
    emulator::block_barrier();
}

DEVICE void __syncwarp()
{
    emulator::warp_operation([](void *const *) {}, nullptr);
}

template <typename T> DEVICE T __shfl_xor_sync(uint32_t /* all lanes */, T value, int distance)
{
    struct Shuffle {
        T given, taken;
        int distance;
    } own = {value, value, distance};
    auto exchange = [](void *const *lanes) {
        for (int i = 0; i < emulator::WARP; i++) {
            auto *lane = static_cast<Shuffle *>(lanes[i]);
            lane->taken = static_cast<Shuffle *>(lanes[i ^ lane->distance])->given;
        }
    };
    emulator::warp_operation(exchange, &own);
    return own.taken;
}

DEVICE uint32_t atomicAdd(uint32_t *counter, uint32_t n)
{
    return (*counter += n) - n;
}

DEVICE int __dp4a(int a, int b, int sum)
{
    for (int shift = 0; shift < 32; shift += 8)
        sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
}

DEVICE uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors)
{
    auto byte = [=](int i) {
        return uint32_t((uint64_t{high} << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 255)
               << 8 * i;
    };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

DEVICE uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift)
{
    return uint32_t((uint64_t{high} << 32 | low) >> shift % 32);
}

DEVICE int __float2int_rn(float x)
{
    return std::isnan(x) ? 0
                         : int(std::nearbyint(std::fmin(std::fmax(x, -0x1p31f), 0x1.fffffep30f)));
}

#define __float_as_uint ::float_to_bits
#define __uint_as_float ::float_from_bits
#define __expf expf
#define rsqrtf(x) (1 / sqrtf(x))
#define sinpif(x) float(sin(M_PI * (x)))
#define cospif(x) float(cos(M_PI * (x)))

#endif
