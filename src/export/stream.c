#include "export/stream.h"

#include "base/machine.h"
#include "base/pool.h"
#include "export/random.h"
#include "models/loading/mix.h"

#include <math.h>
#include <string.h>

enum {
    TASK_ROWS = 16,
    THREAD_BURST = 1 << 20, /* Values for each thread, between two reports of progress. */
};

typedef struct Stream {
    const Network *network;
    const Job *job;
    Pool *pool;
    float *scratch; /* For each thread, a task's rows. */
    size_t scratch_floats;
    uint8_t *data; /* The tensor in hand. */
    size_t data_size;
    uint64_t done, total; /* Bytes. */

    /* The burst in hand. */
    const Part *part;
    DataType type;
    size_t entry, first_row;
    bool as_it_lies;
    RangeFaults faults;
} Stream;

gander_status job_make(Job *job, const char *type, size_t threads, gander_progress progress,
                       gander_error *err)
{
    *job = (Job){.threads = threads ? threads : usable_cores(), .progress = progress};
    if (threads > MAX_THREADS)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%zu threads is too many: the most is %d", threads,
                    MAX_THREADS);
    return mix_named(type, &job->mix, err);
}

/* Only types without blocks are ever asked to scatter a row. */
static void put_row(const Stream *s, size_t row, const float *values)
{
    const Binding *b = s->part->binding;
    const View *view = &s->part->view;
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
    const Binding *b = s->part->binding;
    size_t first = s->first_row + task * TASK_ROWS;
    size_t n_rows = min_size(TASK_ROWS, b->weight.rows - first), count = n_rows * b->weight.columns;
    float *values = s->scratch + thread * s->scratch_floats;
    if (s->network->invented && !b->computed)
        random_read(s->network, s->job->seed, b, s->entry, first, n_rows, values);
    else
        binding_read(b, s->entry, first, n_rows, values);
    range_check(&s->faults, b, s->entry, values, n_rows, s->type);
    Coding coding = s->part->view.coding;
    for (size_t i = 0; coding && i < count; i++)
        values[i] = coding == CODING_LESS_ONE ? values[i] - 1 : logf(-values[i]);
    for (size_t i = 0; i < n_rows; i++)
        put_row(s, first + i, values + i * b->weight.columns);
}

static gander_status make_entry(Stream *s, gander_error *err)
{
    const Binding *b = s->part->binding;
    size_t burst = s->job->threads * TASK_ROWS * (THREAD_BURST / TASK_ROWS / b->weight.columns + 1);
    for (s->first_row = 0; s->first_row < b->weight.rows; s->first_row += burst) {
        size_t n_rows = min_size(burst, b->weight.rows - s->first_row);
        TRY(progress_report(&s->job->progress, "writing", s->done, s->total, err));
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
    if (contents->n_parts == 0) {
        memset(s->data, 0, tensor->size);
        s->done += tensor->size;
    }
    for (size_t i = 0; i < contents->n_parts; i++) {
        const Part *part = s->part = contents->parts[i];
        size_t n_entries = part->view.tensor_per_entry ? 1 : part->binding->weight.count;
        s->as_it_lies = binding_has_rows(part->binding, s->type);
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
    return progress_report(&s->job->progress, "writing", s->done, s->total, err);
}

gander_status stream_tensors(const Manifest *manifest, const Job *job, size_t alignment,
                             OutputFile *file, gander_error *err)
{
    Stream s = {manifest->network, job};
    for (size_t i = 0; i < manifest->count; i++) {
        s.total += manifest->tensors[i].size;
        s.data_size = max_size(s.data_size, round_up(manifest->tensors[i].size, alignment));
    }
    for (const Binding *b = s.network->bindings; b; b = b->next)
        s.scratch_floats = max_size(s.scratch_floats, TASK_ROWS * b->weight.columns);
    s.scratch = mem_alloc(job->threads, s.scratch_floats * sizeof *s.scratch);
    s.data = pages_alloc(s.data_size);
    gander_status status =
        s.scratch && s.data ? pool_create(job->threads, &s.pool, err) : FAIL_MEMORY(err);
    if (status == GANDER_OK)
        status = write_tensors(&s, manifest, alignment, file, err);
    pool_free(s.pool);
    pages_free(s.data, s.data_size);
    free(s.scratch);
    TRY(checkpoint_check_unchanged(s.network->checkpoint, err));
    return status;
}
