/* A runner's hooks: finding their points, keeping their list, and serving a tap. */
#ifndef HOOKS_HOOKS_H
#define HOOKS_HOOKS_H

#include "backend/backend.h"
#include "gander/hooks.h"

/* ---- From what a user asks for to hook points ---- */

/* Gives the points TransformerLens's other names for them. */
gander_status add_aliases(Plan *plan, gander_error *err);

gander_status find_point(const Plan *plan, const char *name, size_t *index, gander_error *err);

/* Copies a caller's selection, but not its lists, and fails unless it chooses something. */
gander_status selection_read(const Plan *plan, const gander_selection *given, gander_selection *out,
                             gander_error *err);

/* What a selection takes of one point. */
typedef struct Match {
    const char *name; /* The name or alias that matched, or NULL if none did. */
    size_t n_heads;   /* How many heads the hook is shown. */
    size_t group;     /* The selection's head h is the point's head h / group. */
} Match;

Match selection_match(const Plan *plan, const gander_selection *selection,
                      const gander_point *point);

/* How many chosen indices are below `limit`. */
size_t indices_below(gander_indices indices, size_t limit);

static inline bool indices_have(gander_indices indices, size_t index)
{
    size_t at = indices_below(indices, index);
    return !indices.count || (at < indices.count && indices.items[at] == index);
}

static inline size_t index_at(gander_indices indices, size_t i)
{
    return indices.count ? indices.items[i] : i;
}

/* A point without heads counts as one head. */
static inline size_t point_heads(const gander_point *point)
{
    return point->has_heads ? point->token.shape[0] : 1;
}

static inline gander_indices heads_at(const gander_point *point, gander_indices heads)
{
    return point->has_heads ? heads : (gander_indices){0};
}

/* The size of a cell: the numbers that one head has for one token. */
size_t point_cell(const gander_point *point, size_t keys);

/* The shape of a point's activation with these numbers of tokens, chosen heads and keys. */
gander_tensor point_tensor(const gander_point *point, size_t n_tokens, size_t heads, size_t keys);

/* ---- The hooks of a runner ---- */

/* What one call of gander_hook_attach() asked for. */
typedef struct Attachment {
    uint64_t id;
    gander_hook call;
    void *user;
    bool reads_only, together;
    gander_indices heads, positions;
    size_t holders; /* How many Hooks point to it. */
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
    size_t position; /* Of the span's first row. Unlike Span.position, it ignores context shifts. */
    Histories *histories;
    size_t edited_at; /* The first position whose recurrent state a hook changed, or SIZE_MAX. */
    size_t sequence;
} SpanOwner;

/* The most rows, spans and keys that any batch of a step has. */
typedef struct Extent {
    size_t rows, spans, keys;
} Extent;

typedef struct Hooks {
    const Device *device;
    const struct Kernels *kernels; /* The CPU's, whatever the device. */
    const Plan *model_plan;        /* The model's own plan, whose points have aliases. */
    Hook *list;                    /* By point, and then by age. */
    size_t count, capacity;
    uint64_t last_id;

    Extent extent;
    SpanOwner *owners; /* One for each span. The caller fills them in for each batch. */
    size_t owner_capacity;
    uint8_t *memory;
    size_t memory_size;
    gander_error failure; /* Why a tap stopped the step. */
} Hooks;

Hooks hooks_create(const Device *device, const Plan *model_plan);
gander_status hooks_attach(Hooks *hooks, const gander_hook_options *options, uint64_t *id,
                           gander_error *err);
bool hooks_remove(Hooks *hooks, uint64_t id); /* 0 removes all. Returns whether there were any. */
void hooks_free(Hooks *hooks);
const Hook *hooks_at(const Hooks *hooks, size_t point, size_t *count);

/* `plan` has the taps of these hooks, and `n_tokens` counts the tokens of all of a step's
 * inputs. */
gander_status hooks_reserve(Hooks *hooks, const Plan *plan, Extent extent, size_t n_tokens,
                            gander_error *err);
gander_status hooks_reserve_histories(const Hooks *hooks, const Plan *plan, Histories *histories,
                                      size_t n_tokens, gander_error *err);

/* Runs a tap's probe, which calls the hooks. If it returns false, hooks->failure says why. */
bool hooks_serve(Hooks *hooks, const Plan *plan, const Batch *batch, const Op *tap,
                 float *const values[MAX_OPERANDS]);

/* Fails, with the size, if `bytes` for `what` are more than the system can give. */
gander_status check_affordable(size_t bytes, const char *what, gander_error *err);

/* These saturate, so that a huge size from a user is refused and cannot wrap around. */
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
