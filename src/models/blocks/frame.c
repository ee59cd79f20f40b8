#include "models/blocks/frame.h"

#include "models/binding.h"
#include "models/settings.h"

typedef struct Ends {
    const Weight *embedding, *head, *rope_divisors;
    Norm first_norm, final_norm;
} Ends;

typedef struct Norms {
    Norm mixer, feed_forward;
} Norms;

/* Only RWKV's norms have a bias, and only they subtract the mean. */
static Value normalize(Plan *p, const Network *n, Norm norm, Value x)
{
    return (norm.bias ? op_layer_norm : op_rms_norm)(p, x, norm, 1, n->epsilon);
}

static Value tapped_norm(Plan *p, const Network *n, const char *name, Norm norm, Value x)
{
    normalize(p, n, norm, x);
    return tap_norm(p, name);
}

static Value record_layer(Plan *p, Scope *s, const Layer *layer, Value x)
{
    const Norms *norms = layer->norms.weights;
    const Instance *mixer = &layer->mixer, *feed_forward = &layer->feed_forward;
    x = tap(p, "hook_resid_pre", x);
    Value y = tapped_norm(p, s->network, "ln1", norms->mixer, tap(p, "ln1.hook_in", x));
    y = tap(p, "hook_attn_out", mixer->block->record(p, s, mixer->weights, y));
    x = tap(p, "hook_resid_mid", op_add(p, x, y));
    y = tapped_norm(p, s->network, "ln2", norms->feed_forward, x);
    y = tap(p, "hook_mlp_out", feed_forward->block->record(p, s, feed_forward->weights, y));
    return tap(p, "hook_resid_post", op_add(p, x, y));
}

Value frame_record(Plan *p, const Network *n)
{
    const Ends *ends = n->ends.weights;
    Scope s = {n, n->dims};
    if (n->frequencies)
        s.angles = op_angles(p, n->frequencies, n->rope_amplitude);
    Value x = tap(p, "hook_embed", op_embed(p, ends->embedding));
    if (ends->first_norm.gain)
        x = normalize(p, n, ends->first_norm, x);
    for (p->layer = 0; p->layer < n->n_layers; p->layer++)
        x = record_layer(p, &s, &n->layers[p->layer], x);
    p->layer = NO_LAYER;
    x = tapped_norm(p, n, "ln_final", ends->final_norm, tap(p, "ln_final.hook_in", x));
    return tap(p, "hook_unembed", op_matmul(p, ends->head, x));
}

Value frame_record_lens(Plan *p, const Network *n)
{
    const Ends *ends = n->ends.weights;
    Value x = tap(p, "ln_final.hook_in", op_embed(p, ends->embedding));
    return op_matmul(p, ends->head, normalize(p, n, ends->final_norm, x));
}

NamedWeight frame_weight(const Network *n, size_t index)
{
    const Ends *ends = n->ends.weights;
    const NamedWeight weights[] = {
        {"embed.weight", ends->embedding},
        {"unembed.weight", ends->head},
        {"ln_final.weight", ends->final_norm.gain},
        {"ln_final.bias", ends->final_norm.bias},
    };
    return index < COUNT_OF(weights) ? weights[index] : (NamedWeight){0};
}

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
#define RMS_NORM(type, field, hf, gguf) \
    {offsetof(type, field.gain), ROLE_VECTOR, DIM_WIDTH, DIM_ONE, {hf ".weight", gguf ".weight"}, \
     WEIGHT_GAIN | WEIGHT_CENTERED}
#define LAYER_NORM(type, field, hf, gguf, blinkdl) \
    {offsetof(type, field.gain), ROLE_VECTOR, DIM_WIDTH, DIM_ONE, \
     {hf ".weight", gguf ".weight", blinkdl ".weight"}, WEIGHT_GAIN}, \
    {offsetof(type, field.bias), ROLE_VECTOR, DIM_WIDTH, DIM_ONE, \
     {hf ".bias", gguf ".bias", blinkdl ".bias"}}
/* NOLINTEND(bugprone-macro-parentheses) */

