/* Qwen3.8-Flash-Next and Qwen4. They have Qwen3.5's layers, with three changes: the residual is
 * several streams, attention sees only the keys that an indexer chooses, and a layer may begin by
 * adding an embedding of the last few tokens. */
#include "models/blocks/attention.h"
#include "models/blocks/decoder.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/draft_head.h"
#include "models/blocks/indexer.h"
#include "models/blocks/ngram_embedding.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"
#include "models/qwen_hybrid.h"
#include "models/qwen_tower.h"

#include <string.h>

typedef struct Layer {
    bool is_recurrent;
    NgramEmbedding ngrams; /* Most layers have none, and so no table. */
    StreamMixer to_mixer, to_ffn;
    DeltaNet delta_net;
    Indexer indexer;
    Attention attention;
    FeedForward ffn;
} Layer;

typedef struct Qwen4 {
    Layer each;  /* The sizes and settings that every layer starts from. */
    Layer draft; /* The draft head's. */
    StreamMixer final_mixer;
    Setting recurrent_layers, block_sizes; /* As GGUF lists them. */
    Layer layers[];
} Qwen4;

static Value sparse_attention(Plan *p, const Layer *w, Value x, Value angles)
{
    Value chosen = indexer(p, &w->indexer, x, &w->attention.rope, angles);
    return attention_to_blocks(p, &w->attention, x, angles, chosen, w->indexer.block_size);
}

/* `x` is all the streams. */
static Value layer(Plan *p, const Layer *w, Value x, Value angles)
{
    size_t streams = w->to_mixer.count;
    x = tap_parts(p, "hook_resid_pre", x, streams, 0);
    if (w->ngrams.table)
        x = op_add(p, x, ngram_embedding(p, &w->ngrams, x));

    Reading read = streams_read(p, &w->to_mixer, "ln1", x);
    Value y = w->is_recurrent ? delta_net(p, &w->delta_net, read.input)
                              : sparse_attention(p, w, read.input, angles);
    x = streams_write(p, x, read, tap(p, "hook_attn_out", y));
    x = tap_parts(p, "hook_resid_mid", x, streams, 0);

    read = streams_read(p, &w->to_ffn, "ln2", x);
    x = streams_write(p, x, read, tap(p, "hook_mlp_out", feed_forward(p, &w->ffn, read.input)));
    return tap_parts(p, "hook_resid_post", x, streams, 0);
}

static Value to_logits(Plan *p, const Network *n, Value x)
{
    return op_matmul(p, n->head, streams_read(p, n->final_mixer, "ln_final", x).input);
}

static Value forward(Plan *p, const Network *n)
{
    const Qwen4 *m = n->model;
    Value angles = rope_angles(p, &m->each.attention.rope);
    Value embedded = tap(p, "hook_embed", op_embed(p, n->embedding));
    Value x = op_repeat(p, embedded, n->streams);
    for (p->layer = 0; p->layer < n->n_layers; p->layer++)
        x = layer(p, &m->layers[p->layer], x, angles);
    p->layer = NO_LAYER;
    x = tap_parts(p, "ln_final.hook_in", x, n->streams, 0);
    Value logits = tap(p, "hook_unembed", to_logits(p, n, x));
    draft_head_follow(p, n, embedded, x);
    return logits;
}

static Value unembed(Plan *p, const Network *n)
{
    return to_logits(p, n, plan_input(p, "residuals", n->streams * n->width));
}

static Value draft(Plan *p, const Network *n, Value x)
{
    const Layer *w = &((const Qwen4 *)n->model)->draft;
    return layer(p, w, x, rope_angles(p, &w->attention.rope));
}

/* Every attention is sparse, by either of its names. */
static gander_status check_layer_types(const Network *n, gander_error *err)
{
    const Setting *types = find_setting(n, NULL, "layer_types");
    for (size_t i = 0; types && types->kind == SETTING_LIST && i < types->length; i++) {
        const char *name = types->items[i].kind == SETTING_STRING ? types->items[i].string : "";
        if (strcmp(name, "linear_attention") != 0 && strcmp(name, "full_attention") != 0 &&
            strcmp(name, "indexed_attention") != 0)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "setting layer_types has \"%s\", which gander cannot run in %s; choose "
                        "another model",
                        name, n->architecture->name);
    }
    return GANDER_OK;
}

/* Other programs' GGUF files have no key for it, and are all of a model that has a sigmoid. */
static gander_status read_output_gate(Network *n, Activation *gate, gander_error *err)
{
    const char *name = is_gguf(n) ? "sigmoid" : "silu";
    TRY(setting_text(n, "ssm.output_gate", "output_gate_type", &name, err));
    *gate = strcmp(name, "sigmoid") == 0 ? ACT_SIGMOID : ACT_SILU;
    if (*gate == ACT_SILU && strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting output_gate_type is \"%s\"; gander runs %s only with \"sigmoid\" or "
                    "\"silu\"",
                    name, n->architecture->name);
    HASH_SETTINGS(n, *gate == ACT_SIGMOID);
    return GANDER_OK;
}

