/* A model's weights: choosing their types and where they live, converting and packing them on all
 * threads, and reading some back. */
#include "runtime/model.h"

#include "base/machine.h"
#include "base/pool.h"
#include "gander/weights.h"
#include "models/blocks/draft_head.h"

#include <string.h>

enum { BURST_BYTES = 32 << 20 }; /* The most of a file that is in memory beside its copy. */

static size_t stride_of(const gander_model *model, Weight w, DataType type)
{
    w.type = type;
    return round_up(w.is_vector ? w.rows * w.columns * sizeof(float)
                                : model->device.backend->matrix_bytes(&w),
                    CACHE_LINE);
}

/* Gives each weight its stride, and its type: the file's, or that of `mix` unless that is NULL. */
static void choose_weight_types(gander_model *model, const Mix *mix)
{
    DataType widened = model->device.precision == GANDER_PRECISION_EXACT ? TYPE_F32 : TYPE_F16;
    size_t values[TYPE_COUNT] = {0};
    for (Binding *b = model->network.bindings; b; b = b->next) {
        Weight *w = &b->weight;
        if (model->network.invented) /* There is no file to give it a type. */
            w->type = w->is_vector || b->role == ROLE_UNQUANTISED ? TYPE_F32 : TYPE_F16;
        if (b->role == ROLE_TABLE) /* See lay_out_table(). */
            continue;
        if (mix || !binding_keep_scales(b))
            w->type = mix ? mix_type(mix, &model->network, b) : own_type(b, widened);
        w->stride = stride_of(model, *w, w->type);
        bool was_widened = b->keeps_scales && (w->type == TYPE_F8_E4M3 || scales_in_matrix(w));
        b->is_verbatim = b->keeps_scales || (!w->is_vector && binding_has_rows(b, w->type));
        if (is_in_draft_head(&model->network, b))
            continue;
        model->widened.weight_bytes +=
            w->count * stride_of(model, *w, was_widened ? widened : w->type);
        if (b->role != ROLE_MATRIX)
            continue;
        values[w->type] += w->count * w->rows * w->columns;
        if (w->type == model->main_type || values[w->type] > values[model->main_type]) {
            model->main_type = w->type;
            model->widened.type = was_widened ? widened : w->type;
        }
    }
}

/* Opens any GPUs, and decides which weights each gets. */
static gander_status place_weights(gander_model *model, const gander_model_options *options,
                                   gander_error *err)
{
    const Network *network = &model->network;
    TRY(device_start(&model->device, options, network->n_layers, err));
    bool has_embedding = false; /* Or else the head serves as one. */
    for (const Binding *b = network->bindings; b; b = b->next)
        has_embedding |= b->role == ROLE_EMBEDDING;
    for (Binding *b = network->bindings; b; b = b->next) {
        WeightUse use = {b->form.layer, b->role == (has_embedding ? ROLE_EMBEDDING : ROLE_HEAD),
                         b->role == ROLE_HEAD, b->n_chosen > 0};
        if (b->role != ROLE_TABLE) /* The host reads its rows, whatever runs the model. */
            TRY(device_add_weight(&model->device, &b->weight, use, err));
    }
    return GANDER_OK;
}

/* Whether the file holds a matrix's rows one after another, so that kernels can pack them in
 * use. */
static bool lies_dense(const Binding *b)
{
    const Weight *w = &b->weight;
    if ((b->role != ROLE_MATRIX && b->role != ROLE_HEAD && b->role != ROLE_EMBEDDING) ||
        !binding_has_rows(b, w->type))
        return false;
    const uint8_t *first = binding_row(b, 0, 0);
    for (size_t row = 1; row < w->rows; row++)
        if (binding_row(b, 0, row) != first + row * type_bytes(w->type, w->columns))
            return false;
    return true;
}

/* A limit on the process itself shows only if it asks for the memory. Untouched pages are free. */
static bool can_allocate(size_t bytes)
{
    enum { PROGRAM_BYTES = 64 << 20 }; /* For the tokenizer, threads and buffers that come later. */
    void *trial = bytes + PROGRAM_BYTES <= usable_memory() ? pages_alloc(bytes) : NULL;
    bool fits = trial;
    pages_free(trial, bytes);
    return fits;
}

static size_t host_bytes(const Weight *w)
{
    return w->device_only ? 0 : w->count * w->stride;
}

static bool fits_in_memory(const gander_model *model)
{
    size_t bytes = 0;
    for (const Binding *b = model->network.bindings; b; b = b->next)
        bytes += b->role == ROLE_TABLE ? 0 : host_bytes(&b->weight);
    return can_allocate(bytes + bytes / 8); /* The rest is for sequences and working memory. */
}

