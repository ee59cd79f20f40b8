/* Arithmetic, and sums over warps and blocks, that many kernels use. */
#ifndef BACKEND_CUDA_COMMON_CUH
#define BACKEND_CUDA_COMMON_CUH

#include "backend/cuda/hardware.cuh"
#include "backend/gpu/kernels.h"
#include "plan/op.h"

#include <math.h>

constexpr uint32_t WARP = 32, ALL_LANES = 0xffffffff;

template <typename T> __host__ __device__ constexpr T lesser(T a, T b)
{
    return a < b ? a : b;
}

template <typename T> __host__ __device__ constexpr T greater(T a, T b)
{
    return a > b ? a : b;
}

template <typename T> __host__ __device__ constexpr T parts_of(T n, uint32_t size)
{
    return (n + size - 1) / size;
}

/* The least that is not below `n`. */
__host__ __device__ constexpr uint32_t power_of_two(uint32_t n)
{
    uint32_t power = 1;
    while (power < n)
        power *= 2;
    return power;
}

struct Sum {
    template <typename T> __device__ T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct Greatest {
    template <typename T> __device__ T operator()(T a, T b) const
    {
        return greater(a, b);
    }
};

/* Over each aligned run of `lanes`, a power of two. The whole warp calls it. */
template <typename Op, typename T> DEVICE T over_lanes(T x, uint32_t lanes = WARP)
{
    for (uint32_t distance = lanes / 2; distance; distance /= 2)
        x = Op()(x, __shfl_xor_sync(ALL_LANES, x, int(distance)));
    return x;
}

struct Exchange {
    uint64_t of_warp[WARP];
};

/* The whole block calls it, and every thread gets the same bits. */
template <typename Op, typename T> DEVICE T over_block(T x, Exchange &exchange)
{
    T *of_warp = reinterpret_cast<T *>(exchange.of_warp);
    x = over_lanes<Op>(x);
    if (threadIdx.x % WARP == 0)
        of_warp[threadIdx.x / WARP] = x;
    __syncthreads();
    x = of_warp[0];
    ROLLED_FOR (uint32_t warp = 1; warp < blockDim.x / WARP; warp++)
        x = Op()(x, of_warp[warp]);
    __syncthreads();
    return x;
}

/* These order as magnitudes do, with NaN above all, so that a maximum does not lose it. */
DEVICE uint32_t magnitude_bits(float4 x)
{
    return greater(greater(__float_as_uint(fabsf(x.x)), __float_as_uint(fabsf(x.y))),
                   greater(__float_as_uint(fabsf(x.z)), __float_as_uint(fabsf(x.w))));
}

/* Greater for a higher score, and then for a lower id. Never 0. */
DEVICE uint64_t rank_of(float score, uint32_t id)
{
    uint32_t bits = __float_as_uint(score + 0.0f); /* -0 ranks as 0 does. */
    return uint64_t(bits ^ (-(bits >> 31) | 0x80000000u)) << 32 | ~id;
}

DEVICE uint32_t id_of(uint64_t rank)
{
    return ~uint32_t(rank);
}

DEVICE float add_dot(float sum, float4 a, float4 b)
{
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

/* Numbers i to i + 3 of a row of `n` at any alignment, with zeros past its end. */
DEVICE float4 load_quad(const float *row, uint32_t i, uint32_t n)
{
    if (i + 4 <= n && uintptr_t(row + i) % sizeof(float4) == 0)
        return *reinterpret_cast<const float4 *>(row + i);
    return {i < n ? row[i] : 0, i + 1 < n ? row[i + 1] : 0, i + 2 < n ? row[i + 2] : 0,
            i + 3 < n ? row[i + 3] : 0};
}

DEVICE uint4 to_halves(float4 a, float4 b)
{
    return {to_halves(a.x, a.y), to_halves(a.z, a.w), to_halves(b.x, b.y), to_halves(b.z, b.w)};
}

/* c += a b for a 16x16 `a`, whose registers are its quarters: top left, bottom left, top right and
 * bottom right. b0 and b1 meet its left and its right half. */
DEVICE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    if (is_ampere_or_later()) {
        mma_f16_k16(c, a, b0, b1);
    } else {
        mma_f16_k8(c, a[0], a[1], b0);
        mma_f16_k8(c, a[2], a[3], b1);
    }
}

DEVICE float blend(float from, float to, float fraction)
{
    return fmaf(fraction, to - from, from);
}

DEVICE float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

/* One copy serves each file's kernels: inlined into unrolled loops, it would be most of them. */
static __device__ __noinline__ float activate_somehow(uint32_t activation, float x)
{
    switch (activation) {
    case ACT_SIGMOID:
        return sigmoid(x);
    case ACT_TANH:
        return tanhf(x);
    case ACT_SILU:
        return x * sigmoid(x);
    case ACT_RWKV7_DECAY:
        return -0.60653066f * sigmoid(x);
    case ACT_NEGATIVE_EXP:
        return -expf(x);
    case ACT_RELU:
        return x < 0 ? 0 : x;
    case ACT_GELU: /* (1 + tanh y) / 2 is sigmoid(2 y). */
        return x * sigmoid(x * fmaf(0.07135481627f, x * x, 1.5957691216f));
    case ACT_GELU_ERF:
        return 0.5f * x * (1 + erff(0.70710678f * x));
    case ACT_SIGNED_SQRT:
        return x > 0 ? sqrtf(fmaxf(x, 1e-6f)) : x < 0 ? -sqrtf(fmaxf(-x, 1e-6f)) : x;
    default:
        return x > 20 ? x : log1pf(expf(x));
    }
}

DEVICE float activate(uint32_t activation, float x)
{
    if (activation == ACT_RELU_SQUARED)
        return x < 0 ? 0 : x * x;
    return activation == ACT_NONE ? x : activate_somehow(activation, x);
}

/* The tables of a step. */

DEVICE const GpuRow &row_at(const GpuRows &rows, uint32_t row)
{
    return global<const GpuRow>(rows.rows)[row];
}

DEVICE const GpuSpan &span_at(const GpuRows &rows, uint32_t span)
{
    return global<const GpuSpan>(rows.spans)[span];
}

/* Where the card has only later layers, the slot's own address lies before its memory. */
DEVICE float *slot_floats(const GpuSpan &span, uint32_t first)
{
    return global<float>(span.slot + uint64_t(first) * sizeof(float));
}

#endif
