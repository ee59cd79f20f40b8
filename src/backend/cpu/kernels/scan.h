/* The recurrences, and the kernels that serve them. The including file defines SCAN_VECTORS, the
 * width of a strip of state. */

static void rwkv7_keys(float *key, float *erase_key, const float *k, const float *a,
                       const float *k_k, const float *k_a, size_t n)
{
    Floats squares = {0};
    for (size_t i = 0; i < n; i += LANES) {
        Floats raw = load_at(k, i, n), erase = raw * load_at(k_k, i, n);
        squares = multiply_add(erase, erase, squares);
        store_at(erase_key, i, n, erase);
        Floats rate = multiply_add(load_at(a, i, n) - 1.0f, load_at(k_a, i, n), splat(1));
        store_at(key, i, n, raw * rate);
    }
    float length = sqrtf(sum_lanes(squares));
    scale(erase_key, erase_key, 1 / (length < 1e-12f ? 1e-12f : length), n);
}

static void wkv_bonus(float *out, const float *r, const float *k, const float *v, const float *r_k,
                      size_t n)
{
    Floats sums = {0};
    for (size_t i = 0; i < n; i += LANES)
        sums = multiply_add(load_at(r, i, n) * load_at(k, i, n), load_at(r_k, i, n), sums);
    scale(out, v, sum_lanes(sums), n);
}

/* Input `age` tokens before `token`, which may lie in the window. */
INLINE const float *input_before(const Convolution *c, size_t token, size_t age)
{
    return age <= token ? row_of(c->x, token - age)
                        : row_of(c->window, (c->n_taps - 1) * c->dilation + token - age);
}

/* Adds `count` taps, from `first` on, to a token's sums, which start at the bias. */
INLINE void add_taps(const Convolution *c, size_t token, size_t first, size_t count,
                     Activation activation)
{
    const float *factors[4], *x[4];
    float *out = row_of(c->out, token);
    const float *start = first ? out : c->bias;
    size_t n = c->width, ahead = (count + 2) * c->x.stride * sizeof(float);
    UNROLL
    for (size_t tap = 0; tap < count; tap++) {
        factors[tap] = row_of(c->taps, first + tap);
        x[tap] = input_before(c, token, (c->n_taps - 1 - first - tap) * c->dilation);
    }
    for (size_t i = 0; i < n; i += LANES) {
        Floats sum = start ? load_at(start, i, n) : splat(0);
        prefetch(x[0] + i, ahead, 1);
        UNROLL
        for (size_t tap = 0; tap < count; tap++)
            sum = multiply_add(load_at(factors[tap], i, n), load_at(x[tap], i, n), sum);
        store_at(out, i, n, activated(sum, activation));
    }
}

/* Published models have four taps and SiLU, or three taps and no activation, and those take one
 * pass. Any other convolution takes a pass for each tap and one for its activation. */
static void convolve(const Convolution *c)
{
    size_t last = c->n_taps - 1, kept = last * c->dilation;
    for (size_t token = 0; token < c->n_tokens; token++) {
        if (c->n_taps == 4 && c->activation == ACT_SILU) {
            add_taps(c, token, 0, 4, ACT_SILU);
        } else if (c->n_taps == 3 && c->activation == ACT_NONE) {
            add_taps(c, token, 0, 3, ACT_NONE);
        } else {
            for (size_t tap = 0; tap <= last; tap++)
                add_taps(c, token, tap, 1, ACT_NONE);
            activate(row_of(c->out, token), row_of(c->out, token), c->activation, c->width);
        }
    }
    for (size_t row = 0; row < kept && !c->window_is_read_only; row++)
        memcpy(row_of(c->window, row), input_before(c, c->n_tokens, kept - row),
               c->width * sizeof(float));
}

/* Every rule decays the state, adds outer products to it, and reads it. Value channels
 * are independent and lie in the lanes, so every product is by a broadcast, and a strip of channels
 * can go through a block of tokens by itself, in the L1 cache. */
typedef struct Block {
    size_t first, end;    /* Tokens. */
    float *decay;         /* [SCAN_TOKENS][keys]; or with RULE_DECAY_PER_HEAD one to a token. */
    union {               /* [SCAN_TOKENS][keys] */
        float *removal;   /* RWKV-7's. */
        float *next_keys; /* KDA's: the decayed_key() of the token after. */
    };
    float *recalled; /* The state, read at the next token's erase key. */
} Block;

INLINE bool erases(RecurrenceRule rule)
{
    return rule & (RULE_ERASE_KEY | RULE_ERASE_DELTA);
}

/* A thread's next task is most likely the next head, whose state is cold. recall() prefetches the
 * first quarter of it, and the first token's pass the rest, so that memory is never idle. */
typedef enum Pass { ONLY_TOKEN, FIRST_TOKEN, LATER_TOKEN } Pass;

