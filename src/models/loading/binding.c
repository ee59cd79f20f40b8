#include "models/loading/binding.h"

#include "base/text.h"
#include "models/loading/settings.h"

#include <stdio.h>
#include <string.h>

enum { SHAPE_SIZE = 24 * GANDER_MAX_RANK };

static const char *const ignored[] = {
    /* Tables and masks that older code saved, and that are computed here. */
    "*rotary_emb.*",
    "*position_ids",
    "*causal_mask",
    "*.masked_bias",
    "*attn.bias",
    "*._extra_state",
    /* Older T5 checkpoints have a bias for cross attention, which nothing uses. */
    "*.EncDecAttention.relative_attention_bias.weight",
    "*.cross_attn_rel_b.weight",
    /* Scales for activations and caches narrower than gander's. */
    "*.input_scale",
    "*.k_scale",
    "*.v_scale",
    "*.kv_scale",
    /* The parts of a checkpoint that see, hear, draft tokens or score texts in training. */
    "model.visual.*",
    "visual.*",
    "vision_tower.*",
    "model.vision_tower.*",
    "model.mm_projector.*",
    "model.vision_embedder.*",
    "model.embed_vision.*",
    "model.audio_tower.*",
    "model.embed_audio.*",
    "v.*",
    "a.*",
    "mm.*",
    "mtp.*",
    "*.mtp.*",
    "medusa_head.*",
    "v_head.*",
    "value_head.*",
    "score.*",
};

static void spell_shape(const size_t *shape, size_t rank, char out[SHAPE_SIZE])
{
    size_t at = (size_t)snprintf(out, SHAPE_SIZE, "[");
    for (size_t i = 0; i < rank; i++)
        at += (size_t)snprintf(out + at, SHAPE_SIZE - at, i ? ", %zu" : "%zu", shape[i]);
    snprintf(out + at, SHAPE_SIZE - at, "]");
}

static void spell_expected_shape(const View *view, char out[SHAPE_SIZE])
{
    if (view->rows && view->columns)
        spell_shape(view->shape, view->rank, out);
    else
        snprintf(out, SHAPE_SIZE, "a matrix");
}

