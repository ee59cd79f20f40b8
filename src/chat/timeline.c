#include "chat/timeline.h"

#include "runtime/runner.h"

#include <string.h>

static bool leads_to(const gander_state *state, const gander_prompt *prompt)
{
    size_t position = gander_state_position(state);
    if (position > prompt->n_tokens ||
        (position == prompt->n_tokens && !gander_state_logits(state)))
        return false;
    return memcmp(gander_state_tokens(state), prompt->tokens, position * sizeof(int32_t)) == 0;
}

static void drop_snapshot(Timeline *t, size_t index)
{
    gander_state_free(t->snapshots[index].state);
    t->count--;
    memmove(&t->snapshots[index], &t->snapshots[index + 1], (t->count - index) * sizeof(Snapshot));
}

static gander_status take_snapshot(Timeline *t, bool starts_message, gander_error *err)
{
    for (size_t i = t->count; starts_message && i-- > 0;)
        if (!t->snapshots[i].starts_message)
            drop_snapshot(t, i);
    if (t->count == MOST_SNAPSHOTS)
        drop_snapshot(t, 1); /* The first holds the system message, which every prompt has. */
    t->snapshots[t->count].starts_message = starts_message;
    TRY(gander_state_fork(t->present, &t->snapshots[t->count].state, err));
    t->count++;
    return GANDER_OK;
}

/* Goes to the latest known place on the way to `prompt`. */
static gander_status go_back(Timeline *t, const gander_prompt *prompt, gander_error *err)
{
    while (t->count && !leads_to(t->snapshots[t->count - 1].state, prompt))
        drop_snapshot(t, t->count - 1);
    if (t->present && state_check_valid(t->present, NULL) == GANDER_OK &&
        leads_to(t->present, prompt))
        return GANDER_OK;
    gander_state *state;
    TRY(t->count ? gander_state_fork(t->snapshots[t->count - 1].state, &state, err)
                 : gander_state_create(t->runner->model, &state, err));
    gander_state_free(t->present);
    t->present = state;
    return GANDER_OK;
}

gander_status timeline_go_to(Timeline *timeline, const gander_prompt *prompt, Branches branches,
                             size_t *reused, gander_error *err)
{
    TRY(go_back(timeline, prompt, err));
    gander_state *state = timeline->present;
    *reused = gander_state_position(state);
    timeline->dropped_at_start = gander_state_dropped(state);
    gander_state_keep(state, timeline->context_keep);
    const size_t stages[] = {branches.other_message, branches.next_turn, prompt->n_tokens};
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        size_t from = gander_state_position(state), to = stages[i];
        if (to <= from)
            continue;
        gander_input input = {sizeof input, state, prompt->tokens + from, to - from,
                              .skip_logits = to < prompt->n_tokens};
        TRY(gander_feed(timeline->runner, &input, &timeline->progress, err));
        TRY(take_snapshot(timeline, i == 0, err));
    }
    return GANDER_OK;
}

void timeline_free(Timeline *timeline)
{
    while (timeline->count)
        drop_snapshot(timeline, timeline->count - 1);
    gander_state_free(timeline->present);
}
