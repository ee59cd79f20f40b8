/* ARWKV: Qwen2.5, with RWKV-7's time mix in place of attention. (Lin et al., 2025,
 * arXiv:2501.15570.) */
#include "models/loading/binding.h"
#include "models/loading/settings.h"
#include "models/rwkv7.h"

#include <string.h>

typedef struct Layer {
    Norms norms;
    TimeMix time;
    Dense dense;
} Layer;

static Value forward(Plan *p, const Network *n)
{
    const Layer *layers = n->model;
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding)), first_v = NO_VALUE;
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        Value u = mixer_norm(p, &w->norms, x);
        x = add_mixer(p, x, rwkv7_time_mix(p, &w->time, u, &first_v));
        x = add_feed_forward(p, x, dense(p, &w->dense, feed_forward_norm(p, &w->norms, x)));
    }
    return tap(p, "hook_unembed", op_matmul(p, n->head, final_norm(p, n, x)));
}

static gander_status require_all_recurrent(const Network *n, gander_error *err)
{
    const Setting *layers = find_setting(n, NULL, "wkv_layers");
    bool all = !layers || (layers->kind == SETTING_STRING && strcmp(layers->string, "full") == 0);
    size_t listed = 0;
    while (!all && setting_lists(layers, listed))
        listed++;
    if (!all && listed < n->n_layers)
        return FAIL(
            err, GANDER_ERROR_UNSUPPORTED,
            "setting wkv_layers leaves some layers attention; gander runs arwkv7 only without");
    return GANDER_OK;
}

static gander_status configure(Network *n, Layer *each, gander_error *err)
{
    TRY(require_size(n, "wkv_version", 7, err));
    TRY(require_flag(n, "wkv_use_vfirst", true, err));
    TRY(transformer_configure(n, &each->norms, &each->dense, err));
    TRY(require_all_recurrent(n, err));
    bool gate = LAYER_TENSOR(n, 0, NULL, "time_mix_g1.weight", "att.g1");
    bool group_norm = LAYER_TENSOR(n, 0, NULL, "time_mix_ln.weight", "att.ln_x.weight");
    TRY(setting_flag(n, NULL, "wkv_has_gate", &gate, err));
    TRY(setting_flag(n, NULL, "wkv_has_group_norm", &group_norm, err));
    each->time = (TimeMix){.gated = gate, .normed = group_norm};
    note_size(n, "token_shift_count", 1);
    TRY(rwkv7_configure_time_mix(n, &each->time, err));
    return setting_positive(n, "attention.group_norm_epsilon", NULL, &each->time.heads.epsilon,
                            err);
}

static gander_status load(Network *n, gander_error *err)
{
    Layer each = {0};
    TRY(configure(n, &each, err));
    Layer *layers = n->model = arena_alloc(&n->arena, n->n_layers, sizeof *layers);
    if (!layers)
        return FAIL_MEMORY(err);
    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        layers[i] = each;
        TRY(bind_block(n, &rms_norms, &layers[i].norms, i, err));
        TRY(bind_block(n, &rwkv7_time_mix_weights, &layers[i].time, i, err));
        TRY(bind_block(n, &dense_weights, &layers[i].dense, i, err));
    }
    return rwkv_check_heads(n, &each.time.heads, err);
}

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_BLINKDL,
     .renames = {{"blocks.#.att.", "model.layers.#.self_attn.time_mixer."}},
     .transposes_low_rank = true},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF, .repeats_tied_head = true},
};

const Architecture arwkv7_architecture = {
    "arwkv7",
    {{"rwkv_hybrid"}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['RwkvHybridForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'intermediate_size': 256, 'head_size': 64, 'head_size_divisor': 8, 'wkv_version': 7,"
    "'wkv_has_gate': true, 'wkv_has_group_norm': true, 'rms_norm_eps': 1e-6, 'vocab_size': 320}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
};
