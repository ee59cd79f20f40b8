#include "models/place.h"

#include <stdio.h>
#include <string.h>

static Naming naming_of(const Layout *layout, const char *const names[NAMING_COUNT])
{
    return layout->naming == NAMING_BLINKDL && !names[NAMING_BLINKDL] ? NAMING_HF : layout->naming;
}

static const char *const *names_of(const Form *form)
{
    return form->fusion ? form->fusion->names : form->spec->names;
}

static bool holds(const Fusion *fusion, const WeightSpec *spec)
{
    for (size_t i = 0; i < fusion->n_parts; i++)
        if (fusion->fields[i] == spec->field)
            return true;
    return false;
}

bool next_form(const Layout *layout, Form *form, size_t *cursor)
{
    while (*cursor <= form->block->n_fusions) {
        form->fusion = *cursor ? &form->block->fusions[*cursor - 1] : NULL;
        ++*cursor;
        if (names_of(form)[naming_of(layout, names_of(form))] &&
            (!form->fusion || holds(form->fusion, form->spec)))
            return true;
    }
    return false;
}

bool choose_form_to_write(const Network *network, const Layout *layout, Form *form)
{
    Form other = *form;
    bool found = false;
    for (size_t cursor = 0; next_form(layout, &other, &cursor); found = true)
        if (!found || other.fusion->preferred || other.fusion->preferred_for & network->features)
            *form = other;
    return found;
}

static void replace_first(char name[NAME_SIZE], const char *from, const char *to)
{
    char original[NAME_SIZE];
    memcpy(original, name, NAME_SIZE);
    const char *at = strstr(original, from);
    if (at)
        snprintf(name + (at - original), NAME_SIZE - (size_t)(at - original), "%s%s", to,
                 at + strlen(from));
}

static void replace_with_number(char name[NAME_SIZE], const char *mark, size_t number)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%zu", number);
    replace_first(name, mark, digits);
}

void spell_name(const Layout *layout, const char *const names[NAMING_COUNT], size_t layer,
                size_t entry, char out[NAME_SIZE])
{
    static const char *const prefixes[NAMING_COUNT] = {"model.layers.#.", "blk.#.", "blocks.#."};
    Naming naming = naming_of(layout, names);
    snprintf(out, NAME_SIZE, "%s%s", layer == NO_LAYER ? "" : prefixes[naming], names[naming]);
    for (size_t i = 0; i < MAX_RENAMES && layout->renames[i][0]; i++)
        replace_first(out, layout->renames[i][0], layout->renames[i][1]);
    replace_with_number(out, "#", layer);
    replace_with_number(out, "@", entry);
}

void form_name(const Layout *layout, const Form *form, size_t entry, char out[NAME_SIZE])
{
    spell_name(layout, names_of(form), form->layer, entry, out);
}

bool spec_exists(const Network *network, const WeightSpec *spec)
{
    return !(spec->features & ~(network->features | network->allowed));
}

/* The rows that a fusion's part takes in each entry. */
static size_t part_rows(const Network *network, const Form *form, size_t part)
{
    const WeightSpec *spec = form->block->weights;
    while (spec->field != form->fusion->fields[part])
        spec++;
    if (!spec_exists(network, spec))
        return 0;
    return network->dims[part == 0 && form->fusion->turns_first ? spec->columns : spec->rows];
}

static void place_among_parts(const Network *network, const Form *form, Place *place)
{
    const Fusion *fusion = form->fusion;
    size_t groups = network->dims[fusion->groups], grouped_rows = 0;
    place->entry_rows = 0;
    for (size_t part = 0; part < fusion->n_parts; part++) {
        bool grouped = part < fusion->n_grouped;
        if (fusion->fields[part] == form->spec->field) {
            place->first = grouped ? place->entry_rows / groups : place->entry_rows;
            place->run = grouped ? place->rows / groups : place->rows;
        }
        place->entry_rows += part_rows(network, form, part);
        grouped_rows = grouped ? place->entry_rows : grouped_rows;
    }
    place->run_stride = grouped_rows / groups;
}

static void add_axis(Place *place, size_t size)
{
    place->shape[place->rank++] = size;
}

