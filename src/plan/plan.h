/* A model as a flat list of coarse operations, which every backend runs.
 *
 * A model function records the list once (ops.h), passes tidy it (passes.c), and a backend turns it
 * into a program. Each value is [rows, width], one row to a token, and is written once. */
#ifndef PLAN_PLAN_H
#define PLAN_PLAN_H

#include "gander/hooks.h"
#include "plan/op.h"

typedef struct ValueInfo {
    size_t width;
    RowSet rows;
    size_t offset; /* In bytes per row: a buffer for n rows starts at n * offset in its arena. */
} ValueInfo;

/* What a sequence keeps, and where hooks can go. Recording finds these out, so models do not
 * declare them, and they are the same whatever is hooked. */
typedef struct SlotTensor {
    gander_tensor tensor;
    size_t offset; /* In floats, within the sequence's slot. */
} SlotTensor;

/* A position's entry is each head's key, then each head's value. A latent cache has one head, whose
 * `key` is the latent, and whose `value` is the rotated key that all heads share.
 *
 * The caches of one group share pages, and so their memory comes and goes together. */
typedef struct Cache {
    size_t heads, key_size, value_size;
    bool latent;
    size_t layer, group;
    size_t offset, bytes;      /* Its part of a page of its group. Set by device_place_caches(). */
    const char *names[2];      /* Of the keys and the values. */
    const Weight *frequencies; /* Of the RoPE that turned its keys, or NULL. */
    size_t window; /* If set, a query sees only so many positions, its own among them. */
    /* If set, it has keys alone, one for each block of so many tokens. A block's last token writes
     * the entry, in that token's page. */
    size_t block_size;
    size_t block_start; /* The position at which its first block begins: 0, or 1 in a draft head. */
    bool sparse; /* Some attention reads only chosen blocks of it, so a backend may lay it out for
                    that. */
} Cache;

/* The group of the caches that an encoder's plan fills once, and that its decoder's plan reads.
 * Their positions are those of the encoder's input, the source, and their pages are not in the
 * sequence's page table. Both plans record them in the same order, and so lay them out alike. */
#define SOURCE_GROUP SIZE_MAX

static inline size_t entry_key_floats(const Cache *cache)
{
    return cache->heads * cache->key_size;
}

static inline size_t entry_floats(const Cache *cache)
{
    return cache->heads * (cache->key_size + cache->value_size);
}

/* What the host does at a tap; src/hooks has a function for each. */
typedef enum ProbeKind {
    PROBE_VALUE,
    PROBE_NORM,
    PROBE_ROUTER,
    PROBE_RESULTS,
    PROBE_LATENT_HEADS,
    PROBE_ATTENTION,
    PROBE_CHOSEN_BLOCKS,
    PROBE_RECURRENCE_IN,
    PROBE_RECURRENCE_OUT,
    PROBE_PORT, /* A named input or output. Whoever runs the plan serves it, and no hook sees it. */
} ProbeKind;

/* The points of the probes that have several. */
enum { NORM_SCALE, NORM_NORMALIZED };
enum { ROUTER_SCORES, ROUTER_INDICES };
enum { LATENT_Q, LATENT_K, LATENT_V };
enum { ATTENTION_SCORES, ATTENTION_PATTERN };
enum {
    SCAN_WRITE,
    SCAN_ERASE,
    SCAN_DELTA,
    SCAN_STATE,
    SCAN_READ_STATE,
    SCAN_ATTENTION,
    SCAN_CARRIED,
    MAX_PROBE_POINTS,
};

/* A matrix whose product a hook sees head by head. See tap_results(). */
typedef struct HeadResults {
    const Weight *matrix, *factors;
    size_t heads, key_heads;
} HeadResults;

typedef struct Probe {
    ProbeKind kind;
    union {
        Op op; /* The op that it looks into, as it was recorded. */
        HeadResults results;
        const char *port;
    };
    size_t first_head; /* Of a recurrence, among the heads of all the plan's recurrences. */
    size_t points[MAX_PROBE_POINTS];
} Probe;

