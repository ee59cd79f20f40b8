#include "runtime/source.h"

#include <string.h>

uint64_t source_bytes(const gander_model *model, size_t n_tokens)
{
    return has_encoder(model)
               ? divide_up(n_tokens, PAGE_TOKENS) * group_page_bytes(&model->plan, SOURCE_GROUP)
               : 0;
}

gander_status source_check_input(const gander_input *input, gander_error *err)
{
    size_t context = input->state->model->info.context;
    if (input->source_length && !awaits_source(input->state))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "only the first input of an encoder-decoder's state has a source_length");
    if (input->source_length > input->n_tokens)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "source_length is %zu, but there are %zu tokens",
                    input->source_length, input->n_tokens);
    if (source_in(input) > context)
        return FAIL(
            err, GANDER_ERROR_CONTEXT,
            "%zu tokens do not fit the context of %zu; shorten the prompt or raise --context",
            source_in(input), context);
    if (!source_in(input) || input->source_length)
        return GANDER_OK;
    if (input->all_logits)
        return FAIL(
            err, GANDER_ERROR_UNSUPPORTED,
            "the prompt of an encoder-decoder has no logits of its own; give a source_length "
            "to get those of the decoder's tokens");
    if (input->skip_logits)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "an encoder-decoder reads its prompt whole, so no more of it can follow; give "
                    "it in one input, without skip_logits");
    return GANDER_OK;
}

void source_release(gander_state *state)
{
    SourcePages *source = &state->source;
    while (source->n_pages) {
        uint8_t *page = source->pages[--source->n_pages];
        if (atomic_fetch_sub(&block_header(page)->holders, 1) == 1)
            block_free(&state->model->device, page);
    }
    free(source->pages);
    source->pages = NULL;
}

gander_status source_reserve(gander_state *state, size_t n_tokens, gander_error *err)
{
    const gander_model *model = state->model;
    SourcePages *source = &state->source;
    size_t n_pages = divide_up(n_tokens, PAGE_TOKENS);
    source_release(state); /* A step that failed may have left some. */
    source->pages = mem_alloc(n_pages, sizeof *source->pages);
    bool has_room = source->pages;
    while (has_room && source->n_pages < n_pages) {
        source->pages[source->n_pages] = block_create(&model->device, &model->plan, SOURCE_GROUP);
        has_room = source->pages[source->n_pages];
        source->n_pages += has_room;
    }
    if (!has_room)
        return FAIL(err, GANDER_ERROR_MEMORY,
                    "out of memory for a prompt of %zu tokens; free some, or use fewer", n_tokens);
    return GANDER_OK;
}

gander_status source_reserve_on_devices(gander_state *state, size_t n_tokens, gander_error *err)
{
    for (size_t i = 0; i < state->source.n_pages; i++)
        TRY(block_reserve(&state->model->device, state->source.pages[i], is_prefill(n_tokens),
                          err));
    return GANDER_OK;
}

void source_note_encoded(gander_state *state, const int32_t *tokens, size_t n_tokens)
{
    memcpy(state->tokens, tokens, n_tokens * sizeof *tokens);
    state->position = state->dropped = n_tokens - 1;
    state->shifted_at = n_tokens;
}

void source_forget(gander_state *state)
{
    source_release(state);
    state->position = state->dropped = state->shifted_at = 0;
}

bool source_share(const gander_state *state, gander_state *fork)
{
    SourcePages *shared = &fork->source;
    if (!source_length(state))
        return true;
    if (!(shared->pages = mem_alloc(state->source.n_pages, sizeof *shared->pages)))
        return false;
    for (; shared->n_pages < state->source.n_pages; shared->n_pages++) {
        shared->pages[shared->n_pages] = state->source.pages[shared->n_pages];
        block_header(shared->pages[shared->n_pages])->holders++;
    }
    return true;
}

gander_status source_fetch(const gander_state *state, gander_error *err)
{
    for (size_t i = 0; i < state->source.n_pages; i++)
        TRY(block_fetch(&state->model->device, state->source.pages[i], err));
    return GANDER_OK;
}

void source_changed(gander_state *state)
{
    for (size_t i = 0; i < state->source.n_pages; i++)
        block_changed(&state->model->device, state->source.pages[i], false);
}
