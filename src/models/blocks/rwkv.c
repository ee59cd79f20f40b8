#include "models/blocks/rwkv.h"

#include "models/loading/binding.h"
#include "models/loading/settings.h"

Value low_rank(Plan *p, LowRank w, Value x, Activation inner, Activation outer)
{
    Value narrow = op_activate(p, inner, op_matmul(p, w.down, x));
    return op_activate(p, outer, op_bias(p, op_matmul(p, w.up, narrow), w.bias));
}

Value squared_relu_network(Plan *p, const Weight *up, const Weight *down, Value x)
{
    Value pre = tap(p, "mlp.hook_pre", op_matmul(p, up, x));
    Value post = tap(p, "mlp.hook_post", op_activate(p, ACT_RELU_SQUARED, pre));
    return op_matmul(p, down, post);
}

void tap_recurrence(Plan *p, Recurrence *in, size_t heads)
{
    in->r = tap_heads(p, "linear_attn.hook_r", in->r, heads);
    in->k = tap_heads(p, "linear_attn.hook_k", in->k, heads);
    in->v = tap_heads(p, "linear_attn.hook_v", in->v, heads);
    in->log_decay = tap_heads(p, "linear_attn.hook_log_decay", in->log_decay, heads);
}

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
#define LAYER_NORM(norm, hf, gguf, blinkdl) \
    VECTOR(norm.gain, width, {hf ".weight", gguf ".weight", blinkdl ".weight"}, WEIGHT_GAIN), \
    VECTOR(norm.bias, width, {hf ".bias", gguf ".bias", blinkdl ".bias"})
/* NOLINTEND(bugprone-macro-parentheses) */

#define SELF Network
static const WeightSpec embedding_rows[] = {
    MATRIX(embedding, ROLE_EMBEDDING, vocabulary, width,
           {"model.embeddings.weight", "token_embd.weight", "emb.weight"}),
};

static const WeightSpec head_rows[] = {
    LAYER_NORM(final_norm, "model.norm", "output_norm", "ln_out"),
    MATRIX(head, ROLE_HEAD, vocabulary, width, {"lm_head.weight", "output.weight", "head.weight"}),
};
#undef SELF

#define SELF FirstNorm
static const WeightSpec first_rows[] = {
    LAYER_NORM(norm, "model.layers.0.pre_norm", "token_embd_norm", "blocks.0.ln0"),
};
#undef SELF

#define SELF Norms
static const WeightSpec norm_rows[] = {
    LAYER_NORM(mixer, "attn_norm", "attn_norm", "ln1"),
    LAYER_NORM(feed_forward, "ffn_norm", "attn_norm_2", "ln2"),
};
/* clang-format on */

static const WeightTable embedding = {TABLE(embedding_rows)}, first_norm = {TABLE(first_rows)},
                         head = {TABLE(head_rows)};
const WeightTable layer_norms = {TABLE(norm_rows)};

/* A bare file has no settings, so the layers are counted. */
gander_status rwkv_configure(Network *n, Norms *norms, gander_error *err)
{
    n->n_layers = !n->invented;
    while (layer_tensor(n, n->n_layers, norm_rows[0].names))
        n->n_layers++;
    TRY(setting_count(n, "block_count", "num_hidden_layers", &n->n_layers, err));
    TRY(decoder_configure(n, &embedding, err));
    n->epsilon = 1e-5f;
    TRY(setting_positive(n, NULL, "norm_eps", &n->epsilon, err));
    TRY(setting_positive(n, "attention.layer_norm_epsilon", "layer_norm_epsilon", &n->epsilon,
                         err));
    *norms = (Norms){n->width, n->epsilon};
    return GANDER_OK;
}

gander_status rwkv_bind_ends(Network *n, FirstNorm *first, gander_error *err)
{
    first->width = n->width;
    TRY(bind_block(n, &embedding, n, NO_LAYER, err));
    TRY(bind_block(n, &first_norm, first, NO_LAYER, err));
    return bind_block(n, &head, n, NO_LAYER, err);
}

/* Shapes are more reliable than settings here, and a bare file has only those. */
gander_status rwkv_configure_heads(Network *n, RwkvHeads *heads, const Tensor *by_head,
                                   gander_error *err)
{
    size_t *size = &heads->size, divisor = 8;
    *size = 64;
    TRY(setting_count(n, NULL, find_setting(n, NULL, "head_size") ? "head_size" : "head_dim", size,
                      err));
    if (by_head && by_head->rank == 2)
        *size = by_head->shape[1];
    TRY(setting_count(n, "wkv.head_size", NULL, size, err));
    TRY(setting_count(n, NULL, "head_size_divisor", &divisor, err));
    heads->epsilon = 1e-5f * (float)divisor * (float)divisor;
    n->context = 0;
    note_size(n, "context_length", 1 << 20);
    note_size(n, "attention.head_count", 0);
    return GANDER_OK;
}

gander_status rwkv_check_heads(Network *n, const RwkvHeads *heads, gander_error *err)
{
    if (n->width % heads->size)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "a width of %zu does not divide into heads of %zu; " CORRECT_SETTINGS, n->width,
                    heads->size);
    HASH_SETTINGS(n, n->width / heads->size, 0, coarse(n->epsilon), coarse(heads->epsilon), 0, 0);
    return GANDER_OK;
}