static gander_status misshapen(const Tensor *tensor, const View *view, gander_error *err)
{
    char found[SHAPE_SIZE], expected[SHAPE_SIZE];
    spell_shape(tensor->shape, tensor->rank, found);
    spell_expected_shape(view, expected);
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
static bool fits(const Tensor *tensor, const View *view)
{
    size_t found[GANDER_MAX_RANK], wanted[GANDER_MAX_RANK], left = tensor->n_values;
    size_t rank = squeeze(tensor->shape, tensor->rank, found);
    size_t wanted_rank = squeeze(view->shape, view->rank, wanted);
    for (size_t i = 0; i < wanted_rank; i++)
        left = wanted[i] && left % wanted[i] == 0 ? left / wanted[i] : 0;
    if (left != 1 || tensor->rank == 0)
        return false;
    if (view->columns == 1 || rank == 0 || wanted_rank == 0)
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

static gander_status check_tensor(const Tensor *tensor, const View *view, gander_error *err)
{
    if (!type_info(tensor->type)->decode)
        return unsupported_type(tensor, err);
    return fits(tensor, view) ? GANDER_OK : misshapen(tensor, view, err);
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

static gander_status check_scales(const Network *network, Source *source, gander_error *err)
{
    const Tensor *tensor = source->tensor, *scales = source->scales;
    const TypeInfo *type = type_info(scales->type);
    if (!type->decode || type->block_values > 1)
        return unsupported_type(scales, err);
    TRY(read_block_size(network, source, err));
    /* If no setting gives the blocks' size, a scale may be for the whole tensor, or for a row. */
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
    View blocks = {.rank = tensor->rank, .rows = 1};
    for (size_t i = 0; i < tensor->rank; i++) {
        size_t block = i + 1 == tensor->rank   ? source->block_columns
                       : i + 2 == tensor->rank ? source->block_rows
                                               : 1;
        blocks.columns = blocks.shape[i] = divide_up(tensor->shape[i], block);
    }
    return fits(scales, &blocks) ? GANDER_OK : misshapen(scales, &blocks, err);
}

const Tensor *layer_tensor(const Network *network, size_t layer,
                           const char *const names[NAMING_COUNT])
{
    char name[NAME_SIZE];
    if (network->layout.naming == NAMING_GGUF && !names[NAMING_GGUF])
        return NULL;
    spell_name(&network->layout, names, layer, 0, name);
    return checkpoint_tensor(network->checkpoint, name);
}

static const Tensor *take(Network *network, const char *name)
{
    size_t n_tensors;
    const Tensor *tensor = checkpoint_tensor(network->checkpoint, name);
    if (tensor)
        network->tensor_is_used[tensor - checkpoint_tensors(network->checkpoint, &n_tensors)] =
            true;
    return tensor;
}

void skip_tensors(Network *network, size_t layer, const char *const patterns[NAMING_COUNT])
{
    char pattern[NAME_SIZE];
    spell_name(&network->layout, patterns, layer, 0, pattern);
    size_t n_tensors;
    const Tensor *tensors = checkpoint_tensors(network->checkpoint, &n_tensors);
    for (size_t i = 0; i < n_tensors; i++)
        network->tensor_is_used[i] |= pattern_matches(pattern, tensors[i].name);
}

static Binding *add_binding(Network *network, Binding binding)
{
    Binding *added = arena_alloc(&network->arena, 1, sizeof *added);
    if (!added)
        return NULL;
    *added = binding;
    *(network->last_binding ? &network->last_binding->next : &network->bindings) = added;
    return network->last_binding = added;
}

float *bind_computed(Network *network, size_t size, float fill, const Weight **out)
{
    float *values = arena_alloc(&network->arena, size, sizeof *values);
    Binding vector = {{1, size, TYPE_F32, true, .count = 1}, ROLE_VECTOR, .computed = values};
    Binding *binding = values ? add_binding(network, vector) : NULL;
    if (!binding)
        return NULL;
    for (size_t i = 0; i < size; i++)
        values[i] = fill;
    *out = &binding->weight;
    return values;
}

float *bind_picked(Network *network, size_t size, const Weight *from, const Weight **out)
{
    float *indices = bind_computed(network, size, 0, out);
    if (indices)
        binding_of(*out)->picked_from = from;
    return indices;
}

gander_status bind_repeated(Network *network, const Weight *vector, size_t times,
                            const Weight **out, gander_error *err)
{
    enum { MOST_PICKED = 1 << 24 }; /* The indices are held in floats. */
    if (vector->columns > MOST_PICKED)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "the settings give %zu heads, which no model has; " CORRECT_SETTINGS,
                    vector->columns);
    float *indices = bind_picked(network, vector->columns * times, vector, out);
    if (!indices)
        return FAIL_MEMORY(err);
    for (size_t index = 0; index < vector->columns; index++)
        for (size_t i = 0; i < times; i++)
            *indices++ = (float)index;
    return GANDER_OK;
}

gander_status bind_integers(Network *network, size_t layer, const char *name, uint64_t *values,
                            size_t count, gander_error *err)
{
    char full[NAME_SIZE];
    spell_name(&network->layout, (const char *const[NAMING_COUNT]){name}, layer, 0, full);
    IntegerTensor *added = arena_alloc(&network->arena, 1, sizeof *added);
    const char *kept = arena_string(&network->arena, full, strlen(full));
    if (!added || !kept)
        return FAIL_MEMORY(err);
    *added = (IntegerTensor){kept, values, count, network->integer_tensors};
    network->integer_tensors = added;
    if (network->invented)
        return GANDER_OK;
    const Tensor *tensor = take(network, full);
    if (!tensor || tensor->type != TYPE_I64 || tensor->n_values != count)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "the model needs tensor %s, with %zu integers of 64 bits; check that the "
                    "weights are complete, and that the settings belong to them",
                    full, count);
    memcpy(values, tensor->data, tensor->size);
    return GANDER_OK;
}

/* Some tied checkpoints store the embedding twice. */
static bool repeats_embedding(const Network *network, const Tensor *head)
{
    enum { STRIDE = 4 << 20 };
    const Source *source = binding_of(network->embedding)->sources;
    const Tensor *embedding = source->tensor;
    bool same =
        head->type == embedding->type && head->n_values == embedding->n_values && !source->scales;
    for (size_t at = 0; same && head->data != embedding->data && at < head->size; at += STRIDE) {
        size_t size = min_size(STRIDE, head->size - at);
        same = memcmp(head->data + at, embedding->data + at, size) == 0;
        checkpoint_release(network->checkpoint, head->data + at, size);
        checkpoint_release(network->checkpoint, embedding->data + at, size);
    }
    return same;
}

static gander_status missing(const char *name, const View *view, gander_error *err)
{
    char shape[SHAPE_SIZE];
    spell_expected_shape(view, shape);
    return FAIL(err, GANDER_ERROR_FORMAT,
                "tensor %s is missing, and the model needs it as %s; check that the weights are "
                "complete, and that the settings belong to them",
                name, shape);
}

/* GGUF has X.scale. FP8 safetensors have X.weight_scale_inv or X.weight_scale, with one meaning. */
static gander_status find_scales(Network *network, Source *source, gander_error *err)
{
    const char *own = source->tensor->name, *suffix = strstr(own, ".weight");
    bool gguf = network->layout.naming == NAMING_GGUF;
    char name[NAME_SIZE + 16];
    if (gguf)
        snprintf(name, sizeof name, "%.*s.scale", suffix ? (int)(suffix - own) : NAME_SIZE, own);
    else
        snprintf(name, sizeof name, "%s_scale_inv", own);
    source->scales = take(network, name);
    bool needs_scales = !gguf && source->tensor->type == TYPE_F8_E4M3;
    if (!source->scales && needs_scales) {
        char other[sizeof name];
        snprintf(other, sizeof other, "%s_scale", own);
        source->scales = take(network, other);
    }
    if (!source->scales && needs_scales)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "tensor %s is missing, and FP8 weights need it; download the model again",
                    name);
    return source->scales ? check_scales(network, source, err) : GANDER_OK;
}

