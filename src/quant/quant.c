#include "quant/quant.h"

#include "quant/codecs.h"

#include <strings.h>

static const TypeInfo types[TYPE_COUNT] = {
    [TYPE_F32] = {"F32", 1, 4, f32_decode, f32_encode},
    [TYPE_F16] = {"F16", 1, 2, f16_decode, f16_encode},
    [TYPE_BF16] = {"BF16", 1, 2, bf16_decode, bf16_encode},
    [TYPE_Q8_0] = {"Q8_0", QUANT_BLOCK, sizeof(BlockQ8_0), q8_0_decode, q8_0_encode},
    [TYPE_Q4_0] = {"Q4_0", QUANT_BLOCK, sizeof(BlockQ4_0), q4_0_decode, q4_0_encode},
    [TYPE_Q4_1] = {"Q4_1", QUANT_BLOCK, sizeof(BlockQ4_1), q4_1_decode},
    [TYPE_Q5_0] = {"Q5_0", QUANT_BLOCK, sizeof(BlockQ5_0), q5_0_decode, q5_0_encode},
    [TYPE_Q5_1] = {"Q5_1", QUANT_BLOCK, sizeof(BlockQ5_1), q5_1_decode, q5_1_encode},
    [TYPE_Q2_K] = {"Q2_K", SUPER_BLOCK, sizeof(BlockQ2_K), q2_k_decode},
    [TYPE_Q3_K] = {"Q3_K", SUPER_BLOCK, sizeof(BlockQ3_K), q3_k_decode},
    [TYPE_Q4_K] = {"Q4_K", SUPER_BLOCK, sizeof(BlockQ4_K), q4_k_decode, q4_k_encode},
    [TYPE_Q5_K] = {"Q5_K", SUPER_BLOCK, sizeof(BlockQ5_K), q5_k_decode, q5_k_encode},
    [TYPE_Q6_K] = {"Q6_K", SUPER_BLOCK, sizeof(BlockQ6_K), q6_k_decode, q6_k_encode},
    [TYPE_IQ4_NL] = {"IQ4_NL", QUANT_BLOCK, sizeof(BlockIQ4_NL), iq4_nl_decode},
    [TYPE_IQ4_XS] = {"IQ4_XS", SUPER_BLOCK, sizeof(BlockIQ4_XS), iq4_xs_decode},
    [TYPE_MXFP4] = {"MXFP4", QUANT_BLOCK, sizeof(BlockMXFP4), mxfp4_decode},
    [TYPE_NVFP4] = {"NVFP4", NVFP4_BLOCK, sizeof(BlockNVFP4), nvfp4_decode},
    [TYPE_IQ1_S] = {"IQ1_S", SUPER_BLOCK, sizeof(BlockIQ1_S), iq1_s_decode},
    [TYPE_IQ1_M] = {"IQ1_M", SUPER_BLOCK, sizeof(BlockIQ1_M), iq1_m_decode},
    [TYPE_IQ2_XXS] = {"IQ2_XXS", SUPER_BLOCK, sizeof(BlockIQ2_XXS), iq2_xxs_decode},
    [TYPE_IQ2_XS] = {"IQ2_XS", SUPER_BLOCK, sizeof(BlockIQ2_XS), iq2_xs_decode},
    [TYPE_IQ2_S] = {"IQ2_S", SUPER_BLOCK, sizeof(BlockIQ2_S), iq2_s_decode},
    [TYPE_IQ3_XXS] = {"IQ3_XXS", SUPER_BLOCK, sizeof(BlockIQ3_XXS), iq3_xxs_decode},
    [TYPE_IQ3_S] = {"IQ3_S", SUPER_BLOCK, sizeof(BlockIQ3_S), iq3_s_decode},
    [TYPE_TQ1_0] = {"TQ1_0", SUPER_BLOCK, sizeof(BlockTQ1_0), tq1_0_decode},
    [TYPE_TQ2_0] = {"TQ2_0", SUPER_BLOCK, sizeof(BlockTQ2_0), tq2_0_decode},
    [TYPE_Q1_0] = {"Q1_0", Q1_0_BLOCK, sizeof(BlockQ1_0), q1_0_decode},
    [TYPE_Q2_0] = {"Q2_0", Q2_0_BLOCK, sizeof(BlockQ2_0), q2_0_decode},
    [TYPE_F8_E4M3] = {"F8_E4M3", 1, 1, e4m3_decode},

    /* Known by size alone, so that a file can be listed and the type named in an error. */
    [TYPE_I8] = {"I8", 1, 1},
    [TYPE_I16] = {"I16", 1, 2},
    [TYPE_I32] = {"I32", 1, 4},
    [TYPE_I64] = {"I64", 1, 8},
    [TYPE_F64] = {"F64", 1, 8},

    [TYPE_BOOL] = {"BOOL", 1, 1},
    [TYPE_U8] = {"U8", 1, 1},
    [TYPE_U16] = {"U16", 1, 2},
    [TYPE_U32] = {"U32", 1, 4},
    [TYPE_U64] = {"U64", 1, 8},
    [TYPE_F8_E5M2] = {"F8_E5M2", 1, 1},
    [TYPE_F8_E8M0] = {"F8_E8M0", 1, 1},
    [TYPE_C64] = {"C64", 1, 8},
};

const TypeInfo *type_info(uint32_t type)
{
    return type < TYPE_COUNT && types[type].name ? &types[type] : NULL;
}

gander_status type_parse(const char *name, DataType *out, gander_error *err)
{
    for (int type = 0; type < TYPE_COUNT; type++) {
        if (types[type].encode && strcasecmp(name, types[type].name) == 0) {
            *out = (DataType)type;
            return GANDER_OK;
        }
    }
    return FAIL(err, GANDER_ERROR_ARGUMENT, "no weight type \"%s\": choose " ENCODED_TYPES, name);
}

size_t type_bytes(DataType type, size_t n)
{
    return n / types[type].block_values * types[type].block_bytes;
}
