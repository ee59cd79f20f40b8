#ifndef RUNTIME_STATE_H
#define RUNTIME_STATE_H

#include "base/file.h"
#include "gander/state.h"
#include "hooks/hooks.h"
#include "runtime/model.h"
#include "runtime/sequence_images.h"

typedef enum MarkKind {
    MARK_COPIED,     /* `slot` is a copy in host memory. */
    MARK_IN_PLACE,   /* No copy: the step does not write the state's slot, and the rewind does. */
    MARK_ON_DEVICES, /* `slot` is a copy that only the GPUs have. */
} MarkKind;

/* A place that a state can be rewound to. Its memory is kept for reuse when `is_set` is cleared. */
typedef struct Mark {
    bool is_set, has_logits;
    MarkKind kind;
    bool is_kept; /* A draft's mark will become MARK_COPIED, since host memory has its slot. */
    size_t position, reach;
    float *slot, *logits, *journal;
    size_t capacity; /* Of the journal, in tokens. */
} Mark;

/* The pages of an encoder-decoder's prompt; see source.h. Forks share them. */
typedef struct SourcePages {
    uint8_t **pages;
    size_t n_pages;
} SourcePages;

struct gander_state {
    const gander_model *model;
    float *slot; /* The recurrent tensors. */
    /* The page table. Forks share a page until one writes to it. A page that a sliding window has
     * passed is NULL. */
    uint8_t **pages;
    uint8_t **spares; /* During a step: zeroed pages, for its windows to slide into. */
    size_t n_spares, spare_capacity;
    SourcePages source;
    int32_t *tokens;
    SequenceImages images;
    float *logits;
    size_t position, n_pages, page_capacity, token_capacity;
    size_t dropped, keep; /* The tokens that context shifts have dropped, and that they keep. */
    size_t shifted_at;    /* The position at the latest shift. */
    size_t turned_back;   /* The shifts' sum in RoPE's positions, which an image has fewer of. */
    size_t earliest;      /* The windows have the rows for this position and all later ones. */
    Mark mark;
    Histories histories; /* Kept only while effective attention is hooked. */
    char *note;
    /* The sampler that the last step ran on a GPU. It may be freed, so it is only compared. */
    const DeviceSampler *sampled_for;
    uint64_t lent_hash; /* The slot's hash when it was lent, to notice an edit. */
    bool has_logits;    /* The last step made some. They may be stale: see state_has_logits(). */
    bool slot_lent;     /* Since that step, the caller was given a pointer into the slot. */
    bool cache_edited;  /* Since that step, the caller wrote to the KV cache. */
    bool
        lacks_windows; /* While it is loaded in parts: the segments have the windows' first rows. */
    bool invalid;
    bool in_step; /* To notice a state that is given twice. */
};

/* The memory that a state holds apart from its pages, and the part of that which is its mark. */
size_t state_own_bytes(const gander_state *state);
size_t mark_bytes(const gander_state *state);

gander_status state_check_valid(const gander_state *state, gander_error *err);

/* Checks a state that is in host memory. Of the KV cache it reads only the last token's entries. A
 * NaN at any position reaches those through attention, unless it is in the last layer. */
bool state_is_finite(const gander_state *state);

/* The tokens that the KV cache holds. */
static inline size_t state_cached(const gander_state *state)
{
    return state->position - state->dropped;
}

/* What the prefix cache knows its tokens by; see sequence_images.h. */
static inline const int32_t *state_keys(const gander_state *state)
{
    return state->images.keys ? state->images.keys : state->tokens;
}

/* For the tokens that it holds, and for `n_more` whose images the running step has noted. */
static inline ImagePositions state_image_positions(const gander_state *state, size_t n_more)
{
    const SequenceImages *images = &state->images;
    return (ImagePositions){images->places,
                            places_before(images->places, images->count, state->position + n_more),
                            state->dropped, state->turned_back};
}

