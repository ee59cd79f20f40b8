#include "export/writer.h"
#include "base/machine.h"
#include "base/pool.h"
#include "base/random.h"
#include "format/names.h"
#include "format/save.h"
#include "models/blocks/draft_head.h"
#include "models/loading/settings.h"
#include "runtime/model.h"
#include "text/gguf_keys.h"
#include "text/tokenizer.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* ---- Listing the tensors ---- */

/* A weight, and where in a tensor it goes. */
typedef struct Slice {
    const Binding *binding;
    View view;
} Slice;

/* A tensor with no slices has data of its own, or else is all zeros. */
typedef struct Contents {
    const Slice *slices[MAX_PARTS];
    size_t n_slices;
    size_t entry; /* Which entry of a stack it holds, if each has its own tensor. */
} Contents;

typedef struct Lister {
    Manifest *manifest;
    const Layout *layout; /* The new file's. */
    const Mix *mix;
    size_t block_start; /* The index of the current block's first tensor. */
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
    if (binding->role == ROLE_TABLE) /* Its shards are joined. */
        n_tensors = 1;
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

static gander_status add_floats(Lister *l, ProjectionName name, View view, const float *values)
{
    TRY(add_tensor(l, name.text, &view, TYPE_F32));
    l->manifest->tensors[l->manifest->count - 1].data = (const uint8_t *)values;
    return GANDER_OK;
}

static gander_status add_projections(Lister *l, const Pooling *pooling)
{
    for (size_t i = 0; i < pooling->n_projections; i++) {
        const Projection *p = &pooling->projections[i];
        View matrix = {.rank = 2, .shape = {p->outputs, p->inputs}};
        View vector = {.rank = 1, .shape = {p->outputs}};
        TRY(add_floats(l, projection_name(i, "weight"), matrix, p->weight));
        if (p->bias)
            TRY(add_floats(l, projection_name(i, "bias"), vector, p->bias));
    }
    return GANDER_OK;
}

static gander_status add_integer_tensors(Lister *l, const IntegerTensor *tensor)
{
    for (; tensor; tensor = tensor->next) {
        TRY(add_tensor(l, tensor->name, &(View){.rank = 1, .shape = {tensor->count}}, TYPE_I64));
        l->manifest->tensors[l->manifest->count - 1].data = (const uint8_t *)tensor->values;
    }
    return GANDER_OK;
}

gander_status manifest_make(Manifest *manifest, const Network *network, bool gguf, const Mix *mix,
                            gander_error *err)
{
    *manifest = (Manifest){network};
    Lister l = {manifest, gguf ? gguf_layout(network->architecture) : &network->layout, mix,
                .err = err};
    if (gguf && network->beyond_gguf)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "GGUF cannot hold %s; run the model as it is",
                    network->beyond_gguf);
    if (!gguf)
        TRY(add_integer_tensors(&l, network->integer_tensors));
    for (const BoundBlock *block = network->blocks; block; block = block->next) {
        if (!gguf && block->layer == network->n_layers)
            l.layout = &network->draft_head->layout;
        TRY(add_block(&l, block));
    }
    return gguf && network->pooling.kind ? add_projections(&l, &network->pooling) : GANDER_OK;
}

void manifest_free(Manifest *manifest)
{
    free(manifest->tensors);
    free(manifest->contents);
    arena_free(&manifest->arena);
}

/* ---- Making and writing their values ---- */

/* The sum of four uniform numbers: nearly normal, with mean 0 and variance 1. */
static float bell(uint64_t bits)
{
    int32_t sum =
        (int32_t)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return (float)(sum - 2 * 0xffff) * (1.7320508f / 0x10000);
}

static uint64_t seed_of(const Network *network, uint64_t seed, const Binding *b, size_t entry)
{
    char name[NAME_SIZE];
    form_name(&network->layout, &b->form, entry, name);
    uint64_t own = nth_random(seed, entry);
    for (const char *c = name; *c; c++)
        own = nth_random(own, (uint8_t)*c);
    return nth_random(own, b->view.first); /* The parts of a fusion share their name. */
}

