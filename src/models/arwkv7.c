/* ARWKV: Qwen2.5, with RWKV-7's time mix in place of attention. (Lin et al., 2025,
 * arXiv:2501.15570.) */
#include "models/binding.h"
#include "models/blocks/feed_forward.h"
#include "models/blocks/frame.h"
#include "models/blocks/rwkv.h"
#include "models/rwkv7.h"
#include "models/settings.h"

#include <string.h>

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

static gander_status configure(Network *n, gander_error *err)
{
    TRY(require_size(n, "wkv_version", 7, err));
    TRY(require_flag(n, "wkv_use_vfirst", true, err));
    TRY(transformer_frame(n, &rwkv7_time_mix, &dense_block, err));
    TRY(require_all_recurrent(n, err));
    bool gate = LAYER_TENSOR(n, 0, NULL, "time_mix_g1.weight", "att.g1");
    bool group_norm = LAYER_TENSOR(n, 0, NULL, "time_mix_ln.weight", "att.ln_x.weight");
    TRY(setting_feature(n, "wkv_has_gate", gate, HAS_GATE, err));
    TRY(setting_feature(n, "wkv_has_group_norm", group_norm, HAS_GROUP_NORM, err));
    note_size(n, "token_shift_count", 1);
    TRY(rwkv7_configure_time_mix(n, err));
    return setting_positive(n, "attention.group_norm_epsilon", NULL, &n->group_epsilon, err);
}

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_BLINKDL,
     .renames = {{"blocks.#.att.", "model.layers.#.self_attn.time_mixer."}},
     .transposes_low_rank = true},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF},
};

const Architecture arwkv7_architecture = {
    "arwkv7",
    {{"rwkv_hybrid"}},
    TABLE(layouts),
    configure,
    rwkv_complete,
    "{'architectures': ['RwkvHybridForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'intermediate_size': 256, 'head_size': 64, 'head_size_divisor': 8, 'wkv_version': 7,"
    "'wkv_has_gate': true, 'wkv_has_group_norm': true, 'rms_norm_eps': 1e-6, 'vocab_size': 320}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
};
