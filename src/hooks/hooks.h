/* A runner's hooks: which there are, the memory that they need, and serving a tap. */
#ifndef HOOKS_HOOKS_H
#define HOOKS_HOOKS_H

#include "backend/backend.h"
#include "gander/hooks.h"
#include "hooks/names.h"
#include "hooks/trail.h"

/* What one call of gander_hook_attach() asked for. */
typedef struct Client {
    uint64_t id;
    gander_hook call;
    void *user;
    bool reads_only, together;
    gander_indices heads, positions;
    size_t holders; /* Hooks. */
    size_t indices[];
} Client;

typedef struct Hook {
    size_t point;
    Match match;
    Client *client;
} Hook;

/* The sequence that a span belongs to. */
typedef struct Subject {
    size_t input;
    size_t position; /* Of the span's first row. Unlike the span's own, it ignores shifts. */
    Trails *trails;
    size_t edited_at; /* The first position whose recurrent state a hook changed, or SIZE_MAX. */
    size_t sequence;
} Subject;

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
    Subject *subjects; /* The caller fills them in for each pass. */
    size_t subject_capacity;
    uint8_t *memory;
    size_t memory_size;
    gander_error failure; /* Why a tap stopped the step. */
} Hooks;

/* list.c */
Hooks hooks_create(const Device *device, const Plan *described);
gander_status hooks_attach(Hooks *hooks, const gander_hook_options *options, uint64_t *id,
                           gander_error *err);
bool hooks_remove(Hooks *hooks, uint64_t id); /* 0 removes all. Returns whether there were any. */
void hooks_free(Hooks *hooks);
const Hook *hooks_at(const Hooks *hooks, size_t point, size_t *count);

/* serve.c. `plan` is that of these hooks. `n_tokens` are those of all of a step's inputs. */
gander_status hooks_reserve(Hooks *hooks, const Plan *plan, Extent extent, size_t n_tokens,
                            gander_error *err);
gander_status hooks_reserve_trails(const Hooks *hooks, const Plan *plan, Trails *trails,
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
