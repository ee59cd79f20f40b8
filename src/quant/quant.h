/* The ways that files store numbers. */
#ifndef QUANT_QUANT_H
#define QUANT_QUANT_H

#include "base/error.h"
#include "quant/blocks.h"

/* Values are GGUF's ids. The table also names types that gander cannot compute with. */
typedef enum DataType {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_I8 = 24,
    TYPE_I16 = 25,
    TYPE_I32 = 26,
    TYPE_I64 = 27,
    TYPE_F64 = 28,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_TQ1_0 = 34,
    TYPE_TQ2_0 = 35,
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40,
    TYPE_Q1_0 = 41,
    TYPE_Q2_0 = 42,
    TYPE_F8_E4M3 = 43,
    GGUF_TYPE_COUNT,

    /* Only safetensors and PyTorch have these. */
    TYPE_BOOL = GGUF_TYPE_COUNT,
    TYPE_U8,
    TYPE_U16,
    TYPE_U32,
    TYPE_U64,
    TYPE_F8_E5M2,
    TYPE_F8_E8M0,
    TYPE_C64,
    TYPE_COUNT,
} DataType;

/* For messages: the types that can be run. */
#define SUPPORTED_TYPES \
    "F32, F16, BF16, F8_E4M3, MXFP4, NVFP4, or any Q, IQ or TQ type of llama.cpp"

typedef struct TypeInfo {
    const char *name;
    size_t block_values, block_bytes;
    /* `n` is a whole number of blocks, and blocks need no alignment. NULL where unsupported. */
    void (*decode)(float *out, const void *blocks, size_t n);
    void (*encode)(void *blocks, const float *values, size_t n);
} TypeInfo;

/* NULL for an id that no type has. */
const TypeInfo *type_info(uint32_t type);

/* The size of `n` values, which are a whole number of blocks. */
size_t type_bytes(DataType type, size_t n);

#endif
