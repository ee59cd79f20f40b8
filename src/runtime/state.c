#include "runtime/state.h"

#include <string.h>
#include <xxhash.h>

enum { FIRST_TOKEN_CAPACITY = 4096 };

gander_status gander_state_create(const gander_model *model, gander_state **out, gander_error *err)
{
    *out = NULL;
    gander_state *state = mem_alloc(1, sizeof *state);
    if (!state)
        return FAIL_MEMORY(err);
    state->model = model;
    state->slot = block_create(&model->device, &model->plan, SLOT_BLOCK);
    state->logits = mem_alloc(model->info.vocabulary, sizeof *state->logits);
    if (!state->slot || !state->logits ||
        !RESERVE(state->tokens, state->token_capacity, FIRST_TOKEN_CAPACITY)) {
        gander_state_free(state);
        return FAIL_MEMORY(err);
    }
    *out = state;
    return GANDER_OK;
}

void gander_state_unmark(gander_state *state)
{
    const gander_model *model = state->model;
    Mark *mark = &state->mark;
    block_free(&model->device, mark->slot);
    pages_free(mark->journal, journal_bytes(model, mark->capacity));
    free(mark->logits);
    *mark = (Mark){0};
}

size_t mark_bytes(const gander_state *state)
{
    const gander_model *model = state->model;
    if (!state->mark.slot)
        return 0;
    return model->info.state_bytes + model->info.vocabulary * sizeof(float) +
           journal_bytes(model, state->mark.capacity);
}

size_t state_own_bytes(const gander_state *state)
{
    const gander_model_info *info = &state->model->info;
    return sizeof *state + info->state_bytes + info->vocabulary * sizeof *state->logits +
           state->token_capacity * sizeof *state->tokens +
           state->page_capacity * sizeof *state->pages + mark_bytes(state);
}

void gander_state_reset(gander_state *state)
{
    state_release_pages(state);
    gander_state_unmark(state);
    trails_free(&state->trails);
    memset(state->slot, 0, state->model->info.state_bytes);
    block_changed(&state->model->device, state->slot, true);
    state->position = state->dropped = state->shifted_at = 0;
    state->has_logits = state->invalid = false;
    state->drawn_for = NULL;
}

void gander_state_free(gander_state *state)
{
    if (!state)
        return;
    state_release_pages(state);
    gander_state_unmark(state);
    trails_free(&state->trails);
    block_free(&state->model->device, state->slot);
    free(state->note);
    free(state->pages);
    free(state->tokens);
    free(state->logits);
    free(state);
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
    TRY(block_fetch(&state->model->device, state->slot, err));
    block_changed(&state->model->device, state->slot, false);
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
