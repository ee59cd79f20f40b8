/* T5 and Flan-T5. An encoder reads the whole prompt, and a decoder that attends to the result
 * writes the reply. Positions enter only as a bias on attention's scores. */
#include "models/blocks/decoder.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>
#include <string.h>

/* Each part of a layer has the norm through which it reads the residual stream. */
typedef struct Heads {
    size_t width, count, size, inner;
    const Weight *norm, *q, *k, *v, *o;
} Heads;

typedef struct Mlp {
    size_t width, hidden;
    Presence gated, plain;
    const Weight *norm, *gate, *up, *plain_up, *down;
} Mlp;

typedef struct Layer {
    Heads self, cross; /* Only the decoder has the second. */
    Mlp mlp;
} Layer;

typedef struct Stack {
    size_t n_layers, width, heads, n_biases;
    Layer *layers;
    const Weight *buckets; /* [buckets][heads] */
    const Weight *bias;    /* The same numbers by distance; see AttentionOp.position_bias. */
    const Weight *norm;
} Stack;

typedef struct T5 {
    Stack encoder, decoder;
    size_t n_buckets, max_distance;
    float output_scale;
} T5;

/* ---- The forward pass ---- */

static Value norm(Plan *p, const Network *n, const char *name, const Weight *gain, Value x)
{
    op_rms_norm(p, x, (Norm){gain}, 1, n->epsilon);
    return tap_norm(p, name);
}

static Value project(Plan *p, const char *name, const Heads *w, const Weight *matrix, Value x)
{
    return tap_heads(p, name, op_matmul(p, matrix, x), w->count);
}

/* T5 does not divide its scores by the root of a head's size. */
static Value add_self_attention(Plan *p, const Network *n, const Stack *stack, Cached cache,
                                bool unmasked, Value x)
{
    const Heads *w = &stack->layers[p->layer].self;
    Value u = norm(p, n, "ln1", w->norm, tap(p, "ln1.hook_in", x));
    Value q = project(p, "attn.hook_q", w, w->q, u);
    Value k = project(p, "attn.hook_k", w, w->k, u);
    Value v = project(p, "attn.hook_v", w, w->v, u);
    Value z = op_attend(p, q, op_cache_again(p, cache, k, v),
                        (AttentionOptions){w->count, 1, unmasked, stack->bias});
    z = tap_heads(p, "attn.hook_z", z, w->count);
    tap_results(p, "attn.hook_result", w->o, NULL, z, w->count, w->count);
    return add_mixer(p, x, op_matmul(p, w->o, z));
}

static Value add_cross_attention(Plan *p, const Network *n, const Heads *w, Cached source, Value x)
{
    Value q = project(p, "cross_attn.hook_q", w, w->q, norm(p, n, "ln2", w->norm, x));
    Value z = op_attend(p, q, source, (AttentionOptions){w->count, 1});
    z = tap_heads(p, "cross_attn.hook_z", z, w->count);
    tap_results(p, "cross_attn.hook_result", w->o, NULL, z, w->count, w->count);
    Value out = tap(p, "hook_cross_attn_out", op_matmul(p, w->o, z));
    return tap(p, "hook_resid_mid_cross", op_add(p, x, out));
}

static Value add_mlp(Plan *p, const Network *n, const char *norm_name, const Mlp *w, Value x)
{
    Value u = norm(p, n, norm_name, w->norm, x);
    Value pre = tap(p, "mlp.hook_pre", op_matmul(p, w->gated ? w->gate : w->plain_up, u));
    Value post = op_activate(p, w->gated ? ACT_GELU : ACT_RELU, pre);
    if (w->gated)
        post = op_multiply(p, post, tap(p, "mlp.hook_pre_linear", op_matmul(p, w->up, u)));
    return add_feed_forward(p, x, op_matmul(p, w->down, tap(p, "mlp.hook_post", post)));
}

/* Gives each of the decoder's layers a cache. Returns the index of the first. */
static size_t declare_caches(Plan *p, const T5 *m, bool of_source)
{
    size_t first = p->n_caches;
    const Heads *w = &m->decoder.layers->self;
    for (p->layer = 0; p->layer < m->decoder.n_layers; p->layer++)
        (of_source ? source_cache : empty_cache)(p, w->count, w->size, w->size);
    p->layer = NO_LAYER;
    return first;
}

