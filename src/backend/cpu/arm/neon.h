/* The primitives of NEON with the dot-product extension: 32 registers of 4 lanes. */
#define LANES 4
#include "backend/cpu/kernels/vector.h"

#include <arm_neon.h>

enum { FLOAT_VECTORS = 4, FLOAT_TOKENS = 5, INT_VECTORS = 4, INT_TOKENS = 4 };
enum { SCAN_VECTORS = 4, MAMBA_TOKENS = 4 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c)
{
    return vfmaq_f32(c, a, b);
}

INLINE Floats at_least(Floats x, Floats low)
{
    return vmaxq_f32(x, low);
}

INLINE Floats at_most(Floats x, Floats high)
{
    return vminq_f32(x, high);
}

INLINE Ints max_ints(Ints a, Ints b)
{
    return vmaxq_s32(a, b);
}

INLINE Bits move_bits(Bits x, int from, int to)
{
    return vshlq_u32(x, splat_int(to - from));
}

INLINE float sum_lanes(Floats x)
{
    return vaddvq_f32(x);
}

INLINE float max_lanes(Floats x)
{
    return vmaxvq_f32(x);
}

INLINE Floats load_f16(const void *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE Floats load_bf16(const void *from)
{
    return (Floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}

INLINE Ints load_bytes(const void *from)
{
    int32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}

INLINE Ints look_up(const int8_t table[16], int8_t offset, Bits nibbles)
{
    return (Ints)vqtbl1q_s8(vaddq_s8(vld1q_s8(table), vdupq_n_s8(offset)), (uint8x16_t)nibbles);
}

INLINE Bits gather(const uint32_t *table, const uint16_t *at)
{
    return (Bits){table[at[0]], table[at[2]], table[at[4]], table[at[6]]};
}

INLINE void store_f16(void *to, Floats x)
{
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x)));
}

INLINE void store_codes(int8_t *to, const Ints codes[BLOCK_VECTORS])
{
    for (int v = 0; v < BLOCK_VECTORS; v += 4) {
        int16x8_t low = vuzp1q_s16((int16x8_t)codes[v], (int16x8_t)codes[v + 1]);
        int16x8_t high = vuzp1q_s16((int16x8_t)codes[v + 2], (int16x8_t)codes[v + 3]);
        vst1q_s8(to + v * LANES, vuzp1q_s8((int8x16_t)low, (int8x16_t)high));
    }
}

/* sdot multiplies signed bytes, and picks its quad from a lane. Nibbles keep their offset of 8, and
 * the sums start from what undoes that. */
enum { BYTES_OFFSET = 0 };

INLINE int dot_run(PanelFormat kind)
{
    (void)kind;
    return BLOCK_QUADS;
}

INLINE Ints dot_bare(Ints sums, Ints a, Ints b, PanelFormat kind)
{
    (void)kind;
    return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b);
}

INLINE Ints dot_quad(Ints sums, Ints weights, const ActivationBlock *x, int quad, PanelFormat kind)
{
    (void)kind;
    int8x16_t quads = vld1q_s8(x->codes + quad / LANES * LANES * QUAD);
    switch (quad % LANES) { /* The lane has to be a literal. */
    case 0:
        return vdotq_laneq_s32(sums, (int8x16_t)weights, quads, 0);
    case 1:
        return vdotq_laneq_s32(sums, (int8x16_t)weights, quads, 1);
    case 2:
        return vdotq_laneq_s32(sums, (int8x16_t)weights, quads, 2);
    default:
        return vdotq_laneq_s32(sums, (int8x16_t)weights, quads, 3);
    }
}

INLINE Ints dot_end(Ints sums, PanelFormat kind)
{
    (void)kind;
    return sums;
}
