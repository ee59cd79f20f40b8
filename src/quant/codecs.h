/* What decoders and encoders share: moving codes between one byte each and a block's bit fields. */
#ifndef QUANT_CODECS_H
#define QUANT_CODECS_H

#include "quant/blocks.h"

/* Where a field lies: `bits` of each code, from bit `shift` up, fill the lowest bits of `run` bytes
 * in a row, then the next bits of those bytes. */
typedef struct Field {
    size_t bits, shift, run;
} Field;

static const Field NIBBLES = {4, 0, 16}, FIFTH_BITS = {1, 4, 1};
static const Field K_PAIRS = {2, 0, 32}, K_THIRD_BITS = {1, 2, 32};
static const Field K_NIBBLES = {4, 0, 32}, K_FIFTH_BITS = {1, 4, 32};
static const Field DOUBLED_BITS = {1, 1, 1}, PAIRS = {2, 0, 1}, NVFP4_NIBBLES = {4, 0, 8};
static const Field Q6_NIBBLES = {4, 0, 64}, Q6_HIGH_PAIRS = {2, 4, 32};

/* Adds a field to `n` codes. */
static inline void unpack_field(uint8_t *restrict codes, const uint8_t *restrict bytes, size_t n,
                                Field field)
{
    unsigned mask = (1u << field.bits) - 1;
    for (const uint8_t *end = codes + n; codes < end; bytes += field.run) {
        for (size_t at = 0; at < 8; at += field.bits, codes += field.run) {
            for (size_t i = 0; i < field.run; i++)
                codes[i] |= (uint8_t)((bytes[i] >> at & mask) << field.shift);
        }
    }
}

/* Adds a field of `n` codes to bytes that start as zero. */
static inline void pack_field(uint8_t *restrict bytes, const uint8_t *restrict codes, size_t n,
                              Field field)
{
    unsigned mask = (1u << field.bits) - 1;
    for (const uint8_t *end = codes + n; codes < end; bytes += field.run) {
        for (size_t at = 0; at < 8; at += field.bits, codes += field.run) {
            for (size_t i = 0; i < field.run; i++)
                bytes[i] |= (uint8_t)((codes[i] >> field.shift & mask) << at);
        }
    }
}

/* ---- The encoders of encode.c, for the table of formats ---- */

void q8_0_encode(void *blocks, const float *values, size_t n);
void q4_0_encode(void *blocks, const float *values, size_t n);
void q5_0_encode(void *blocks, const float *values, size_t n);
void q5_1_encode(void *blocks, const float *values, size_t n);
void q4_k_encode(void *blocks, const float *values, size_t n);
void q5_k_encode(void *blocks, const float *values, size_t n);
void q6_k_encode(void *blocks, const float *values, size_t n);

#endif
