#include "models/blocks/decoder.h"

#include "models/loading/binding.h"
#include "models/loading/settings.h"

Value normalize(Plan *p, Norm norm, float epsilon, Value x)
{
    return (norm.bias ? op_layer_norm : op_rms_norm)(p, x, norm, 1, epsilon);
}

/* The mixer is a layer's attention or recurrence. tap_norm() returns the latest norm's result. */
Value mixer_norm(Plan *p, const Norms *w, Value x)
{
    normalize(p, w->mixer, w->epsilon, tap(p, "ln1.hook_in", x));
    return tap_norm(p, "ln1");
}

Value add_mixer(Plan *p, Value x, Value mixed)
{
    return tap(p, "hook_resid_mid", op_add(p, x, tap(p, "hook_attn_out", mixed)));
}

Value feed_forward_norm(Plan *p, const Norms *w, Value x)
{
    normalize(p, w->feed_forward, w->epsilon, x);
    return tap_norm(p, "ln2");
}

Value add_feed_forward(Plan *p, Value x, Value fed)
{
    return tap(p, "hook_resid_post", op_add(p, x, tap(p, "hook_mlp_out", fed)));
}

Value final_norm(Plan *p, const Network *n, Value x)
{
    p->layer = NO_LAYER;
    normalize(p, n->final_norm, n->epsilon, tap(p, "ln_final.hook_in", x));
    return tap_norm(p, "ln_final");
}

/* The head's input is divided, since it is much narrower than its result. */
Value head_logits(Plan *p, const Network *n, Value x)
{
    return op_matmul(p, n->head, n->logit_divisor > 0 ? op_times(p, x, 1 / n->logit_divisor) : x);
}

/* The logit lens: the end of the forward pass, on residuals from any layer. */
static Value unembed(Plan *p, const Network *n)
{
    return head_logits(p, n, final_norm(p, n, plan_input(p, "residuals", n->width)));
}

/* clang-format off */
#define RMS_NORM(gain, hf, gguf) \
    VECTOR(gain, width, {hf ".weight", gguf ".weight"}, WEIGHT_GAIN | WEIGHT_CENTERED)

#define SELF Network
#define EMBEDDING \
    MATRIX(embedding, ROLE_EMBEDDING, vocabulary, width, \
           {"model.embed_tokens.weight", "token_embd.weight"})
#define HEAD MATRIX(head, ROLE_HEAD, vocabulary, width, {"lm_head.weight", "output.weight"})

static const WeightSpec ends[] = {
    EMBEDDING,
    RMS_NORM(final_norm.gain, "model.norm", "output_norm"),
    HEAD,
};
static const WeightSpec bare_ends[] = {EMBEDDING, HEAD};

/* Of two tied tensors, some savers keep the head. */
static const Fusion tie[] = {{{"lm_head.weight"}, PARTS(FIELD(embedding)), .only_if_tied = true}};
#undef SELF

#define SELF Norms
static const WeightSpec norm_rows[] = {
    RMS_NORM(mixer.gain, "input_layernorm", "attn_norm"),
    RMS_NORM(feed_forward.gain, "post_attention_layernorm", "ffn_norm"),
};
/* clang-format on */

const WeightTable transformer_ends = {TABLE(ends), TABLE(tie)}, rms_norms = {TABLE(norm_rows)};
const WeightTable ends_without_norm = {TABLE(bare_ends), TABLE(tie)};

static gander_status check_layer_count(const Network *n, gander_error *err)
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
    return GANDER_OK;
}

/* GGUF counts the layers of a draft head among its blocks. */
gander_status count_layers(Network *n, gander_error *err)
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

gander_status decoder_configure(Network *n, const WeightTable *embedding, gander_error *err)
{
    TRY(check_layer_count(n, err));
    TRY(network_add_plan(n, "unembed", unembed, err));
    TRY(setting_flag(n, NULL, "tie_word_embeddings", &n->tied, err));
    /* In a multimodal config, the outer setting wins. */
    TRY(checkpoint_bool(n->checkpoint, "tie_word_embeddings", &n->tied, err));
    TRY(setting_size(n, "embedding_length", "hidden_size", &n->width, err));
    TRY(setting_size(n, "vocab_size", "vocab_size", &n->vocabulary, err));
    learn_sizes(n, embedding, n, NO_LAYER);
    TRY(learned_size(n, "embedding_length", "hidden_size", &n->width, 0, err));
    return learned_size(n, "vocab_size", "vocab_size", &n->vocabulary, 0, err);
}

/* Other models borrow these architectures, and add such settings. */
static gander_status refuse_factors(Network *n, gander_error *err)
{
    static const char *const factors[] = {"attention.scale", "logit_scale", "embedding_scale",
                                          "residual_scale"};
    for (size_t i = 0; i < COUNT_OF(factors); i++)
        TRY(require_absent(n, factors[i], factors[i], "the arithmetic another factor", err));
    return GANDER_OK;
}

static gander_status refuse_variants(Network *n, gander_error *err)
{
    TRY(require_absent(n, "attn_logit_softcapping", "attn_logit_softcapping", "the scores a cap",
                       err));
    TRY(require_absent(n, "final_logit_softcapping", "final_logit_softcapping", "the logits a cap",
                       err));
    const Setting *causal = find_setting(n, "attention.causal", "is_causal");
    if (causal && !causal->integer)
        return require_absent(n, "attention.causal", "is_causal", "attention to later tokens", err);
    return require_silu(n, "hidden_act", err);
}

gander_status transformer_configure(Network *n, Norms *norms, Dense *dense, gander_error *err)
{
    TRY(refuse_factors(n, err));
    return scaled_transformer_configure(n, norms, dense, err);
}

gander_status scaled_transformer_configure(Network *n, Norms *norms, Dense *dense,
                                           gander_error *err)
{
    if (!is_gguf(n) && !n->invented && !checkpoint_setting(n->checkpoint, "model_type"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "no config.json with a model_type came with these weights; put it beside them");
    TRY(refuse_variants(n, err));
    TRY(count_layers(n, err));
    TRY(setting_count(n, "embedding_length", "hidden_size", &n->width, err));
    n->tied = is_gguf(n);
    TRY(decoder_configure(n, &transformer_ends, err));
    dense->width = n->width;
    TRY(setting_size(n, "feed_forward_length", "intermediate_size", &dense->hidden, err));
    for (size_t i = 0; i < n->n_layers && !dense->hidden; i++)
        learn_sizes(n, &dense_weights, dense, i);
    if (n->invented && !dense->hidden)
        dense->hidden = 4 * n->width;
    note_size(n, "feed_forward_length", dense->hidden);
    n->context = 2048;
    TRY(setting_count(n, "context_length", "max_position_embeddings", &n->context, err));
    n->epsilon = is_gguf(n) ? 0 : 1e-6f;
    TRY(setting_positive(n, "attention.layer_norm_rms_epsilon", "rms_norm_eps", &n->epsilon, err));
    *norms = (Norms){n->width, n->epsilon};
    return GANDER_OK;
}