static inline uint8_t *state_page(const gander_state *state, const Cache *cache, size_t position)
{
    const Span span = {.pages = state->pages, .source_pages = state->source.pages};
    return span_page(&state->model->plan, cache, &span, position);
}

/* Where the cache's rows begin, for a sequence that has cached `n_cached` tokens. */
static inline size_t window_start(const Cache *cache, size_t n_cached)
{
    return cache->window && n_cached > cache->window ? n_cached - cache->window : 0;
}

/* How many more tokens fit before the context is full. */
static inline size_t state_room(const gander_state *state)
{
    size_t context = state->model->info.context;
    return context ? context - state_cached(state) : SIZE_MAX;
}

/* Whether an input is a prefill, and not the single token of a decode. */
static inline bool is_prefill(size_t n_tokens)
{
    return n_tokens > 1;
}

static inline size_t journal_bytes(const gander_model *model, size_t n_tokens)
{
    return n_tokens * model->plan.journal_floats * sizeof(float);
}

/* Whether it has logits that no edit has made stale. */
bool state_has_logits(const gander_state *state);

/* ---- Pages and device memory ---- */

/* The prefix cache counts each shared page once. This adds `change`, which is 1, -1 or 0, to the
 * count of each of the state's pages. It returns the bytes of those that nobody else counts. */
size_t state_count_pages(const gander_state *state, int change);

/* Adds the bytes of each page to *cached if a prefix cache has counted it, and otherwise to *own.
 * It leaves out the pages that an earlier call with the same `visit` has added, unless that is 0.
 */
void state_visit_pages(const gander_state *state, uint64_t visit, uint64_t *own, uint64_t *cached);

/* Copies each page that it shares. A page has one count, so two prefix caches must not share it. */
gander_status state_unshare(gander_state *state, gander_error *err);

/* Gets all the host memory that `n_tokens` more need, and sole use of the pages that they go in. A
 * step then gets the device memory for them too. */
gander_status state_reserve(gander_state *state, size_t n_tokens, gander_error *err);
gander_status state_reserve_on_devices(gander_state *state, size_t n_tokens, gander_error *err);

/* As state_reserve(), for a step whose batches have at most `chunk` tokens. A window gets only the
 * pages that it needs at one time, and reuses them. So the step calls state_place_pages() before
 * each batch and state_slide_windows() after it, and state_free_spares() however it ends. */
gander_status state_reserve_step(gander_state *state, size_t n_tokens, size_t chunk,
                                 gander_error *err);
void state_place_pages(gander_state *state, size_t n_tokens);
void state_slide_windows(gander_state *state);
void state_free_spares(gander_state *state);

/* Gives an empty state the pages of a sequence that has cached `n_cached` tokens. */
gander_status state_create_pages(gander_state *state, size_t n_cached, gander_error *err);

/* About how much memory the pages for so many tokens of one sequence take. */
uint64_t kv_bytes(const gander_model *model, size_t n_tokens);

/* Frees the device memory of the slot, until a step needs it again. It does the same for each page
 * whose holders are all counted, since any other holder may be in a step. */
gander_status state_leave_devices(const gander_state *state, gander_error *err);

/* These bring the host's copy of the logits, or of the whole state, up to date with the devices. */
gander_status state_fetch_logits(const gander_state *state, gander_error *err);
gander_status state_fetch(const gander_state *state, gander_error *err);

/* These copy the entry_floats() of one position, or of one block in a cache of blocks, out of or
 * into host memory. After writing, the caller tells the devices which positions have changed. */
void state_read_entry(const gander_state *state, const Cache *cache, size_t index, float *entry);
void state_write_entry(const gander_state *state, const Cache *cache, size_t index,
                       const float *entry);
void state_pages_changed(gander_state *state, size_t first, size_t end);

/* ---- Rewinding and context shifts ---- */

/* A window keeps the rows for so many earlier positions, so that it takes back a draft or a stop
 * string without a mark. */
enum { WINDOW_SLACK = LONGEST_DRAFT + 1 };