/* The encoder needs a layer's keys and values only within that layer. So it borrows the source's
 * caches for them, and at the end fills those with what the decoder will attend to. */
static Value encode(Plan *p, const Network *n)
{
    const T5 *m = n->model;
    size_t source = declare_caches(p, m, true);
    p->stack = "encoder";
    Value x = tap(p, "encoder.hook_embed", op_embed(p, n->embedding));
    for (p->layer = 0; p->layer < m->encoder.n_layers; p->layer++) {
        Cached borrowed = {source + min_size(p->layer, m->decoder.n_layers - 1)};
        x = tap(p, "hook_resid_pre", x);
        x = add_self_attention(p, n, &m->encoder, borrowed, true, x);
        x = add_mlp(p, n, "ln2", &m->encoder.layers[p->layer].mlp, x);
    }
    p->layer = NO_LAYER;
    x = norm(p, n, "encoder_final_ln", m->encoder.norm, tap(p, "encoder_final_ln.hook_in", x));

    p->stack = "decoder";
    for (p->layer = 0; p->layer < m->decoder.n_layers; p->layer++) {
        const Heads *w = &m->decoder.layers[p->layer].cross;
        Value k = project(p, "cross_attn.hook_k", w, w->k, x);
        Value v = project(p, "cross_attn.hook_v", w, w->v, x);
        op_cache_again(p, (Cached){source + p->layer}, k, v);
    }
    return NO_VALUE;
}

static Value logits_of(Plan *p, const Network *n, Value x)
{
    const T5 *m = n->model;
    x = norm(p, n, "decoder_final_ln", m->decoder.norm, tap(p, "decoder_final_ln.hook_in", x));
    return op_matmul(p, n->head, op_times(p, x, m->output_scale));
}

static Value decode(Plan *p, const Network *n)
{
    const T5 *m = n->model;
    size_t own = declare_caches(p, m, false), source = declare_caches(p, m, true);
    p->stack = "decoder";
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding));
    for (p->layer = 0; p->layer < m->decoder.n_layers; p->layer++) {
        const Layer *w = &m->decoder.layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        x = add_self_attention(p, n, &m->decoder, (Cached){own + p->layer}, false, x);
        x = add_cross_attention(p, n, &w->cross, (Cached){source + p->layer}, x);
        x = add_mlp(p, n, "ln3", &w->mlp, x);
    }
    p->layer = NO_LAYER;
    return tap(p, "hook_unembed", logits_of(p, n, x));
}

static Value unembed(Plan *p, const Network *n)
{
    return logits_of(p, n, plan_input(p, "residuals", n->width));
}

/* ---- Weights ----
 *
 * A layer's names begin with their stack's, which the layouts move to the front. */

/* clang-format off */
#define NAMES(hf, gguf) {hf ".weight", gguf ".weight"}

#define SELF Heads
#define HEADS_TABLE(hf, module, gguf) { \
    VECTOR(norm, width, NAMES(hf "layer_norm", gguf "norm"), WEIGHT_GAIN), \
    MATRIX(q, ROLE_MATRIX, inner, width, NAMES(hf module ".q", gguf "q"), WEIGHT_FAVOURED), \
    MATRIX(k, ROLE_MATRIX, inner, width, NAMES(hf module ".k", gguf "k"), WEIGHT_FAVOURED), \
    MATRIX(v, ROLE_MATRIX, inner, width, NAMES(hf module ".v", gguf "v"), WEIGHT_FAVOURED), \
    MATRIX(o, ROLE_MATRIX, width, inner, NAMES(hf module ".o", gguf "o"))}

static const WeightSpec
    encoder_self[] = HEADS_TABLE("encoder.layer.0.", "SelfAttention", "enc.attn_"),
    decoder_self[] = HEADS_TABLE("decoder.layer.0.", "SelfAttention", "dec.attn_"),
    decoder_cross[] = HEADS_TABLE("decoder.layer.1.", "EncDecAttention", "dec.cross_attn_");
#undef SELF

#define SELF Mlp
#define WIDENING(field, hf, gguf, presence) \
    MATRIX(field, ROLE_MATRIX, hidden, width, NAMES(hf, gguf), .when = WHEN(presence))
