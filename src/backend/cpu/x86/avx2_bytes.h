/* AVX2's GEMM for signed bytes. vpsignb competes with the multiplies for their ports, and vpxor
 * does not: it turns an activation x into -x - 1 where the weight w is negative, which leaves a sum
 * short by those |w|. So a group unpacks to its scales, that shortfall, and each quad's magnitudes
 * and signs. */

enum { OWN_GROUP_BYTES = (2 + 2 * BLOCK_QUADS) * QUAD_BYTES };

INLINE void unpack_own_groups(uint8_t *out, const uint8_t *panel, size_t first, size_t end,
                              PanelFormat format)
{
    for (size_t column = first; column < end; column += QUANT_BLOCK, out += OWN_GROUP_BYTES) {
        for (int v = 0; v < PANEL_VECTORS; v++) {
            Group g = group_at(format, panel, column, v);
            uint8_t *lanes = out + v * sizeof(Ints);
            __m256i shortfall = {0};
            store(lanes, load_scaling(format, g, 0).scale);
            UNROLL
            for (int quad = 0; quad < BLOCK_QUADS; quad++) {
                __m256i codes = (__m256i)load_codes(format, g, quad),
                        magnitudes = _mm256_abs_epi8(codes);
                __m256i signs = _mm256_cmpgt_epi8((__m256i){0}, codes);
                shortfall = _mm256_sub_epi16(shortfall, _mm256_maddubs_epi16(magnitudes, signs));
                store(lanes + (2 + 2 * quad) * QUAD_BYTES, (Floats)magnitudes);
                store(lanes + (3 + 2 * quad) * QUAD_BYTES, (Floats)signs);
            }
            store(lanes + QUAD_BYTES, (Floats)widen_pairs(shortfall));
        }
    }
}

INLINE void add_own_group(Totals totals, Group g, const uint8_t *x, size_t x_stride, int vectors,
                          int tokens)
{
    Sums sums;
    UNROLL
    for (int quad = 0; quad < BLOCK_QUADS; quad++) {
        UNROLL
        for (int t = 0; t < tokens; t++) {
            Ints codes = splat_quad(token_block(x, x_stride, t), quad);
            UNROLL
            for (int v = 0; v < vectors; v++) {
                Group rows = vectors_on(g, v);
                Ints magnitudes = (Ints)quad_at(rows, (2 + 2 * quad) * QUAD);
                Ints flipped = codes ^ (Ints)quad_at(rows, (3 + 2 * quad) * QUAD);
                sums[t][v] = dot_bare(quad ? sums[t][v] : (Ints)quad_at(rows, QUAD), magnitudes,
                                      flipped, PANEL_BYTES);
                FINISH_HERE(sums[t][v]);
            }
        }
    }
    add_scaled_sums(totals, sums, PANEL_BYTES, g, 0, x, x_stride, vectors, tokens);
}
