#include "models/shapes.h"

#include "models/settings.h"

#include <stdio.h>

gander_status check_dims(const Network *network, gander_error *err)
{
    for (size_t i = 0; i < DIM_COUNT; i++)
        if (network->dims[i] > INT32_MAX)
            return FAIL(err, GANDER_ERROR_FORMAT,
                        "the settings give a size of %zu, which no model has; " CORRECT_SETTINGS,
                        network->dims[i]);
    return GANDER_OK;
}

void learn_dims(Network *network, const Form *form, const Tensor *tensor)
{
    const WeightSpec *spec = form->spec;
    if (spec->role == ROLE_VECTOR || tensor->rank < 2)
        return;
    bool transposed = spec->role == ROLE_LOW_RANK && network->layout->transposes_low_rank;
    size_t rows = tensor->shape[tensor->rank - (transposed ? 1 : 2)];
    size_t columns = tensor->shape[tensor->rank - (transposed ? 2 : 1)];
    if (form->fusion && !form->fusion->stacked)
        rows /= form->fusion->n_parts;
    size_t *dims = network->dims;
    dims[spec->rows] = dims[spec->rows] ? dims[spec->rows] : rows;
    dims[spec->columns] = dims[spec->columns] ? dims[spec->columns] : columns;
}

static void spell_shape(const size_t *shape, size_t rank, char out[SHAPE_SIZE])
{
    size_t at = (size_t)snprintf(out, SHAPE_SIZE, "[");
    for (size_t i = 0; i < rank; i++)
        at += (size_t)snprintf(out + at, SHAPE_SIZE - at, i ? ", %zu" : "%zu", shape[i]);
    snprintf(out + at, SHAPE_SIZE - at, "]");
}

void spell_expected_shape(const Place *place, char out[SHAPE_SIZE])
{
    if (place->rows && place->columns)
        spell_shape(place->shape, place->rank, out);
    else
        snprintf(out, SHAPE_SIZE, "a matrix");
}

static gander_status misshapen(const Tensor *tensor, const Place *place, gander_error *err)
{
    char found[SHAPE_SIZE], expected[SHAPE_SIZE];
    spell_shape(tensor->shape, tensor->rank, found);
    spell_expected_shape(place, expected);
    return FAIL(err, GANDER_ERROR_FORMAT,
                "tensor %s has shape %s, but the model needs %s; check that the settings belong to "
                "these weights",
                tensor->name, found, expected);
}

/* Leaves out axes of size 1, and returns how many remain. */
static size_t squeeze(const size_t *shape, size_t rank, size_t out[GANDER_MAX_RANK])
{
    size_t kept = 0;
    for (size_t i = 0; i < rank; i++)
        if (shape[i] != 1)
            out[kept++] = shape[i];
    return kept;
}

/* Files differ in how they divide a vector, or the axes before a matrix's last. */
static bool fits(const Tensor *tensor, const Place *place)
{
    size_t found[GANDER_MAX_RANK], wanted[GANDER_MAX_RANK], left = tensor->n_values;
    size_t rank = squeeze(tensor->shape, tensor->rank, found);
    size_t wanted_rank = squeeze(place->shape, place->rank, wanted);
    for (size_t i = 0; i < wanted_rank; i++)
        left = wanted[i] && left % wanted[i] == 0 ? left / wanted[i] : 0;
    if (left != 1 || tensor->rank == 0)
        return false;
    if (place->columns == 1 || rank == 0 || wanted_rank == 0)
        return true;
    return found[rank - 1] == wanted[wanted_rank - 1] &&
           (rank != wanted_rank || found[0] == wanted[0]);
}

static gander_status unsupported_type(const Tensor *tensor, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "tensor %s has type %s, which gander cannot run; use a file in " SUPPORTED_TYPES,
                tensor->name, type_info(tensor->type)->name);
}

gander_status check_tensor(const Tensor *tensor, const Place *place, gander_error *err)
{
    if (!type_info(tensor->type)->decode)
        return unsupported_type(tensor, err);
    return fits(tensor, place) ? GANDER_OK : misshapen(tensor, place, err);
}

static const Setting *find_block_size(const Network *network)
{
    const Setting *size = find_setting(network, NULL, "quantization_config.weight_block_size");
    return size ? size
                : find_setting(network, NULL,
                               "quantization_config.config_groups.group_0.weights.block_structure");
}

static gander_status read_block_size(const Network *network, Source *source, gander_error *err)
{
    const Setting *size = find_block_size(network);
    source->block_rows = source->block_columns = is_gguf(network) ? INT32_MAX : 128;
    if (!size)
        return GANDER_OK;
    bool valid = size->kind == SETTING_LIST && size->length == 2;
    for (size_t i = 0; valid && i < 2; i++)
        valid = size->items[i].kind == SETTING_INTEGER && size->items[i].integer > 0 &&
                size->items[i].integer <= INT32_MAX;
    if (!valid)
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "setting quantization_config.weight_block_size is not two sizes; " CORRECT_SETTINGS);
    source->block_rows = (size_t)size->items[0].integer;
    source->block_columns = (size_t)size->items[1].integer;
    return GANDER_OK;
}

gander_status check_scales(const Network *network, Source *source, gander_error *err)
{
    const Tensor *tensor = source->tensor, *scales = source->scales;
    const TypeInfo *type = type_info(scales->type);
    if (!type->decode || type->block_values > 1)
        return unsupported_type(scales, err);
    TRY(read_block_size(network, source, err));
    /* Where no setting gives the blocks' size, a scale may be for the whole tensor, or for a row.
     */
    if (!find_block_size(network)) {
        if (scales->n_values == 1) {
            source->block_rows = source->block_columns = INT32_MAX;
            return GANDER_OK;
        }
        if (!is_gguf(network) &&
            scales->n_values * tensor->shape[tensor->rank - 1] == tensor->n_values &&
            (scales->rank < tensor->rank || scales->shape[scales->rank - 1] == 1)) {
            source->block_rows = 1;
            source->block_columns = INT32_MAX;
        }
    }
    Place blocks = {.rank = tensor->rank, .rows = 1};
    for (size_t i = 0; i < tensor->rank; i++) {
        size_t block = i + 1 == tensor->rank   ? source->block_columns
                       : i + 2 == tensor->rank ? source->block_rows
                                               : 1;
        blocks.columns = blocks.shape[i] = divide_up(tensor->shape[i], block);
    }
    return fits(scales, &blocks) ? GANDER_OK : misshapen(scales, &blocks, err);
}