#define MLP_TABLE(hf, gguf) { \
    VECTOR(norm, width, NAMES(hf "layer_norm", gguf "norm"), WEIGHT_GAIN), \
    WIDENING(gate, hf "DenseReluDense.wi_0", gguf "gate", gated), \
    WIDENING(up, hf "DenseReluDense.wi_1", gguf "up", gated), \
    WIDENING(plain_up, hf "DenseReluDense.wi", gguf "up", plain), \
    MATRIX(down, ROLE_MATRIX, width, hidden, NAMES(hf "DenseReluDense.wo", gguf "down"), \
           WEIGHT_FAVOURED)}

static const WeightSpec encoder_mlp[] = MLP_TABLE("encoder.layer.1.", "enc.ffn_"),
                        decoder_mlp[] = MLP_TABLE("decoder.layer.2.", "dec.ffn_");
#undef SELF

#define SELF Stack
#define STACK_TABLE(hf, gguf) { \
    VECTOR(buckets, n_biases, NAMES(hf ".block.0.layer.0.SelfAttention.relative_attention_bias", \
                                    gguf ".blk.0.attn_rel_b"), WEIGHT_BY_HEAD), \
    VECTOR(norm, width, NAMES(hf ".final_layer_norm", gguf ".output_norm"), WEIGHT_GAIN)}

static const WeightSpec encoder_rows[] = STACK_TABLE("encoder", "enc"),
                        decoder_rows[] = STACK_TABLE("decoder", "dec");

typedef struct StackTables {
    WeightTable stack, self, cross, mlp;
} StackTables;

static const StackTables
    encoder_tables = {{TABLE(encoder_rows), .head_size = SIZE(heads)}, {TABLE(encoder_self)},
                      .mlp = {TABLE(encoder_mlp)}},
    decoder_tables = {{TABLE(decoder_rows), .head_size = SIZE(heads)}, {TABLE(decoder_self)},
                      {TABLE(decoder_cross)}, {TABLE(decoder_mlp)}};
#undef SELF

#define SELF Network
static const WeightSpec end_rows[] = {
    MATRIX(embedding, ROLE_EMBEDDING, vocabulary, width, NAMES("shared", "token_embd")),
    MATRIX(head, ROLE_HEAD, vocabulary, width, NAMES("lm_head", "output")),
};

/* Savers keep any of the embedding's copies. */
static const Fusion copies[] = {
    {{"encoder.embed_tokens.weight"}, PARTS(FIELD(embedding))},
    {{"decoder.embed_tokens.weight"}, PARTS(FIELD(embedding))},
    {{"lm_head.weight"}, PARTS(FIELD(embedding)), .only_if_tied = true},
};
/* clang-format on */

static const WeightTable ends = {TABLE(end_rows), TABLE(copies)};

/* ---- Loading ---- */

/* Half of the buckets hold one distance each, and the rest widen geometrically. Where the
 * logarithms' quotient is a whole number, rounding must not take it below that. */
static size_t bucket_of(size_t distance, size_t n_buckets, size_t max_distance)
{
    size_t exact = n_buckets / 2;
    if (distance < exact)
        return distance;
    double share =
        log((double)distance / (double)exact) / log((double)max_distance / (double)exact);
    return min_size(n_buckets - 1, exact + (size_t)(share * (double)(n_buckets - exact) + 1e-9));
}

/* An encoder gives the upper half of its buckets to the keys that follow the query. */
static gander_status expand_buckets(Network *n, const T5 *m, Stack *stack, gander_error *err)
{
    size_t reach = m->max_distance, length = 2 * reach + 1;
    size_t n_buckets = stack == &m->encoder ? m->n_buckets / 2 : m->n_buckets;
    float *picks = bind_picked(n, stack->heads * length, stack->buckets, &stack->bias);
    if (!picks)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < length; i++) {
        size_t bucket = i <= reach             ? bucket_of(reach - i, n_buckets, reach)
                        : stack == &m->encoder ? n_buckets + bucket_of(i - reach, n_buckets, reach)
                                               : 0;
        for (size_t head = 0; head < stack->heads; head++)
            picks[head * length + i] = (float)(bucket * stack->heads + head);
    }
    return GANDER_OK;
}

