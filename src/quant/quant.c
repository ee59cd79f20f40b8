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
    [TYPE_F8_E4M3] = {"F8_E4M3", 1, 1, e4m3_decode},

    /* Known by size alone, so that a file can be listed and the type named in an error. */
    [16] = {"IQ2_XXS", 256, 66},
    [17] = {"IQ2_XS", 256, 74},
    [18] = {"IQ3_XXS", 256, 98},
    [19] = {"IQ1_S", 256, 50},
    [21] = {"IQ3_S", 256, 110},
    [22] = {"IQ2_S", 256, 82},
    [TYPE_I8] = {"I8", 1, 1},
    [TYPE_I16] = {"I16", 1, 2},
    [TYPE_I32] = {"I32", 1, 4},
    [TYPE_I64] = {"I64", 1, 8},
    [TYPE_F64] = {"F64", 1, 8},
    [29] = {"IQ1_M", 256, 56},
    [34] = {"TQ1_0", 256, 54},
    [35] = {"TQ2_0", 256, 66},
    [40] = {"NVFP4", 64, 36},
    [41] = {"Q1_0", 128, 18},
    [42] = {"Q2_0", 64, 18},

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
