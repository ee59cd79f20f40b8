/* What a backend is given, and what it must supply, to run a plan. */
#ifndef BACKEND_BACKEND_H
#define BACKEND_BACKEND_H

#include "gander/image.h"
#include "plan/plan.h"

/* A page holds the keys and values of one group of caches, for this many tokens. A sequence's page
 * table has a row for each such run of tokens, with a page for each group. */
enum { PAGE_TOKENS = 64 };

/* Where the row that holds `position` begins in a page table. */
static inline size_t page_row(const Plan *plan, size_t position)
{
    return position / PAGE_TOKENS * plan->n_cache_groups;
}

/* How many entries of a page table the first `n_tokens` take. */
static inline size_t pages_for(const Plan *plan, size_t n_tokens)
{
    return page_row(plan, n_tokens + PAGE_TOKENS - 1);
}

static inline uint8_t *cache_page(const Plan *plan, const Cache *cache, uint8_t *const *pages,
                                  size_t position)
{
    return pages[page_row(plan, position) + cache->group];
}

/* Whether the token at `position` writes an entry, and which entry of its page that is. */
static inline bool writes_entry(const Cache *cache, size_t position)
{
    return !cache->block_size || (position + 1 - cache->block_start) % cache->block_size == 0;
}

/* How many blocks end at `position` or before it. */
static inline size_t blocks_up_to(const Cache *cache, size_t position)
{
    return (position + 1 - cache->block_start) / cache->block_size;
}

static inline size_t last_of_block(const Cache *cache, size_t block)
{
    return cache->block_start + (block + 1) * cache->block_size - 1;
}

static inline size_t entry_index(const Cache *cache, size_t position)
{
    return position % PAGE_TOKENS / max_size(cache->block_size, 1);
}

/* What a GPU needs of a sampler to draw the next token in the step that computes its logits. */
typedef struct DeviceSampler {
    const gander_sampling *settings;
    float uniform;
    uint64_t n_accepted; /* Tokens of the reply so far. */
    int32_t last_accepted;
    /* Gives a number for every token: its bias or, with `counts`, how often it has occurred, with
     * -1 for never. The result lasts until the next call. */
    const float *(*dense_table)(struct DeviceSampler *sampler, bool counts);

    int32_t token; /* The result. It stays -1 if the host must draw. */
    float logprob;

    struct Gpu *gpu; /* The GPU whose `buffer` has both tables, as of `n_counted` tokens. */
    struct GpuBuffer *buffer;
    uint64_t n_counted;
} DeviceSampler;

#define NOT_COUNTED (UINT64_MAX / 2)

static inline bool sampler_penalizes(const DeviceSampler *sampler)
{
    return sampler->settings->presence_penalty != 0 || sampler->settings->frequency_penalty != 0;
}

/* What RoPE needs to know of a sequence that has images. Text counts positions one by one. An image
 * stays at one time, counts its rows and columns from there, and then moves the count on by its
 * longer side. So a later token's position is less than its index. */
typedef struct ImagePositions {
    const gander_image_place *places;
    size_t count;       /* With 0, a token's position is that in the cache. */
    size_t dropped;     /* The tokens that context shifts have taken out of the cache, */
    size_t turned_back; /* and the positions by which they turned the later keys back. */
} ImagePositions;

static inline size_t place_end(const gander_image_place *place)
{
    return place->position + place->rows * place->columns;
}

/* The position of the token at `index` in the whole sequence, as if no context had shifted. */
size_t position_on_axis(const ImagePositions *images, size_t index, Axis axis);

/* One sequence's consecutive rows in a batch. */
typedef struct Span {
    size_t first_row, n_rows;
    size_t position;       /* Of the first row, among the tokens that the cache holds. */
    float *slot;           /* The sequence's recurrent tensors. */
    uint8_t *const *pages; /* Its page table. */
    float *journal;        /* For the first n_journaled rows; see Replay. */
    size_t n_journaled;
    bool slot_is_read_only; /* The step reads the slot but does not write it. See
                             * Backend.has_read_only_slots.
                             */
    DeviceSampler *sampler; /* For its last wanted row, or NULL. */
    /* For the caches of SOURCE_GROUP: a page for each run of the source's tokens. */
    uint8_t *const *source_pages;
    size_t source_length;
    /* For n-grams: the tokens before the first row, oldest first. They are at least the last
     * MAX_NGRAM - 1, or all that there are. */
    const int32_t *earlier_tokens;
    size_t n_earlier_tokens;
    ImagePositions images;
} Span;

/* The position by which an OP_ANGLES turns a row that is at `position` in the cache. */
double rope_position(const AnglesOp *op, const Span *span, size_t position, Axis axis);

static inline uint8_t *span_page(const Plan *plan, const Cache *cache, const Span *span,
                                 size_t position)
{
    return cache->group == SOURCE_GROUP ? span->source_pages[position / PAGE_TOKENS]
                                        : cache_page(plan, cache, span->pages, position);
}

typedef struct KeyRange {
    size_t first, end;
} KeyRange;

/* The positions that the query at `position` sees, before any choice of blocks. */
static inline KeyRange keys_in_view(const Cache *cache, const AttentionOp *op, const Span *span,
                                    size_t position)
{
    if (cache->group == SOURCE_GROUP)
        return (KeyRange){0, span->source_length};
    size_t first = cache->window && position >= cache->window ? position + 1 - cache->window : 0;
    return (KeyRange){first, op->unmasked ? span->position + span->n_rows : position + 1};
}

