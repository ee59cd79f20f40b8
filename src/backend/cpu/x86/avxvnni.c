/* AVX2 with vpdpbusd, for the processors that have it without AVX-512. */
#include "backend/cpu/x86/avx2.h"
#include "backend/cpu/x86/vnni.h"

enum { FLOAT_VECTORS = 2, FLOAT_TOKENS = 6, INT_VECTORS = 2, INT_TOKENS = 4 };

INLINE Ints dot_bare(Ints sums, Ints a, Ints b, PanelFormat kind)
{
    (void)kind;
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

INLINE void add_word_dots(Ints sums[FLOAT_VECTORS], const Ints weights[FLOAT_VECTORS], Ints x)
{
    UNROLL
    for (int v = 0; v < FLOAT_VECTORS; v++)
        sums[v] = (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums[v], (__m256i)weights[v], (__m256i)x);
}

static const char *instructions(PanelFormat format)
{
    return panel_is_float(format) ? kernels_avx2.instructions(format) : "AVX-VNNI vpdpbusd";
}

#include "backend/cpu/kernels/entries.h"
#include "backend/cpu/kernels/formats.h"
#include "backend/cpu/kernels/limits.h"
#include "backend/cpu/kernels/multiply.h"

#include "backend/cpu/kernels/direct.h"

#include "backend/cpu/kernels/codebooks.h"
#include "backend/cpu/kernels/mapped.h"
#include "backend/cpu/kernels/sparse.h"
#include "backend/cpu/kernels/words.h"

/* clang-format off */
DEFINE_BLOCK_MULTIPLIES UNPACKED_PANELS(DEFINE_MULTIPLY) DEFINE_BLOCK_CODES
FIELD_PANELS(DEFINE_MAPPED) DEFINE_SPARSE(Q8_0, )

#define SET_MULTIPLY(format, ...) kernels->multiply[PANEL_##format] = multiply_##format;
#define SET_MAPPED(format, ...) kernels->multiply_mapped[PANEL_##format] = mapped_##format;
/* Only bytes unpack differently here. */
#define SET_CODES(format, values, unpacked, ...) \
    if (PANEL_##unpacked == PANEL_BYTES) \
        kernels->unpack_codes[PANEL_##format] = unpack_codes_##format;

void extend_avxvnni(Kernels *kernels)
{
    *kernels = kernels_avx2;
    BLOCK_PANELS(SET_MULTIPLY) UNPACKED_PANELS(SET_MULTIPLY) BLOCK_PANELS(SET_CODES)
    FIELD_PANELS(SET_MAPPED)
    kernels->multiply_sparse[PANEL_Q8_0] = sparse_Q8_0; /* Its offset changes the rounding. */
    kernels->multiply_words[PANEL_F16] = words_F16;
    kernels->multiply_words[PANEL_BF16] = words_BF16;
    kernels->bytes_group_size = OWN_GROUP_BYTES;
    kernels->spin = spin;
    kernels->sweep = sweep;
    kernels->instructions = instructions;
}
/* clang-format on */