static gander_status configure_layers(Network *n, Qwen4 *m, gander_error *err)
{
    Layer *each = &m->each;
    TRY(check_layer_types(n, err));
    TRY(qwen_choose_mixers(n, &m->recurrent_layers, err));
    TRY(streams_configure(n, &m->final_mixer, err));
    each->to_mixer = each->to_ffn = m->final_mixer;
    TRY(delta_net_configure(n, &each->delta_net, true, err));
    TRY(read_output_gate(n, &each->delta_net.gate, err));
    TRY(require_flag(n, "attn_output_gate", true, err));
    each->attention = (Attention){.qk_norm = PRESENT, .gated = PRESENT};
    TRY(attention_configure(n, &each->attention, 0.25f, err));
    TRY(rope_read_sections(n, &each->attention.rope, err));
    TRY(indexer_configure(n, &each->indexer, &each->attention.rope, err));
    if (strcmp(n->architecture->name, "qwen4") != 0)
        TRY(qwen_configure_experts(n, &each->ffn.experts, true, err));

    Setting *sizes = arena_alloc(&n->arena, n->n_layers + 1, sizeof *sizes);
    if (!sizes)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i <= n->n_layers; i++) {
        size_t size = m->recurrent_layers.items[i].integer ? 0 : each->indexer.block_size;
        sizes[i] = (Setting){SETTING_INTEGER, .integer = (int64_t)size};
    }
    m->block_sizes = (Setting){SETTING_LIST, n->n_layers, .items = sizes};
    note(n, "attention.compress_ratios", m->block_sizes);
    return rope_load(n, &each->attention.rope, err);
}

static gander_status bind_layer(Network *n, const Qwen4 *m, Layer *w, size_t index,
                                gander_error *err)
{
    *w = m->each;
    w->is_recurrent = m->recurrent_layers.items[index].integer;
    TRY(bind_block(n, &attention_mixer_weights, &w->to_mixer, index, err));
    if (w->is_recurrent) {
        TRY(delta_net_bind(n, &w->delta_net, index, err));
    } else {
        TRY(indexer_bind(n, &w->indexer, index, err));
        TRY(bind_block(n, &attention_weights, &w->attention, index, err));
    }
    TRY(bind_block(n, &feed_forward_mixer_weights, &w->to_ffn, index, err));
    return feed_forward_bind(n, &w->ffn, !w->ffn.experts.count, index, err);
}

/* config.json counts these layers from 1, and GGUF from 0. */
static gander_status load_ngrams(Network *n, Qwen4 *m, gander_error *err)
{
    const Setting *list = find_setting(n, "ple.layers", "ple_layer_ids");
    size_t n_found = 0;
    Setting *noted = arena_alloc(&n->arena, 1, sizeof *noted);
    if (!noted)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n->n_layers; i++) {
        if (!setting_lists(list, i + !is_gguf(n)))
            continue;
        TRY(ngram_embedding_load(n, &m->layers[i].ngrams, i, err));
        *noted = (Setting){SETTING_INTEGER, .integer = (int64_t)i};
        note(n, "ple.layers", (Setting){SETTING_LIST, 1, .items = noted});
        n_found++;
    }
    if (list && (list->kind != SETTING_LIST || list->length != n_found))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting %s is not a list of different layers; " CORRECT_SETTINGS,
                    is_gguf(n) ? "ple.layers" : "ple_layer_ids");
    n->beyond_gguf = n_found > 1 ? "n-gram tables in more than one layer" : NULL;
    return GANDER_OK;
}

