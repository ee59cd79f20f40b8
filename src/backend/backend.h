/* What the runtime asks of a device. */
#ifndef BACKEND_BACKEND_H
#define BACKEND_BACKEND_H

#include "gander/model.h"
#include "plan/plan.h"

enum {
    PAGE_TOKENS = 64,      /* A page holds every layer's keys and values for this many positions. */
    WEIGHT_ROW_GROUP = 32, /* Rows reach a backend in groups that start at multiples of this. */
};

/* One sequence's consecutive rows in a step. */
typedef struct Span {
    size_t first_row, n_rows;
    size_t position; /* Of the first row, among the tokens that the cache holds. */
    float *slot;     /* The sequence's recurrent tensors. */
    uint8_t *const *pages;
    float *journal; /* For the first n_journaled rows; see journal.h. */
    size_t n_journaled;
} Span;

/* Both row sets have a span for each sequence. Its wanted rows are the last of its rows. */
typedef struct Rows {
    Span *spans;
    uint32_t *span_of_row;
    size_t count;
} Rows;

/* A ragged batch. */
typedef struct Batch {
    size_t n_spans;
    Rows rows[ROW_SET_COUNT];
    const int32_t *tokens; /* For all rows. */
    /* Hands out all rows of each of a tap's values, dense. Returning false stops the step. */
    bool (*on_tap)(void *context, const Op *tap, float *const values[MAX_OPERANDS]);
    void *context;
} Batch;

static inline const Span *span_of(const Rows *rows, size_t row)
{
    return &rows->spans[rows->span_of_row[row]];
}

static inline size_t position_of(const Rows *rows, size_t row)
{
    const Span *span = span_of(rows, row);
    return span->position + (row - span->first_row);
}

/* The index among all rows of a wanted row. */
static inline size_t source_of_wanted(const Batch *batch, size_t row)
{
    size_t i = batch->rows[ROWS_WANTED].span_of_row[row];
    const Span *all = &batch->rows[ROWS_ALL].spans[i], *wanted = &batch->rows[ROWS_WANTED].spans[i];
    return all->first_row + all->n_rows - (wanted->first_row + wanted->n_rows - row);
}

typedef struct Backend Backend;
struct Replay;

/* A backend with a model's settings. It does not change once opened. */
typedef struct Device {
    const Backend *backend;
    gander_precision precision;
    gander_mla mla;
    DataType cache_type;
    size_t threads;
    const char *isa;
    const void *own; /* The backend's. */
} Device;

/* A plan made ready to run. Each backend's program begins with this. */
typedef struct Program {
    const Device *device;
    const Plan *plan;
    uint8_t *arenas[ROW_SET_COUNT];
    size_t arena_sizes[ROW_SET_COUNT];
    const Batch *batch; /* While it runs. */
    double *seconds; /* If set, [threads][ops]: a backend that can adds the time that each takes. */
} Program;

struct Backend {
    const char *name, *description;

    /* Completes `device`, which holds what the user asked for. */
    gander_status (*open)(Device *device, gander_error *err);

    size_t (*matrix_bytes)(const Weight *matrix);
    /* Stores one group of rows, given dense and in the matrix's type. Threads call it at once. */
    void (*store_rows)(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows);
    /* Gives rows of one matrix back as floats. */
    gander_status (*read_rows)(const Device *device, const Weight *matrix, size_t first_row,
                               size_t n_rows, float *rows, gander_error *err);
    size_t (*cache_page_bytes)(const Device *device, const Cache *cache);
    /* Entry `index` of a page, as plain floats. */
    void (*read_entry)(const Device *device, const Cache *cache, const uint8_t *page, size_t index,
                       float *keys, float *values);
    void (*write_entry)(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                        const float *keys, const float *values);

    /* The plan is optimised, and outlives the program. If *out is set, even by a failure, the
     * caller passes it to program_free(). */
    gander_status (*compile)(const Device *device, Plan *plan, Program **out, gander_error *err);
    void (*release)(Program *program);

    /* Runs program->batch, for which there is room. Returns false if a hook stopped it. */
    bool (*run)(Program *program);
    const float *(*logits)(const Program *program, size_t wanted_row);

    /* After a failure, the slot is as it was. */
    gander_status (*replay)(const struct Replay *replay, gander_error *err);

    /* For layers of `type`, reading `size` bytes of `memory`. NULL where speed is not the point. */
    gander_status (*measure)(const Device *device, DataType type, const void *memory, size_t size,
                             gander_limits *limits, gander_error *err);
};

extern const Backend cpu_backend, ref_backend;

gander_status device_open(const gander_model_options *options, Device *out, gander_error *err);

/* Gives each of the plan's caches its place in a page, and returns a page's size. */
size_t device_place_caches(const Device *device, Plan *plan);

/* Makes room for steps of up to so many rows in each set. */
gander_status program_reserve(Program *program, const size_t rows[ROW_SET_COUNT],
                              gander_error *err);
void program_free(Program *program);

/* Where a value starts. Small steps use the front of the arena, and so stay in cache. */
static inline uint8_t *program_buffer(const Program *program, Value x)
{
    const ValueInfo *value = &program->plan->values[x];
    return program->arenas[value->rows] + program->batch->rows[value->rows].count * value->offset;
}

#endif