static void shape_vector(const Network *network, const WeightSpec *spec, bool gguf, size_t length,
                         Place *place)
{
    if (gguf ? place->rank > 0 : spec->flags & WEIGHT_BROADCAST && place->rank == 0) {
        add_axis(place, 1);
        add_axis(place, 1);
    }
    size_t head_size = network->dims[DIM_HEAD_SIZE];
    bool by_head = spec->flags & WEIGHT_BY_HEAD && !(gguf && spec->flags & WEIGHT_FLAT_IN_GGUF);
    if (by_head && length % head_size == 0) {
        add_axis(place, length / head_size);
        length = head_size;
    }
    add_axis(place, length);
    if (spec->columns != DIM_ONE && !gguf) /* PyTorch's convolutions have an axis for inputs. */
        add_axis(place, 1);
    if (spec->columns != DIM_ONE)
        add_axis(place, place->columns);
}

static void shape_tensor(const Network *network, const Layout *layout, const Form *form,
                         Place *place)
{
    const WeightSpec *spec = form->spec;
    size_t rows = place->entry_rows;
    if (form->fusion && form->fusion->flat)
        rows *= network->dims[spec->count];
    else if (spec->count != DIM_ONE && !place->tensor_per_entry)
        add_axis(place, network->dims[spec->count]);
    if (form->fusion && form->fusion->stacked && place->rows) {
        add_axis(place, rows / place->rows);
        rows = place->rows;
    }
    if (spec->role == ROLE_VECTOR) {
        shape_vector(network, spec, layout->naming == NAMING_GGUF, rows, place);
        return;
    }
    bool transposed = spec->role == ROLE_LOW_RANK && layout->transposes_low_rank;
    place->transposed_rows = transposed ? rows : 0;
    add_axis(place, transposed ? place->columns : rows);
    add_axis(place, transposed ? rows : place->columns);
}

static void place_heads(const Network *network, const WeightSpec *spec, bool gguf, Place *place)
{
    if (!has_tiled_columns(network))
        return;
    bool tiled_in_file = gguf && !(network->features & HAS_UNTILED_GGUF);
    place->heads = network->dims[DIM_STATE_HEADS];
    place->key_heads = network->dims[DIM_STATE_KEY_HEADS];
    if (tiled_in_file && spec->flags & WEIGHT_TILED)
        place->tile_rows = place->rows / place->heads;
    if (!tiled_in_file && spec->flags & WEIGHT_TILED_COLUMNS)
        place->tile_columns = place->columns / place->heads;
}

Place place_of(const Network *network, const Layout *layout, const Form *form)
{
    const WeightSpec *spec = form->spec;
    const size_t *dims = network->dims;
    bool gguf = layout->naming == NAMING_GGUF;
    Place place = {dims[spec->rows], dims[spec->columns], .turned = spec->role == ROLE_VECTOR};
    if (form->fusion && form->fusion->turns_first && form->fusion->fields[0] == spec->field)
        place = (Place){place.columns, place.rows, .turned = true};
    if (!gguf && spec->flags & WEIGHT_LOGARITHM)
        place.coding = CODING_LOGARITHM;
    if (!gguf && spec->flags & WEIGHT_CENTERED && network->features & HAS_CENTERED_GAINS)
        place.coding = CODING_LESS_ONE;
    if (spec->flags & WEIGHT_ROTATED && layout->interleaves_rotation &&
        (gguf || !(network->features & HAS_ROPE_IN_HALVES))) {
        place.head_size = dims[DIM_HEAD_SIZE];
        place.paired = 2 * dims[DIM_PAIRS];
    }
    place_heads(network, spec, gguf, &place);
    place.run = place.entry_rows = place.rows;
    if (form->fusion)
        place_among_parts(network, form, &place);
    place.tensor_per_entry = strchr(names_of(form)[naming_of(layout, names_of(form))], '@');
    shape_tensor(network, layout, form, &place);
    return place;
}

size_t place_index(const Place *p, size_t entry, size_t row, size_t column)
{
    if (p->paired && row % p->head_size < p->paired) {
        size_t in_head = row % p->head_size, pairs = p->paired / 2;
        row += 2 * (in_head % pairs) + in_head / pairs - in_head;
    }
    if (p->tile_rows)
        row = tiled_head(row / p->tile_rows, p->heads, p->key_heads) * p->tile_rows +
              row % p->tile_rows;
    if (p->tile_columns) /* Tiling by the heads of a group undoes tiling by the groups. */
        column = tiled_head(column / p->tile_columns, p->heads, p->heads / p->key_heads) *
                     p->tile_columns +
                 column % p->tile_columns;
    row = p->first + row / p->run * p->run_stride + row % p->run;
    row += p->tensor_per_entry ? 0 : entry * p->entry_rows;
    size_t in_matrix = p->transposed_rows ? row % p->transposed_rows : 0;
    return (row - in_matrix) * p->columns + column * max_size(p->transposed_rows, 1) + in_matrix;
}