/* What an op that has a position bias adds to the score of the key at position `key`. */
static inline float position_bias(const AttentionOp *op, size_t head, size_t query, size_t key)
{
    size_t size = op->position_bias->rows * op->position_bias->columns / op->heads;
    size_t index = min_size(max_size(key + size / 2, query) - query, size - 1);
    return vector_floats(op->position_bias)[head * size + index];
}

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
    bool prefills;      /* It holds prompts. This matters if Device.separates_prefill. */
    bool defers_logits; /* A GPU may leave each span's last logits with its slot. */
    /* NULL, or for each of all rows: the embedding that replaces its token's, or NULL. */
    const float *const *embeddings;
} Batch;

static inline const float *given_embedding(const Batch *batch, size_t row)
{
    return batch->embeddings ? batch->embeddings[row] : NULL;
}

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

/* The row of its table that one head of an OP_LOOKUP reads, for one of the op's rows. */
size_t lookup_row(const Batch *batch, const Op *op, size_t row, size_t head);

/* Computes one row of an OP_ANGLES. */
void row_angles(const Batch *batch, const Op *op, size_t row, float *out);

typedef struct Backend Backend;

/* A backend with a model's settings. It does not change once opened. */
typedef struct Device {
    const Backend *backend;
    gander_precision precision;
    gander_mla mla;
    DataType cache_type;
    size_t threads;
    const char *isa;
    bool only_prefills; /* No step has few rows, so it may take kernels that need many to pay. */
    const void *own;    /* Private to the backend. */
    struct Placement *placement; /* Private to placement.c. */

    /* States live in its own memory, so reading one costs a copy, and any batch may find that
     * memory full. */
    bool has_own_memory;
    bool holds_whole_slots; /* GPUs run every layer, so a slot need never visit the host. */
    bool can_sample;        /* It can run a Span's `sampler`. */
    bool separates_prefill; /* A batch must be all prefill or all decode. */
} Device;

/* A plan made ready to run. Each backend's program begins with this. */
typedef struct Program {
    const Device *device;
    const Plan *plan;
    uint8_t *arenas[ROW_SET_COUNT];
    size_t arena_sizes[ROW_SET_COUNT];
    const Batch *batch;            /* While it runs. */
    double *seconds;               /* If set, the CPU adds each op's time here: [threads][ops]. */
    size_t first_op, ops_left_out; /* Ops to skip at each end, to run only between two taps. */
    /* Why a device stopped a step, and whether that was before it touched any sequence. */
    gander_error failure;
    bool changed_nothing;
} Program;

/* A journal holds, for each token, the inputs of every op that writes the sequence's slot. With it
 * the slot can be brought from an earlier copy to any later token, without the weights. */
typedef struct Replay {
    const Device *device;
    const Plan *plan;
    const float *before; /* The slot before the journal's first token. */
    const float *journal;
    size_t n_tokens;
    float *slot;      /* The result. It may be `before` itself. */
    Program *program; /* Of this backend, to lend its threads; or NULL. */
} Replay;

struct Backend {
    const char *name, *description;
    bool has_read_only_slots; /* It obeys Span.slot_is_read_only. */

    /* Completes `device`, which holds what the user asked for. */
    void (*open)(Device *device);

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

    /* Runs program->batch, for which there is room. Returns false if a hook stopped it, or if it
     * has set program->failure. Logits that were deferred are NULL. */
    bool (*run)(Program *program);
    const float *(*logits)(const Program *program, size_t wanted_row);

    /* After a failure, the slot is as it was. */
    gander_status (*replay)(const Replay *replay, gander_error *err);

    /* Measures the limits for matrices of `type`, by reading `size` bytes of `memory`. It is NULL
     * in `ref`, whose speed does not matter. */
    gander_status (*measure)(const Device *device, DataType type, const void *memory, size_t size,
                             gander_limits *limits, gander_error *err);
};

extern const Backend cpu_backend, ref_backend;

/* The kinds of GPU, such as "cuda". NULL follows the last. */
const char *gpu_kind(size_t index);

enum { MAX_LISTED = 8 };

typedef struct DeviceName {
    const char *kind;
    size_t number;
    bool is_gpu;
    double share;
} DeviceName;

typedef struct DeviceList {
    DeviceName names[MAX_LISTED];
    size_t count;
    bool has_shares;
    const Backend *host; /* In `decode` only: the backend that lays out host memory. */
} DeviceList;

/* Reads the options' two lists. `prefill` is left empty unless it differs from `decode`. */
gander_status read_device_lists(const gander_model_options *options, DeviceList *decode,
                                DeviceList *prefill, gander_error *err);

/* Checks the options, and opens the host's backend. device_start() adds any GPUs. */
gander_status device_open(const gander_model_options *options, bool only_prefills, Device *out,
                          gander_error *err);

/* Gives each cache its place in a page. Returns the size of one page from every group. */
size_t device_place_caches(const Device *device, Plan *plan);
size_t group_page_bytes(const Plan *plan, size_t group);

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

/* Where `x`, which is an input of `op`, begins in a journal's row. For NO_VALUE, this is where the
 * op's inputs end. */
static inline size_t journal_offset(const Plan *plan, const Op *op, Value x)
{
    size_t offset = op->journal;
    FOR_EACH_INPUT (input, op) {
        if (*input == x)
            break;
        offset += plan_width(plan, *input);
    }
    return offset;
}

/* Notes the inputs of `op`, which `row_of` finds, for the spans that keep a journal. */
typedef const float *RowOf(const Program *program, Value x, size_t row);
void journal_record(const Program *program, const Op *op, RowOf *row_of);

/* Runs a recurrence over the journal, with the same arithmetic as in a step. */
typedef void Recur(const Replay *replay, const Op *op, void *scratch);
void journal_replay(const Replay *replay, Recur *recur, void *scratch);

#endif