static gander_status bind_stack(Network *n, T5 *m, Stack *stack, const StackTables *tables,
                                const Layer *each, gander_error *err)
{
    stack->width = n->width;
    stack->heads = each->self.count;
    stack->n_biases = m->n_buckets * stack->heads;
    if (!(stack->layers = arena_alloc(&n->arena, stack->n_layers, sizeof *stack->layers)))
        return FAIL_MEMORY(err);
    TRY(bind_block(n, &tables->stack, stack, NO_LAYER, err));
    for (size_t i = 0; i < stack->n_layers; i++) {
        Layer *w = &stack->layers[i];
        *w = *each;
        TRY(bind_block(n, &tables->self, &w->self, i, err));
        if (tables->cross.n_weights)
            TRY(bind_block(n, &tables->cross, &w->cross, i, err));
        TRY(bind_block(n, &tables->mlp, &w->mlp, i, err));
    }
    return expand_buckets(n, m, stack, err);
}

/* transformers also takes a size by the name that other models give it, and that one wins. */
static gander_status read_count(Network *n, const char *gguf_key, const char *key,
                                const char *alias, size_t *out, gander_error *err)
{
    return setting_count(n, gguf_key, config_states(n, alias) ? alias : key, out, err);
}

static gander_status read_sizes(Network *n, T5 *m, Heads *w, gander_error *err)
{
    enum { MOST_LAYERS = 4096, MOST_HEADS = 1024, MOST_DISTANCE = 4096 };
    TRY(read_count(n, "block_count", "num_layers", "num_hidden_layers", &m->encoder.n_layers, err));
    m->decoder.n_layers = m->encoder.n_layers;
    TRY(setting_count(n, "decoder_block_count", "num_decoder_layers", &m->decoder.n_layers, err));
    n->n_layers = max_size(m->encoder.n_layers, m->decoder.n_layers);
    TRY(read_count(n, "embedding_length", "d_model", "hidden_size", &n->width, err));
    TRY(setting_size(n, "vocab_size", "vocab_size", &n->vocabulary, err));
    learn_sizes(n, &ends, n, NO_LAYER);
    TRY(learned_size(n, "vocab_size", "vocab_size", &n->vocabulary, 0, err));
    TRY(read_count(n, "attention.head_count", "num_heads", "num_attention_heads", &w->count, err));
    w->size = n->width / w->count;
    TRY(read_count(n, "attention.key_length", "d_kv", "head_dim", &w->size, err));
    note_size(n, "attention.value_length", w->size);
    w->width = n->width;
    w->inner = w->count * w->size;

    m->n_buckets = 32;
    m->max_distance = 128;
    TRY(setting_count(n, "attention.relative_buckets_count", "relative_attention_num_buckets",
                      &m->n_buckets, err));
    TRY(setting_count(n, "attention.relative_max_distance", "relative_attention_max_distance",
                      &m->max_distance, err));
    if (n->n_layers > MOST_LAYERS || w->count > MOST_HEADS)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "it has %zu layers of %zu heads, but gander runs up to %d of %d; check its "
                    "settings",
                    n->n_layers, w->count, MOST_LAYERS, MOST_HEADS);
    if (m->n_buckets < 4 || m->max_distance <= m->n_buckets / 2 || m->max_distance > MOST_DISTANCE)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "settings relative_attention_num_buckets and relative_attention_max_distance "
                    "are %zu and %zu; gander needs 4 buckets or more, and a distance above half "
                    "their number and up to %d",
                    m->n_buckets, m->max_distance, MOST_DISTANCE);
    return GANDER_OK;
}

static gander_status read_mlp(Network *n, Mlp *w, gander_error *err)
{
    const char *kind = LAYER_TENSOR(n, 0, NULL, "enc.ffn_gate.weight") ? "gated-gelu" : "relu";
    TRY(setting_text(n, NULL, "feed_forward_proj", &kind, err));
    w->gated = strcmp(kind, "gated-gelu") == 0;
    w->plain = strcmp(kind, "relu") == 0;
    if (!w->gated && !w->plain)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting feed_forward_proj is \"%s\"; gander runs t5 only with \"relu\" or "
                    "\"gated-gelu\"",
                    kind);
    TRY(require_text(n, "dense_act_fn", w->gated ? "gelu_new" : "relu", err));
    TRY(require_flag(n, "is_gated_act", w->gated, err));
    w->width = n->width;
    return setting_count(n, "feed_forward_length", "d_ff", &w->hidden, err);
}

