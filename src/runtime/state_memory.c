/* The memory of a state: sharing pages with its forks, and keeping the host's copy up to date. */
#include "runtime/state.h"

#include <string.h>

static void release_page(const Device *device, uint8_t *page)
{
    if (atomic_fetch_sub(&block_header(page)->holders, 1) == 1)
        block_free(device, page);
}

void state_release_pages(gander_state *state)
{
    while (state->n_pages)
        release_page(&state->model->device, state->pages[--state->n_pages]);
}

/* How many of the state's pages hold any of its first `n_cached` tokens. */
static size_t pages_before(const gander_state *state, size_t n_cached)
{
    return min_size(pages_for(&state->model->plan, n_cached), state->n_pages);
}

bool state_share_pages(const gander_state *state, size_t n_cached, gander_state *fork)
{
    size_t n_pages = pages_before(state, n_cached);
    if (!RESERVE(fork->pages, fork->page_capacity, n_pages))
        return false;
    for (; fork->n_pages < n_pages; fork->n_pages++) {
        fork->pages[fork->n_pages] = state->pages[fork->n_pages];
        block_header(fork->pages[fork->n_pages])->holders++;
    }
    return true;
}

size_t state_count_pages(const gander_state *state)
{
    size_t bytes = 0;
    for (size_t i = 0; i < state->n_pages; i++) {
        BlockHeader *header = block_header(state->pages[i]);
        bytes += header->counters++ == 0 ? header->bytes : 0;
    }
    return bytes;
}

size_t state_uncount_pages(const gander_state *state)
{
    size_t bytes = 0;
    for (size_t i = 0; i < state->n_pages; i++) {
        BlockHeader *header = block_header(state->pages[i]);
        bytes += --header->counters == 0 ? header->bytes : 0;
    }
    return bytes;
}

size_t state_uncounted_bytes(const gander_state *state)
{
    size_t bytes = 0;
    for (size_t i = 0; i < state->n_pages; i++) {
        const BlockHeader *header = block_header(state->pages[i]);
        bytes += header->counters == 0 ? header->bytes : 0;
    }
    return bytes;
}

static gander_status unshare_page(gander_state *state, size_t index, gander_error *err)
{
    const Device *device = &state->model->device;
    const BlockHeader *header = block_header(state->pages[index]);
    if (header->holders == 1)
        return GANDER_OK;
    TRY(block_fetch(device, state->pages[index], err));
    uint8_t *page = block_create(device, &state->model->plan, header->group);
    if (!page)
        return FAIL_MEMORY(err);
    memcpy(page, state->pages[index], header->bytes);
    block_changed(device, page, false);
    release_page(device, state->pages[index]);
    state->pages[index] = page;
    return GANDER_OK;
}

gander_status state_unshare(gander_state *state, gander_error *err)
{
    for (size_t i = 0; i < state->n_pages; i++)
        TRY(unshare_page(state, i, err));
    return GANDER_OK;
}

enum { DEFAULT_KEEP = 4 };

size_t state_kept(const gander_state *state)
{
    const gander_model *model = state->model;
    size_t wanted = state->keep           ? state->keep
                    : model->context_keep ? model->context_keep
                                          : DEFAULT_KEEP;
    return min_size(wanted, model->info.context * 3 / 4);
}

/* New pages must be zeroed, because attention multiplies their unused part by shares of 0. */
static gander_status reserve_pages(gander_state *state, size_t n_tokens, gander_error *err)
{
    const Plan *plan = &state->model->plan;
    bool shifts = n_tokens > state_room(state);
    size_t first = shifts ? min_size(state_kept(state), state_cached(state)) : state_cached(state);
    size_t n_pages = pages_for(plan, state_cached(state) + min_size(n_tokens, state_room(state)));
    if (!RESERVE(state->pages, state->page_capacity, n_pages))
        return GANDER_ERROR_MEMORY;
    for (size_t i = page_row(plan, first); i < min_size(n_pages, state->n_pages); i++)
        TRY(unshare_page(state, i, err));
    for (; state->n_pages < n_pages; state->n_pages++) {
        size_t group = state->n_pages % plan->n_cache_groups;
        if (!(state->pages[state->n_pages] = block_create(&state->model->device, plan, group)))
            return GANDER_ERROR_MEMORY;
    }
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

gander_status state_reserve_on_devices(gander_state *state, size_t n_tokens, gander_error *err)
{
    const Device *device = &state->model->device;
    if (n_tokens == 0)
        return GANDER_OK;
    TRY(block_reserve(device, state->slot, is_prefill(n_tokens), err));
    for (size_t i = page_row(&state->model->plan, state_cached(state)); i < state->n_pages; i++)
        TRY(block_reserve(device, state->pages[i], is_prefill(n_tokens), err));
    return GANDER_OK;
}

gander_status state_leave_devices(const gander_state *state, gander_error *err)
{
    const Device *device = &state->model->device;
    TRY(state_fetch_logits(state, err));
    TRY(block_evict(device, state->slot, err));
    for (size_t i = 0; i < state->n_pages; i++) {
        const BlockHeader *header = block_header(state->pages[i]);
        if (header->holders == header->counters)
            TRY(block_evict(device, state->pages[i], err));
    }
    return GANDER_OK;
}

gander_status state_fetch_pages(const gander_state *state, size_t first, size_t end,
                                gander_error *err)
{
    for (size_t i = page_row(&state->model->plan, first); i < pages_before(state, end); i++)
        TRY(block_fetch(&state->model->device, state->pages[i], err));
    return GANDER_OK;
}

void state_pages_changed(gander_state *state, size_t first, size_t end)
{
    for (size_t i = page_row(&state->model->plan, first); i < pages_before(state, end); i++)
        block_changed(&state->model->device, state->pages[i], false);
}

gander_status state_fetch_logits(const gander_state *state, gander_error *err)
{
    return state->has_logits
               ? slot_fetch_logits(&state->model->device, state->slot, state->logits, err)
               : GANDER_OK;
}

gander_status state_fetch(const gander_state *state, gander_error *err)
{
    TRY(block_fetch(&state->model->device, state->slot, err));
    TRY(state_fetch_pages(state, 0, state_cached(state), err));
    return state_fetch_logits(state, err);
}