static float deviation_of(const Binding *b)
{
    if (b->role == ROLE_VECTOR)
        return b->form.spec->flags & WEIGHT_GAIN ? 0.1f : 0.3f;
    return b->role == ROLE_EMBEDDING || b->role == ROLE_TABLE ? 1
                                                              : 1 / sqrtf((float)b->weight.columns);
}

/* As binding_read(), for an invented network, whose weights are scaled to keep activations near 1.
 * A value depends only on the seed and on which value it is, so neither the file's layout nor the
 * number of threads changes the model. */
static void random_read(const Network *network, uint64_t seed, const Binding *b, size_t entry,
                        size_t first_row, size_t n_rows, float *out)
{
    const float typical_decay = -0.1f; /* So that a state remembers some tens of tokens. */
    unsigned flags = b->form.spec->flags;
    uint64_t own = seed_of(network, seed, b, entry);
    size_t first = first_row * b->weight.columns, count = n_rows * b->weight.columns;
    float mean = flags & WEIGHT_GAIN ? 1.0f : 0.0f, deviation = deviation_of(b);
    if (b->role == ROLE_HEAD && network->final_mixer) /* Its gates halve the head's input. */
        deviation *= 2;
    for (size_t i = 0; i < count; i++)
        out[i] = mean + deviation * bell(nth_random(own, first + i));
    for (size_t i = 0; flags & WEIGHT_LOGARITHM && i < count; i++)
        out[i] = typical_decay * expf(out[i]);
}

enum {
    TASK_ROWS = 16,
    THREAD_BURST = 1 << 20, /* Values for each thread, between two reports of progress. */
};

typedef struct Stream {
    const Network *network;
    const WriteOptions *write;
    const char *task; /* For reports of progress. */
    Pool *pool;
    float *scratch; /* For each thread, a task's rows. */
    size_t scratch_floats;
    OutputFile *file;
    uint8_t *data; /* The tensor that is being made; or of a table, only one burst of rows. */
    size_t data_size;
    uint64_t done, total; /* Bytes. */

    /* What the threads are working on. */
    const Slice *slice;
    DataType type;
    size_t entry, first_row;
    bool copies_verbatim;
    RangeFaults faults;
} Stream;

gander_status write_options_make(WriteOptions *options, const char *type, size_t threads,
                                 gander_progress progress, gander_error *err)
{
    *options = (WriteOptions){.threads = threads ? threads : usable_cores(), .progress = progress};
    if (threads > MAX_THREADS)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%zu threads is too many: the most is %d", threads,
                    MAX_THREADS);
    return mix_named(type, &options->mix, err);
}

/* Stores one row of a weight. Only types without blocks split a row into several runs. */
static void put_row(const Stream *s, size_t row, const float *values)
{
    const Binding *b = s->slice->binding;
    const View *view = &s->slice->view;
    size_t columns = b->weight.columns, run = view_run(view);
    for (size_t column = 0; column < columns; column += run) {
        size_t index = view->turned ? view_index(view, s->entry, column, row)
                                    : view_index(view, s->entry, row, column);
        if (b->role == ROLE_TABLE)
            index = (row - s->first_row) * columns + column;
        uint8_t *to = s->data + type_bytes(s->type, index);
        if (s->copies_verbatim)
            memcpy(to, binding_row(b, s->entry, row) + type_bytes(s->type, column),
                   type_bytes(s->type, run));
        else
            type_info(s->type)->encode(to, values + column, run);
    }
}