INLINE size_t state_bytes(const Scan *s)
{
    return s->keys * s->values * sizeof(float);
}

/* One pass over a strip updates it, reads the output, and gathers what the next token erases. */
INLINE void scan_token(const Scan *s, RecurrenceRule rule, const Block *b, size_t token, Pass pass,
                       Strided strip, size_t channel, size_t width, int vectors)
{
    size_t step = vectors * sizeof(Floats) / 4 * 3;
    uintptr_t ahead = s->next_state + (state_bytes(s) + 3 * channel * s->keys * sizeof(float)) / 4;
    size_t keys = s->keys, in_block = (token - b->first) * (rule & RULE_DECAY_PER_HEAD ? 1 : keys);
    const float *r = row_of(s->r, token), *k = row_of(s->k, token);
    const float *decays = b->decay + in_block, *removal = b->removal + in_block;
    const float *next_key = rule == RULE_KDA ? b->next_keys + in_block
                                             : row_of(rule & RULE_ERASE_KEY ? s->erase_key : s->k,
                                                      min_size(token + 1, s->n_tokens - 1));
    Floats v[SCAN_VECTORS], recalled[SCAN_VECTORS], y[SCAN_VECTORS], next[SCAN_VECTORS];
    Floats decay = splat(decays[0]);
    UNROLL
    for (int i = 0; i < vectors; i++) {
        v[i] = load_at(row_of(s->v, token) + channel, i * LANES, width);
        recalled[i] = erases(rule) ? load_at(b->recalled + channel, i * LANES, width) : splat(0);
        /* A delta rule erases and writes at one key, in one outer product. */
        if (rule == RULE_KDA)
            v[i] = (v[i] - recalled[i]) * *row_of(s->rate, token);
        else if (rule & RULE_ERASE_DELTA)
            v[i] = multiply_add(-decay, recalled[i], v[i]) * *row_of(s->rate, token);
        y[i] = next[i] = splat(0);
    }
    float *row = strip.data;
    for (size_t j = 0; j < keys; j++, row += strip.stride) {
        if (pass != LATER_TOKEN)
            prefetch(NULL, ahead + j * step, step);
        decay = rule & RULE_DECAY_PER_HEAD ? decay : splat(decays[j]);
        Floats key = splat(k[j]), query = splat(r[j]), erase_key = splat(next_key[j]);
        Floats removed = splat(rule & RULE_ERASE_KEY ? removal[j] : 0);
        UNROLL
        for (int i = 0; i < vectors; i++) {
            Floats before = load_at(row, i * LANES, width);
            Floats after = multiply_add(v[i], key, before * decay);
            after = rule & RULE_ERASE_KEY ? multiply_add(recalled[i], removed, after) : after;
            store_at(row, i * LANES, width, after);
            y[i] = multiply_add(rule & RULE_READS_FIRST ? before : after, query, y[i]);
            next[i] = multiply_add(after, erase_key, next[i]);
        }
    }
    UNROLL
    for (int i = 0; i < vectors; i++) {
        store_at(row_of(s->out, token) + channel, i * LANES, width, y[i]);
        if (erases(rule) && pass != ONLY_TOKEN)
            store_at(b->recalled + channel, i * LANES, width, next[i]);
    }
}

INLINE void copy_strip(Strided to, Strided from, size_t rows, size_t width)
{
    for (size_t row = 0; row < rows; row++)
        memcpy(row_of(to, row), row_of(from, row), width * sizeof(float));
}

/* A strip's rows lie a power of two apart and would crowd a few cache sets, so it is copied. */
INLINE void scan_strip(const Scan *s, RecurrenceRule rule, const Block *b, size_t channel,
                       size_t width, int vectors)
{
    Strided home = {s->state + channel, s->values};
    bool copied = b->end - b->first >= 4;
    Strided strip = copied ? (Strided){s->scratch, (size_t)vectors * LANES} : home;
    if (copied)
        copy_strip(strip, home, s->keys, width);
    for (size_t token = b->first; token < b->end; token++) {
        /* Tokens lie too far apart for the hardware to prefetch. */
        if (token + SCAN_TOKENS < s->n_tokens) {
            const Strided operands[] = {s->r,         s->k,    s->v,        s->out,
                                        s->log_decay, s->rate, s->erase_key};
            size_t n_operands = rule & RULE_ERASE_KEY ? 7 : 5;
            UNROLL
            for (size_t i = 0; i < n_operands; i++)
                prefetch(row_of(operands[i], token + SCAN_TOKENS), channel * sizeof(float),
                         (size_t)vectors * sizeof(Floats));
        }
        if (token > 0 || vectors == 1)
            scan_token(s, rule, b, token, LATER_TOKEN, strip, channel, width, vectors);
        else if (s->n_tokens > 1)
            scan_token(s, rule, b, token, FIRST_TOKEN, strip, channel, width, vectors);
        else
            scan_token(s, rule, b, token, ONLY_TOKEN, strip, channel, width, vectors);
    }
    if (copied)
        copy_strip(home, strip, s->keys, width);
}

