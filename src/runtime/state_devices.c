/* A state's memory, part of which may be newer on a GPU. See backend/gpu/holding.h. */
#include "backend/gpu/spread.h"
#include "runtime/state.h"

/* Small blocks come from the heap, since a process may have only so many mappings. A large one that
 * stays on a GPU takes hardly any host memory. */
static bool is_mapped(const gander_model *model, BlockKind kind, size_t bytes)
{
    return bytes >= (size_t)1 << 20 && (kind == BLOCK_SLOT || model->device.spread);
}

static size_t header_bytes(const gander_model *model, BlockKind kind)
{
    return kind == BLOCK_PAGE || model->device.spread ? CACHE_LINE : 0;
}

static size_t block_bytes(const gander_model *model, BlockKind kind)
{
    return header_bytes(model, kind) +
           (kind == BLOCK_PAGE ? model->page_bytes : model->info.state_bytes);
}

void *block_create(const gander_model *model, BlockKind kind)
{
    size_t bytes = block_bytes(model, kind);
    uint8_t *start =
        is_mapped(model, kind, bytes) ? pages_alloc(bytes) : mem_alloc_aligned(1, bytes);
    uint8_t *block = start ? start + header_bytes(model, kind) : NULL;
    if (!block || !model->device.spread || spread_attach(model->device.spread, block))
        return block;
    block_free(model, kind, block);
    return NULL;
}

void block_free(const gander_model *model, BlockKind kind, void *block)
{
    if (!block)
        return;
    if (model->device.spread)
        spread_detach(model->device.spread, block);
    uint8_t *start = (uint8_t *)block - header_bytes(model, kind);
    if (is_mapped(model, kind, block_bytes(model, kind)))
        pages_free(start, block_bytes(model, kind));
    else
        free(start);
}

gander_status block_fetch(const gander_model *model, BlockKind kind, void *block, gander_error *err)
{
    return model->device.spread ? spread_fetch(model->device.spread, kind, block, err) : GANDER_OK;
}

void block_changed(const gander_model *model, void *block, bool to_zeros)
{
    if (model->device.spread)
        spread_changed(model->device.spread, block, to_zeros);
}

gander_status state_fetch_pages(const gander_state *state, size_t first, size_t end,
                                gander_error *err)
{
    for (size_t i = first / PAGE_TOKENS; i < min_size(divide_up(end, PAGE_TOKENS), state->n_pages);
         i++)
        TRY(block_fetch(state->model, BLOCK_PAGE, state->pages[i], err));
    return GANDER_OK;
}

void state_pages_changed(gander_state *state, size_t first, size_t end)
{
    for (size_t i = first / PAGE_TOKENS; i < min_size(divide_up(end, PAGE_TOKENS), state->n_pages);
         i++)
        block_changed(state->model, state->pages[i], false);
}

gander_status state_fetch_logits(const gander_state *state, gander_error *err)
{
    const Spread *spread = state->model->device.spread;
    return spread && state->has_logits
               ? spread_fetch_logits(spread, state->slot, state->logits, err)
               : GANDER_OK;
}

void state_logits_changed(gander_state *state)
{
    state->drawn_for = NULL;
    if (state->model->device.spread)
        spread_forget_logits(state->model->device.spread, state->slot);
}

gander_status state_fetch(const gander_state *state, gander_error *err)
{
    TRY(block_fetch(state->model, BLOCK_SLOT, state->slot, err));
    TRY(state_fetch_pages(state, 0, state_cached(state), err));
    return state_fetch_logits(state, err);
}

gander_status state_reserve_on_devices(gander_state *state, size_t n_tokens, gander_error *err)
{
    const Spread *spread = state->model->device.spread;
    if (!spread || n_tokens == 0)
        return GANDER_OK;
    TRY(spread_reserve(spread, is_prefill(n_tokens), BLOCK_SLOT, state->slot, err));
    for (size_t i = state_cached(state) / PAGE_TOKENS; i < state->n_pages; i++)
        TRY(spread_reserve(spread, is_prefill(n_tokens), BLOCK_PAGE, state->pages[i], err));
    return GANDER_OK;
}