static void make_rows(void *context, size_t task, size_t thread)
{
    Stream *s = context;
    const Binding *b = s->slice->binding;
    size_t first = s->first_row + task * TASK_ROWS;
    size_t n_rows = min_size(TASK_ROWS, rows_in_entry(b, s->entry) - first);
    size_t count = n_rows * b->weight.columns;
    float *values = s->scratch + thread * s->scratch_floats;
    if (s->network->invented && !b->computed)
        random_read(s->network, s->write->seed, b, s->entry, first, n_rows, values);
    else
        binding_read(b, s->entry, first, n_rows, values);
    range_check(&s->faults, b, s->entry, values, n_rows, s->type);
    Coding coding = s->slice->view.coding;
    for (size_t i = 0; coding && i < count; i++)
        values[i] = coding == CODING_LESS_ONE ? values[i] - 1 : logf(-values[i]);
    for (size_t i = 0; i < n_rows; i++)
        put_row(s, first + i, values + i * b->weight.columns);
}

static size_t burst_rows(const Stream *s, const Binding *b)
{
    return s->write->threads * TASK_ROWS * (THREAD_BURST / TASK_ROWS / b->weight.columns + 1);
}

/* A table may be larger than memory, so each burst of its rows is written as soon as it is made. */
static const Binding *table_in(const Contents *contents)
{
    const Binding *b = contents->n_slices ? contents->slices[0]->binding : NULL;
    return b && b->role == ROLE_TABLE ? b : NULL;
}

static gander_status make_entry(Stream *s, gander_error *err)
{
    const Binding *b = s->slice->binding;
    size_t burst = burst_rows(s, b), rows = rows_in_entry(b, s->entry);
    for (s->first_row = 0; s->first_row < rows; s->first_row += burst) {
        size_t n_rows = min_size(burst, rows - s->first_row);
        TRY(progress_report(&s->write->progress, s->task, s->done, s->total, err));
        pool_run(s->pool, divide_up(n_rows, TASK_ROWS), make_rows, s);
        binding_release(b, s->network->checkpoint, s->entry, s->first_row, n_rows);
        gander_status status = range_status(&s->faults, s->network, s->type, err);
        if (is_in_draft_head(s->network, b))
            error_at(err, status, "the draft head, which --no-draft leaves out");
        if (s->network->architecture->is_tower)
            error_at(err, status, "the vision tower, which --no-mmproj leaves out");
        TRY(status);
        size_t bytes = type_bytes(s->type, n_rows * b->weight.columns);
        if (b->role == ROLE_TABLE)
            TRY(output_write(s->file, s->data, bytes, err));
        s->done += bytes;
    }
    return GANDER_OK;
}

static gander_status make_tensor(Stream *s, const Tensor *tensor, const Contents *contents,
                                 gander_error *err)
{
    s->type = tensor->type;
    if (contents->n_slices == 0) {
        if (tensor->data)
            memcpy(s->data, tensor->data, tensor->size);
        else
            memset(s->data, 0, tensor->size);
        s->done += tensor->size;
    }
    for (size_t i = 0; i < contents->n_slices; i++) {
        const Slice *slice = s->slice = contents->slices[i];
        bool has_one_entry = slice->view.tensor_per_entry && !table_in(contents);
        size_t n_entries = has_one_entry ? 1 : slice->binding->weight.count;
        s->copies_verbatim = binding_has_rows(slice->binding, s->type);
        for (s->entry = contents->entry; s->entry < contents->entry + n_entries; s->entry++)
            TRY(make_entry(s, err));
    }
    return GANDER_OK;
}

static gander_status write_tensors(Stream *s, const Manifest *manifest, size_t alignment,
                                   gander_error *err)
{
    for (size_t i = 0; i < manifest->count; i++) {
        const Tensor *tensor = &manifest->tensors[i];
        size_t padding = round_up(tensor->size, alignment) - tensor->size;
        size_t unwritten = table_in(&manifest->contents[i]) ? 0 : tensor->size;
        TRY(make_tensor(s, tensor, &manifest->contents[i], err));
        memset(s->data + unwritten, 0, padding);
        TRY(output_write(s->file, s->data, unwritten + padding, err));
    }
    return progress_report(&s->write->progress, s->task, s->done, s->total, err);
}

