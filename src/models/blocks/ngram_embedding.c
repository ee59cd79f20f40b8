#include "models/blocks/ngram_embedding.h"

#include "base/random.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>

Value ngram_embedding(Plan *p, const NgramEmbedding *w, Value streams)
{
    size_t n = w->streams;
    Value rows = tap_parts(p, "ple.hook_rows", op_lookup(p, w->table, &w->hash), w->heads, 0);
    Value k = op_rms_norm(p, op_matmul(p, w->key, rows), w->key_norm, n, w->epsilon);
    Value v = op_matmul(p, w->value, rows);
    Value q = op_rms_norm(p, streams, w->query_norm, n, w->epsilon);
    Value scores = op_sum_heads(p, op_multiply(p, k, q), n);
    scores = op_activate(p, ACT_SIGNED_SQRT, op_times(p, scores, 1 / sqrtf((float)w->width)));
    Value gates = tap(p, "ple.hook_gate", op_activate(p, ACT_SIGMOID, scores));
    Value y = op_scale_heads(p, op_repeat(p, v, n), gates);
    Value z = op_rms_norm(p, y, w->convolution_norm, n, w->epsilon);
    z = op_convolve_dilated(p, "ple_conv", z, w->convolution, NULL, ACT_SILU, w->hash.longest);
    return tap_parts(p, "hook_ple_out", op_add(p, y, z), n, 0);
}

/* clang-format off */
#define SELF NgramEmbedding
#define NORM(gain, name) \
    VECTOR(gain, all, {"ple.norm_" name ".weight", "ple_norm_" name ".weight"}, \
           WEIGHT_GAIN | WEIGHT_CENTERED)

static const WeightSpec weights[] = {
    MATRIX(key, ROLE_SENSITIVE, all, embedded, {"ple.key_proj.weight", "ple_key.weight"}),
    MATRIX(value, ROLE_SENSITIVE, width, embedded, {"ple.value_proj.weight", "ple_value.weight"}),
    NORM(key_norm.gain, "key"),
    NORM(query_norm.gain, "query"),
    NORM(convolution_norm.gain, "conv"),
    MATRIX(convolution, ROLE_VECTOR, all, taps, {"ple.conv1d.weight", "ple_conv1d.weight"}),
    /* GGUF's layout renames this, since it has the table outside the layers. */
    MATRIX(table, ROLE_TABLE, table_rows, row_size,
           {"ple.ple_embedding.ngram_embedding.shard_@.weight", "ple_table.weight"}),
};

static const Fusion unsharded[] = {
    {{"ple.ple_embedding.ngram_embedding.weight"}, PARTS(FIELD(table))},
};
/* clang-format on */

/* Of a list of ends, transformers takes the first. */
static gander_status read_boundary(Network *n, NgramHash *hash, gander_error *err)
{
    const Setting *end = find_setting(n, "ple.eos_token_id", "eos_token_id");
    if (end && end->kind == SETTING_LIST && end->length)
        end = end->items;
    if (!end || end->kind != SETTING_INTEGER || (uint64_t)end->integer > INT32_MAX)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting eos_token_id gives no token, and n-grams need one; " CORRECT_SETTINGS);
    hash->boundary = (int32_t)end->integer;
    note(n, "ple.eos_token_id", *end);
    return GANDER_OK;
}

static gander_status read_sizes(Network *n, NgramEmbedding *w, gander_error *err)
{
    enum { MOST_HEADS_PER_ORDER = 1024 };
    NgramHash *hash = &w->hash;
    TRY(setting_count(n, "ple.ngram_size", "ngram_size", &hash->longest, err));
    TRY(setting_count(n, "ple.heads_per_ngram", "heads_per_ngram", &hash->heads_per_order, err));
    TRY(setting_count(n, "ple.conv_kernel", "ple_conv_kernel_size", &w->taps, err));
    if (hash->longest < 2 || hash->longest > MAX_NGRAM ||
        hash->heads_per_order > MOST_HEADS_PER_ORDER)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "settings ngram_size and heads_per_ngram are %zu and %zu; gander runs n-grams "
                    "of 2 to %d tokens, with up to %d heads each",
                    hash->longest, hash->heads_per_order, MAX_NGRAM, MOST_HEADS_PER_ORDER);
    w->heads = (hash->longest - 1) * hash->heads_per_order;
    w->embedded = n->width;
    TRY(setting_count(n, NULL, "ple_embed_dim", &w->embedded, err));
    if (!is_gguf(n) && w->embedded % w->heads)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%zu n-gram heads cannot share a ple_embed_dim of %zu; " CORRECT_SETTINGS,
                    w->heads, w->embedded);
    w->row_size = w->embedded / w->heads;
    TRY(setting_count(n, "embedding_length_per_layer_input", NULL, &w->row_size, err));
    w->embedded = w->heads * w->row_size;
    return read_boundary(n, hash, err);
}

