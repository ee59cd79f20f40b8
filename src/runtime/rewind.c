/* Rewinding and forking. A KV cache is simply cut. A recurrent slot is restored from the mark's
 * copy, and then brought forward through the journal. */
#include "backend/journal.h"
#include "runtime/state.h"

#include <string.h>

/* Marking again and again, as drafting does, allocates nothing. */
static bool reserve_mark(gander_state *state, size_t n_tokens)
{
    const gander_model *model = state->model;
    Mark *mark = &state->mark;
    if ((!mark->slot && !(mark->slot = block_create(&model->device, &model->plan, SLOT_BLOCK))) ||
        (!mark->logits && !(mark->logits = mem_alloc(model->info.vocabulary, sizeof(float)))))
        return false;
    if (n_tokens <= mark->capacity || journal_bytes(model, 1) == 0)
        return true;
    float *journal = n_tokens <= SIZE_MAX / journal_bytes(model, 1)
                         ? pages_alloc(journal_bytes(model, n_tokens))
                         : NULL;
    if (!journal)
        return false;
    pages_free(mark->journal, journal_bytes(model, mark->capacity));
    mark->journal = journal;
    mark->capacity = n_tokens;
    return true;
}

gander_status gander_state_mark(gander_state *state, size_t n_tokens, gander_error *err)
{
    const gander_model_info *info = &state->model->info;
    TRY(state_check_valid(state, err));
    if (!reserve_mark(state, n_tokens))
        return FAIL(err, GANDER_ERROR_MEMORY, "out of memory for a mark that reaches %zu tokens",
                    n_tokens);
    TRY(block_fetch(&state->model->device, state->slot, err));
    TRY(state_fetch_logits(state, err));
    Mark *mark = &state->mark;
    memcpy(mark->slot, state->slot, info->state_bytes);
    if ((mark->has_logits = state_has_logits(state)))
        memcpy(mark->logits, state->logits, info->vocabulary * sizeof(float));
    mark->position = state->position;
    mark->reach = n_tokens;
    mark->is_set = true;
    return GANDER_OK;
}

void mark_end_at(gander_state *state, size_t position)
{
    Mark *mark = &state->mark;
    if (mark->is_set)
        mark->reach = min_size(mark->reach, position - mark->position);
}

size_t mark_journal(const gander_state *state, float **rows)
{
    const Mark *mark = &state->mark;
    size_t used = state->position - mark->position;
    if (!mark->is_set || !mark->journal || used >= mark->reach)
        return 0;
    *rows = mark->journal + used * state->model->plan.journal_floats;
    return mark->reach - used;
}

bool state_reaches(const gander_state *state, size_t position)
{
    const Mark *mark = &state->mark;
    if (position > state->position || position < state->shifted_at)
        return false;
    return state->model->info.state_bytes == 0 ||
           (position == state->position && !state->invalid) ||
           (mark->is_set && position >= mark->position && position - mark->position <= mark->reach);
}

static const float *logits_at(const gander_state *state, size_t position)
{
    const Mark *mark = &state->mark;
    if (position == state->position && state_has_logits(state))
        return state->logits;
    return mark->is_set && mark->has_logits && position == mark->position ? mark->logits : NULL;
}

/* Gives `to`, which may be `past` itself, the position, slot and logits that `past` had. */
static gander_status state_recall(const gander_state *past, size_t position, gander_state *to,
                                  gander_error *err)
{
    const gander_model *model = past->model;
    bool is_now = position == past->position && !past->invalid;
    if (is_now && to == past && (past->has_logits || !logits_at(past, position)))
        return GANDER_OK;
    if (is_now) {
        TRY(block_fetch(&model->device, past->slot, err));
        TRY(state_fetch_logits(past, err));
    }
    if (model->info.state_bytes && (position < past->position || past->invalid)) {
        const Mark *mark = &past->mark;
        Replay replay = {
            &model->device, &model->plan, mark->slot, mark->journal, position - mark->position,
            to->slot};
        TRY(model->device.backend->replay(&replay, err));
    } else if (to != past) {
        memcpy(to->slot, past->slot, model->info.state_bytes);
    }
    block_changed(&model->device, to->slot, false);
    slot_forget_logits(&model->device, to->slot);
    to->drawn_for = NULL;
    const float *logits = logits_at(past, position);
    if (logits && logits != to->logits)
        memcpy(to->logits, logits, model->info.vocabulary * sizeof *logits);
    to->has_logits = logits;
    to->slot_lent = to->cache_edited = false;
    to->position = position;
    to->invalid = false;
    return GANDER_OK;
}

gander_status state_fork_at(const gander_state *state, size_t position, gander_state **out,
                            gander_error *err)
{
    gander_state *fork;
    TRY(gander_state_create(state->model, &fork, err));
    bool has_room = RESERVE(fork->tokens, fork->token_capacity, position) &&
                    state_share_pages(state, position - state->dropped, fork);
    gander_status status = has_room ? state_recall(state, position, fork, err) : FAIL_MEMORY(err);
    if (status != GANDER_OK) {
        gander_state_free(fork);
        return status;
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

static gander_status explain_unreachable(const gander_state *state, size_t position,
                                         gander_error *err)
{
    const Mark *mark = &state->mark;
    if (position > state->position)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "cannot rewind to token %zu: the state is at %zu",
                    position, state->position);
    if (position < state->shifted_at)
        return FAIL(err, GANDER_ERROR_STATE,
                    "cannot rewind to token %zu: the context shifted at token %zu; keep a fork",
                    position, state->shifted_at);
    if (!mark->is_set)
        return FAIL(err, GANDER_ERROR_STATE,
                    "cannot rewind to token %zu: a recurrent state goes back only to a mark; call "
                    "gander_state_mark() beforehand, or keep a fork",
                    position);
    return FAIL(err, GANDER_ERROR_STATE,
                "cannot rewind to token %zu: the mark reaches from %zu to %zu; keep a fork",
                position, mark->position, mark->position + mark->reach);
}

gander_status gander_state_rewind(gander_state *state, size_t position, gander_error *err)
{
    if (!state_reaches(state, position))
        return explain_unreachable(state, position, err);
    TRY(state_recall(state, position, state, err));
    state->mark.is_set &= position >= state->mark.position;
    return GANDER_OK;
}
