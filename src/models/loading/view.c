/* Finding the tensor in which a layout keeps a weight, and the weight's place within it. */
#include "models/loading/binding.h"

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
    while (*cursor <= form->table->n_fusions) {
        form->fusion = *cursor ? &form->table->fusions[*cursor - 1] : NULL;
        ++*cursor;
        if (names_of(form)[naming_of(layout, names_of(form))] &&
            (!form->fusion || holds(form->fusion, form->spec)))
            return true;
    }
    return false;
}

bool choose_form_to_write(const Layout *layout, Form *form)
{
    Form other = *form;
    bool found = false;
    for (size_t cursor = 0; next_form(layout, &other, &cursor); found = true)
        if (!found || (other.fusion->preferred && member_presence(form->self, other.fusion->when)))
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

/* The rows that a fusion's part takes in each entry. */
static size_t part_rows(const Form *form, size_t part)
{
    const WeightSpec *spec = form->table->weights;
    while (spec->field != form->fusion->fields[part])
        spec++;
    if (member_presence(form->self, spec->when) == ABSENT)
        return 0;
    return member_size(form->self,
                       part == 0 && form->fusion->turns_first ? spec->columns : spec->rows);
}

static void view_among_parts(const Form *form, View *view)
{
    const Fusion *fusion = form->fusion;
    size_t groups = member_size(form->self, fusion->groups), grouped_rows = 0;
    view->entry_rows = 0;
    for (size_t part = 0; part < fusion->n_parts; part++) {
        bool grouped = part < fusion->n_grouped;
        if (fusion->fields[part] == form->spec->field) {
            view->first = grouped ? view->entry_rows / groups : view->entry_rows;
            view->run = grouped ? view->rows / groups : view->rows;
        }
        view->entry_rows += part_rows(form, part);
        grouped_rows = grouped ? view->entry_rows : grouped_rows;
    }
    view->run_stride = grouped_rows / groups;
}

static void view_beside_parts(const Form *form, View *view)
{
    view->row_length = form->fusion->n_parts * view->columns;
    size_t run = view->columns / member_size(form->self, form->fusion->groups);
    view->column_run = run < view->columns ? run : 0;
    for (size_t part = 0; form->fusion->fields[part] != form->spec->field; part++)
        view->first_column += run;
}

static void add_axis(View *view, size_t size)
{
    view->shape[view->rank++] = size;
}

static void shape_vector(const Form *form, bool gguf, size_t length, View *view)
{
    const WeightSpec *spec = form->spec;
    if (gguf ? view->rank > 0 : spec->flags & WEIGHT_BROADCAST && view->rank == 0) {
        add_axis(view, 1);
        add_axis(view, 1);
    }
    size_t head_size = member_size(form->self, form->table->head_size);
    bool by_head = spec->flags & WEIGHT_BY_HEAD &&
                   !(spec->flags & (gguf ? WEIGHT_FLAT_IN_GGUF : WEIGHT_FLAT_OUTSIDE_GGUF));
    if (by_head && length % head_size == 0) {
        add_axis(view, length / head_size);
        length = head_size;
    }
    add_axis(view, length);
    /* PyTorch's convolutions have an axis for inputs. */
    if (gguf ? spec->flags & (WEIGHT_COLUMN_IN_GGUF | WEIGHT_INPUT_AXIS_IN_GGUF)
             : spec->columns != ONE)
        add_axis(view, 1);
    if (spec->columns != ONE)
        add_axis(view, view->columns);
}

static void shape_filters(const Form *form, View *view)
{
    size_t side = member_size(form->self, form->table->head_size);
    add_axis(view, view->rows);
    add_axis(view, view->columns / (side * side));
    if (form->fusion)
        add_axis(view, form->fusion->n_parts);
    add_axis(view, side);
    add_axis(view, side);
}

static void shape_tensor(const Layout *layout, const Form *form, View *view)
{
    const WeightSpec *spec = form->spec;
    size_t rows = view->entry_rows;
    if (form->fusion && form->fusion->flat)
        rows *= member_size(form->self, spec->count);
    else if (spec->count != ONE && !view->tensor_per_entry)
        add_axis(view, member_size(form->self, spec->count));
    if (form->fusion && form->fusion->stacked && view->rows) {
        add_axis(view, rows / view->rows);
        rows = view->rows;
    }
    if (spec->role == ROLE_VECTOR) {
        shape_vector(form, layout->naming == NAMING_GGUF, rows, view);
        return;
    }
    if (spec->flags & WEIGHT_FILTERS) {
        shape_filters(form, view);
        return;
    }
    bool transposed = spec->role == ROLE_LOW_RANK && layout->transposes_low_rank;
    view->transposed_rows = transposed ? rows : 0;
    add_axis(view, transposed ? view->columns : rows);
    add_axis(view, transposed ? rows : view->row_length);
}

static void view_tiles(const Layout *layout, const Form *form, View *view)
{
    view->heads = member_size(form->self, form->table->heads);
    view->key_heads = member_size(form->self, form->table->tile_groups);
    if (view->key_heads == 1)
        return;
    if (layout->tiles_heads && form->spec->flags & WEIGHT_TILED)
        view->tile_rows = view->rows / view->heads;
    if (!layout->tiles_heads && form->spec->flags & WEIGHT_TILED_COLUMNS)
        view->tile_columns = view->columns / view->heads;
}

View view_of(const Layout *layout, const Form *form)
{
    const WeightSpec *spec = form->spec;
    View view = {member_size(form->self, spec->rows), member_size(form->self, spec->columns),
                 .turned = spec->role == ROLE_VECTOR};
    if (form->fusion && form->fusion->turns_first && form->fusion->fields[0] == spec->field)
        view = (View){view.columns, view.rows, .turned = true};
    if (layout->naming != NAMING_GGUF && spec->flags & WEIGHT_LOGARITHM)
        view.coding = CODING_LOGARITHM;
    if (layout->centers_gains && spec->flags & WEIGHT_CENTERED)
        view.coding = CODING_LESS_ONE;
    if (layout->interleaves_rotation && spec->flags & WEIGHT_ROTATED) {
        view.head_size = member_size(form->self, form->table->head_size);
        view.paired = 2 * member_size(form->self, form->table->pairs);
    }
    view_tiles(layout, form, &view);
    view.run = view.entry_rows = view.rows;
    view.row_length = view.columns;
    if (form->fusion && form->fusion->side_by_side)
        view_beside_parts(form, &view);
    else if (form->fusion)
        view_among_parts(form, &view);
    view.tensor_per_entry = strchr(names_of(form)[naming_of(layout, names_of(form))], '@');
    shape_tensor(layout, form, &view);
    return view;
}

size_t view_index(const View *v, size_t entry, size_t row, size_t column)
{
    if (v->paired && row % v->head_size < v->paired) {
        size_t in_head = row % v->head_size, pairs = v->paired / 2;
        row += 2 * (in_head % pairs) + in_head / pairs - in_head;
    }
    if (v->tile_rows)
        row = tiled_head(row / v->tile_rows, v->heads, v->key_heads) * v->tile_rows +
              row % v->tile_rows;
    if (v->tile_columns) /* Tiling by the heads of a group undoes tiling by the groups. */
        column = tiled_head(column / v->tile_columns, v->heads, v->heads / v->key_heads) *
                     v->tile_columns +
                 column % v->tile_columns;
    row = v->first + row / v->run * v->run_stride + row % v->run;
    row += v->tensor_per_entry ? 0 : entry * v->entry_rows;
    size_t in_matrix = v->transposed_rows ? row % v->transposed_rows : 0;
    if (v->column_run)
        column += column / v->column_run * v->column_run * (v->row_length / v->columns - 1);
    column += v->first_column;
    return (row - in_matrix) * v->row_length + column * max_size(v->transposed_rows, 1) + in_matrix;
}