enum { RECALL_ROWS = 4 };

INLINE void recall_rows(float *recalled, const Scan *s, const float *erase_key, size_t first,
                        int count)
{
    size_t n = s->values;
    const float *rows = s->state + first * n;
    uintptr_t ahead = s->next_state + first * n * sizeof(float) / 4;
    Floats keys[RECALL_ROWS];
    UNROLL
    for (int j = 0; j < count; j++)
        keys[j] = splat(erase_key[first + j]);
    for (size_t i = 0; i < n; i += LANES) {
        prefetch(rows + i * count, 2 * PREFETCH_AHEAD, count * sizeof(Floats));
        prefetch(NULL, ahead + i * count * sizeof(float) / 4, 1);
        Floats sum = load_at(recalled, i, n);
        UNROLL
        for (int j = 0; j < count; j++)
            sum = multiply_add(load_at(rows + j * n, i, n), keys[j], sum);
        store_at(recalled, i, n, sum);
    }
}

/* Sums in the order of scan_token(), but walks the state, which may be cold, from front to back. */
static void recall(float *recalled, const Scan *s, const float *erase_key)
{
    memset(recalled, 0, s->values * sizeof *recalled);
    size_t j = 0;
    for (; j + RECALL_ROWS <= s->keys; j += RECALL_ROWS)
        recall_rows(recalled, s, erase_key, j, RECALL_ROWS);
    for (; j < s->keys; j++)
        recall_rows(recalled, s, erase_key, j, 1);
}

/* KDA recalls from the decayed state, which is to recall from the old one with a decayed key. */
static const float *decayed_key(float *out, const Scan *s, size_t token)
{
    const float *k = row_of(s->k, token), *log_decay = row_of(s->log_decay, token);
    for (size_t i = 0, n = s->keys; i < n; i += LANES)
        store_at(out, i, n, load_at(k, i, n) * exponential(load_at(log_decay, i, n)));
    return out;
}

INLINE void prepare_block(const Scan *s, RecurrenceRule rule, const Block *b)
{
    size_t n = rule & RULE_DECAY_PER_HEAD ? 1 : s->keys;
    for (size_t token = b->first, at = 0; token < b->end; token++, at += n) {
        const float *log_decay = row_of(s->log_decay, token);
        if (rule & RULE_DECAY_PER_HEAD)
            b->decay[at] = exponential(splat(*log_decay))[0];
        for (size_t i = 0; i < n && !(rule & RULE_DECAY_PER_HEAD); i += LANES)
            store_at(b->decay + at, i, n, exponential(load_at(log_decay, i, n)));
        for (size_t i = 0; i < n && rule & RULE_ERASE_KEY; i += LANES)
            store_at(b->removal + at, i, n,
                     -load_at(row_of(s->erase_key, token), i, n) *
                         load_at(row_of(s->rate, token), i, n));
        if (rule == RULE_KDA)
            decayed_key(b->next_keys + at, s, min_size(token + 1, s->n_tokens - 1));
    }
}

INLINE void scan(const Scan *s, RecurrenceRule rule)
{
    enum { STRIP = SCAN_VECTORS * LANES };
    _Static_assert((int)STRIP <= (int)WIDEST_STRIP, "the scratch holds one strip");
    Block b = {.decay = s->scratch + WIDEST_STRIP * s->keys};
    b.removal = b.decay + SCAN_TOKENS * s->keys;
    b.recalled = b.removal + SCAN_TOKENS * s->keys;
    recall(b.recalled, s,
           rule == RULE_KDA        ? decayed_key(b.next_keys, s, 0)
           : rule & RULE_ERASE_KEY ? s->erase_key.data
                                   : s->k.data);
    for (; b.first < s->n_tokens; b.first = b.end) {
        b.end = min_size(b.first + SCAN_TOKENS, s->n_tokens);
        prepare_block(s, rule, &b);
        size_t channel = 0;
        for (; channel + STRIP <= s->values; channel += STRIP)
            scan_strip(s, rule, &b, channel, STRIP, SCAN_VECTORS);
        for (; channel < s->values; channel += LANES)
            scan_strip(s, rule, &b, channel, min_size(LANES, s->values - channel), 1);
    }
}

static void wkv6(const Scan *s)
{
    scan(s, RULE_WKV6);
}

static void wkv7(const Scan *s)
{
    scan(s, RULE_WKV7);
}

static void delta_rule(const Scan *s)
{
    scan(s, RULE_GATED_DELTA);
}

static void kda(const Scan *s)
{
    scan(s, RULE_KDA);
}
