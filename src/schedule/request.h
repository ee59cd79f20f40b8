/* A request within the scheduler. It waits, prefills its prompt, decodes its reply, and ends. */
#ifndef SCHEDULE_REQUEST_H
#define SCHEDULE_REQUEST_H

#include "base/buffer.h"
#include "cache/cache.h"
#include "gander/scheduler.h"
#include "generate/continuation.h"
#include "schedule/drafts.h"

#include <stdatomic.h>

typedef enum Phase {
    PHASE_WAITING,
    PHASE_PREFILL,
    PHASE_DECODE,
    PHASE_LAST_TOKEN, /* The reply is over, but the caller's state still lacks its last token. */
    PHASE_DONE,
} Phase;

enum {
    SNAPSHOT_KEEP = 1,         /* The cache gets a copy of the state. */
    SNAPSHOT_BRANCH = 2,       /* Other prompts are known or expected to diverge here. */
    SNAPSHOT_SET_MARK = 4,     /* The state is marked, for a later SNAPSHOT_WITH_MARK. */
    SNAPSHOT_WITH_MARK = 8,    /* The copy gets the mark, so it can be rewound that far. */
    SNAPSHOT_WITH_LOGITS = 16, /* Another prompt ends here, and will need the logits. */
};

/* A position in a prompt at which a step must end, because the cache needs the state there. */
typedef struct SnapshotPoint {
    size_t position;
    unsigned flags;
} SnapshotPoint;

/* A request's memory, in bytes. */
typedef struct Footprint {
    uint64_t own;    /* What it holds and the cache does not count. */
    uint64_t cached; /* The pages that it shares with the cache. */
    uint64_t coming; /* What it will take if it runs: the rest of its prompt, and its next page. */
} Footprint;

typedef struct Request {
    /* Other threads set these. They lie apart from the other flags, which a compiler may read as
     * one word, because ThreadSanitizer would take that for a race. */
    atomic_bool cancelled, paused;
    uint64_t id;
    gander_request given; /* What was submitted. Its arrays are in `copies`, but for the hooks. */
    Arena copies;

    bool is_admitted;           /* It has got its memory, and has not been preempted since. */
    bool is_running, is_paused; /* In the current step. */
    Footprint footprint;
    Footprint counted; /* The part of that which is in the scheduler's total. */
    struct Request *next_ended;

    /* For recomputing its state after a preemption. */
    size_t n_to_recompute; /* The most tokens that a state has held which it gave up. */
    gander_state *start;   /* A copy of `given.start`, or NULL. */
    bool follows_origin, was_hooked;

    Phase phase;
    bool uses_cache;
    Salt salt;
    LookupProgress lookup;
    IdList tokens;           /* The prompt, and then the reply. */
    size_t n_fed;            /* How many of `tokens` the state holds. */
    SequenceImages sequence; /* Where `given.images` are among them. The request holds those. */
    gander_image **encoded;  /* For each: its embeddings while the prefill is near it, or NULL. */
    size_t n_tower_retries;  /* For the image that it needs next, after a lack of memory. */
    gander_state *state;
    size_t position;                /* Where the scheduler last left the state. */
    SnapshotPoint *snapshot_points; /* Those that lie ahead, the nearest last. */
    size_t n_snapshot_points, snapshot_point_capacity;
    Continuation reply;
    ReplyDrafts drafts;
    int32_t decode_input[1 + LONGEST_DRAFT]; /* The reply's latest token, and then a draft. */
    bool has_stepped, has_input;             /* In the current gander_scheduler_step(). */

    /* In a group of running requests with hooks, the oldest has a runner for them all. */
    gander_runner *hooked_runner;
    bool has_decode_hooks; /* That runner has `decode_hooks`, and not `hooks`. */

    gander_usage usage;
    gander_scheduler_stats *totals;
    double since; /* When `usage` last counted the time. */
    gander_error error;
    bool overtaken; /* It is an idle request, and an ordinary one has run since it came. */
} Request;

typedef struct RequestQueue {
    Request **items; /* Oldest first, which is the order of their ids. */
    size_t count, capacity;
} RequestQueue;

/* Checks and copies what the caller submits. */
gander_status request_create(const gander_model *model, const gander_request *given, Request **out,
                             gander_error *err);
void request_free(Request *r);
void request_drop_state(Request *r); /* It is freed, unless it is the caller's. */

/* Takes over `tokens` as the prompt, and finds the images in it. After a failure, the request can
 * only end. */
gander_status request_set_prompt(Request *r, const gander_model *model, IdList tokens,
                                 gander_error *err);

/* What the prefix cache knows the request's tokens by. */
static inline const int32_t *request_keys(const Request *r)
{
    return r->sequence.keys ? r->sequence.keys : r->tokens.ids;
}

gander_status request_append_token(Request *r, int32_t token); /* A failure is in r->error. */
uint64_t request_image_bytes(const Request *r);

static inline bool request_has_hooks(const Request *r)
{
    return r->given.n_hooks || r->given.n_decode_hooks;
}

/* A request that makes no more tokens anyway goes on to its end. */
static inline bool request_is_paused(const Request *r)
{
    return atomic_load(&r->paused) && !atomic_load(&r->cancelled) && r->phase <= PHASE_DECODE;
}

/* Whether it is feeding tokens again, which it had fed before it was preempted. */
static inline bool request_is_recomputing(const Request *r)
{
    return r->n_fed < r->n_to_recompute;
}

/* Whether the two can share a pass through the weights. */
static inline bool in_same_group(const Request *a, const Request *b)
{
    const gander_request *x = &a->given, *y = &b->given;
    return x->hooks == y->hooks && x->n_hooks == y->n_hooks && x->decode_hooks == y->decode_hooks &&
           x->n_decode_hooks == y->n_decode_hooks && x->lockstep == y->lockstep;
}

void request_enter(Request *r, Phase phase);
void request_notify(Request *r, gander_event_kind kind, const gander_piece *piece);

/* Returns whether `status` is GANDER_OK. If not, the request is done, and r->error must say why. */
bool request_check(Request *r, gander_status status);

/* If the request has been cancelled, ends it where it stands. */
void request_apply_cancel(Request *r);

#endif
