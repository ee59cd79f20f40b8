/* From a plan's ops to a GPU's launches, for steps of one shape.
 *
 * It runs twice. The first time finds the buffers and their lives, so that those which never meet
 * can share memory; the second has their addresses. No choice depends on an address. */
#ifndef BACKEND_GPU_LOWER_H
#define BACKEND_GPU_LOWER_H

#include "backend/gpu/shard.h"

/* Slots and pages are found through the step's tables, so their ranges stand for every sequence. */
typedef enum Space { SPACE_MEMORY, SPACE_SLOT, SPACE_CACHE } Space;

typedef struct Access {
    size_t launch;
    Space space;
    uint64_t start, end; /* In addresses, floats of a slot, or caches. */
    bool writes;
} Access;

/* Puts a barrier before each launch that touches what another has since the last barrier, unless
 * both only read it. The accesses are in the order of their launches. Validation layers cannot
 * check the result, as they do not see hazards through device addresses. */
void place_barriers(GpuLaunch *launches, const Access *accesses, size_t n_accesses);

/* All that the launches depend on. Bounds are rounded up, so that steps often share a shape. */
typedef struct StepShape {
    size_t n_rows[ROW_SET_COUNT], longest[ROW_SET_COUNT], n_spans;
    size_t n_keys, n_source_keys; /* The most positions in any sequence, and in any source. */
    size_t n_pages;               /* In all the page tables. */
    size_t n_journaled;
    size_t keeps_logits, draws; /* Flags, as wide as the rest so that shapes compare as bytes. */
    size_t has_embeddings, follows_images; /* Some row is an image's; some sequence has one. */
} StepShape;

/* The I/O buffer is the host memory through which a step's inputs and results pass. These are the
 * offsets of its parts. The tables come first, so that one copy takes them all to the GPU. */
typedef struct IoLayout {
    size_t spans[ROW_SET_COUNT], rows[ROW_SET_COUNT], draws, pages, tables_bytes;
    size_t drawn, journal;
    size_t supplied; /* The result of each op that is_supplied(), in order. */
    size_t values;   /* Those of a tap, one after the other; or the logits. */
    size_t bytes;
} IoLayout;

typedef uint32_t BufferId; /* A Value, or one of the lowering's own after those. */

typedef struct Buffer {
    uint64_t bytes;
    size_t first, last; /* The launches that use it, counted from 1. 0 if none does. */
    size_t writer;      /* The latest. */
    GpuAddress address;
} Buffer;

/* One list of launches. It ends for the host to act at a tap, or so that it is not too long. */
typedef struct Submit {
    size_t end;
    const Op *tap;
    Commands commands; /* Lowering sets its counts, and the program records its list. */
} Submit;

/* What is known of a value. */
typedef struct ValueSource {
    Value same; /* Itself, or the value of which it selects every row. */
    const Op *producer;
    size_t n_readers, n_products; /* The latter multiply it by a matrix. */
    const Op *last_reader;
    bool folded;           /* Products compute it for themselves. */
    BufferId order, tiles; /* Of a choice of experts, once it is grouped. */
    uint32_t n_tiles;
} ValueSource;

typedef struct Lowering {
    const Shard *shard;
    Gpu *gpu;
    const Plan *plan;
    GpuAddress turns; /* For GPU_OP_ANGLES. */
    StepShape shape;
    IoLayout io;
    GpuAddress host; /* The address of the I/O buffer. */

    ValueSource *sources;
    Buffer *buffers;
    GpuLaunch *launches;
    Access *accesses;
    Submit *submits;
    size_t n_buffers, n_launches, n_accesses, n_submits;
    size_t buffer_capacity, launch_capacity, access_capacity, submit_capacity;
    BufferId tables, journal;
    bool placed;        /* This is the second run, in which buffers have addresses. */
    bool out_of_memory; /* Sticky. What is written meanwhile goes to `spare`. */
    GpuLaunch spare;

    /* The latest launch, if more may join it. */
    GpuLaunch *open;
    RowSet open_rows;
    size_t open_stage;
    uint64_t open_work;                 /* Multiply-adds. */
    size_t grain, least_slices, widest; /* Of an open chain; see ChainOp. */

    const Op *unkept; /* A folded shift that has yet to store its token. */
    Submit list;      /* The one being filled. */
    uint64_t work;    /* Its multiply-adds, but for the open launch's. */
    bool has_tables;
} Lowering;

/* The caller sets the first five fields, and then the addresses between the two passes. */
gander_status lower(Lowering *l, gander_error *err);
void lowering_free(Lowering *l);

/* A program keeps the turns of each OP_ANGLES, in order. These bytes of them come before `op`. */
static inline size_t turns_offset(const Plan *plan, const Op *op)
{
    size_t bytes = 0;
    for (const Op *earlier = plan->ops; earlier < op; earlier++)
        if (earlier->kind == OP_ANGLES)
            bytes += earlier->angles.frequencies->columns * sizeof(uint64_t);
    return bytes;
}

/* Whether the host supplies the op's result. It has the tables of lookups and the embeddings of
 * images. And after an image it computes the angles, so that kernels know only one position. */
static inline bool is_supplied(const StepShape *shape, const Op *op)
{
    return op->kind == OP_LOOKUP || (op->kind == OP_EMBED && shape->has_embeddings) ||
           (op->kind == OP_ANGLES && shape->follows_images);
}

/* These bytes of such results come before that of `op`. */
static inline size_t supplied_offset(const Plan *plan, const StepShape *shape, const Op *op)
{
    size_t floats = 0;
    for (const Op *earlier = plan->ops; earlier < op; earlier++)
        if (is_supplied(shape, earlier))
            floats += shape->n_rows[earlier->rows] * plan_width(plan, earlier->out[0]);
    return floats * sizeof(float);
}

static inline size_t tap_value_bytes(const Plan *plan, const StepShape *shape, const Op *tap,
                                     size_t index)
{
    return shape->n_rows[tap->rows] * plan_width(plan, tap->out[index]) * sizeof(float);
}

Buffer *buffer_of(const Lowering *l, BufferId x);

/* Gives each buffer an offset in one arena, as its address, and returns the arena's size. */
gander_status pack_buffers(Lowering *l, uint64_t *bytes, gander_error *err);

#endif
