/* Four lanes of gather(). The gather instructions are slower than these loads on AMD's processors,
 * and on those of Intel's that have the microcode against Downfall. */
#include <immintrin.h>

INLINE __m128i gather_four(const uint32_t *table, const uint16_t *at)
{
    __m128i words = _mm_cvtsi32_si128((int)table[at[0]]);
    words = _mm_insert_epi32(words, (int)table[at[2]], 1);
    words = _mm_insert_epi32(words, (int)table[at[4]], 2);
    return _mm_insert_epi32(words, (int)table[at[6]], 3);
}