static const WeightSpec transformer_ends[] = {
    {offsetof(Ends, rope_divisors), ROLE_VECTOR, DIM_PAIRS, DIM_ONE,
     {NULL, "rope_freqs.weight"}, .features = HAS_ROPE_DIVISORS},
    {offsetof(Ends, embedding), ROLE_EMBEDDING, DIM_VOCABULARY, DIM_WIDTH,
     {"model.embed_tokens.weight", "token_embd.weight"}},
    RMS_NORM(Ends, final_norm, "model.norm", "output_norm"),
    {offsetof(Ends, head), ROLE_HEAD, DIM_VOCABULARY, DIM_WIDTH,
     {"lm_head.weight", "output.weight"}},
};

/* Of two tied tensors, some savers keep the head. */
static const Fusion transformer_tie[] = {
    {{"lm_head.weight"}, PARTS(offsetof(Ends, embedding)), .only_if_tied = true},
};

static const WeightSpec transformer_norms[] = {
    RMS_NORM(Norms, mixer, "input_layernorm", "attn_norm"),
    RMS_NORM(Norms, feed_forward, "post_attention_layernorm", "ffn_norm"),
};

static const WeightSpec rwkv_ends[] = {
    {offsetof(Ends, embedding), ROLE_EMBEDDING, DIM_VOCABULARY, DIM_WIDTH,
     {"model.embeddings.weight", "token_embd.weight", "emb.weight"}},
    LAYER_NORM(Ends, first_norm, "model.layers.0.pre_norm", "token_embd_norm", "blocks.0.ln0"),
    LAYER_NORM(Ends, final_norm, "model.norm", "output_norm", "ln_out"),
    {offsetof(Ends, head), ROLE_HEAD, DIM_VOCABULARY, DIM_WIDTH,
     {"lm_head.weight", "output.weight", "head.weight"}},
};

static const WeightSpec rwkv_norms[] = {
    LAYER_NORM(Norms, mixer, "attn_norm", "attn_norm", "ln1"),
    LAYER_NORM(Norms, feed_forward, "ffn_norm", "attn_norm_2", "ln2"),
};
/* clang-format on */

const Weight *frame_rope_divisors(const Network *n)
{
    return ((const Ends *)n->ends.weights)->rope_divisors;
}

float *frame_add_rope_divisors(Network *n)
{
    return bind_computed(n, n->dims[DIM_PAIRS], 1, &((Ends *)n->ends.weights)->rope_divisors);
}

static gander_status make_layers(Network *n, Layer each, gander_error *err)
{
    enum { MOST_LAYERS = 4096, MOST_DRAFT_LAYERS = 16 };
    if (n->n_layers > MOST_LAYERS || n->n_draft_layers > MOST_DRAFT_LAYERS)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "it has %zu layers and %zu of a draft head, but gander runs up to %d and %d; "
                    "check its settings",
                    n->n_layers, n->n_draft_layers, MOST_LAYERS, MOST_DRAFT_LAYERS);
    size_t n_tensors;
    checkpoint_tensors(n->checkpoint, &n_tensors);
    if (!n->invented && n->n_layers + n->n_draft_layers > n_tensors)
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "the settings give %zu layers, but there are only %zu tensors; " CORRECT_SETTINGS,
            n->n_layers + n->n_draft_layers, n_tensors);
    n->layers = arena_alloc(&n->arena, n->n_layers, sizeof *n->layers);
    for (size_t i = 0; n->layers && i < n->n_layers; i++)
        n->layers[i] = each;
    return n->layers ? GANDER_OK : FAIL_MEMORY(err);
}

/* GGUF counts the layers of a draft head among its blocks. */
static gander_status count_layers(Network *n, gander_error *err)
{
    TRY(setting_count(n, "block_count", "num_hidden_layers", &n->n_layers, err));
    if (!is_gguf(n)) {
        while (LAYER_TENSOR(n, n->n_layers + n->n_draft_layers, "eh_proj.weight"))
            n->n_draft_layers++;
        size_t stated = 0;
        TRY(setting_size(n, NULL, "num_nextn_predict_layers", &stated, err));
        n->n_draft_layers = max_size(n->n_draft_layers, stated);
        return GANDER_OK;
    }
    if (!find_setting(n, "nextn_predict_layers", NULL)) /* Converting then adds no such key. */
        return GANDER_OK;
    TRY(setting_size(n, "nextn_predict_layers", NULL, &n->n_draft_layers, err));
    if (n->n_draft_layers >= n->n_layers)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "it holds only a multi-token-prediction (MTP) head; use the model's main file");
    n->n_layers -= n->n_draft_layers;
    note_size(n, "block_count", n->n_layers);
    note_size(n, "nextn_predict_layers", 0);
    return GANDER_OK;
}