static gander_status find_sources(Network *network, Binding *binding, gander_error *err)
{
    size_t n_tensors;
    checkpoint_tensors(network->checkpoint, &n_tensors);
    size_t count = binding->view.tensor_per_entry ? binding->weight.count : 1;
    binding->sources = arena_alloc(&network->arena, min_size(count, n_tensors + 1), sizeof(Source));
    if (!binding->sources)
        return FAIL_MEMORY(err);
    for (size_t entry = 0; entry < count; entry++) {
        char name[NAME_SIZE];
        form_name(&network->layout, &binding->form, entry, name);
        const Tensor *tensor = binding->sources[entry].tensor = take(network, name);
        if (!tensor)
            return missing(name, &binding->view, err);
        TRY(check_tensor(tensor, &binding->view, err));
        if (!is_gguf(network) || !(binding->form.spec->flags & WEIGHT_UNSCALED))
            TRY(find_scales(network, &binding->sources[entry], err));
    }
    if (!binding->weight.is_vector)
        binding->weight.type = binding->sources->tensor->type;
    return GANDER_OK;
}

/* All of a table's shards share one scale, which FP8 safetensors must have. */
static gander_status find_table_scale(Network *network, const Tensor *first, const Tensor **out,
                                      gander_error *err)
{
    bool gguf = network->layout.naming == NAMING_GGUF;
    const char *stem_end = strstr(first->name, ".shard_");
    stem_end = stem_end ? stem_end : strstr(first->name, ".weight");
    char name[NAME_SIZE + 16];
    snprintf(name, sizeof name, "%.*s.%s", (int)(stem_end - first->name), first->name,
             gguf ? "scale" : "weight_scale");
    const Tensor *scale = *out = take(network, name);
    if (!scale && !gguf && first->type == TYPE_F8_E4M3)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "tensor %s is missing, and FP8 weights need it; download the model again",
                    name);
    if (scale && !type_info(scale->type)->decode)
        return unsupported_type(scale, err);
    return !scale || scale->n_values == 1 ? GANDER_OK
                                          : misshapen(scale, &(View){1, 1, .rank = 0}, err);
}

static size_t count_shards(const Network *network, const Binding *table)
{
    size_t count = 1;
    for (char name[NAME_SIZE]; table->view.tensor_per_entry; count++) {
        form_name(&network->layout, &table->form, count, name);
        if (!checkpoint_tensor(network->checkpoint, name))
            break;
    }
    return count;
}

