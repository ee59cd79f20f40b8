#include "models/blocks/latent.h"

#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>

static float score_scale(const Latent *w)
{
    return 1 / sqrtf((float)(w->plain_size + w->rotated_size)) * w->rope.score_factor;
}

static Value rotate(Plan *p, const char *name, Value x, Value angles, size_t heads)
{
    return tap_heads(p, name, angles ? op_rope(p, x, angles, heads) : x, heads);
}

Value latent_attention(Plan *p, const Latent *w, Value x, Value angles)
{
    static const float epsilon = 1e-6f; /* The authors' code and transformers fix this one. */
    size_t heads = w->heads;
    Value query = x;
    if (w->q_down)
        query = tap(p, "attn.hook_q_latent",
                    op_rms_norm(p, op_matmul(p, w->q_down, x), w->q_norm, 1, epsilon));
    LatentInputs in = {.query_to_latent = w->query_to_latent,
                       .latent_to_value = w->latent_to_value};
    in.q = op_matmul(p, w->q, query);
    in.latent = tap(p, "attn.hook_kv_latent",
                    op_rms_norm(p, op_matmul(p, w->down, x), w->norm, 1, epsilon));
    in.rotated_q = rotate(p, "attn.hook_rot_q", op_matmul(p, w->rotated_q, query), angles, heads);
    in.rotated_k = rotate(p, "attn.hook_rot_k", op_matmul(p, w->rotated_k, x), angles, 1);
    tap_latent_heads(p, &in);
    Value z = op_latent_attention(p, &in, score_scale(w));
    note_cache_rotation(p, w->rope.frequencies);
    z = tap_heads(p, "attn.hook_z", z, heads);
    tap_results(p, "attn.hook_result", w->o, NULL, z, heads, heads);
    return op_matmul(p, w->o, z);
}

/* clang-format off */
#define SELF Latent
#define NAMES(hf, gguf) {"self_attn." hf ".weight", "attn_" gguf ".weight"}

static const WeightSpec weights[] = {
    MATRIX(q_down, ROLE_MATRIX, query_rank, width, NAMES("q_a_proj", "q_a"),
           .when = WHEN(low_rank_queries)),
    VECTOR(q_norm.gain, query_rank, NAMES("q_a_layernorm", "q_a_norm"), WEIGHT_GAIN,
           WHEN(low_rank_queries)),
    MATRIX(q, ROLE_MATRIX, plain_queries, query_rank, {0}),
    MATRIX(down, ROLE_SENSITIVE, latent, width, {0}),
    VECTOR(norm.gain, latent, NAMES("kv_a_layernorm", "kv_a_norm"), WEIGHT_GAIN),
    MATRIX(rotated_q, ROLE_MATRIX, rotated_queries, query_rank, {0}, WEIGHT_ROTATED),
    MATRIX(rotated_k, ROLE_SENSITIVE, rotated_size, width, {0}, WEIGHT_ROTATED),
    MATRIX(query_to_latent, ROLE_SENSITIVE, latent, plain_size, {NULL, "attn_k_b.weight"},
           .count = SIZE(heads)),
    MATRIX(latent_to_value, ROLE_SENSITIVE, value_size, latent, {NULL, "attn_v_b.weight"},
           .count = SIZE(heads)),
    MATRIX(o, ROLE_MATRIX, width, values, NAMES("o_proj", "output")),
};

static const Fusion fusions[] = {
    {NAMES("q_proj", "q"), PARTS(FIELD(q), FIELD(rotated_q)), IN_GROUPS(2, heads)},
    {NAMES("q_b_proj", "q_b"), PARTS(FIELD(q), FIELD(rotated_q)), IN_GROUPS(2, heads),
     .preferred = true, WHEN(low_rank_queries)},
    {NAMES("kv_a_proj_with_mqa", "kv_a_mqa"), PARTS(FIELD(down), FIELD(rotated_k))},
    {NAMES("kv_b_proj", "kv_b"), PARTS(FIELD(query_to_latent), FIELD(latent_to_value)),
     .flat = true, .turns_first = true},
};
/* clang-format on */

const WeightTable latent_weights = {TABLE(weights), TABLE(fusions), SIZE(rotated_size),
                                    SIZE(rope.pairs)};

/* A GGUF with split key and value maps gives a head's sizes under the _mla keys. An older one gives
 * them under the plain keys. */
static gander_status read_head_sizes(Network *n, Latent *w, gander_error *err)
{
    size_t rotated = w->rotated_size, key_size = 0;
    bool split = !is_gguf(n) || find_setting(n, "attention.key_length_mla", NULL);
    TRY(setting_count(n, split ? "attention.key_length_mla" : "attention.key_length",
                      "qk_nope_head_dim", &key_size, err));
    TRY(setting_count(n, split ? "attention.value_length_mla" : "attention.value_length",
                      "v_head_dim", &w->value_size, err));
    key_size += is_gguf(n) ? 0 : rotated;
    if (key_size <= rotated)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "RoPE cannot turn %zu of a head's %zu dimensions; " CORRECT_SETTINGS, rotated,
                    key_size);
    w->plain_size = key_size - rotated;
    note_size(n, "attention.head_count_kv", 1);
    note_size(n, "attention.key_length", w->latent + rotated);
    note_size(n, "attention.value_length", w->latent);
    note_size(n, "attention.key_length_mla", key_size);
    note_size(n, "attention.value_length_mla", w->value_size);
    return GANDER_OK;
}

gander_status latent_configure(Network *n, Latent *w, size_t layer, gander_error *err)
{
    size_t rank = 0;
    w->width = n->width;
    TRY(require_flag(n, "attention_bias", false, err));
    TRY(require_absent(n, "attention.indexer.top_k", "index_topk",
                       "DeepSeek V3.2's sparse attention", err));
    TRY(require_absent(n, "attention.temperature_scale", "llama_4_scaling.beta",
                       "attention a temperature", err));
    TRY(setting_count(n, "attention.head_count", "num_attention_heads", &w->heads, err));
    TRY(setting_count(n, "attention.kv_lora_rank", "kv_lora_rank", &w->latent, err));
    TRY(setting_count(n, "rope.dimension_count", "qk_rope_head_dim", &w->rotated_size, err));
    TRY(read_head_sizes(n, w, err));
    const Tensor *q_norm =
        LAYER_TENSOR(n, layer, "self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight");
    rank = q_norm ? q_norm->n_values : 0;
    if (!LAYER_TENSOR(n, layer, "self_attn.q_proj.weight", "attn_q.weight"))
        TRY(setting_size(n, "attention.q_lora_rank", "q_lora_rank", &rank, err));
    note_size(n, "attention.q_lora_rank", rank);
    w->low_rank_queries = rank > 0;
    w->query_rank = rank ? rank : w->width;
    w->plain_queries = w->heads * w->plain_size;
    w->rotated_queries = w->heads * w->rotated_size;
    w->values = w->heads * w->value_size;
    w->rope.sharpens_scores = true;
    w->rope.score_factor = 1;
    return w->lacks_rope ? GANDER_OK : rope_configure(n, &w->rope, w->rotated_size, 1, err);
}

void latent_hash(Network *n, const Latent *w, size_t state_heads)
{
    HASH_SETTINGS(n, w->heads, state_heads, coarse(n->epsilon), 0, coarse(score_scale(w)),
                  coarse(w->rope.amplitude));
}
