#include "models/blocks/indexer.h"

#include "models/loading/binding.h"
#include "models/loading/settings.h"

/* At a block's last token, this is the mean of the block's keys. */
static Value mean_of_last_keys(Plan *p, const Indexer *w, Value k)
{
    static const char window[] = "index_keys";
    size_t n_earlier = w->block_size - 1;
    if (n_earlier == 0)
        return k;
    if (!p->keeps_no_slot)
        return op_convolve(p, window, k, w->mean_taps, NULL, ACT_NONE);
    Value earlier = op_sum_parts(p, plan_input(p, window, n_earlier * w->head_size), n_earlier);
    plan_output(p, window, k);
    return op_times(p, op_add(p, earlier, k), 1 / (float)w->block_size);
}

Value indexer(Plan *p, const Indexer *w, Value x, const Rope *rope, Value angles)
{
    Value q = tap_parts(p, "attn.hook_index_q", op_matmul(p, w->q, x), w->heads, 0);
    Value k = tap(p, "attn.hook_index_k", op_matmul(p, w->k, x));
    q = op_rope(p, op_rms_norm(p, q, w->q_norm, w->heads, w->epsilon), angles, w->heads);
    k = op_rms_norm(p, mean_of_last_keys(p, w, k), w->k_norm, 1, w->epsilon);
    Value at_first = rope_earlier_angles(p, rope, w->block_size - 1);
    k = op_rope(p, k, at_first, 1);
    Value chosen = op_choose_blocks(p, q, k, w->block_size, w->budget / w->block_size);
    note_cache_rotation(p, rope->frequencies);
    return chosen;
}

/* One changed choice moves the logits far more than rounding does, so the matrices keep 8 bits. */
/* clang-format off */
#define SELF Indexer
#define HEAD_NORM(gain, c) \
    VECTOR(gain, head_size, \
           {"self_attn.indexer." c "_layernorm.weight", "indexer." c "_norm.weight"}, \
           WEIGHT_GAIN | WEIGHT_CENTERED)

static const WeightSpec weights[] = {
    MATRIX(q, ROLE_SENSITIVE, queries, width, {NULL, "indexer.q_proj.weight"}),
    MATRIX(k, ROLE_SENSITIVE, head_size, width, {NULL, "indexer.k_proj.weight"}),
    HEAD_NORM(q_norm.gain, "q"),
    HEAD_NORM(k_norm.gain, "k"),
};

static const Fusion fusions[] = {
    {{"self_attn.indexer.index_qk_proj.weight"}, PARTS(FIELD(q), FIELD(k))},
};
/* clang-format on */

/* GGUF lists a size for each layer, with 0 for those that have no indexer. Some converters write 0
 * for all but a draft head's, so any entry that is not 0 counts for all. */
static gander_status read_block_size(Network *n, size_t *out, gander_error *err)
{
    if (!is_gguf(n))
        return setting_count(n, NULL, "indexer_compress_ratio", out, err);
    const Setting *list = find_setting(n, "attention.compress_ratios", NULL);
    for (size_t i = 0; list && list->kind == SETTING_LIST && i < list->length; i++) {
        size_t size = list->items[i].kind == SETTING_INTEGER ? (size_t)list->items[i].integer : 0;
        if (size && *out && size != *out)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "setting attention.compress_ratios has both %zu and %zu; gander runs %s "
                        "only with one size of block",
                        *out, size, n->architecture->name);
        *out = size ? size : *out;
    }
    if (!*out)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting attention.compress_ratios gives no size for the indexer's blocks, "
                    "which is a fault of its converter; convert the model with `gander convert`");
    return GANDER_OK;
}

gander_status indexer_configure(Network *n, Indexer *w, const Rope *rope, gander_error *err)
{
    enum { LARGEST_BLOCK_SIZE = 64 }; /* A page of the KV cache must hold whole blocks. */
    w->width = n->width;
    w->epsilon = n->epsilon;
    TRY(require_size(n, "indexer_kv_heads", 1, err));
    TRY(setting_count(n, "attention.indexer.head_count", "indexer_n_heads", &w->heads, err));
    TRY(setting_count(n, "attention.indexer.key_length", "indexer_head_dim", &w->head_size, err));
    TRY(setting_count(n, "attention.indexer.top_k", "indexer_budget", &w->budget, err));
    TRY(read_block_size(n, &w->block_size, err));
    if (LARGEST_BLOCK_SIZE % w->block_size)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting indexer_compress_ratio is %zu; gander runs %s only with a power of "
                    "two up to %d",
                    w->block_size, n->architecture->name, LARGEST_BLOCK_SIZE);
    if (w->budget % w->block_size)
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "an indexer's budget of %zu tokens is not whole blocks of %zu; " CORRECT_SETTINGS,
            w->budget, w->block_size);
    if (w->head_size < 2 * rope->pairs)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "RoPE cannot turn %zu of an indexer's %zu dimensions; " CORRECT_SETTINGS,
                    2 * rope->pairs, w->head_size);
    w->queries = w->heads * w->head_size;
    HASH_SETTINGS(n, w->block_size, w->budget);
    return GANDER_OK;
}

gander_status indexer_bind(Network *n, Indexer *w, size_t layer, gander_error *err)
{
    static const WeightTable table = {TABLE(weights), TABLE(fusions)};
    TRY(bind_block(n, &table, w, layer, err));
    if (!bind_computed(n, w->block_size * w->head_size, 1 / (float)w->block_size, &w->mean_taps))
        return FAIL_MEMORY(err);
    Weight *taps = &binding_of(w->mean_taps)->weight;
    taps->rows = w->block_size;
    taps->columns = w->head_size;
    return GANDER_OK;
}