/* Moves the mark to a fork that was just made, if that has the rows which the mark needs. */
void state_move_mark(gander_state *state, gander_state *fork);

/* Whether state_mark_for_draft() works on the model's devices. */
bool can_mark_for_draft(const gander_model *model);

/* Sets a cheap mark, for one step of at most `n_tokens` that is a single batch. After that step the
 * caller must call rewind_draft() before anything else, even to keep every token. Returns false
 * when out of memory. */
bool state_mark_for_draft(gander_state *state, size_t n_tokens);

/* Before that rewind, asks for the mark to outlast it, as an ordinary one. It may fail silently. */
void state_keep_draft_mark(gander_state *state);

/* Ends such a mark without a rewind, after a failure. The state may then be invalid. */
void state_abandon_draft(gander_state *state);

/* gander_state_rewind(), on the threads of the CPU's `program` unless that is NULL. */
gander_status state_rewind(gander_state *state, size_t position, Program *program,
                           gander_error *err);

/* Completes a rewind that has brought the slot to `position` on the GPUs. */
void state_note_rewind(gander_state *state, size_t position);

/* Whether the state can be rewound to `position`. If so, it can also be forked as it was there. */
bool state_reaches(const gander_state *state, size_t position);
gander_status state_fork_at(const gander_state *state, size_t position, gander_state **out,
                            gander_error *err);

/* The journal knows nothing of a hook's edit, so the mark reaches no further than `position`. */
void mark_end_at(gander_state *state, size_t position);

/* Returns how many of the next tokens go in the journal, and sets *rows to where they go. */
size_t mark_journal(const gander_state *state, float **rows);

/* How many of its first tokens a context shift keeps. */
size_t state_kept(const gander_state *state);

/* A shift needs the pages that state_reserve_step() gets for the tokens that cause it. */
size_t shift_scratch_floats(const gander_model *model);
gander_status state_shift(gander_state *state, float *scratch, gander_error *err);

/* ---- What the prefix cache needs of state files ---- */

typedef struct StateSummary {
    int32_t *tokens;
    SequenceImages images;
    size_t position, dropped, shifted_at, turned_back, keep;
    size_t first_row; /* This and `is_segment` are as in StatePart. */
    bool has_logits, is_segment;
    uint64_t file_bytes;
} StateSummary;

void state_summary_free(StateSummary *summary);

static inline const int32_t *summary_keys(const StateSummary *summary)
{
    return summary->images.keys ? summary->images.keys : summary->tokens;
}

/* Reads a file's header and tokens alone, so the checksum is not checked. */
gander_status state_file_summary(const gander_model *model, const char *path, StateSummary *out,
                                 gander_error *err);

/* What a file holds of a state. A zeroed StatePart is all of it, which is an ordinary state file.
 * A window that slides is never divided: like a recurrent tensor, it goes whole with the snapshot.
 */
typedef struct StatePart {
    size_t first_row;                /* The KV cache's rows before this one are left out. */
    bool is_segment;                 /* So is all else but the tokens. */
    const atomic_bool *is_cancelled; /* Once it is set, saving stops. It may be NULL. */
} StatePart;

/* How many rows of the state's KV cache can go in segments. */
size_t state_segment_rows(const gander_state *state);

/* At least the size of the file that state_save_part() would write, and little more. */
uint64_t state_part_bytes(const gander_state *state, StatePart part);
gander_status state_save_part(const gander_state *state, StatePart part, const char *path,
                              gander_error *err);

/* These two take over `bytes`, and after a failure `state` can only be freed. The first fills an
 * empty state from a file that must begin at `first_row`. The second then adds the rows from
 * `first_row` up to `end_row` from a segment, which must begin there and have the same tokens. */
gander_status state_load_part(gander_state *state, Mapping bytes, size_t first_row,
                              gander_error *err);
gander_status state_load_segment(gander_state *state, Mapping bytes, size_t first_row,
                                 size_t end_row, gander_error *err);

#endif