gander_status stream_tensors(const Manifest *manifest, const WriteOptions *options,
                             size_t alignment, OutputFile *file, gander_error *err)
{
    const char *task = manifest->network->architecture->is_tower ? "writing the tower" : "writing";
    Stream s = {manifest->network, options, task, .file = file};
    for (size_t i = 0; i < manifest->count; i++) {
        const Tensor *tensor = &manifest->tensors[i];
        const Binding *table = table_in(&manifest->contents[i]);
        size_t held = table
                          ? type_bytes(tensor->type, burst_rows(&s, table) * table->weight.columns)
                          : tensor->size;
        s.total += tensor->size;
        s.data_size = max_size(s.data_size, round_up(min_size(held, tensor->size), alignment));
    }
    for (const Binding *b = s.network->bindings; b; b = b->next)
        s.scratch_floats = max_size(s.scratch_floats, TASK_ROWS * b->weight.columns);
    s.scratch = mem_alloc(options->threads, s.scratch_floats * sizeof *s.scratch);
    s.data = pages_alloc(s.data_size);
    gander_status status =
        s.scratch && s.data ? pool_create(options->threads, &s.pool, err) : FAIL_MEMORY(err);
    if (status == GANDER_OK)
        status = write_tensors(&s, manifest, alignment, err);
    pool_free(s.pool);
    pages_free(s.data, s.data_size);
    free(s.scratch);
    TRY(checkpoint_check_unchanged(s.network->checkpoint, err));
    return status;
}

/* ---- GGUF's keys ---- */

static void put_general(GgufHeader *header, const Network *network, const Mix *mix)
{
    enum { QUANTIZATION_VERSION = 2 };
    gguf_put_string(header, "general.architecture", network->architecture->name);
    gguf_put_integer(header, "general.quantization_version", QUANTIZATION_VERSION);
    if (mix->file_type >= 0)
        gguf_put_integer(header, "general.file_type", mix->file_type);
}

static void put_notes(GgufHeader *header, const Network *network)
{
    for (const Note *note = network->notes; note < network->notes + network->n_notes; note++) {
        char key[NAME_SIZE];
        snprintf(key, sizeof key, "%s.%s", network->architecture->name, note->key);
        (note->is_wide ? gguf_put_wide_list : gguf_put)(header, key, note->value);
    }
}

static bool find_sampling_setting(const Checkpoint *checkpoint, const char *key, Setting *out)
{
    *out = (Setting){SETTING_REAL, .real = -DBL_MAX};
    checkpoint_real(checkpoint, key, &out->real, NULL);
    return out->real >= INT32_MIN && out->real <= INT32_MAX;
}

static void put_sampling(GgufHeader *header, const Checkpoint *checkpoint)
{
    Setting value;
    bool samples = true;
    checkpoint_bool(checkpoint, "generation_config.do_sample", &samples, NULL);
    if (!samples)
        gguf_put(header, "general.sampling.temp", (Setting){SETTING_REAL, .real = 0});
    else if (find_sampling_setting(checkpoint, "generation_config.temperature", &value))
        gguf_put(header, "general.sampling.temp", value);
    if (find_sampling_setting(checkpoint, "generation_config.top_k", &value) && value.real >= 0)
        gguf_put_integer(header, "general.sampling.top_k", (int64_t)value.real);
    if (find_sampling_setting(checkpoint, "generation_config.top_p", &value))
        gguf_put(header, "general.sampling.top_p", value);
    if (find_sampling_setting(checkpoint, "generation_config.min_p", &value))
        gguf_put(header, "general.sampling.min_p", value);
    if (find_sampling_setting(checkpoint, "generation_config.repetition_penalty", &value))
        gguf_put(header, "general.sampling.penalty_repeat", value);
    /* GGUF has no keys for these two, so they take the names of llama.cpp's sampler. */
    if (find_sampling_setting(checkpoint, "generation_config.presence_penalty", &value))
        gguf_put(header, "general.sampling.penalty_present", value);
    if (find_sampling_setting(checkpoint, "generation_config.frequency_penalty", &value))
        gguf_put(header, "general.sampling.penalty_freq", value);
}

