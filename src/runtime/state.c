#include "runtime/state.h"

#include "backend/gpu/spread.h"

#include <stdatomic.h>
#include <string.h>
#include <xxhash.h>

enum { FIRST_TOKEN_CAPACITY = 4096 };

/* The cache line before a page. */
typedef struct PageHeader {
    atomic_size_t holders;  /* States. */
    atomic_size_t counters; /* Those of them that a prefix cache has counted. */
} PageHeader;

static PageHeader *header_of(uint8_t *page)
{
    return (PageHeader *)(page - CACHE_LINE);
}

static atomic_size_t *holders(uint8_t *page)
{
    return &header_of(page)->holders;
}

/* Zeroed, because attention multiplies the unused part by shares of 0. */
static uint8_t *page_create(const gander_model *model)
{
    uint8_t *page = block_create(model, BLOCK_PAGE);
    if (!page)
        return NULL;
    atomic_init(holders(page), 1);
    atomic_init(&header_of(page)->counters, 0);
    return page;
}

static void page_release(const gander_model *model, uint8_t *page)
{
    if (atomic_fetch_sub(holders(page), 1) == 1)
        block_free(model, BLOCK_PAGE, page);
}

gander_status gander_state_create(const gander_model *model, gander_state **out, gander_error *err)
{
    *out = NULL;
    gander_state *state = mem_alloc(1, sizeof *state);
    if (!state)
        return FAIL_MEMORY(err);
    state->model = model;
    state->slot = block_create(model, BLOCK_SLOT);
    state->logits = mem_alloc(model->info.vocabulary, sizeof *state->logits);
    if (!state->slot || !state->logits ||
        !RESERVE(state->tokens, state->token_capacity, FIRST_TOKEN_CAPACITY)) {
        gander_state_free(state);
        return FAIL_MEMORY(err);
    }
    *out = state;
    return GANDER_OK;
}

gander_status state_fork_at(const gander_state *state, size_t position, gander_state **out,
                            gander_error *err)
{
    gander_state *fork;
    TRY(gander_state_create(state->model, &fork, err));
    size_t n_pages = min_size(state->n_pages, divide_up(position - state->dropped, PAGE_TOKENS));
    bool has_room = RESERVE(fork->tokens, fork->token_capacity, position) &&
                    RESERVE(fork->pages, fork->page_capacity, n_pages);
    gander_status status = has_room ? state_recall(state, position, fork, err) : FAIL_MEMORY(err);
    if (status != GANDER_OK) {
        gander_state_free(fork);
        return status;
    }
    for (; fork->n_pages < n_pages; fork->n_pages++) {
        fork->pages[fork->n_pages] = state->pages[fork->n_pages];
        atomic_fetch_add(holders(fork->pages[fork->n_pages]), 1);
    }
    memcpy(fork->tokens, state->tokens, position * sizeof *state->tokens);
    fork->dropped = state->dropped;
    fork->shifted_at = state->shifted_at;
    fork->keep = state->keep;
    *out = fork;
    return GANDER_OK;
}

gander_status gander_state_fork(const gander_state *state, gander_state **out, gander_error *err)
{
    *out = NULL;
    TRY(state_check_valid(state, err));
    return state_fork_at(state, state->position, out, err);
}

size_t state_own_bytes(const gander_state *state)
{
    const gander_model_info *info = &state->model->info;
    return sizeof *state + info->state_bytes + info->vocabulary * sizeof *state->logits +
           state->token_capacity * sizeof *state->tokens +
           state->page_capacity * sizeof *state->pages + mark_bytes(state);
}

size_t state_count_pages(const gander_state *state)
{
    size_t count = 0;
    for (size_t i = 0; i < state->n_pages; i++)
        count += header_of(state->pages[i])->counters++ == 0;
    return count * state->model->page_bytes;
}

size_t state_uncount_pages(const gander_state *state)
{
    size_t count = 0;
    for (size_t i = 0; i < state->n_pages; i++)
        count += --header_of(state->pages[i])->counters == 0;
    return count * state->model->page_bytes;
}

size_t state_uncounted_bytes(const gander_state *state)
{
    size_t count = 0;
    for (size_t i = 0; i < state->n_pages; i++)
        count += header_of(state->pages[i])->counters == 0;
    return count * state->model->page_bytes;
}

gander_status state_leave_devices(const gander_state *state, gander_error *err)
{
    const Spread *spread = state->model->device.spread;
    TRY(state_fetch_logits(state, err));
    TRY(spread_evict(spread, BLOCK_SLOT, state->slot, err));
    for (size_t i = 0; i < state->n_pages; i++) {
        PageHeader *header = header_of(state->pages[i]);
        if (header->holders == header->counters)
            TRY(spread_evict(spread, BLOCK_PAGE, state->pages[i], err));
    }
    return GANDER_OK;
}

static void release_pages(gander_state *state)
{
    while (state->n_pages)
        page_release(state->model, state->pages[--state->n_pages]);
}

void gander_state_reset(gander_state *state)
{
    release_pages(state);
    gander_state_unmark(state);
    trails_free(&state->trails);
    memset(state->slot, 0, state->model->info.state_bytes);
    block_changed(state->model, state->slot, true);
    state->position = state->dropped = state->shifted_at = 0;
    state->has_logits = state->invalid = false;
    state->drawn_for = NULL;
}

void gander_state_free(gander_state *state)
{
    if (!state)
        return;
    release_pages(state);
    gander_state_unmark(state);
    trails_free(&state->trails);
    block_free(state->model, BLOCK_SLOT, state->slot);
    free(state->note);
    free(state->pages);
    free(state->tokens);
    free(state->logits);
    free(state);
}

