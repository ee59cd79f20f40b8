#include "export/writer.h"

#include <string.h>

typedef struct Lister {
    Manifest *manifest;
    const Layout *layout; /* The new file's. */
    const Mix *mix;
    size_t block_start; /* The first tensor of the block in hand. */
    gander_error *err;
} Lister;

static gander_status add_tensor(Lister *l, const char *name, const View *view, DataType type)
{
    Manifest *m = l->manifest;
    Tensor tensor = {arena_string(&m->arena, name, strlen(name)), type, view->rank};
    if (!tensor.name || !RESERVE(m->tensors, m->tensors_capacity, m->count + 1) ||
        !RESERVE(m->contents, m->contents_capacity, m->count + 1))
        return FAIL_MEMORY(l->err);
    memcpy(tensor.shape, view->shape, sizeof tensor.shape);
    tensor.n_values = 1;
    for (size_t i = 0; i < tensor.rank; i++)
        if (__builtin_mul_overflow(tensor.n_values, tensor.shape[i], &tensor.n_values) ||
            tensor.n_values > SIZE_MAX / sizeof(double))
            return FAIL(l->err, GANDER_ERROR_FORMAT,
                        "tensor %s would be larger than any file; give smaller sizes", name);
    tensor.size = type_bytes(type, tensor.n_values);
    m->tensors[m->count] = tensor;
    m->contents[m->count++] = (Contents){0};
    return GANDER_OK;
}

/* The tensor that an earlier part of the same fusion began, or else the next one. */
static size_t tensor_for(const Lister *l, const Form *form, const char *name)
{
    const Manifest *m = l->manifest;
    size_t at = form->fusion ? l->block_start : m->count;
    while (at < m->count && strcmp(m->tensors[at].name, name) != 0)
        at++;
    return at;
}

static gander_status add_weight(Lister *l, const Form *form, const Binding *binding)
{
    Manifest *m = l->manifest;
    Slice *slice = arena_alloc(&m->arena, 1, sizeof *slice);
    if (!slice)
        return FAIL_MEMORY(l->err);
    *slice = (Slice){binding, view_of(l->layout, form)};
    DataType type = mix_type(l->mix, m->network, binding);
    size_t n_tensors = slice->view.tensor_per_entry ? binding->weight.count : 1;
    for (size_t entry = 0; entry < n_tensors; entry++) {
        char name[NAME_SIZE];
        form_name(l->layout, form, entry, name);
        size_t at = tensor_for(l, form, name);
        if (at == m->count)
            TRY(add_tensor(l, name, &slice->view, type));
        Tensor *tensor = &m->tensors[at];
        if (type_is_narrower(tensor->type, type)) { /* Slices may come from tensors that differ. */
            tensor->type = type;
            tensor->size = type_bytes(type, tensor->n_values);
        }
        Contents *contents = &m->contents[at];
        contents->slices[contents->n_slices++] = slice;
        contents->entry = entry;
    }
    return GANDER_OK;
}

/* Other programs want RWKV-7's value mix in the first layer too, though none reads it. */
static gander_status add_dead_weight(Lister *l, Form form)
{
    WeightSpec spec = *form.spec;
    const Member *swap = form.table->dead_size;
    if (l->layout->naming == NAMING_GGUF) {
        spec.rows = spec.rows == swap[0] ? swap[1] : spec.rows;
        spec.columns = spec.columns == swap[0] ? swap[1] : spec.columns;
    }
    form.spec = &spec;
    View view = view_of(l->layout, &form);
    char name[NAME_SIZE];
    form_name(l->layout, &form, 0, name);
    bool wide = spec.role == ROLE_VECTOR || l->mix->base == TYPE_F32;
    return add_tensor(l, name, &view, wide ? TYPE_F32 : TYPE_F16);
}

static gander_status add_block(Lister *l, const BoundBlock *block)
{
    const WeightTable *table = block->table;
    l->block_start = l->manifest->count;
    for (const WeightSpec *spec = table->weights; spec < table->weights + table->n_weights;
         spec++) {
        const Weight *weight = *(const Weight *const *)((const char *)block->self + spec->field);
        Form form = {table, block->self, spec, NULL, block->layer};
        if (!choose_form_to_write(l->layout, &form))
            continue;
        bool is_tied = spec->role == ROLE_HEAD && weight == l->manifest->network->embedding;
        if (is_dead(&form))
            TRY(add_dead_weight(l, form));
        else if (weight && (!is_tied || l->layout->repeats_tied_head))
            TRY(add_weight(l, &form, binding_of(weight)));
    }
    return GANDER_OK;
}

static const Layout *gguf_layout(const Architecture *architecture)
{
    const Layout *layout = architecture->layouts;
    while (layout->naming != NAMING_GGUF)
        layout++;
    return layout;
}

gander_status manifest_make(Manifest *manifest, const Network *network, bool gguf, const Mix *mix,
                            gander_error *err)
{
    *manifest = (Manifest){network};
    Lister l = {manifest, gguf ? gguf_layout(network->architecture) : &network->layout, mix,
                .err = err};
    for (const BoundBlock *block = network->blocks; block; block = block->next)
        TRY(add_block(&l, block));
    return GANDER_OK;
}

void manifest_free(Manifest *manifest)
{
    free(manifest->tensors);
    free(manifest->contents);
    arena_free(&manifest->arena);
}