/* Copies the keys that match `pattern`, except those that only describe the old file. */
static void copy_keys(GgufHeader *header, const Checkpoint *gguf, const char *pattern)
{
    static const char *const stale[] = {"general.architecture", "general.quantization_version",
                                        "general.file_type", "general.alignment",
                                        "general.tensor_extra.*"};
    for (const NamedSetting *s = gguf->settings; s != END_OF(gguf->settings, gguf->n_settings);
         s++) {
        bool wanted = pattern_matches(pattern, s->key);
        for (size_t i = 0; i < COUNT_OF(stale); i++)
            wanted &= !pattern_matches(stale[i], s->key);
        if (wanted)
            gguf_copy(header, s);
    }
}

/* A model's settings may name end tokens that its tokenizer, if it has one, does not. */
static void put_stated_ends(GgufHeader *header, const Network *network,
                            const gander_tokenizer *tokenizer)
{
    int64_t ends[MAX_ENDS];
    size_t count = network->architecture->ends_at_zero ? 0 : read_stated_ends(network, ends);
    bool has_more = false;
    for (size_t i = 0; i < count; i++)
        has_more |= !tokenizer || !tokenizer_is_end(tokenizer, (int32_t)ends[i]);
    if (has_more)
        gguf_begin_list(header, KEY_CONFIG_ENDS, SETTING_INTEGER);
    for (size_t i = 0; has_more && i < count; i++)
        gguf_add_item(header, (Setting){SETTING_INTEGER, .integer = ends[i]});
}

static void put_stated_stops(GgufHeader *header, const Checkpoint *checkpoint)
{
    const char *stops[MAX_OWN_STOPS];
    size_t count = read_stated_stops(checkpoint, stops);
    if (count)
        gguf_begin_list(header, KEY_STOP_STRINGS, SETTING_STRING);
    for (size_t i = 0; i < count; i++)
        gguf_add_item(header, (Setting){SETTING_STRING, strlen(stops[i]), .string = stops[i]});
}

static void put_stated_suppressed(GgufHeader *header, const Network *network)
{
    const Setting *list = read_stated_suppressed(network->checkpoint);
    if (!list)
        return;
    gguf_begin_list(header, KEY_SUPPRESSED, SETTING_INTEGER);
    for (const Setting *id = list->items; id < list->items + list->length; id++)
        if (id->kind == SETTING_INTEGER && (uint64_t)id->integer < network->vocabulary)
            gguf_add_item(header, *id);
}

static void add_string(GgufHeader *header, const char *string)
{
    gguf_add_item(header, (Setting){SETTING_STRING, strlen(string), .string = string});
}

/* The pooling's kind, and whether it normalises, are among the notes. */
static void put_pooling(GgufHeader *header, const Pooling *p)
{
    if (p->excludes_prompt)
        gguf_put_flag(header, KEY_EXCLUDES_PROMPT, true);
    if (p->dimensions)
        gguf_put_integer(header, KEY_DIMENSIONS, (int64_t)p->dimensions);
    if (p->default_prompt)
        gguf_put_string(header, KEY_DEFAULT_PROMPT, p->default_prompt);
    if (p->n_prompts)
        gguf_begin_list(header, KEY_PROMPTS, SETTING_STRING);
    for (size_t i = 0; i < p->n_prompts; i++) {
        add_string(header, p->prompts[i].name);
        add_string(header, p->prompts[i].text);
    }
    if (p->n_projections)
        gguf_begin_list(header, KEY_ACTIVATIONS, SETTING_STRING);
    for (size_t i = 0; i < p->n_projections; i++)
        add_string(header, p->projections[i].has_tanh ? "Tanh" : "Identity");
}

