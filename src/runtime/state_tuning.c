/* RWKV state tuning trains only the matrix that each layer starts from. Its files name no model, so
 * only their shapes can be checked. */
#include "runtime/state_format.h"

#include "base/pattern.h"

#include <string.h>

static size_t count_layers(const Checkpoint *file)
{
    size_t n_tensors, count = 0;
    const Tensor *tensors = checkpoint_tensors(file, &n_tensors);
    for (size_t i = 0; i < n_tensors; i++)
        count += pattern_matches("blocks.*.att.time_state", tensors[i].name);
    return count;
}

bool is_tuning_file(const Checkpoint *file)
{
    return count_layers(file) > 0;
}

/* Trainers write [heads, value, key]. web-rwkv's converter transposes that, and leaves no mark but
 * its habits: safetensors, always in F16, named .st or .state. So bytes alone tell of all but F16
 * safetensors, and a name never makes them mean something else. */
static gander_status find_orientation(const Checkpoint *file, const Tensor *tensor,
                                      const char *path, gander_orientation *out, gander_error *err)
{
    bool is_safetensors = checkpoint_container(file) == CONTAINER_SAFETENSORS;
    bool is_named_st = path && path_has_suffix(path, ".st");
    *out = GANDER_ORIENTATION_VALUE_KEY;
    if (is_safetensors && is_named_st && tensor->type != TYPE_F16)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this tuned state is named as web-rwkv's are, but those are F16, so its "
                    "orientation is unknown; if a trainer wrote it, rename it to .safetensors, or "
                    "else convert it again");
    if (!is_safetensors || tensor->type != TYPE_F16 ||
        (path && path_has_suffix(path, ".safetensors")))
        return GANDER_OK;
    *out = GANDER_ORIENTATION_KEY_VALUE;
    if (is_named_st || (path && path_has_suffix(path, ".state")))
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_ARGUMENT,
                "an F16 tuned state does not say which way round its matrices are; %s",
                path ? "rename it to .safetensors if a trainer wrote it, or to .st if web-rwkv's "
                       "converter did"
                     : "give the orientation value_key if a trainer wrote it, or key_value if "
                       "web-rwkv's converter did");
}

static void transpose(float *matrix, size_t size)
{
    for (size_t row = 1; row < size; row++) {
        for (size_t column = 0; column < row; column++) {
            float below = matrix[row * size + column];
            matrix[row * size + column] = matrix[column * size + row];
            matrix[column * size + row] = below;
        }
    }
}

static gander_status read_layer(gander_state *state, const Checkpoint *file, size_t layer,
                                const char *path, gander_orientation orientation, gander_error *err)
{
    TensorName name;
    gander_tensor own;
    snprintf(name.text, sizeof name.text, "state.%zu", layer);
    TRY(gander_state_find(state, name.text, &own, err));
    snprintf(name.text, sizeof name.text, "blocks.%zu.att.time_state", layer);
    const Tensor *tuned = checkpoint_tensor(file, name.text);
    size_t heads = own.shape[0], size = own.shape[1];
    if (!tuned || tuned->rank != own.rank ||
        memcmp(tuned->shape, own.shape, own.rank * sizeof *own.shape) != 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this state was tuned for another model: it has no %s of shape [%zu, %zu, %zu]",
                    name.text, heads, size, size);
    if (tuned->type != TYPE_F32 && tuned->type != TYPE_F16 && tuned->type != TYPE_BF16)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "tensor %s is %s; save it in F32, F16 or BF16",
                    name.text, type_info(tuned->type)->name);
    if (orientation == GANDER_ORIENTATION_UNKNOWN)
        TRY(find_orientation(file, tuned, path, &orientation, err));
    float *values = own.data;
    type_info(tuned->type)->decode(values, tuned->data, tuned->n_values);
    for (size_t head = 0; head < heads && orientation == GANDER_ORIENTATION_VALUE_KEY; head++)
        transpose(values + head * size * size, size);
    return check_finite(values, tuned->n_values, name.text, err);
}

gander_status read_tuning_file(gander_state *state, const Checkpoint *file, const char *path,
                               gander_orientation orientation, gander_error *err)
{
    const gander_model *model = state->model;
    const char *architecture = model->info.architecture;
    if (strcmp(architecture, "rwkv6") != 0 && strcmp(architecture, "rwkv7") != 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this is a tuned state for RWKV-6 or RWKV-7, but the model is %s",
                    architecture);
    if (count_layers(file) != model->info.layers)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this state was tuned for another model: it has %zu layers, and this one %zu",
                    count_layers(file), model->info.layers);
    for (size_t layer = 0; layer < model->info.layers; layer++)
        TRY(read_layer(state, file, layer, path, orientation, err));
    return GANDER_OK;
}