static gander_status unshare_page(gander_state *state, size_t index, gander_error *err)
{
    const gander_model *model = state->model;
    if (atomic_load(holders(state->pages[index])) == 1)
        return GANDER_OK;
    TRY(block_fetch(model, BLOCK_PAGE, state->pages[index], err));
    uint8_t *page = page_create(model);
    if (!page)
        return FAIL_MEMORY(err);
    memcpy(page, state->pages[index], model->page_bytes);
    block_changed(model, page, false);
    page_release(model, state->pages[index]);
    state->pages[index] = page;
    return GANDER_OK;
}

gander_status state_unshare(gander_state *state, gander_error *err)
{
    for (size_t i = 0; i < state->n_pages; i++)
        TRY(unshare_page(state, i, err));
    return GANDER_OK;
}

static gander_status reserve_pages(gander_state *state, size_t n_tokens, gander_error *err)
{
    bool shifts = n_tokens > state_room(state);
    size_t first = shifts ? min_size(state_kept(state), state_cached(state)) : state_cached(state);
    size_t n_pages =
        divide_up(state_cached(state) + min_size(n_tokens, state_room(state)), PAGE_TOKENS);
    if (!RESERVE(state->pages, state->page_capacity, n_pages))
        return GANDER_ERROR_MEMORY;
    for (size_t i = first / PAGE_TOKENS; i < min_size(n_pages, state->n_pages); i++)
        TRY(unshare_page(state, i, err));
    for (; state->n_pages < n_pages; state->n_pages++)
        if (!(state->pages[state->n_pages] = page_create(state->model)))
            return GANDER_ERROR_MEMORY;
    return GANDER_OK;
}

gander_status state_reserve(gander_state *state, size_t n_tokens, gander_error *err)
{
    size_t end = state->position + n_tokens;
    gander_status status = !RESERVE(state->tokens, state->token_capacity, end) ? GANDER_ERROR_MEMORY
                           : state->model->page_bytes && n_tokens
                               ? reserve_pages(state, n_tokens, err)
                               : GANDER_OK;
    if (status == GANDER_ERROR_MEMORY)
        return FAIL(err, status,
                    "out of memory for a sequence of %zu tokens; free some, or use fewer", end);
    return status;
}

gander_status state_check_valid(const gander_state *state, gander_error *err)
{
    if (state->invalid)
        return FAIL(
            err, GANDER_ERROR_STATE,
            "this state is invalid, as a step did not finish with it; reset, rewind or load it");
    return GANDER_OK;
}

size_t gander_state_position(const gander_state *state)
{
    return state->position;
}

size_t gander_state_dropped(const gander_state *state)
{
    return state->dropped;
}

void gander_state_keep(gander_state *state, size_t n_tokens)
{
    state->keep = n_tokens;
}

const int32_t *gander_state_tokens(const gander_state *state)
{
    return state->tokens;
}

static uint64_t hash_slot(const gander_state *state)
{
    return XXH3_64bits(state->slot, state->model->info.state_bytes);
}

bool state_has_logits(const gander_state *state)
{
    return state->has_logits && !state->invalid && !state->cache_edited &&
           (!state->slot_lent || hash_slot(state) == state->lent_hash);
}

const float *gander_state_logits(const gander_state *state)
{
    bool has_them = state_has_logits(state) && state_fetch_logits(state, NULL) == GANDER_OK;
    return has_them ? state->logits : NULL;
}

const char *gander_state_note(const gander_state *state)
{
    return state->note;
}

gander_status gander_state_set_note(gander_state *state, const char *note, gander_error *err)
{
    char *copy = note ? strdup(note) : NULL;
    if (note && !copy)
        return FAIL_MEMORY(err);
    free(state->note);
    state->note = copy;
    return GANDER_OK;
}

size_t gander_state_tensor_count(const gander_state *state)
{
    return state->model->plan.n_slot_tensors;
}

gander_status gander_state_tensor(gander_state *state, size_t index, gander_tensor *out,
                                  gander_error *err)
{
    TRY(state_check_valid(state, err));
    const Plan *plan = &state->model->plan;
    if (index >= plan->n_slot_tensors)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no state tensor %zu: this model has %zu", index,
                    plan->n_slot_tensors);
    TRY(block_fetch(state->model, BLOCK_SLOT, state->slot, err));
    block_changed(state->model, state->slot, false);
    state->mark.is_set = false; /* The journal would miss an edit. */
    if (!state->slot_lent)
        state->lent_hash = hash_slot(state);
    state->slot_lent = true;
    *out = plan->slot_tensors[index].tensor;
    out->data = state->slot + plan->slot_tensors[index].offset;
    return GANDER_OK;
}

gander_status gander_state_find(gander_state *state, const char *name, gander_tensor *out,
                                gander_error *err)
{
    const Plan *plan = &state->model->plan;
    for (size_t i = 0; name && i < plan->n_slot_tensors; i++)
        if (strcmp(name, plan->slot_tensors[i].tensor.name) == 0)
            return gander_state_tensor(state, i, out, err);
    if (!plan->n_slot_tensors)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "no state tensor \"%s\": this model has no recurrent layers", name ? name : "");
    return FAIL(err, GANDER_ERROR_NOT_FOUND, "no state tensor \"%s\": this model has %s to %s",
                name ? name : "", plan->slot_tensors[0].tensor.name,
                plan->slot_tensors[plan->n_slot_tensors - 1].tensor.name);
}
