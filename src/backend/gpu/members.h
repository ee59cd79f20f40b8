/* The inside of a Spread. */
#ifndef BACKEND_GPU_MEMBERS_H
#define BACKEND_GPU_MEMBERS_H

#include "backend/gpu/holding.h"
#include "backend/gpu/spread.h"
#include "backend/gpu/weights.h"

enum { MAX_MEMBERS = 2 * MAX_LISTED + 2 };
_Static_assert(2 * MAX_LISTED <= MAX_GPUS, "both lists may be all GPUs");

/* The devices that decode, and those that read prompts, if they are others. */
typedef enum TeamKind { TEAM_DECODE, TEAM_PREFILL, TEAM_COUNT } TeamKind;

/* A GPU, or the host. */
typedef struct Member {
    Gpu *gpu;
    TeamKind team;
    double share;
    size_t first_layer, end_layer;
    uint64_t weight_bytes, layer_bytes; /* The latter without the embedding and the head. */
    Holding holding;
    gander_error failure; /* Of storing rows. */
} Member;

typedef struct Team {
    Member *members;
    size_t n_members;
    Member *first, *last; /* Of those that have layers. */
    Member *experts;      /* If the host has all the routed ones. */
} Team;

struct Spread {
    Device host;
    Member members[MAX_MEMBERS];
    Team teams[TEAM_COUNT];
    size_t n_members, n_teams, n_gpus;
    bool has_experts, has_pages;
    Copies *copies;
    char *name, *placement;
    Arena arena;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `m` is declared here. */
#define FOR_EACH_GPU(m, spread)                                                                \
    for (Member *m = (Member *)(spread)->members; m < (spread)->members + (spread)->n_members; \
         m++)                                                                                  \
        if (m->gpu)
/* NOLINTEND(bugprone-macro-parentheses) */

extern const Backend spread_backend;

static inline TeamKind team_for(const Spread *spread, bool prefills)
{
    return prefills && spread_prefills_apart(spread) ? TEAM_PREFILL : TEAM_DECODE;
}

Member *member_with_layer(const Team *team, size_t layer);

/* Sets the member that runs each of the plan's ops. */
gander_status assign_ops(const Team *team, const Plan *plan, Member **runners, gander_error *err);

/* blocks.c. Takes a step's sequences from the other team. */
gander_status hand_over(const Spread *spread, TeamKind to, const Batch *batch, gander_error *err);

/* relay.c */
gander_status relay_compile(const Device *device, Plan *plan, Program **out, gander_error *err);
void relay_release(Program *base);
bool relay_run(Program *base);
const float *relay_logits(const Program *base, size_t wanted_row);

#endif