static gander_status check_shard(const Tensor *shard, const Tensor *first, bool is_last,
                                 const View *view, gander_error *err)
{
    if (!type_info(shard->type)->decode)
        return unsupported_type(shard, err);
    if (shard->rank != 2 || shard->shape[0] == 0 || shard->shape[1] != view->columns)
        return misshapen(shard, view, err);
    if (shard->type != first->type || shard->shape[0] > first->shape[0] ||
        (!is_last && shard->shape[0] < first->shape[0]))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "tensor %s differs from %s in its type or its rows, but only a table's last "
                    "shard may be shorter; save the model again with transformers",
                    shard->name, first->name);
    return GANDER_OK;
}

static gander_status find_shards(Network *network, Binding *b, gander_error *err)
{
    size_t count = count_shards(network, b), needed = b->table_rows;
    if (!(b->sources = arena_alloc(&network->arena, count, sizeof *b->sources)))
        return FAIL_MEMORY(err);
    const Tensor *first = NULL, *scale = NULL;
    b->table_rows = 0;
    for (size_t entry = 0; entry < count; entry++) {
        char name[NAME_SIZE];
        form_name(&network->layout, &b->form, entry, name);
        const Tensor *shard = take(network, name);
        if (!shard && is_gguf(network))
            return FAIL(err, GANDER_ERROR_FORMAT,
                        "tensor %s is missing; if it is in a file of its own, put that beside this "
                        "one, with the same name after \"ple-\"",
                        name);
        if (!shard)
            return missing(name, &b->view, err);
        if (!first)
            TRY(find_table_scale(network, first = shard, &scale, err));
        TRY(check_shard(shard, first, entry + 1 == count, &b->view, err));
        b->sources[entry] = (Source){shard, scale, SIZE_MAX / 2, SIZE_MAX / 2};
        b->table_rows += shard->shape[0];
    }
    if (b->table_rows < needed)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "the table that begins with tensor %s has %zu rows, but the model reads %zu; "
                    "check that the weights are complete",
                    b->sources->tensor->name, b->table_rows, needed);
    first = b->sources->tensor;
    b->weight = (Weight){first->shape[0], first->shape[1], first->type, .count = count};
    b->view.run = b->table_rows;
    *(size_t *)((char *)b->form.self + b->form.spec->rows - 1) = b->table_rows;
    return GANDER_OK;
}

/* Finds the first form that the file has. With `takes`, it marks that tensor as used, and any other
 * forms too, since they are copies. */
static const Tensor *find_form(Network *network, Form *form, bool takes)
{
    const Tensor *found = NULL;
    Form other = *form;
    for (size_t cursor = 0; next_form(&network->layout, &other, &cursor);) {
        if (other.fusion && other.fusion->only_if_tied && !network->tied)
            continue;
        char name[NAME_SIZE];
        form_name(&network->layout, &other, 0, name);
        const Tensor *tensor =
            takes ? take(network, name) : checkpoint_tensor(network->checkpoint, name);
        if (tensor && !found) {
            found = tensor;
            *form = other;
        }
    }
    return found;
}

static gander_status bind_weight(Network *network, Form form, const Weight **field,
                                 gander_error *err)
{
    const WeightSpec *spec = form.spec;
    Presence presence = member_presence(form.self, spec->when);
    if (presence == ABSENT || !choose_form_to_write(&network->layout, &form))
        return GANDER_OK;
    const Tensor *tensor = find_form(network, &form, true);
    if (is_dead(&form) || (!tensor && presence == IF_IN_FILE))
        return GANDER_OK;
    if (spec->role == ROLE_HEAD && !tensor && !network->tied && !network->invented &&
        (network->layout.may_lack_head || network->pooling.is_stated))
        network->lacks_head = network->tied = true;
    if (spec->role == ROLE_HEAD && network->tied &&
        (!tensor || repeats_embedding(network, tensor))) {
        *field = network->embedding;
        binding_of(*field)->role = ROLE_HEAD;
        return GANDER_OK;
    }
    bool is_vector = spec->role == ROLE_VECTOR;
    size_t rows = member_size(form.self, spec->rows),
           columns = member_size(form.self, spec->columns);
    Weight weight = {is_vector ? columns : rows, is_vector ? rows : columns, TYPE_F32, is_vector,
                     .count = member_size(form.self, spec->count)};
    Binding *binding =
        add_binding(network, (Binding){weight, spec->role, form, view_of(&network->layout, &form),
                                       .identifies = true});
    if (!binding)
        return FAIL_MEMORY(err);
    *field = &binding->weight;
    binding->table_rows = spec->role == ROLE_TABLE ? rows : 0;
    if (network->invented)
        return GANDER_OK;
    return (spec->role == ROLE_TABLE ? find_shards : find_sources)(network, binding, err);
}