/* These integers are keys in GGUF, and tensors elsewhere. No float could hold them. */
static gander_status read_integers(Network *n, size_t layer, const char *gguf_key,
                                   const char *tensor, uint64_t *values, size_t count,
                                   gander_error *err)
{
    const Setting *list = find_setting(n, gguf_key, NULL);
    if (!is_gguf(n))
        TRY(bind_integers(n, layer, tensor, values, count, err));
    else if (!list || list->kind != SETTING_LIST || list->length != count ||
             list->items->kind != SETTING_INTEGER)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting %s does not list %zu integers; " CORRECT_SETTINGS, gguf_key, count);
    Setting *items = arena_alloc(&n->arena, count, sizeof *items);
    if (!items)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        values[i] = list ? (uint64_t)list->items[i].integer : values[i];
        items[i] = (Setting){SETTING_INTEGER, .integer = (int64_t)values[i]};
    }
    note_wide(n, gguf_key, (Setting){SETTING_LIST, count, .items = items});
    hash_settings(n, values, count * sizeof *values);
    return GANDER_OK;
}

static size_t next_prime(size_t number)
{
    for (size_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0) {
            number++;
            divisor = 1;
        }
    return number;
}

/* A dummy's table has transformers' shape: each head has the next prime number of rows. */
static gander_status invent_hash(Network *n, NgramEmbedding *w, size_t n_earlier_heads,
                                 uint64_t *offsets, uint64_t *sizes, gander_error *err)
{
    size_t size = 0, divisor = 0, rows = 0;
    TRY(setting_count(n, NULL, "ngram_vocab_size_base", &size, err));
    TRY(setting_count(n, NULL, "make_ngram_vocab_size_divisible_by", &divisor, err));
    for (size_t i = 0; i < n_earlier_heads; i++)
        size = next_prime(size) + 1;
    for (size_t head = 0; head < w->heads; head++) {
        offsets[head] = rows;
        rows += sizes[head] = next_prime(size);
        size = sizes[head] + 1;
    }
    w->table_rows = round_up(rows, divisor);
    for (size_t i = 0; i < w->hash.longest; i++) /* Times a token, each stays within 63 bits. */
        w->hash.multipliers[i] = nth_random(0, i) % (INT64_MAX / n->vocabulary) | 1;
    return GANDER_OK;
}

static size_t count_earlier_heads(const Network *n, const NgramEmbedding *w)
{
    size_t count = 0;
    for (const Binding *b = n->bindings; b; b = b->next)
        count += b->role == ROLE_TABLE ? w->heads : 0;
    return count;
}

static gander_status read_hash(Network *n, NgramEmbedding *w, size_t layer, gander_error *err)
{
    NgramHash *hash = &w->hash;
    uint64_t *offsets = arena_alloc(&n->arena, 2 * w->heads, sizeof *offsets);
    if (!offsets)
        return FAIL_MEMORY(err);
    uint64_t *sizes = offsets + w->heads;
    hash->offsets = offsets;
    hash->sizes = sizes;
    if (n->invented)
        TRY(invent_hash(n, w, count_earlier_heads(n, w), offsets, sizes, err));
    TRY(read_integers(n, layer, "ple.layer_multipliers", "ple.ple_embedding.layer_multipliers",
                      hash->multipliers, hash->longest, err));
    TRY(read_integers(n, layer, "ple.head_offsets", "ple.ple_embedding.ngram_heads_offsets",
                      offsets, w->heads, err));
    TRY(read_integers(n, layer, "ple.head_vocab_sizes", "ple.ple_embedding.ngram_heads_vocab_sizes",
                      sizes, w->heads, err));
    for (size_t head = 0; head < w->heads && !checkpoint_is_outline(n->checkpoint); head++) {
        if (sizes[head] == 0 || sizes[head] > INT32_MAX || offsets[head] > INT32_MAX)
            return FAIL(err, GANDER_ERROR_FORMAT,
                        "n-gram head %zu has %zu rows from row %zu on, which no table has; "
                        "download the model again",
                        head, (size_t)sizes[head], (size_t)offsets[head]);
        w->table_rows = max_size(w->table_rows, offsets[head] + sizes[head]);
    }
    HASH_SETTINGS(n, layer, hash->heads_per_order, (uint64_t)hash->boundary);
    return GANDER_OK;
}

gander_status ngram_embedding_load(Network *n, NgramEmbedding *w, size_t layer, gander_error *err)
{
    static const WeightTable table = {TABLE(weights), TABLE(unsharded)};
    *w = (NgramEmbedding){n->width, n->streams, n->streams * n->width, .table_rows = 1,
                          .epsilon = n->epsilon};
    TRY(read_sizes(n, w, err));
    TRY(read_hash(n, w, layer, err));
    return bind_block(n, &table, w, layer, err);
}
