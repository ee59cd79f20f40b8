/* For any processor: the primitives in plain C, on whatever vectors the compiler has by default. */
#define LANES 4
#include "backend/cpu/kernels/vector.h"

#include "quant/half.h"

#define KERNELS kernels_portable
/* Its dot products cost far more than memory or decoding, so the kernels that only save on those
 * are not worth their time to compile. */
#define BOUND_BY_ARITHMETIC
enum { FLOAT_VECTORS = 2, FLOAT_TOKENS = 3, INT_VECTORS = 1, INT_TOKENS = 3 };
enum { SCAN_VECTORS = 2, MAMBA_TOKENS = 2 };

typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));

INLINE Floats multiply_add(Floats a, Floats b, Floats c)
{
    return a * b + c;
}

INLINE Floats at_least(Floats x, Floats low)
{
    return choose(x < low, low, x);
}

INLINE Floats at_most(Floats x, Floats high)
{
    return choose(x > high, high, x);
}

INLINE Ints max_ints(Ints a, Ints b)
{
    return (Ints)choose(a > b, (Floats)a, (Floats)b);
}

INLINE Bits move_bits(Bits x, int from, int to)
{
    return x >> from << to;
}

INLINE float sum_lanes(Floats x)
{
    return (x[0] + x[2]) + (x[1] + x[3]);
}

INLINE float max_lanes(Floats x)
{
    float low = x[0] > x[1] ? x[0] : x[1], high = x[2] > x[3] ? x[2] : x[3];
    return low > high ? low : high;
}

INLINE Bits load_halves(const void *from)
{
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    return (Bits){halves[0], halves[1], halves[2], halves[3]};
}

/* f16_to_float(), four at a time. */
INLINE Floats load_f16(const void *from)
{
    Bits halves = load_halves(from);
    Ints rest = (Ints)halves & 0x7fff;
    Ints normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
    Floats magnitude = choose(rest < 0x400, to_floats(rest) * 0x1p-24f, (Floats)normal);
    return (Floats)((Bits)magnitude | (halves & 0x8000) << 16);
}

INLINE Floats load_bf16(const void *from)
{
    return (Floats)(load_halves(from) << 16);
}

INLINE Ints load_bytes(const void *from)
{
    const int8_t *bytes = from;
    return (Ints){bytes[0], bytes[1], bytes[2], bytes[3]};
}

/* Not inlined: unrolled throughout the kernels, it would be most of their code. */
static __attribute__((noinline)) Ints look_up_bytes(const int8_t table[16], int8_t offset,
                                                    Bits nibbles)
{
    int8_t bytes[sizeof nibbles];
    memcpy(bytes, &nibbles, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (int8_t)(table[bytes[i]] + offset);
    return load_ints(bytes);
}

INLINE Ints look_up(const int8_t table[16], int8_t offset, Bits nibbles)
{
    return look_up_bytes(table, offset, nibbles);
}

INLINE Bits gather(const uint32_t *table, const uint16_t *at)
{
    return (Bits){table[at[0]], table[at[2]], table[at[4]], table[at[6]]};
}

INLINE void store_f16(void *to, Floats x)
{
    for (int lane = 0; lane < LANES; lane++)
        ((uint16_t *)to)[lane] = f16_from_float(x[lane]);
}

INLINE void store_codes(int8_t *to, const Ints codes[BLOCK_VECTORS])
{
    for (int i = 0; i < QUANT_BLOCK; i++)
        to[i] = (int8_t)codes[i / LANES][i % LANES];
}

enum { BYTES_OFFSET = 0 };

INLINE int dot_run(PanelFormat kind)
{
    (void)kind;
    return BLOCK_QUADS;
}

INLINE Shorts even_bytes(Ints x)
{
    return (Shorts)((ShortBits)x << 8) >> 8;
}

/* A pair of products fits 16 bits, because activations stay within 127. */
INLINE Ints dot_bare(Ints sums, Ints a, Ints b, PanelFormat kind)
{
    (void)kind;
    Bits pairs = (Bits)(even_bytes(a) * even_bytes(b) + ((Shorts)a >> 8) * ((Shorts)b >> 8));
    return (Ints)((Bits)sums + (Bits)(((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16)));
}

INLINE Ints dot_quad(Ints sums, Ints weights, const ActivationBlock *x, int quad, PanelFormat kind)
{
    return dot_bare(sums, weights, splat_quad(x, quad), kind);
}

INLINE Ints dot_end(Ints sums, PanelFormat kind)
{
    (void)kind;
    return sums;
}

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format) ? "portable multiply and add" : "portable 16-bit multiply";
}

#include "backend/cpu/kernels/table.h"
