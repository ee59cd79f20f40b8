/* Vectors of LANES lanes, which the including file defines. Arithmetic, shifts and comparisons are
 * the compiler's vector extensions; the file supplies the primitives declared at the end. */
#include "backend/cpu/kernels.h"

#include <math.h>
#include <string.h>

#ifdef COMPACT_KERNELS /* Instrumented or emulated, unrolled kernels take minutes to compile. */
#define INLINE static inline
#define UNROLL
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif

#define ROLLED _Pragma("GCC unroll 1")

/* With narrow vectors, a super-block unrolled would overflow the instruction cache. */
#if LANES > 4
#define UNROLL_GROUPS UNROLL
#else
#define UNROLL_GROUPS ROLLED
#endif

/* Makes the compiler finish a vector here, and forget what it knows of it. */
#if defined(__AVX512F__) || (defined(__x86_64__) && LANES <= 8)
#define VECTOR_OPERAND "v"
#elif defined(__aarch64__)
#define VECTOR_OPERAND "w"
#else
#define VECTOR_OPERAND "m"
#endif
#define KEEP_IN_REGISTER(x) __asm__ volatile("" : "+" VECTOR_OPERAND(x))

/* The same without forgetting, which GCC often pays for with a copy of the register. */
#define FINISH_HERE(x) __asm__ volatile("" : : VECTOR_OPERAND(x))

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef uint16_t ShortBits __attribute__((vector_size(LANES * 4)));

enum {
    PANEL_VECTORS = PANEL_ROWS / LANES,
    BLOCK_VECTORS = QUANT_BLOCK / LANES,
    PREFETCH_AHEAD = 2048, /* Bytes. Hardware prefetchers stop at page boundaries. */
};

INLINE Floats splat(float x)
{
    return x - (Floats){0};
}

INLINE Ints splat_int(int32_t x)
{
    return x + (Ints){0};
}

INLINE Floats load(const void *from)
{
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Ints load_ints(const void *from)
{
    Ints x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x)
{
    memcpy(to, &x, sizeof x);
}

/* A row's tail goes through the same arithmetic as the rest, padded with zeros. */
static __attribute__((noinline, cold)) Floats load_tail(const float *from, size_t n)
{
    Floats x = {0};
    memcpy(&x, from, n * sizeof *from);
    return x;
}

static __attribute__((noinline, cold)) void store_tail(float *to, Floats x, size_t n)
{
    memcpy(to, &x, n * sizeof *to);
}

/* The vector at index i of a row of n. */
INLINE Floats load_at(const float *row, size_t i, size_t n)
{
    return i + LANES <= n ? load(row + i) : load_tail(row + i, n - i);
}

INLINE void store_at(float *row, size_t i, size_t n, Floats x)
{
    if (i + LANES <= n)
        store(row + i, x);
    else
        store_tail(row + i, x, n - i);
}

INLINE Floats to_floats(Ints x)
{
    return __builtin_convertvector(x, Floats);
}

/* True in the lanes, from index i on, that lie inside a row of n. */
INLINE Ints inside(size_t i, size_t n)
{
    static const int32_t lane[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_ints(lane) < (int32_t)n - (int32_t)i;
}

INLINE Floats choose(Ints mask, Floats yes, Floats no)
{
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

/* One multiplication. A compiler that knew the factor would make it many shifts and additions. */
INLINE Bits times(Bits x, uint32_t factor)
{
    Bits factors = factor + (Bits){0};
    __asm__("" : "+" VECTOR_OPERAND(factors));
    return x * factors;
}

INLINE float *row_of(Strided rows, size_t row)
{
    return rows.data + row * rows.stride;
}

/* An address past the end of an array is harmless to a prefetch, but not to pointer arithmetic. */
INLINE void prefetch(const void *base, size_t offset, size_t size)
{
    UNROLL
    for (size_t at = 0; at < size; at += CACHE_LINE) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        __builtin_prefetch((const void *)((uintptr_t)base + offset + at));
}

enum { STREAMS = 4, STREAM_TURN = STREAMS * CACHE_LINE, SHORT_STREAM = 4 << 10 };

/* The stream length for quantised weights. Floats keep to short streams, since they may be a page
 * of the KV cache, beyond whose end every prefetch is wasted. */
#ifndef BLOCK_STREAM
#define BLOCK_STREAM SHORT_STREAM
#endif

/* Prefetches for a reader that goes straight through memory, and now reads `size` bytes at `at`.
 * Memory serves several streams faster than one, so the next region is fetched as four streams of
 * `length` bytes side by side: for every four lines that the reader passes, one more of each. */
INLINE void stream_ahead(uintptr_t at, size_t size, size_t length)
{
    if (size < STREAM_TURN && at % STREAM_TURN >= size)
        return;
    size_t region = STREAMS * length;
    UNROLL
    for (size_t passed = 0; passed < size; passed += STREAM_TURN) {
        uintptr_t within = (at + passed) % region;
        uintptr_t line = at + passed - within + region + within / STREAMS;
        UNROLL
        for (size_t stream = 0; stream < STREAMS; stream++)
            prefetch(NULL, line + stream * length, 1);
    }
}

/* The ISA's own. */
INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats at_least(Floats x, Floats low); /* A NaN in x stays. */
INLINE Floats at_most(Floats x, Floats high);
INLINE Ints max_ints(Ints a, Ints b);
/* Shifts bit `from` of each lane to bit `to`, where `from` is not a constant. Anything may enter at
 * the ends. On x86 this takes half as long as C's shift, which has one count for all lanes. */
INLINE Bits move_bits(Bits x, int from, int to);
INLINE float sum_lanes(Floats x);
INLINE float max_lanes(Floats x);
INLINE Floats load_f16(const void *from);
INLINE Floats load_bf16(const void *from);
INLINE Ints load_bytes(const void *from); /* Signed. */
INLINE Ints look_up(const int8_t table[16], int8_t offset,
                    Bits nibbles); /* Each byte; plus `offset`. */
/* A word of the table for each lane. The indices are every other one of `at`. */
INLINE Bits gather(const uint32_t *table, const uint16_t *at);
INLINE void store_f16(void *to, Floats x);
INLINE void store_codes(int8_t *to, const Ints codes[BLOCK_VECTORS]); /* The low byte of each. */

/* Dot products of quads, for weights of an unpacked `kind`. Those of PANEL_BYTES have the ISA's
 * BYTES_OFFSET added, 0 or 128. A run of up to dot_run() quads starts from zero, and takes
 * dot_quad() for each and then dot_end(), which gives the exact sums. */
INLINE int dot_run(PanelFormat kind);
INLINE Ints dot_quad(Ints sums, Ints weights, const ActivationBlock *x, int quad, PanelFormat kind);
INLINE Ints dot_end(Ints sums, PanelFormat kind);
/* The instructions that multiply and add, without those that prepare their operands. */
INLINE Ints dot_bare(Ints sums, Ints a, Ints b, PanelFormat kind);

INLINE Ints splat_quad(const ActivationBlock *x, int quad)
{
    int32_t codes;
    memcpy(&codes, x->codes + quad * QUAD, sizeof codes);
    return splat_int(codes);
}