/* A model that was trained with a tied head scales what that head reads. Newer configs say so
 * under a key of its own, and call every model tied. */
static gander_status read_head(Network *n, T5 *m, gander_error *err)
{
    n->tied = !is_gguf(n) || !checkpoint_tensor(n->checkpoint, "output.weight");
    TRY(setting_flag(n, NULL, "tie_word_embeddings", &n->tied, err));
    bool scales = n->tied;
    TRY(setting_flag(n, "scale_decoder_outputs", "scale_decoder_outputs", &scales, err));
    m->output_scale = scales ? 1 / sqrtf((float)n->width) : 1;
    size_t start = 0;
    TRY(setting_size(n, "decoder_start_token_id", "decoder_start_token_id", &start, err));
    if (start >= n->vocabulary)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting decoder_start_token_id is %zu, of %zu tokens; " CORRECT_SETTINGS,
                    start, n->vocabulary);
    n->start_token = (int32_t)start;
    return GANDER_OK;
}

static gander_status load(Network *n, gander_error *err)
{
    enum { TRAINED_CONTEXT = 512, LEAST_CONTEXT = 4096 };
    if (!is_gguf(n) && !n->invented && !is_model_type(n, "t5") && !is_model_type(n, "mt5"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "no config.json with a model_type came with these weights; put it beside them");
    T5 *m = n->model = arena_alloc(&n->arena, 1, sizeof *m);
    if (!m)
        return FAIL_MEMORY(err);
    Layer each = {0};
    TRY(read_sizes(n, m, &each.self, err));
    each.cross = each.self;
    TRY(read_mlp(n, &each.mlp, err));
    TRY(read_head(n, m, err));
    n->epsilon = 1e-6f;
    TRY(setting_positive(n, "attention.layer_norm_rms_epsilon", "layer_norm_epsilon", &n->epsilon,
                         err));
    note(n, "attention.layer_norm_epsilon", (Setting){SETTING_REAL, .real = n->epsilon});
    /* Distant keys share a bucket, so the model also works well beyond its trained length. */
    n->context = TRAINED_CONTEXT;
    TRY(setting_count(n, "context_length", "n_positions", &n->context, err));
    n->context = max_size(n->context, LEAST_CONTEXT);

    TRY(bind_block(n, &ends, n, NO_LAYER, err));
    TRY(bind_stack(n, m, &m->encoder, &encoder_tables, &each, err));
    TRY(bind_stack(n, m, &m->decoder, &decoder_tables, &each, err));
    n->final_norm.gain = m->decoder.norm;
    HASH_SETTINGS(n, each.self.count, m->max_distance, coarse(n->epsilon), coarse(m->output_scale),
                  (uint64_t)n->start_token);
    return network_add_plan(n, "unembed", unembed, err);
}

static const Layout layouts[] = {
    {"Hugging Face", "encoder.block.0.layer.0.layer_norm.weight", NAMING_HF,
     .renames = {{"model.layers.#.encoder.", "encoder.block.#."},
                 {"model.layers.#.decoder.", "decoder.block.#."}}},
    {"GGUF", "enc.blk.0.attn_norm.weight", NAMING_GGUF,
     .renames = {{"blk.#.enc.", "enc.blk.#."}, {"blk.#.dec.", "dec.blk.#."}}},
};

const Architecture t5_architecture = {
    "t5",
    {{"t5", "'num_layers': 6, 'd_model': 512, 'd_ff': 2048, 'num_heads': 8, 'd_kv': 64,"
            "'vocab_size': 32128"},
     {"mt5", "'num_layers': 8, 'd_model': 512, 'd_ff': 1024, 'num_heads': 6, 'd_kv': 64,"
             "'vocab_size': 250112, 'feed_forward_proj': 'gated-gelu',"
             "'tie_word_embeddings': false"}},
    TABLE(layouts),
    load,
    decode,
    "{'architectures': ['T5ForConditionalGeneration'], 'num_layers': 2, 'd_model': 256,"
    "'d_ff': 256, 'num_heads': 4, 'd_kv': 16, 'vocab_size': 320, 'decoder_start_token_id': 0,"
    "'feed_forward_proj': 'gated-gelu', 'tie_word_embeddings': false}",
    {.temperature = 0},
    .encode = encode,
};
