/* The forward half of a gradient: it runs a model on chunks of one sequence, and keeps the values
 * that the backward pass reads.
 *
 * Only one chunk's values are held at a time. A first pass leaves the KV cache and a checkpoint of
 * the recurrent state at the start of each chunk, from which any chunk can be computed again. */
#ifndef GRADIENT_TAPE_H
#define GRADIENT_TAPE_H

#include "runtime/runner.h"

#define NOT_KEPT SIZE_MAX

typedef struct Tape {
    const gander_state *start;
    size_t n_tokens, chunk;
    bool has_logits;                  /* Only a metric needs them. */
    const float **added;              /* By hook point: what is added there, or NULL. */
    Device device;                    /* The model's, in F32 throughout. */
    SideProgram first_pass, recorder; /* The second copies out the values that are kept. */
    size_t *offsets;                  /* By value, in floats for each row; or NOT_KEPT. */
    size_t row_floats;

    int32_t *tokens; /* Those of `start`, and then the new ones. */
    uint8_t **pages;
    float *checkpoints, *slot, *values;
    uint32_t *span_of_row;

    /* The chunk that ran last. */
    const Plan *running;
    size_t first_token;
    Span spans[ROW_SET_COUNT];
    Batch batch;
} Tape;

/* Hands out the parts of one allocation. With no `memory`, it only adds up their sizes. */
typedef struct Carver {
    uint8_t *memory;
    size_t size;
} Carver;

static inline void *carve_out(Carver *carver, size_t count, size_t size)
{
    size_t at = carver->size;
    carver->size = plus(at, plus(times(count, size), CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE);
    return carver->memory ? carver->memory + at : NULL;
}

/* Records the model's plan without optimising it, and drops the ops that the logits do not need.
 * Even after a failure, the caller passes it to plan_free(). */
gander_status record_for_gradients(const gander_model *model, const bool *hooked, Plan *plan,
                                   gander_error *err);

/* Compiles both programs. `hooked` marks the points that get a tap, among them those of `added`.
 * `kept` marks which of the `n_values` of record_for_gradients()'s plan the tape is to hold. Even
 * after a failure, the caller passes the tape to tape_free(). */
gander_status tape_compile(Tape *tape, const bool *hooked, const bool *kept, size_t n_values,
                           gander_error *err);
void tape_free(Tape *tape);

/* The memory that each token of a chunk takes: in all, and in the programs alone. */
size_t tape_row_bytes(const Tape *tape);
size_t tape_program_row_bytes(const Tape *tape);

/* These need `chunk`. The memory is zeroed. */
void tape_lay_out(Tape *tape, Carver *carver);
gander_status tape_begin(Tape *tape, const int32_t *tokens, gander_error *err);

static inline size_t tape_chunks(const Tape *tape)
{
    return divide_up(tape->n_tokens, tape->chunk);
}

/* Runs a chunk only to make the checkpoint of the next. Chunks come in order. */
void tape_advance(Tape *tape, size_t chunk);

/* Runs a chunk from its checkpoint, and keeps its values. */
void tape_record(Tape *tape, size_t chunk);

/* The slot before the chunk that ran last. */
static inline const float *tape_checkpoint(const Tape *tape)
{
    size_t chunk = tape->first_token / tape->chunk;
    return chunk ? tape->checkpoints + (chunk - 1) * tape->recorder.plan.slot_floats
                 : tape->start->slot;
}

/* Where one head of one of the chunk's rows begins, in a tensor for all tokens of a hook point. */
size_t tape_cell(const Tape *tape, size_t index, size_t row, size_t head);

/* The keys and then the values that a cache holds for a position. */
void tape_read_entry(const Tape *tape, size_t index, size_t position, float *entry);

#endif