typedef struct Plan {
    Op *ops;
    ValueInfo *values;
    SlotTensor *slot_tensors;
    Cache *caches;
    gander_point *points;
    Probe *probes;
    size_t n_ops, n_values, n_slot_tensors, n_caches, n_cache_groups, n_points, n_probes;
    size_t slot_floats, journal_floats;
    Value logits;
    size_t arena_row_bytes[ROW_SET_COUNT];

    /* While recording. */
    const bool *hooked;  /* By hook point; NULL for none. */
    size_t layer;        /* Names taps and state; NO_LAYER outside the blocks. */
    size_t pass;         /* Afterwards, the number of the last one. */
    const char *stack;   /* What comes before the layer in a hook point's name. */
    bool in_encoder;     /* Its rows are the tokens of the source. */
    size_t cache_group;  /* For the next attention's cache. A model may set it, counting from 0. */
    size_t skipped_keys; /* For the next attention; see AttentionOp. */
    bool hides_points;   /* While it is set, taps add no hook points. */
    bool keeps_no_slot;  /* A block takes its window as an input, and gives its newest row out. */
    bool out_of_memory;  /* Sticky, so that models need no checks. */
    size_t op_capacity, value_capacity, slot_tensor_capacity, cache_capacity;
    size_t point_capacity, probe_capacity, n_recurrent_heads;
    Arena names;
} Plan;

#define NO_LAYER GANDER_NO_LAYER
#define NO_POINT SIZE_MAX

void plan_begin(Plan *p, const bool *hooked);
void plan_free(Plan *p);

/* Forgets all that has been recorded but the hook points, so that two plans can number theirs
 * together. */
void plan_keep_only_points(Plan *p);

/* Leaves only the ops of one pass, before the plan is optimised. Hook points keep their numbers. */
void plan_keep_pass(Plan *p, size_t pass);

Value plan_add_value(Plan *p, size_t width);
void plan_add_op(Plan *p, const Op *op);
const char *plan_name(Plan *p, const char *format, ...) PRINTF_LIKE(2); /* The plan owns it. */

static inline size_t plan_width(const Plan *p, Value x)
{
    return x ? p->values[x].width : 0;
}

/* The name of the input or output that a tap stands for, or NULL if it serves hooks. */
static inline const char *port_name(const Plan *p, const Op *tap)
{
    const Probe *probe = &p->probes[tap->tap.probe];
    return probe->kind == PROBE_PORT ? probe->port : NULL;
}

/* How many rows an op with a STATE_WINDOW keeps. */
static inline size_t window_rows(const Plan *p, const Op *op)
{
    return op->slot.count / p->values[op->inputs[0]].width;
}

/* One line for each op. Released with free(); NULL when out of memory. */
char *plan_print(const Plan *p);

/* ---- passes.c: no pass changes a bit of any result ---- */

/* Drops what nobody reads, folds bias, activation and residual into matmuls, narrows ops to the
 * wanted rows, and sorts the rest into stages. It also reports a failure while recording. */
gander_status plan_optimize(Plan *p, gander_error *err);

/* Finds the stages anew, after a change to an optimised plan. No op passes a tap. */
gander_status plan_restage(Plan *p, gander_error *err);

/* The buffers in use in one arena, by offset. The list has room for all that ever come. */
typedef struct LiveBuffer {
    size_t start, end, last_stage;
} LiveBuffer;

typedef struct LiveBuffers {
    LiveBuffer *list;
    size_t count;
} LiveBuffers;

/* Drops the buffers whose last reader ran before `stage`. Then it adds one of `size` bytes in the
 * first gap that is large enough, and returns its offset. */
size_t place_buffer(LiveBuffers *live, size_t stage, size_t size, size_t last_stage);

/* Sets each value's offset and the arenas' sizes, given the bytes that a backend needs for one row
 * of each value. Values whose stages do not overlap share memory. */
gander_status plan_assign_buffers(Plan *p, const size_t *row_bytes, gander_error *err);

#endif