/* Refuses sizes so large that arithmetic on them could overflow. */
static gander_status check_sizes(const WeightTable *table, const void *self, gander_error *err)
{
    for (const WeightSpec *spec = table->weights; spec < table->weights + table->n_weights;
         spec++) {
        size_t size = max_size(member_size(self, spec->rows), member_size(self, spec->columns));
        if (size > INT32_MAX)
            return FAIL(err, GANDER_ERROR_FORMAT,
                        "the settings give a size of %zu, which no model has; " CORRECT_SETTINGS,
                        size);
    }
    return GANDER_OK;
}

gander_status bind_block(Network *network, const WeightTable *table, void *self, size_t layer,
                         gander_error *err)
{
    TRY(check_sizes(table, self, err));
    BoundBlock *block = arena_alloc(&network->arena, 1, sizeof *block);
    if (!block)
        return FAIL_MEMORY(err);
    *block = (BoundBlock){table, self, layer};
    *(network->last_block ? &network->last_block->next : &network->blocks) = block;
    network->last_block = block;
    for (const WeightSpec *spec = table->weights; spec < table->weights + table->n_weights; spec++)
        TRY(bind_weight(network, (Form){table, self, spec, NULL, layer},
                        (const Weight **)((char *)self + spec->field), err));
    return GANDER_OK;
}

static void learn_size(void *self, Member member, size_t size)
{
    if (member_size(self, member) == 0)
        *(size_t *)((char *)self + member - 1) = size;
}

void learn_sizes(Network *network, const WeightTable *table, void *self, size_t layer)
{
    for (const WeightSpec *spec = table->weights; spec < table->weights + table->n_weights;
         spec++) {
        Form form = {table, self, spec, NULL, layer};
        if (spec->role == ROLE_VECTOR || member_presence(self, spec->when) == ABSENT ||
            is_dead(&form))
            continue;
        const Tensor *tensor = find_form(network, &form, false);
        if (!tensor || tensor->rank < 2)
            continue;
        bool transposed = spec->role == ROLE_LOW_RANK && network->layout.transposes_low_rank;
        size_t rows = tensor->shape[tensor->rank - (transposed ? 1 : 2)];
        if (form.fusion && !form.fusion->stacked)
            rows /= form.fusion->n_parts;
        learn_size(self, spec->rows, rows);
        learn_size(self, spec->columns, tensor->shape[tensor->rank - (transposed ? 2 : 1)]);
    }
}

static bool is_ignored(const Network *network, const char *name)
{
    static const char *const anything[NAMING_COUNT] = {"*", "*", "*"};
    for (size_t i = 0; i < COUNT_OF(ignored); i++)
        if (pattern_matches(ignored[i], name))
            return true;
    for (size_t i = 0; i < network->n_draft_layers; i++) {
        char pattern[NAME_SIZE];
        spell_name(&network->layout, anything, network->n_layers + i, 0, pattern);
        if (pattern_matches(pattern, name))
            return true;
    }
    return false;
}

gander_status check_tensors_used(const Network *network, gander_error *err)
{
    size_t n_tensors;
    const Tensor *tensors = checkpoint_tensors(network->checkpoint, &n_tensors);
    for (size_t i = 0; i < n_tensors; i++)
        if (!network->tensor_is_used[i] && !is_ignored(network, tensors[i].name))
            return FAIL(
                err, GANDER_ERROR_UNSUPPORTED,
                "unknown tensor %s, which is no part of a %zu-layer %s model; this may be a "
                "variant that gander cannot run",
                tensors[i].name, network->n_layers, network->architecture->name);
    return GANDER_OK;
}
