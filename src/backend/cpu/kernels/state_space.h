/* Mamba-2's recurrence. It erases nothing, so a token need not wait until the one before has been
 * through the whole state: each row of the state goes through several tokens while it is in
 * registers. Every number meets the same three instructions for each token, however many tokens
 * share a pass, so pieces give the same bits as the whole.
 *
 * The including file defines MAMBA_TOKENS, the tokens of a pass. Each takes five registers. */

enum { MAMBA_VECTORS = 2 };

/* `width` value channels of a head's state, from `channel` on. */
typedef struct Strip {
    Strided rows;
    size_t channel, width;
} Strip;

/* With `fetches`, it prefetches as much of the next head's state as it passes of this one's. */
INLINE void mamba2_pass(const Scan *s, Strip strip, int vectors, size_t first, int tokens,
                        bool fetches)
{
    enum { MOST = (int)SCAN_VECTORS > (int)MAMBA_VECTORS ? (int)SCAN_VECTORS : (int)MAMBA_VECTORS };
    size_t keys = s->keys, width = strip.width, bytes = (size_t)vectors * sizeof(Floats);
    uintptr_t ahead = s->next_state + strip.channel * keys * sizeof(float);
    Floats decay[MAMBA_TOKENS], v[MAMBA_TOKENS][MOST], y[MAMBA_TOKENS][MOST];
    const float *k[MAMBA_TOKENS], *r[MAMBA_TOKENS];
    UNROLL
    for (int t = 0; t < tokens; t++) {
        k[t] = row_of(s->k, first + t);
        r[t] = row_of(s->r, first + t);
        decay[t] = exponential(splat(*row_of(s->log_decay, first + t)));
        UNROLL
        for (int i = 0; i < vectors; i++) {
            v[t][i] = load_at(row_of(s->v, first + t) + strip.channel, i * LANES, width) *
                      *row_of(s->rate, first + t);
            y[t][i] = splat(0);
        }
    }
    float *row = strip.rows.data;
    for (size_t j = 0; j < keys; j++, row += strip.rows.stride) {
        Floats state[MOST];
        if (fetches)
            prefetch(NULL, ahead + j * bytes, bytes);
        UNROLL
        for (int i = 0; i < vectors; i++)
            state[i] = load_at(row, i * LANES, width);
        UNROLL
        for (int t = 0; t < tokens; t++) {
            Floats key = splat(k[t][j]), query = splat(r[t][j]);
            UNROLL
            for (int i = 0; i < vectors; i++) {
                state[i] = multiply_add(state[i], decay[t], v[t][i] * key);
                y[t][i] = multiply_add(state[i], query, y[t][i]);
            }
        }
        UNROLL
        for (int i = 0; i < vectors; i++)
            store_at(row, i * LANES, width, state[i]);
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int i = 0; i < vectors; i++)
            store_at(row_of(s->out, first + t) + strip.channel, i * LANES, width, y[t][i]);
    }
}

/* Tokens lie too far apart for the hardware to prefetch. */
INLINE void prefetch_tokens(const Scan *s, Strip strip, size_t first, size_t end)
{
    for (size_t token = first; token < min_size(end, s->n_tokens); token++) {
        prefetch(row_of(s->v, token) + strip.channel, 0, MAMBA_VECTORS * sizeof(Floats));
        prefetch(row_of(s->out, token) + strip.channel, 0, MAMBA_VECTORS * sizeof(Floats));
        prefetch(row_of(s->log_decay, token), 0, 1);
        prefetch(row_of(s->rate, token), 0, 1);
    }
}

/* A strip that takes many passes is copied, for the reason given at scan_strip(). */
INLINE void mamba2_strip(const Scan *s, size_t channel, size_t width, int vectors)
{
    const size_t pass = MAMBA_TOKENS;
    Strided home = {s->state + channel, s->values};
    bool copied = s->n_tokens >= 4 * pass;
    Strip strip = {copied ? (Strided){s->scratch, (size_t)vectors * LANES} : home, channel, width};
    if (copied)
        copy_strip(strip.rows, home, s->keys, width);
    size_t token = 0;
    for (; token + pass <= s->n_tokens; token += pass) {
        prefetch_tokens(s, strip, token + pass, token + 2 * pass);
        mamba2_pass(s, strip, vectors, token, MAMBA_TOKENS, token == 0 && !copied);
    }
    for (; token < s->n_tokens; token++)
        mamba2_pass(s, strip, vectors, token, 1, token == 0);
    if (copied)
        copy_strip(home, strip.rows, s->keys, width);
}

static void mamba2(const Scan *s)
{
    enum { WIDE = SCAN_VECTORS * LANES, NARROW = MAMBA_VECTORS * LANES };
    size_t channel = 0;
    /* One token leaves registers for a wider strip, which reads memory more nearly in order. */
    for (; s->n_tokens == 1 && channel + WIDE <= s->values; channel += WIDE)
        mamba2_pass(s, (Strip){{s->state + channel, s->values}, channel, WIDE}, SCAN_VECTORS, 0, 1,
                    true);
    for (; channel + NARROW <= s->values; channel += NARROW)
        mamba2_strip(s, channel, NARROW, MAMBA_VECTORS);
    for (; channel + LANES <= s->values; channel += LANES)
        mamba2_strip(s, channel, LANES, 1);
    if (channel < s->values)
        mamba2_strip(s, channel, s->values - channel, 1);
}
