/* A runner's hooks: which there are, the memory that they need, and serving a tap. */
#ifndef HOOKS_HOOKS_H
#define HOOKS_HOOKS_H

#include "backend/backend.h"
#include "gander/hooks.h"
#include "hooks/names.h"

/* What one call of gander_hook_attach() asked for. */
typedef struct Attachment {
    uint64_t id;
    gander_hook call;
    void *user;
    bool reads_only, together;
    gander_indices heads, positions;
    size_t holders; /* Hooks. */
    size_t indices[];
} Attachment;

typedef struct Hook {
    size_t point;
    Match match;
    Attachment *attachment;
} Hook;

/* What effective attention remembers of one sequence, by Probe.first_head plus the head. */
typedef struct Histories {
    struct History *items;
    size_t count, capacity;
} Histories;

void histories_free(Histories *histories);

/* The sequence that a span belongs to. */
typedef struct SpanOwner {
    size_t input;
    size_t position; /* Of the span's first row. Unlike the span's own, it ignores shifts. */
    Histories *histories;
    size_t edited_at; /* The first position whose recurrent state a hook changed, or SIZE_MAX. */
    size_t sequence;
} SpanOwner;

/* The most that any pass of a step has. */
typedef struct Extent {
    size_t rows, spans, keys;
} Extent;

typedef struct Hooks {
    const Device *device;
    const struct Kernels *kernels; /* The CPU's, whatever the device. */
    const Plan *described;         /* The model's own plan, whose points have aliases. */
    Hook *list;                    /* By point, and then by age. */
    size_t count, capacity;
    uint64_t last_id;

    Extent extent;
    SpanOwner *owners; /* The caller fills them in for each pass. */
    size_t owner_capacity;
    uint8_t *memory;
    size_t memory_size;
    gander_error failure; /* Why a tap stopped the step. */
} Hooks;

Hooks hooks_create(const Device *device, const Plan *described);
gander_status hooks_attach(Hooks *hooks, const gander_hook_options *options, uint64_t *id,
                           gander_error *err);
bool hooks_remove(Hooks *hooks, uint64_t id); /* 0 removes all. Returns whether there were any. */
void hooks_free(Hooks *hooks);
const Hook *hooks_at(const Hooks *hooks, size_t point, size_t *count);

/* `plan` is that of these hooks. `n_tokens` are those of all of a step's inputs. */
gander_status hooks_reserve(Hooks *hooks, const Plan *plan, Extent extent, size_t n_tokens,
                            gander_error *err);
gander_status hooks_reserve_histories(const Hooks *hooks, const Plan *plan, Histories *histories,
                                      size_t n_tokens, gander_error *err);
bool hooks_serve(Hooks *hooks, const Plan *plan, const Batch *batch, const Op *tap,
                 float *const values[MAX_OPERANDS]);

/* Fails, with the size, if `bytes` for `what` are more than the system can give. */
gander_status check_affordable(size_t bytes, const char *what, gander_error *err);

/* Sizes that come from a user saturate, and so are refused. */
static inline size_t times(size_t a, size_t b)
{
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static inline size_t plus(size_t a, size_t b)
{
    return a > SIZE_MAX - b ? SIZE_MAX : a + b;
}

#endif
