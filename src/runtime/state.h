#ifndef RUNTIME_STATE_H
#define RUNTIME_STATE_H

#include "gander/state.h"
#include "hooks/trail.h"
#include "runtime/model.h"

/* A place that a state can be rewound to; see rewind.c. Its memory outlasts `is_set`. */
typedef struct Mark {
    bool is_set, has_logits;
    size_t position, reach;
    float *slot, *logits, *journal;
    size_t capacity; /* Of the journal, in tokens. */
} Mark;

struct gander_state {
    const gander_model *model;
    float *slot;     /* The recurrent tensors. */
    uint8_t **pages; /* Of the KV cache. Forks share them until one writes. */
    int32_t *tokens;
    float *logits;
    size_t position, n_pages, page_capacity, token_capacity;
    size_t dropped, keep; /* See shift.c. */
    size_t shifted_at;    /* The position at the latest shift. */
    Mark mark;
    Trails trails; /* While effective attention is hooked. */
    char *note;
    const Draw *drawn_for; /* Whose token the step that made the logits drew. Never followed. */
    uint64_t lent_hash;    /* Of the slot when it was lent, by which an edit is noticed. */
    bool has_logits;       /* The last step made some. They may be stale: see state_has_logits(). */
    bool slot_lent;        /* Since that step, the caller was given a pointer into the slot. */
    bool cache_edited;     /* Since that step, the caller wrote to the KV cache. */
    bool invalid;
    bool in_step; /* To notice a state that is given twice. */
};

/* A fork as it was at `position`, which `state` reaches. */
gander_status state_fork_at(const gander_state *state, size_t position, gander_state **out,
                            gander_error *err);

/* The memory that a state holds, apart from its pages. */
size_t state_own_bytes(const gander_state *state);

/* For a cache that must count shared pages once: each returns the bytes of the pages that are now
 * counted for the first time, or no longer. */
size_t state_count_pages(const gander_state *state);
size_t state_uncount_pages(const gander_state *state);
size_t state_uncounted_bytes(const gander_state *state);

/* For a model on GPUs: moves the slot to host memory until a step needs it, and those pages whose
 * holders are all counted. Any other holder may be in a step. */
gander_status state_leave_devices(const gander_state *state, gander_error *err);

/* Gets sole use of all its pages. A page has one count, so two caches must not share it. */
gander_status state_unshare(gander_state *state, gander_error *err);

/* Gets all the memory that `n_tokens` more need, and sole use of the pages that they go in. */
gander_status state_reserve(gander_state *state, size_t n_tokens, gander_error *err);

gander_status state_check_valid(const gander_state *state, gander_error *err);

/* state_cache.c. For a state in host memory. Of the KV cache it reads only the last token's
 * entries, which a NaN at any position reaches through attention, but for one in the last layer. */
bool state_is_finite(const gander_state *state);

/* The tokens that the KV cache holds. */
static inline size_t state_cached(const gander_state *state)
{
    return state->position - state->dropped;
}

/* How many more tokens fit before the context is full. */
static inline size_t state_room(const gander_state *state)
{
    size_t context = state->model->info.context;
    return context ? context - state_cached(state) : SIZE_MAX;
}

/* A prompt, as against the one token of a reply. */
static inline bool is_prefill(size_t n_tokens)
{
    return n_tokens > 1;
}

/* state_devices.c. A slot or a page: zeroed, and NULL when out of memory. A page has a cache line
 * before it, all but the end of which is state.c's. */
void *block_create(const gander_model *model, BlockKind kind);
void block_free(const gander_model *model, BlockKind kind, void *block);

/* The host fetches what it is about to read or partly write, and tells what it has written. Without
 * a GPU these do nothing. Pages are given by the positions that they hold. */
gander_status block_fetch(const gander_model *model, BlockKind kind, void *block,
                          gander_error *err);
gander_status state_fetch_pages(const gander_state *state, size_t first, size_t end,
                                gander_error *err);
gander_status state_fetch_logits(const gander_state *state, gander_error *err);
gander_status state_fetch(const gander_state *state, gander_error *err); /* All three. */
void block_changed(const gander_model *model, void *block, bool to_zeros);
void state_pages_changed(gander_state *state, size_t first, size_t end);
void state_logits_changed(gander_state *state);

/* After state_reserve(), for a step. */
gander_status state_reserve_on_devices(gander_state *state, size_t n_tokens, gander_error *err);

/* Whether it has logits that no edit has made stale. */
bool state_has_logits(const gander_state *state);

/* rewind.c */
bool state_reaches(const gander_state *state, size_t position);
size_t mark_bytes(const gander_state *state);

/* Gives `to`, which may be `past` itself, the position, slot and logits that `past` had. */
gander_status state_recall(const gander_state *past, size_t position, gander_state *to,
                           gander_error *err);

/* The journal knows nothing of a hook's edit, so the mark reaches no further than `position`. */
void mark_end_at(gander_state *state, size_t position);

/* How many of the next tokens go in the journal, and where. */
size_t mark_journal(const gander_state *state, float **rows);

/* shift.c. A shift needs the pages that state_reserve() gets for the tokens that cause it. */
size_t state_kept(const gander_state *state);
size_t shift_scratch_floats(const gander_model *model);
gander_status state_shift(gander_state *state, float *scratch, gander_error *err);

#endif