static gander_status put_keys(GgufHeader *header, const Network *network,
                              const gander_tokenizer *tokenizer, const Mix *mix, gander_error *err)
{
    const Checkpoint *checkpoint = network->checkpoint;
    put_general(header, network, mix);
    if (is_gguf(network)) {
        copy_keys(header, checkpoint, "general.*");
    } else {
        put_sampling(header, checkpoint);
        put_stated_stops(header, checkpoint);
    }
    put_notes(header, network);
    if (network->lacks_head)
        gguf_put_flag(header, KEY_LACKS_HEAD, true);
    if (network->pooling.kind)
        put_pooling(header, &network->pooling);
    if (tokenizer || !is_gguf(network)) {
        put_stated_ends(header, network, tokenizer);
        put_stated_suppressed(header, network);
    }
    if (tokenizer)
        return error_at(err, write_gguf_tokenizer(header, tokenizer, network->vocabulary, err),
                        checkpoint_name(checkpoint));
    if (is_gguf(network))
        copy_keys(header, checkpoint, "tokenizer.*");
    if (!is_gguf(network) || !checkpoint_setting(checkpoint, "tokenizer.ggml.model"))
        gguf_put_string(header, "tokenizer.ggml.model", "none");
    return GANDER_OK;
}

/* A tower's matrices keep 8 bits in every mix, so its file says that. */
static void put_tower_keys(GgufHeader *header, const Network *tower, Mix mix)
{
    if (type_is_narrower(mix.base, TYPE_Q8_0))
        mix_named("Q8_0", &mix, NULL);
    put_general(header, tower, &mix);
    if (is_gguf(tower))
        copy_keys(header, tower->checkpoint, "general.*");
    if (!is_gguf(tower) || !checkpoint_setting(tower->checkpoint, "general.type"))
        gguf_put_string(header, "general.type", "mmproj");
    put_notes(header, tower);
}

char *tower_path_beside(const char *path)
{
    const char *name = path_file_name(path);
    return mem_printf("%.*s" TOWER_PREFIX "%s", (int)(name - path), path, name);
}

/* Frees the header, and leaves the file for the caller to close. */
static gander_status fill_gguf(GgufHeader *header, const Manifest *manifest,
                               const WriteOptions *options, const char *path, OutputFile *file,
                               gander_error *err)
{
    gander_status status = path ? output_open(file, path, err) : FAIL_MEMORY(err);
    if (status == GANDER_OK)
        status = gguf_write_header(header, manifest->tensors, manifest->count, file, err);
    text_buffer_free(&header->buffer);
    TRY(status);
    TRY(stream_tensors(manifest, options, GGUF_ALIGNMENT, file, err));
    return fflush(file->stream) == 0 ? GANDER_OK : FAIL_ERRNO(err, "write", path);
}

gander_status write_gguf_files(const Manifest *manifest, const Manifest *tower,
                               const gander_tokenizer *tokenizer, const WriteOptions *options,
                               const char *path, gander_error *err)
{
    GgufHeader header = {0}, tower_header = {0};
    OutputFile file = {0}, tower_file = {0};
    gander_status status = put_keys(&header, manifest->network, tokenizer, &options->mix, err);
    if (status == GANDER_OK && tower->network) {
        char *tower_path = tower_path_beside(path);
        put_tower_keys(&tower_header, tower->network, options->mix);
        status = fill_gguf(&tower_header, tower, options, tower_path, &tower_file, err);
        free(tower_path);
    }
    if (status == GANDER_OK)
        status = fill_gguf(&header, manifest, options, path, &file, err);
    text_buffer_free(&header.buffer);
    status = output_close(&file, status, err);
    return output_close(&tower_file, status, err);
}