static gander_status load(Network *n, gander_error *err)
{
    Dense dense = {0};
    TRY(transformer_configure(n, &(Norms){0}, &dense, err));
    TRY(network_add_plan(n, "unembed", unembed, err));
    n->layout.centers_gains = n->layout.naming != NAMING_GGUF;
    Qwen4 *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    m->each.ffn.dense = dense;
    n->final_mixer = &m->final_mixer;
    TRY(configure_layers(n, m, err));

    TRY(bind_block(n, &ends_without_norm, n, NO_LAYER, err));
    TRY(bind_block(n, &final_mixer_weights, &m->final_mixer, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++)
        TRY(bind_layer(n, m, &m->layers[i], i, err));
    attention_hash(n, &m->each.attention, m->each.delta_net.heads);
    experts_hash(n, &m->each.ffn.experts);
    return n->has_experts ? load_ngrams(n, m, err) : GANDER_OK; /* The dense model has none. */
}

static gander_status bind_draft(Network *n, gander_error *err)
{
    Qwen4 *m = n->model;
    TRY(bind_layer(n, m, &m->draft, n->n_layers, err));
    m->recurrent_layers.length = m->block_sizes.length = n->n_layers + 1;
    note(n, "attention.recurrent_layers", m->recurrent_layers);
    note(n, "attention.compress_ratios", m->block_sizes);
    return GANDER_OK;
}

static const DraftLayer draft_layer = {"mtp_num_hidden_layers", .is_module = true, bind_draft,
                                       draft};

#define MARKER "layers.0.attn_hyper_connection.hc_norm.weight"

static const Layout layouts[] = {
    {"Hugging Face", "model." MARKER, NAMING_HF},
    {"Hugging Face (multimodal)", "model.language_model." MARKER, NAMING_HF,
     .renames = {{"model.", "model.language_model."}}},
    {"Hugging Face (base model)", MARKER, NAMING_HF, .may_lack_head = true,
     .renames = {{"model.", ""}}},
    {"GGUF", "blk.0.hc_attn_norm.weight", NAMING_GGUF, .tiles_heads = true,
     .renames = {{"blk.#.ple_table", "per_layer_token_embd"}}},
};

#define DEFAULTS                                                                                \
    "'num_hidden_layers': 40, 'hidden_size': 2048, 'num_attention_heads': 16, 'head_dim': 256," \
    "'num_key_value_heads': 2, 'max_position_embeddings': 32768, 'linear_conv_kernel_dim': 4,"  \
    "'linear_key_head_dim': 128, 'linear_value_head_dim': 128, 'linear_num_key_heads': 16,"     \
    "'linear_num_value_heads': 32, 'hc_count': 4, 'hc_lowrank': 320,"
#define EXPERT_DEFAULTS                                                            \
    "'num_experts': 512, 'num_experts_per_tok': 10, 'moe_intermediate_size': 512," \
    "'ngram_size': 3, 'heads_per_ngram': 8, 'ple_conv_kernel_size': 4,"            \
    "'ngram_vocab_size_base': 20000000, 'make_ngram_vocab_size_divisible_by': 128"
#define INDEXER_DEFAULTS \
    "'indexer_head_dim': 256, 'indexer_budget': 2048, 'indexer_compress_ratio': 4,"

static const char exp_defaults[] = DEFAULTS EXPERT_DEFAULTS;
static const char dense_defaults[] = DEFAULTS INDEXER_DEFAULTS "'indexer_n_heads': 16";
static const char moe_defaults[] =
    DEFAULTS INDEXER_DEFAULTS "'indexer_n_heads': 4," EXPERT_DEFAULTS;

#define DUMMY_SIZES                                                                           \
    "'num_hidden_layers': 2, 'hidden_size': 256, 'head_dim': 64, 'num_attention_heads': 2,"   \
    "'num_key_value_heads': 1, 'max_position_embeddings': 4096, 'vocab_size': 320,"           \
    "'linear_num_key_heads': 1, 'linear_num_value_heads': 2, 'linear_key_head_dim': 64,"      \
    "'linear_value_head_dim': 64, 'linear_conv_kernel_dim': 4, 'full_attention_interval': 2," \
    "'hc_count': 2, 'hc_lowrank': 32, 'indexer_n_heads': 4, 'indexer_kv_heads': 1,"           \
    "'indexer_head_dim': 32, 'indexer_budget': 8, 'indexer_compress_ratio': 4,"               \
    "'rms_norm_eps': 1e-6, 'rope_parameters': {'rope_type': 'default',"                       \
    "'rope_theta': 10000.0, 'partial_rotary_factor': 0.25}"
#define DUMMY_EXPERTS                                                            \
    ", 'num_experts': 4, 'num_experts_per_tok': 2, 'moe_intermediate_size': 32," \
    "'shared_expert_intermediate_size': 32"
#define DUMMY_NGRAMS                                                                       \
    ", 'ple_layer_ids': [1], 'ple_embed_dim': 128, 'ngram_size': 3, 'heads_per_ngram': 2," \
    "'ngram_vocab_size_base': 100, 'split_ngram_parts': 1"

const Architecture qwen4exp_architecture = {
    "qwen4exp",
    {{"qwen4_exp_text", exp_defaults}, {"qwen4_exp", exp_defaults}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Qwen4ExpForCausalLM'], 'output_gate_type': 'sigmoid', " DUMMY_SIZES
        DUMMY_EXPERTS DUMMY_NGRAMS "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
    .draft_layer = &draft_layer,
    .tower = &qwen_tower_architecture,
};

const Architecture qwen4_architecture = {
    "qwen4",
    {{"qwen4_text", dense_defaults}, {"qwen4", dense_defaults}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Qwen4ForCausalLM'], 'intermediate_size': 64, " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
    .draft_layer = &draft_layer,
    .tower = &qwen_tower_architecture,
};

const Architecture qwen4moe_architecture = {
    "qwen4moe",
    {{"qwen4_moe_text", moe_defaults}, {"qwen4_moe", moe_defaults}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Qwen4MoeForCausalLM'], " DUMMY_SIZES DUMMY_EXPERTS "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
    .draft_layer = &draft_layer,
    .tower = &qwen_tower_architecture,
};