static gander_status read_sizes(Network *n, gander_error *err)
{
    TRY(setting_size(n, "embedding_length", "hidden_size", &n->dims[DIM_WIDTH], err));
    TRY(setting_size(n, "vocab_size", "vocab_size", &n->dims[DIM_VOCABULARY], err));
    if (n->invented) {
        TRY(setting_count(n, NULL, "hidden_size", &n->dims[DIM_WIDTH], err));
        TRY(setting_count(n, NULL, "vocab_size", &n->dims[DIM_VOCABULARY], err));
    }
    note_dim(n, "embedding_length", DIM_WIDTH);
    note_dim(n, "vocab_size", DIM_VOCABULARY);
    TRY(setting_flag(n, NULL, "tie_word_embeddings", &n->tied, err));
    return checkpoint_bool(n->checkpoint, "tie_word_embeddings", &n->tied,
                           err); /* The outer wins. */
}

/* Other models borrow these architectures, and add such settings. */
static gander_status refuse_variants(Network *n, gander_error *err)
{
    static const char *const factors[] = {"attention.scale",        "logit_scale",
                                          "embedding_scale",        "residual_scale",
                                          "attn_logit_softcapping", "final_logit_softcapping"};
    for (size_t i = 0; i < COUNT_OF(factors); i++)
        TRY(require_absent(n, factors[i], factors[i], "the arithmetic another factor", err));
    const Setting *causal = find_setting(n, "attention.causal", "is_causal");
    if (causal && !causal->integer)
        return require_absent(n, "attention.causal", "is_causal", "attention to later tokens", err);
    return require_silu(n, "hidden_act", err);
}

gander_status transformer_frame(Network *n, const Block *mixer, const Block *feed_forward,
                                gander_error *err)
{
    static const Block ends = {sizeof(Ends), TABLE(transformer_ends), TABLE(transformer_tie)};
    static const Block norms = {sizeof(Norms), TABLE(transformer_norms)};
    if (!is_gguf(n) && !n->invented && !checkpoint_setting(n->checkpoint, "model_type"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "no config.json with a model_type came with these weights; put it beside them");
    TRY(refuse_variants(n, err));
    TRY(count_layers(n, err));
    TRY(setting_count(n, "embedding_length", "hidden_size", &n->dims[DIM_WIDTH], err));
    n->tied = is_gguf(n);
    TRY(read_sizes(n, err));
    TRY(setting_size(n, "feed_forward_length", "intermediate_size", &n->dims[DIM_FFN], err));
    if (n->invented && !n->dims[DIM_FFN])
        n->dims[DIM_FFN] = 4 * n->dims[DIM_WIDTH];
    note_dim(n, "feed_forward_length", DIM_FFN);
    n->context = 2048;
    TRY(setting_count(n, "context_length", "max_position_embeddings", &n->context, err));
    n->epsilon = is_gguf(n) ? 0 : 1e-6f;
    TRY(setting_positive(n, "attention.layer_norm_rms_epsilon", "rms_norm_eps", &n->epsilon, err));
    n->ends.block = &ends;
    return make_layers(n, (Layer){{&norms}, {mixer}, {feed_forward}}, err);
}

/* A bare file has no settings, so the layers are counted. */
gander_status rwkv_frame(Network *n, const Block *mixer, const Block *feed_forward,
                         gander_error *err)
{
    static const Block ends = {sizeof(Ends), TABLE(rwkv_ends)};
    static const Block norms = {sizeof(Norms), TABLE(rwkv_norms)};
    n->n_layers = !n->invented;
    while (layer_tensor(n, n->n_layers, rwkv_norms[0].names))
        n->n_layers++;
    TRY(setting_count(n, "block_count", "num_hidden_layers", &n->n_layers, err));
    TRY(read_sizes(n, err));
    n->epsilon = 1e-5f;
    TRY(setting_positive(n, NULL, "norm_eps", &n->epsilon, err));
    TRY(setting_positive(n, "attention.layer_norm_epsilon", "layer_norm_epsilon", &n->epsilon,
                         err));
    n->ends.block = &ends;
    return make_layers(n, (Layer){{&norms}, {mixer}, {feed_forward}}, err);
}