/* A token needs only a few of the experts, and a few rows of an embedding or a table. */
static bool is_used_whole(const Binding *b)
{
    return !b->n_chosen && b->role != ROLE_EMBEDDING && b->role != ROLE_TABLE;
}

/* Takes back the mapped matrices that every token needs, while they fit in three quarters of
 * memory. The system's cache would serve them badly: when a cycle through a file is longer than the
 * cache, each page is evicted just before its next use. */
static void keep_dense_in_memory(gander_model *model)
{
    size_t taken = 0, wanted = 0;
    for (const Binding *b = model->network.bindings; b; b = b->next) {
        taken += b->weight.mapped ? 0 : host_bytes(&b->weight);
        wanted += b->weight.mapped && is_used_whole(b) ? host_bytes(&b->weight) : 0;
    }
    size_t room = 2 * (taken + wanted);
    while (room && !can_allocate(room))
        room -= divide_up(room, 16);
    for (Binding *b = model->network.bindings; b; b = b->next) {
        Weight *w = &b->weight;
        if (!w->mapped || !is_used_whole(b) || taken + host_bytes(w) > room / 4 * 3)
            continue;
        taken += host_bytes(w);
        w->mapped = NULL;
        w->data = NULL;
    }
}

/* Leaves matrices in their mapped file, for a model that memory cannot hold. The system then keeps
 * as much of it as fits, which for experts is the part most used. */
static gander_status choose_residence(gander_model *model, gander_residence residence,
                                      gander_error *err)
{
    if (residence == GANDER_RESIDENCE_MEMORY ||
        (residence == GANDER_RESIDENCE_AUTO && fits_in_memory(model)))
        return GANDER_OK;
    bool any_layer_stays = false, has_layers = false;
    for (Binding *b = model->network.bindings; b; b = b->next) {
        has_layers |= b->role == ROLE_MATRIX && !b->weight.device_only;
        /* Only the model's own file stays open. */
        bool is_apart = is_in_draft_head(&model->network, b) &&
                        model->network.draft_head->checkpoint != model->network.checkpoint;
        if (b->weight.device_only || is_apart || !lies_dense(b))
            continue;
        const uint8_t **entries =
            arena_alloc(&model->network.arena, b->weight.count, sizeof *entries);
        if (!entries)
            return FAIL_MEMORY(err);
        for (size_t entry = 0; entry < b->weight.count; entry++)
            entries[entry] = binding_row(b, entry, 0);
        b->weight.mapped = entries;
        b->weight.data = (void *)entries[0];
        any_layer_stays |= b->role == ROLE_MATRIX;
    }
    if (residence == GANDER_RESIDENCE_FILE && has_layers && !any_layer_stays)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "%s cannot stay in its file, since its matrices change type as they load; "
                    "write them with `gander convert`, and run that file without --type",
                    checkpoint_name(model->network.checkpoint));
    keep_dense_in_memory(model);
    return GANDER_OK;
}

/* Random weights have no file, so the shards of their table are all one small one. */
static void shrink_random_table(Binding *b)
{
    enum { MOST_ROWS = 1024 };
    b->weight.rows = min_size(b->table_rows, MOST_ROWS);
    b->weight.count = divide_up(b->table_rows, b->weight.rows);
}

/* Points a table at the dense rows of its shards. They stay in their file whatever the options say,
 * and are copied only if the model has no file. */
static gander_status lay_out_table(gander_model *model, Binding *b, gander_error *err)
{
    Network *network = &model->network;
    Weight *w = &b->weight;
    if (network->invented)
        shrink_random_table(b);
    w->stride = w->rows * type_bytes(w->type, w->columns);
    const uint8_t **shards = arena_alloc(&network->arena, w->count, sizeof *shards);
    uint8_t *random = network->invented ? arena_alloc(&network->arena, w->stride, 1) : NULL;
    if (!shards || (network->invented && !random))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < w->count; i++) {
        const Tensor *shard = random ? NULL : b->sources[i].tensor;
        shards[i] = shard ? shard->data : random;
        if (shard && !model->is_from_memory) {
            file_expect_random(shard->data, shard->size);
        } else if (shard) {
            uint8_t *copy = arena_alloc(&network->arena, shard->size, 1);
            if (!copy)
                return FAIL_MEMORY(err);
            shards[i] = memcpy(copy, shard->data, shard->size);
        }
    }
    w->mapped = shards;
    w->data = (void *)shards[0];
    if (b->sources && b->sources->scales)
        w->scales = (WeightScales){w->rows, w->columns};
    return GANDER_OK;
}

