/* The state of one sequence whose past may be rewritten. A recurrent state cannot be cut back, so
 * forks of it are kept at the places that a later prompt is likely to branch from. */
#ifndef CHAT_TIMELINE_H
#define CHAT_TIMELINE_H

#include "gander/runner.h"
#include "gander/template.h"

/* A snapshot of a large hybrid takes 150 MiB. */
enum { MOST_SNAPSHOTS = 10 };

typedef struct Snapshot {
    gander_state *state;
    bool starts_message; /* Only these outlive their turn. */
} Snapshot;

typedef struct Timeline {
    gander_runner *runner;
    gander_progress progress;
    size_t context_keep;
    size_t dropped_at_start;            /* By shifts, in the place from which it last went on. */
    gander_state *present;              /* NULL at first. */
    Snapshot snapshots[MOST_SNAPSHOTS]; /* Each continues the one before. */
    size_t count;
} Timeline;

/* How many tokens of a prompt would stay if the conversation went another way. */
typedef struct Branches {
    size_t other_message; /* If the user had said something else. */
    size_t next_turn;     /* Once the reply is history, and may have lost its thought. */
} Branches;

/* Makes `present` the state after `prompt`, with its logits. `reused` is how many of the tokens
 * that took no computing. After a failure `present` is at some earlier place. */
gander_status timeline_go_to(Timeline *timeline, const gander_prompt *prompt, Branches branches,
                             size_t *reused, gander_error *err);
void timeline_free(Timeline *timeline);

#endif
