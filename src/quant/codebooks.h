/* The codebooks of IQ1, IQ2 and IQ3, which store a run of 8 or 4 weights as the index of an entry.
 *
 * An entry is one word, with a small number for each weight: its level. The levels of weights 0 to
 * 3 are the low nibbles of the word's four bytes, and those of weights 4 to 7 the high nibbles. The
 * words of all codebooks are one plain list, codebooks.inc, which GPU code can include too. */
#ifndef QUANT_CODEBOOKS_H
#define QUANT_CODEBOOKS_H

#include <stddef.h>
#include <stdint.h>

/* Where each codebook starts in the list. */
typedef enum Codebook {
    CODEBOOK_IQ1 = 0,                         /* 8 weights of level - 1 */
    CODEBOOK_IQ2_XXS = CODEBOOK_IQ1 + 2048,   /* 8 magnitudes, of IQ2_MAGNITUDES[level] */
    CODEBOOK_IQ2_XS = CODEBOOK_IQ2_XXS + 256, /* The same */
    CODEBOOK_IQ2_S = CODEBOOK_IQ2_XS + 512,   /* The same */
    CODEBOOK_IQ3_XXS = CODEBOOK_IQ2_S + 1024, /* 4 magnitudes, of IQ3_XXS_MAGNITUDES[level] */
    CODEBOOK_IQ3_S = CODEBOOK_IQ3_XXS + 256,  /* 4 magnitudes, of 2 level + 1 */
    CODEBOOK_WORDS = CODEBOOK_IQ3_S + 512,
} Codebook;

extern const uint32_t codebook_words[CODEBOOK_WORDS];

static const int8_t IQ2_MAGNITUDES[3] = {8, 25, 43};
static const int8_t IQ3_XXS_MAGNITUDES[8] = {4, 12, 20, 28, 36, 44, 52, 62};

static inline unsigned codebook_level(Codebook codebook, size_t entry, size_t weight)
{
    return codebook_words[codebook + entry] >> (weight % 4 * 8 + weight / 4 * 4) & 15;
}

#endif