gander_status lay_out_weights(gander_model *model, const gander_model_options *options,
                              const Mix *mix, gander_error *err)
{
    choose_weight_types(model, mix);
    for (Binding *b = model->network.bindings; b; b = b->next)
        if (b->role == ROLE_TABLE)
            TRY(lay_out_table(model, b, err));
    TRY(place_weights(model, options, err));
    return choose_residence(model, options->residence, err);
}

typedef struct Loading {
    const gander_model *model;
    const Binding *binding;
    size_t first_group, entry_groups; /* Groups of rows are numbered through all entries. */
    float *scratch; /* For each thread: a group of rows as floats, and then converted. */
    size_t scratch_floats;
    size_t done, total; /* Bytes. */
    uint64_t n_drawn;   /* Random numbers that have been used. */
    Pool *pool;
    RangeFaults faults;
} Loading;

static void load_group(void *context, size_t task, size_t thread)
{
    Loading *l = context;
    const Binding *b = l->binding;
    size_t entry = (l->first_group + task) / l->entry_groups;
    size_t first = (l->first_group + task) % l->entry_groups * WEIGHT_ROW_GROUP;
    Weight w = weight_entry(&b->weight, entry);
    size_t n_rows = min_size(WEIGHT_ROW_GROUP, w.rows - first);
    float *values = l->scratch + thread * l->scratch_floats;
    uint8_t *converted = (uint8_t *)(values + WEIGHT_ROW_GROUP * w.columns);
    const uint8_t *rows = converted;
    if (b->is_verbatim) {
        rows = binding_rows(b, entry, first, n_rows, converted);
        range_check_codes(&l->faults, b, entry, rows, n_rows);
    } else {
        binding_read(b, entry, first, n_rows, values);
        range_check(&l->faults, b, entry, values, n_rows, w.type);
        type_info(w.type)->encode(converted, values, n_rows * w.columns);
        fingerprint_add_rows(l->model->fingerprint, b, entry, first, n_rows, values);
    }
    l->model->device.backend->store_rows(&w, first, n_rows, rows);
}

static void release_groups(const Loading *l, size_t end)
{
    for (size_t group = l->first_group, next; group < end; group = next) {
        size_t entry = group / l->entry_groups, start = entry * l->entry_groups;
        next = min_size(end, start + l->entry_groups);
        size_t first = (group - start) * WEIGHT_ROW_GROUP;
        size_t last = min_size((next - start) * WEIGHT_ROW_GROUP, l->binding->weight.rows);
        binding_release(l->binding, l->model->network.checkpoint, entry, first, last - first);
    }
}

static gander_status load_matrix(Loading *l, const gander_progress *progress, gander_error *err)
{
    const Weight *w = &l->binding->weight;
    l->entry_groups = divide_up(w->rows, WEIGHT_ROW_GROUP);
    size_t row_bytes =
        type_bytes(l->binding->sources->tensor->type, round_up(w->columns, LARGEST_BLOCK));
    size_t burst = BURST_BYTES / (WEIGHT_ROW_GROUP * row_bytes) + 1,
           n_groups = w->count * l->entry_groups;
    for (l->first_group = 0; l->first_group < n_groups; l->first_group += burst) {
        TRY(progress_report(progress, "loading",
                            l->done + l->first_group * (w->stride / l->entry_groups), l->total,
                            err));
        size_t end = min_size(l->first_group + burst, n_groups);
        pool_run(l->pool, end - l->first_group, load_group, l);
        release_groups(l, end);
        if (is_in_draft_head(&l->model->network, l->binding)) /* Damaged, it only guesses badly. */
            memset((void *)&l->faults, 0, sizeof l->faults);
        TRY(range_status(&l->faults, &l->model->network, w->type, err));
    }
    return GANDER_OK;
}

/* A weight that stays in its file is read only if a GPU needs a copy. */
static bool needs_loading(const Weight *w)
{
    return !w->mapped || w->has_replica;
}

static void pick_values(const Binding *b)
{
    float *values = b->weight.data;
    for (size_t i = 0; i < b->weight.columns; i++)
        values[i] = vector_floats(b->picked_from)[(size_t)b->computed[i]];
}

