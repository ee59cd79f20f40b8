/* Making a manifest's tensors on all threads, and writing them one after another. */
#include "base/machine.h"
#include "base/pool.h"
#include "base/random.h"
#include "export/writer.h"
#include "models/loading/mix.h"

#include <math.h>
#include <string.h>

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
    return b->role == ROLE_EMBEDDING ? 1 : 1 / sqrtf((float)b->weight.columns);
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
    Pool *pool;
    float *scratch; /* For each thread, a task's rows. */
    size_t scratch_floats;
    uint8_t *data; /* The tensor in hand. */
    size_t data_size;
    uint64_t done, total; /* Bytes. */

    /* The burst in hand. */
    const Slice *slice;
    DataType type;
    size_t entry, first_row;
    bool as_it_lies;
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

/* Only types without blocks are ever asked to scatter a row. */
static void put_row(const Stream *s, size_t row, const float *values)
{
    const Binding *b = s->slice->binding;
    const View *view = &s->slice->view;
    size_t columns = b->weight.columns, run = view_run(view);
    for (size_t column = 0; column < columns; column += run) {
        size_t index = view->turned ? view_index(view, s->entry, column, row)
                                    : view_index(view, s->entry, row, column);
        uint8_t *to = s->data + type_bytes(s->type, index);
        if (s->as_it_lies)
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
    size_t n_rows = min_size(TASK_ROWS, b->weight.rows - first), count = n_rows * b->weight.columns;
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

static gander_status make_entry(Stream *s, gander_error *err)
{
    const Binding *b = s->slice->binding;
    size_t burst =
        s->write->threads * TASK_ROWS * (THREAD_BURST / TASK_ROWS / b->weight.columns + 1);
    for (s->first_row = 0; s->first_row < b->weight.rows; s->first_row += burst) {
        size_t n_rows = min_size(burst, b->weight.rows - s->first_row);
        TRY(progress_report(&s->write->progress, "writing", s->done, s->total, err));
        pool_run(s->pool, divide_up(n_rows, TASK_ROWS), make_rows, s);
        binding_release(b, s->network->checkpoint, s->entry, s->first_row, n_rows);
        TRY(range_status(&s->faults, s->network, s->type, err));
        s->done += type_bytes(s->type, n_rows * b->weight.columns);
    }
    return GANDER_OK;
}

static gander_status make_tensor(Stream *s, const Tensor *tensor, const Contents *contents,
                                 gander_error *err)
{
    s->type = tensor->type;
    if (contents->n_slices == 0) {
        memset(s->data, 0, tensor->size);
        s->done += tensor->size;
    }
    for (size_t i = 0; i < contents->n_slices; i++) {
        const Slice *slice = s->slice = contents->slices[i];
        size_t n_entries = slice->view.tensor_per_entry ? 1 : slice->binding->weight.count;
        s->as_it_lies = binding_has_rows(slice->binding, s->type);
        for (s->entry = contents->entry; s->entry < contents->entry + n_entries; s->entry++)
            TRY(make_entry(s, err));
    }
    return GANDER_OK;
}

static gander_status write_tensors(Stream *s, const Manifest *manifest, size_t alignment,
                                   OutputFile *file, gander_error *err)
{
    for (size_t i = 0; i < manifest->count; i++) {
        const Tensor *tensor = &manifest->tensors[i];
        size_t padded = round_up(tensor->size, alignment);
        TRY(make_tensor(s, tensor, &manifest->contents[i], err));
        memset(s->data + tensor->size, 0, padded - tensor->size);
        TRY(output_write(file, s->data, padded, err));
    }
    return progress_report(&s->write->progress, "writing", s->done, s->total, err);
}

gander_status stream_tensors(const Manifest *manifest, const WriteOptions *options,
                             size_t alignment, OutputFile *file, gander_error *err)
{
    Stream s = {manifest->network, options};
    for (size_t i = 0; i < manifest->count; i++) {
        s.total += manifest->tensors[i].size;
        s.data_size = max_size(s.data_size, round_up(manifest->tensors[i].size, alignment));
    }
    for (const Binding *b = s.network->bindings; b; b = b->next)
        s.scratch_floats = max_size(s.scratch_floats, TASK_ROWS * b->weight.columns);
    s.scratch = mem_alloc(options->threads, s.scratch_floats * sizeof *s.scratch);
    s.data = pages_alloc(s.data_size);
    gander_status status =
        s.scratch && s.data ? pool_create(options->threads, &s.pool, err) : FAIL_MEMORY(err);
    if (status == GANDER_OK)
        status = write_tensors(&s, manifest, alignment, file, err);
    pool_free(s.pool);
    pages_free(s.data, s.data_size);
    free(s.scratch);
    TRY(checkpoint_check_unchanged(s.network->checkpoint, err));
    return status;
}
