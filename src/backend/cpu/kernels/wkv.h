/* RWKV's recurrence. The including file defines WKV_VECTORS, a strip's width. */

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

/* One token of one head. Value channels are in the lanes, so every product is by a broadcast. */
typedef struct Wkv7Token {
    const float *r, *decay, *k, *v, *removal, *next_erase_key;
    float *recalled; /* The state read at this token's erase key; then at the next token's. */
    float *out;
} Wkv7Token;

/* Updates `width` value channels from `first` on, reads the output from them, and gathers what the
 * next token erases: one pass over the state. */
INLINE void wkv7_strip(float *state, size_t size, Wkv7Token t, size_t first, size_t width,
                       int vectors)
{
    Floats v[WKV_VECTORS], recalled[WKV_VECTORS], y[WKV_VECTORS], next[WKV_VECTORS];
    UNROLL
    for (int i = 0; i < vectors; i++) {
        v[i] = load_at(t.v + first, i * LANES, width);
        recalled[i] = load_at(t.recalled + first, i * LANES, width);
        y[i] = next[i] = splat(0);
    }
    float *row = state + first;
    for (size_t j = 0; j < size; j++, row += size) {
        Floats decay = splat(t.decay[j]), k = splat(t.k[j]), removal = splat(t.removal[j]);
        Floats r = splat(t.r[j]), erase_key = splat(t.next_erase_key[j]);
        UNROLL
        for (int i = 0; i < vectors; i++) {
            Floats s = load_at(row, i * LANES, width) * decay;
            s = multiply_add(recalled[i], removal, multiply_add(v[i], k, s));
            store_at(row, i * LANES, width, s);
            y[i] = multiply_add(s, r, y[i]);
            next[i] = multiply_add(s, erase_key, next[i]);
        }
    }
    UNROLL
    for (int i = 0; i < vectors; i++) {
        store_at(t.out + first, i * LANES, width, y[i]);
        store_at(t.recalled + first, i * LANES, width, next[i]);
    }
}

/* Sums in the order of wkv7_strip(), but walks the state, which is cold, from front to back. */
static void wkv7_recall(float *recalled, const float *state, const float *erase_key, size_t size)
{
    memset(recalled, 0, size * sizeof *recalled);
    for (size_t j = 0; j < size; j++, state += size) {
        Floats key = splat(erase_key[j]);
        for (size_t i = 0; i < size; i += LANES) {
            prefetch(state + i, PREFETCH_AHEAD, 1);
            Floats sum = load_at(recalled, i, size);
            store_at(recalled, i, size, multiply_add(load_at(state, i, size), key, sum));
        }
    }
}

INLINE float *row_of(Strided rows, size_t row)
{
    return rows.data + row * rows.stride;
}

/* A head's rows lie a whole token apart, which no hardware prefetcher follows. */
static void wkv7_prefetch(const Wkv7Head *h, size_t token)
{
    const Strided operands[] = {h->r, h->log_decay, h->k, h->v, h->erase_key, h->a, h->out};
    for (size_t i = 0; i < COUNT_OF(operands) && token < h->n_tokens; i++)
        for (size_t at = 0; at < h->size * sizeof(float); at += CACHE_LINE)
            prefetch(row_of(operands[i], token), at, 1);
}

static void wkv7(const Wkv7Head *h)
{
    enum { STRIP = WKV_VECTORS * LANES };
    size_t size = h->size;
    float *decay = h->scratch, *removal = decay + size, *recalled = removal + size;
    wkv7_recall(recalled, h->state, h->erase_key.data, size);
    for (size_t token = 0; token < h->n_tokens; token++) {
        wkv7_prefetch(h, token + 3);
        for (size_t i = 0; i < size; i += LANES) {
            Floats erase_key = load_at(row_of(h->erase_key, token), i, size);
            store_at(removal, i, size, -erase_key * load_at(row_of(h->a, token), i, size));
            store_at(decay, i, size, exponential(load_at(row_of(h->log_decay, token), i, size)));
        }
        Wkv7Token t = {
            .r = row_of(h->r, token),
            .decay = decay,
            .k = row_of(h->k, token),
            .v = row_of(h->v, token),
            .removal = removal,
            .next_erase_key = row_of(h->erase_key, min_size(token + 1, h->n_tokens - 1)),
            .recalled = recalled,
            .out = row_of(h->out, token),
        };
        size_t first = 0;
        for (; first + STRIP <= size; first += STRIP)
            wkv7_strip(h->state, size, t, first, STRIP, WKV_VECTORS);
        for (; first < size; first += LANES)
            wkv7_strip(h->state, size, t, first, size - first, 1);
    }
}