gander_status load_weights(gander_model *model, const gander_progress *progress, gander_error *err)
{
    TRY(device_begin_weights(&model->device, err));
    uint8_t *next = model->weights = pages_alloc(model->weights_size);
    if (!next)
        return FAIL(err, GANDER_ERROR_MEMORY,
                    "out of memory for %zu MiB of weights; free some, or use a smaller --type, or "
                    "--weights file",
                    divide_up(model->weights_size, 1 << 20));
    Loading l = {model};
    for (Binding *b = model->network.bindings; b; b = b->next) {
        gander_status scaled = binding_load_scales(b, &model->network, err);
        if (scaled == GANDER_ERROR_MEMORY || !is_in_draft_head(&model->network, b))
            TRY(scaled);
        l.scratch_floats = max_size(l.scratch_floats, 2 * WEIGHT_ROW_GROUP * b->weight.columns);
        if (!needs_loading(&b->weight))
            continue;
        l.total += b->weight.count * b->weight.stride;
        if (b->weight.mapped || b->weight.device_only)
            continue;
        b->weight.data = next;
        next += b->weight.count * b->weight.stride;
    }
    l.scratch = mem_alloc(model->device.threads, l.scratch_floats * sizeof *l.scratch);
    gander_status status =
        l.scratch ? pool_create(model->device.threads, &l.pool, err) : FAIL_MEMORY(err);
    for (l.binding = model->network.bindings; l.binding && !status; l.binding = l.binding->next) {
        const Weight *w = &l.binding->weight;
        if (l.binding->picked_from)
            pick_values(l.binding);
        else if (model->network.invented)
            status = fill_at_random(model, l.binding, &l.n_drawn, l.scratch, err);
        else if (w->is_vector)
            binding_read(l.binding, 0, 0, w->rows, w->data);
        else if (needs_loading(w))
            status = load_matrix(&l, progress, err);
        l.done += needs_loading(w) ? w->count * w->stride : 0;
    }
    pool_free(l.pool);
    free(l.scratch);
    TRY(status);
    TRY(device_end_weights(&model->device, err));
    return progress_report(progress, "loading", l.total, l.total, err);
}

static gander_status find_weight(const gander_model *model, const char *name, const Weight **weight,
                                 gander_tensor *out, gander_error *err)
{
    const Network *n = &model->network;
    const char *const names[] = {"embed.weight", "unembed.weight", "ln_final.weight",
                                 "ln_final.bias"};
    const Weight *const weights[] = {n->embedding, n->head, n->final_norm.gain, n->final_norm.bias};
    for (size_t i = 0; name && i < COUNT_OF(names); i++) {
        if (!weights[i] || strcmp(name, names[i]) != 0)
            continue;
        if (strcmp(name, "unembed.weight") == 0)
            TRY(check_has_head(model, err));
        const Weight *w = *weight = weights[i];
        *out = w->is_vector ? (gander_tensor){names[i], GANDER_F32, 1, {w->columns}}
                            : (gander_tensor){names[i], GANDER_F32, 2, {w->rows, w->columns}};
        return GANDER_OK;
    }
    if (n->streams > 1 && name && strcmp(name, "ln_final.weight") == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "this model has no ln_final.weight, since it ends by mixing its residual "
                    "streams; use the logit lens, or the hook point ln_final.hook_out");
    return FAIL(
        err, GANDER_ERROR_NOT_FOUND,
        "no weight \"%s\": choose embed.weight, unembed.weight, ln_final.weight, or after a "
        "layer norm ln_final.bias",
        name ? name : "");
}

/* With this, the embedding's rows begin the residual stream, and the head gives the logits. */
static float folded_factor(const Network *n, const char *matrix)
{
    if (strcmp(matrix, "embed.weight") == 0)
        return n->embedding_scale > 0 ? n->embedding_scale : 1;
    return n->logit_divisor > 0 ? 1 / n->logit_divisor : 1;
}

gander_status gander_weight_describe(const gander_model *model, const char *name,
                                     gander_tensor *out, gander_error *err)
{
    const Weight *weight;
    return find_weight(model, name, &weight, out, err);
}

gander_status gander_weight_read(const gander_model *model, const char *name, size_t first_row,
                                 size_t n_rows, float *values, gander_error *err)
{
    const Weight *weight;
    gander_tensor shape;
    TRY(find_weight(model, name, &weight, &shape, err));
    if (!model->weights)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "this model was loaded with describe_only");
    if (first_row > weight->rows || n_rows > weight->rows - first_row)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s has %zu rows, so not %zu from row %zu on", name,
                    weight->rows, n_rows, first_row);
    if (n_rows == 0)
        return GANDER_OK;
    if (weight->is_vector) {
        memcpy(values, weight->data, weight->columns * sizeof *values);
        return GANDER_OK;
    }
    Weight matrix = weight_entry(weight, 0);
    TRY(model->device.backend->read_rows(&model->device, &matrix, first_row, n_rows, values, err));
    float factor = folded_factor(&model->network, name);
    for (size_t i = 0; factor != 1 && i < n_rows * weight->columns; i++)
        values[i] *= factor;
    return gander_model_check_files(model, err);
}
