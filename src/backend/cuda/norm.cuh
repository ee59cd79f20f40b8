/* The norm, which gives the same bits in a chain as folded into a GEMV. A hook moves it from the
 * one to the other, and a hook that only reads must change nothing. */
#ifndef BACKEND_CUDA_NORM_CUH
#define BACKEND_CUDA_NORM_CUH

#include "backend/cuda/common.cuh"

/* The whole block calls it. The order of the sum is that of 16 warps, however many there are. */
template <typename Term> DEVICE float sum_over_row(uint32_t n, Exchange &exchange, Term term)
{
    float *of_warp = reinterpret_cast<float *>(exchange.of_warp), total = 0;
    uint32_t warps = lesser(parts_of(n, WARP), 16u);
    ROLLED_FOR (uint32_t warp = threadIdx.x / WARP; warp < warps; warp += blockDim.x / WARP) {
        float sum = 0;
        for (uint32_t i = warp * WARP + threadIdx.x % WARP; i < n; i += 16 * WARP)
            sum += term(i);
        sum = over_lanes<Sum>(sum);
        if (threadIdx.x % WARP == 0)
            of_warp[warp] = sum;
    }
    __syncthreads();
    for (uint32_t warp = 0; warp < warps; warp++)
        total += of_warp[warp];
    __syncthreads();
    return total;
}

struct Moments {
    float mean, scale;
};

/* sum(term) adds term(i) over `n` indices of x. */
template <typename SumOf>
DEVICE Moments find_moments(const float *x, uint32_t n, bool centred, float epsilon, SumOf sum)
{
    float mean = centred ? sum([=](uint32_t i) { return x[i]; }) / float(n) : 0;
    float squares = sum([=](uint32_t i) { return (x[i] - mean) * (x[i] - mean); });
    return {mean, rsqrtf(squares / float(n) + epsilon)};
}

DEVICE float normalized(float x, Moments m, float gain, float bias)
{
    return fmaf((x - m.mean) * m.scale, gain, bias);
}

#endif
