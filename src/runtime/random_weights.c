/* A model of a published shape with random weights, for timing a device without a large download.
 * Each matrix repeats a few rows, and a GPU makes those copies itself. */
#include "base/file.h"
#include "base/random.h"
#include "models/loading/binding.h"
#include "runtime/model.h"

#include <math.h>
#include <string.h>

#define RWKV7(layers, width, decay, value, gate)                                               \
    "{'model_type': 'rwkv7', 'vocab_size': 65536, 'num_hidden_layers': " #layers               \
    ", 'hidden_size': " #width ", 'decay_low_rank_dim': " #decay ", 'a_low_rank_dim': " #decay \
    ", 'v_low_rank_dim': " #value ", 'gate_low_rank_dim': " #gate "}"

/* Each is a config.json, with ' for ". */
static const struct {
    const char *name, *config;
} shapes[] = {
    {"rwkv7-0.1b", RWKV7(12, 768, 64, 32, 128)},
    {"rwkv7-0.4b", RWKV7(24, 1024, 64, 32, 128)},
    {"rwkv7-1.5b", RWKV7(24, 2048, 96, 64, 256)},
    {"rwkv7-2.9b", RWKV7(32, 2560, 96, 64, 320)},
    {"rwkv7-7.2b", RWKV7(32, 4096, 128, 96, 480)},
    {"rwkv7-13.3b", RWKV7(61, 4096, 192, 128, 384)},
    {"arwkv7-7b", "{'model_type': 'rwkv_hybrid', 'vocab_size': 152064, 'num_hidden_layers': 28,"
                  "'hidden_size': 3584, 'intermediate_size': 18944, 'head_size': 64,"
                  "'wkv_version': 7, 'wkv_has_gate': true, 'wkv_has_group_norm': true}"},
    {"qwen3.5-9b",
     "{'model_type': 'qwen3_5_text', 'vocab_size': 248320, 'num_hidden_layers': 32,"
     "'hidden_size': 4096, 'intermediate_size': 12288, 'head_dim': 256, 'num_attention_heads': 16,"
     "'num_key_value_heads': 4, 'linear_num_key_heads': 16, 'linear_num_value_heads': 32,"
     "'linear_key_head_dim': 128, 'linear_value_head_dim': 128, 'linear_conv_kernel_dim': 4,"
     "'full_attention_interval': 4, 'max_position_embeddings': 262144, 'mtp_num_hidden_layers': 1,"
     "'rope_parameters': {'rope_theta': 1e7, 'partial_rotary_factor': 0.25}}"},
    {"deepseek-v2-lite",
     "{'model_type': 'deepseek_v2', 'vocab_size': 102400, 'num_hidden_layers': 27,"
     "'hidden_size': 2048, 'intermediate_size': 10944, 'num_attention_heads': 16,"
     "'kv_lora_rank': 512, 'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64, 'v_head_dim': 128,"
     "'first_k_dense_replace': 1, 'n_routed_experts': 64, 'n_shared_experts': 2,"
     "'num_experts_per_tok': 6, 'moe_intermediate_size': 1408,"
     "'max_position_embeddings': 163840}"},
};

const char *gander_shape_name(size_t index)
{
    return index < COUNT_OF(shapes) ? shapes[index].name : NULL;
}

static gander_status read_config(const char *name, char **text, gander_error *err)
{
    char names[256] = "";
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s, ", shapes[i].name);
        if (strcmp(name, shapes[i].name) != 0)
            continue;
        *text = strdup(shapes[i].config);
        if (*text)
            restore_quotes(*text);
        return GANDER_OK;
    }
    if (!path_exists(name))
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "no shape \"%s\": choose %sor a config.json", name,
                    names);
    Mapping file;
    TRY(file_map(name, &file, err));
    *text = file.size ? strndup((const char *)file.data, file.size) : strdup("");
    file_unmap(&file);
    return GANDER_OK;
}

gander_status open_shape(const char *name, Checkpoint **out, gander_error *err)
{
    char *text = NULL;
    TRY(read_config(name ? name : "", &text, err));
    gander_status status = text ? checkpoint_open_config(text, name, out, err) : FAIL_MEMORY(err);
    free(text);
    return status;
}

gander_status invent_network(Network *network, const Checkpoint *settings, gander_error *err)
{
    const char *stated = "";
    TRY(checkpoint_string(settings, "model_type", &stated, err));
    TRY(check_model_type(stated, err));
    return network_invent(network, architecture_with_model_type(stated), settings, err);
}

static void draw_values(const Binding *b, uint64_t *n_drawn, float *values, size_t count)
{
    unsigned flags = b->form.spec->flags;
    float middle = flags & WEIGHT_GAIN ? 1.0f : flags & WEIGHT_LOGARITHM ? -0.5f : 0.0f;
    float spread = b->weight.is_vector ? 0.3f : sqrtf(3 / (float)b->weight.columns);
    for (size_t i = 0; i < count; i++)
        values[i] = middle + spread * ((float)(nth_random(0, (*n_drawn)++) >> 40) * 0x1p-23f - 1);
}

/* A router's rows all differ, so that tokens spread over the experts as in a real model. */
static gander_status fill_matrix(const gander_model *model, const Binding *b, uint64_t *n_drawn,
                                 float *values, gander_error *err)
{
    const Weight *stack = &b->weight;
    uint8_t *rows = (uint8_t *)(values + WEIGHT_ROW_GROUP * stack->columns);
    for (size_t entry = 0; entry < stack->count; entry++) {
        Weight matrix = weight_entry(stack, entry);
        for (size_t first = 0; first < stack->rows; first += WEIGHT_ROW_GROUP) {
            size_t n_rows = min_size(WEIGHT_ROW_GROUP, stack->rows - first);
            if (entry + first == 0 || b->role == ROLE_UNQUANTISED) {
                draw_values(b, n_drawn, values, n_rows * stack->columns);
                type_info(stack->type)->encode(rows, values, n_rows * stack->columns);
            }
            model->device.backend->store_rows(&matrix, first, n_rows, rows);
            if (stack->device_only && b->role != ROLE_UNQUANTISED)
                return device_repeat_rows(&model->device, stack, n_rows, err);
        }
    }
    return GANDER_OK;
}

gander_status fill_at_random(const gander_model *model, const Binding *b, uint64_t *n_drawn,
                             float *scratch, gander_error *err)
{
    const Weight *w = &b->weight;
    if (b->role == ROLE_TABLE) {
        for (size_t row = 0; row < w->rows; row++) {
            draw_values(b, n_drawn, scratch, w->columns);
            type_info(w->type)->encode((uint8_t *)w->data + type_bytes(w->type, row * w->columns),
                                       scratch, w->columns);
        }
        return GANDER_OK;
    }
    if (!b->weight.is_vector)
        return fill_matrix(model, b, n_drawn, scratch, err);
    if (b->computed)
        binding_read(b, 0, 0, w->rows, w->data);
    else
        draw_values(b, n_drawn, b->weight.data, b->weight.rows * b->weight.columns);
    return GANDER_OK;
}
