/* All that only nvcc and a card understand. The tests' emulator has a file of the same name. */
#ifndef BACKEND_CUDA_HARDWARE_CUH
#define BACKEND_CUDA_HARDWARE_CUH

#include <cuda_runtime.h>

#include <stdint.h>

#define DEVICE static __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for

template <typename T> DEVICE T *global(uint64_t address)
{
    T *pointer = reinterpret_cast<T *>(address);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

/* The launch's shared memory. No kernel has any besides. */
template <typename T> DEVICE T &shared()
{
    extern __shared__ uint4 shared_memory[];
    return *reinterpret_cast<T *>(shared_memory);
}

DEVICE uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

DEVICE bool is_ampere_or_later()
{
#if __CUDA_ARCH__ >= 800
    return true;
#else
    return false;
#endif
}

/* A kernel may start before the one ahead of it ends, and until this call may only prefetch. Every
 * kernel calls it, since each relies on its predecessor's having waited too. */
DEVICE void wait_for_inputs()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void prefetch(const void *pointer)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

/* Of the low 16 bits. */
DEVICE float from_half(uint32_t bits)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(bits)));
    return value;
}

DEVICE uint32_t to_halves(float low, float high)
{
    uint32_t bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(bits)
        : "f"(low), "f"(high));
#endif
    return bits;
}

/* Starts a copy to shared memory, of zeros if the source is not `present`. */
DEVICE void copy_async(uint4 *to, const void *from, bool present)
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(present ? 16 : 0)
                 : "memory");
#else
    *to = present ? *static_cast<const uint4 *>(from) : uint4{};
#endif
}

/* Waits for this thread's copies. Others see them after a barrier. */
DEVICE void finish_copies()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/* Four 8x8 matrices of halves. Lane 8 i + r points to row r of matrix i, and lane 4 g + t gets
 * numbers 2 t and 2 t + 1 of each one's row g; or, transposed, of its column g. */
DEVICE void load_matrices(uint32_t (&m)[4], const uint4 *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&m)[4], const uint4 *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* c += a b on tensor cores. Of the 16x8 sums, lane 4 g + t has columns 2 t and 2 t + 1 of row g,
 * and then of row g + 8. */
DEVICE void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b)
{
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

/* These two need compute capability 8.0. */
DEVICE void mma_f16_k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    __trap();
#endif
}

DEVICE void mma_tf32_k8(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    __trap();
#endif
}

DEVICE uint32_t to_tf32(float value)
{
    uint32_t bits = 0;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
    return bits;
}

#endif
