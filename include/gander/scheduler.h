/* Many requests on one model: continuous batching, a prefix cache and speculative decoding. On the
 * CPU, a request gets the tokens that it would get alone, cold and without drafts.
 *
 * One thread calls gander_scheduler_step(). Any thread may call the rest, but for _free(). */
#ifndef GANDER_SCHEDULER_H
#define GANDER_SCHEDULER_H

#include "gander/generate.h"
#include "gander/hooks.h"
#include "gander/image.h"

typedef struct gander_scheduler gander_scheduler;

typedef struct gander_scheduler_options {
    size_t size;
    size_t max_running; /* The most requests that share a step. By default 32. */
    size_t max_waiting; /* The most that may wait beyond those. By default 256. */
    /* The bytes for all states, running and cached, and for working memory. By default it is a
     * quarter of gander_usable_memory(), up to 8 GiB. Cached states give way to running ones. If
     * those fill it, new requests wait, and the newest are preempted and later recomputed. */
    uint64_t memory;
    bool no_cache;
    const char *cache_folder; /* Keeps the cache for later processes too. It is made if need be. */
    uint64_t folder_bytes;    /* The most that this model's files take there. By default 16 GiB. */
    /* Also reuses cached tokens that have the prompt's text but split it differently, as sampled
     * tokens may. The model then sees those ids, so a reply can differ from a cold one. */
    bool match_text;
    bool no_drafts;
    /* A prompt that begins with this state's tokens goes on from it, and not from an empty state. A
     * tuned state has no tokens, so every prompt starts from it. The scheduler copies it, and
     * cannot then have a cache folder. */
    const gander_state *origin;
    /* A cache folder of format 1 has no salts. Its states go to the requests with this one. */
    const char *inheriting_salt;
    /* For a program with one user: the cache takes no more than 128 MiB and what this many
     * sequences need, each as long as the longest so far. By default only `memory` limits it. */
    size_t cached_sequences;
    /* The most tokens in a step that are drafted or scored: by default 64, and at most 1024. Each
     * takes a row of logits. */
    size_t logit_rows;
    /* For benchmarks on random weights, since it changes the replies. If set, it points to the
     * chance with which each drafted token is accepted, whatever it is. */
    const float *forced_acceptance;
} gander_scheduler_options;

/* The scheduler steps `runner`, which must outlive it. Hooks usually belong to a request. Hooks on
 * the runner see every request that has none of its own, and they turn off drafts and the cache. */
GANDER_API gander_status gander_scheduler_create(gander_runner *runner,
                                                 const gander_scheduler_options *options,
                                                 gander_scheduler **out, gander_error *err);

/* Ends the requests that are left as cancelled, and finishes writing the cache's folder. */
GANDER_API void gander_scheduler_free(gander_scheduler *scheduler);

/* Why fewer tokens of a prompt were reused than it has. */
typedef enum gander_gap {
    GANDER_GAP_NONE,        /* The whole prompt was reused. */
    GANDER_GAP_NEW,         /* The rest of the prompt extends a cached sequence. */
    GANDER_GAP_DIVERGED,    /* The prompt departs from all earlier ones after `matched_tokens`. */
    GANDER_GAP_NO_SNAPSHOT, /* More matched, but no state was kept there. Now one is. */
    GANDER_GAP_EVICTED,     /* More matched, but that state was evicted, or its file is damaged. */
    GANDER_GAP_LOGPROBS,    /* The prompt's log-probabilities are wanted. */
    GANDER_GAP_UNCACHED,    /* The cache is off, or the request has its own state or hooks. */
} gander_gap;

/* The enumerator's last words in lower case, such as "no_snapshot". */
GANDER_API const char *gander_gap_name(gander_gap gap);

/* Later releases may append to this. */
typedef struct gander_usage {
    size_t prompt_tokens;  /* Without those of the request's `start`. */
    size_t matched_tokens; /* The most that an earlier sequence shares with the prompt. */
    size_t reused_tokens;  /* Those that came from the cache, and were not computed. */
    gander_gap gap;
    size_t read_tokens; /* How far prefill has come, the reused tokens included. */
    size_t reply_tokens;
    size_t drafted_tokens, accepted_tokens;
    size_t dropped_tokens; /* By context shifts, in the whole sequence. */
    size_t shifts;         /* The steps of this request in which it shifted. */
    double wait_seconds, prompt_seconds, reply_seconds;
    size_t encoded_images; /* Those that went through the tower for this request. */
} gander_usage;

typedef enum gander_event_kind {
    GANDER_EVENT_PROGRESS, /* The request has begun, or its prefill has advanced. */
    /* With `prompt_logprobs`: one token of the prompt, as a piece without text. Its logprob is NaN
     * if no logits come before it. */
    GANDER_EVENT_PROMPT_TOKEN,
    GANDER_EVENT_TOKEN, /* A piece of the reply. */
    GANDER_EVENT_END,   /* The last event of every request that was accepted. */
} gander_event_kind;

/* An event, and what it points to, last until the listener returns. Later releases may append to
 * it, and add kinds. */
typedef struct gander_event {
    gander_event_kind kind;
    const gander_usage *usage;
    const gander_piece *piece;
    const gander_error *error; /* At the end: NULL, or why the request did not finish. */
    /* At the end, with `keep_state`: the state after every token given so far, with its logits, for
     * the listener to free. It is NULL if prefill did not finish. */
    gander_state *state;
} gander_event;

/* Called on the thread that steps. It may submit and cancel. Returning false cancels. */
typedef bool (*gander_listener)(void *user, const gander_event *event);

/* gander_scheduler_submit() copies all of it but the grammar, the hooks, `state`, `logits` and
 * `logprobs`, which must last until the request's end. */
typedef struct gander_request {
    size_t size;
    const int32_t *tokens;
    size_t n_tokens;
    const gander_generate_options *generate;
    gander_listener listener; /* May be NULL. */
    void *user;
    /* The tokens follow a copy of this state, and may be none. Such a request has no cache. */
    const gander_state *start;
    /* Lengths of prefixes that later prompts are likely to share. The cache keeps a snapshot at
     * each, as well as at the points that it chooses itself. */
    const size_t *branches;
    size_t n_branches;
    size_t context_keep;  /* As for gander_state_keep(). */
    bool prompt_only;     /* Generates nothing. */
    bool prompt_logprobs; /* With as many alternatives as generate->top_logprobs. */
    bool keep_state;
    /* The request only fills the cache, and runs only while no other does. It has no listener,
     * cannot be cancelled, and is forgotten if many newer ones wait. */
    bool when_idle;
    /* Requests share cached states, on disk too, only if they have the same salt or none. So one
     * user cannot learn another's prompt from what was reused. */
    const char *cache_salt;
    /* In place of `start`: the tokens follow this state, which is advanced in place. After each
     * step it holds every token that has been reported. Between the steps of the reply the caller
     * may read, edit or feed it, but not rewind it. Such a request has no cache and no drafts. */
    gander_state *state;
    float *logits; /* If set, receives the prompt's logits: [n_tokens, vocabulary]. */
    /* If set, receives the log-probability of each token of the prompt, or NaN if no finite logits
     * come before it. */
    float *logprobs;
    /* Hooks that see this request, which then has no drafts and neither reads nor fills the cache.
     * Requests that point to the same lists share their passes through the weights, and all end if
     * a hook stops one. No other request is in those passes. A hook that cannot be attached ends
     * the request with that error. */
    const gander_hook_options *hooks;
    size_t n_hooks;
    const gander_hook_options *decode_hooks; /* If set, these replace `hooks` after the prompt. */
    size_t n_decode_hooks;
    /* For a caller that works on a whole batch. Such requests, submitted one after another with the
     * same hooks, start together whatever the scheduler's limits. Once all of them are prefilled,
     * each step samples and feeds one token of each. With hooks, the prompts are a single pass
     * however long they are, unless they are scored without `logits`. */
    bool lockstep;
    size_t sequence; /* Any number by which the caller knows the request. Hooks are shown it. */
    /* As in gander_input. An encoder-decoder's `logits` and `logprobs` need it, and then begin with
     * the start token's. Such a model has no `prompt_logprobs` for a source. */
    size_t source_length;
    /* These fill all the image tokens of `tokens`, in order; see gander_image_expand(). The request
     * holds them. The tower runs between other requests' steps, and only for an image whose tokens
     * must be computed and whose embeddings are not cached. */
    const gander_image *const *images;
    size_t n_images;
} gander_request;

/* Checks and queues a request; `id`, unless NULL, gets its number. A full queue is
 * GANDER_ERROR_BUSY, and a prompt that leaves no room for a reply is GANDER_ERROR_CONTEXT. After a
 * failure the listener is never called. */
GANDER_API gander_status gander_scheduler_submit(gander_scheduler *scheduler,
                                                 const gander_request *request, uint64_t *id,
                                                 gander_error *err);

/* The request ends before the next step, unless it has already. What it computed stays cached. */
GANDER_API void gander_scheduler_cancel(gander_scheduler *scheduler, uint64_t id);

/* From the next step on, a paused request makes no tokens or scores until it is resumed. Others run
 * in its place, and it is the first to be preempted. It can still be cancelled. */
GANDER_API void gander_scheduler_pause(gander_scheduler *scheduler, uint64_t id, bool is_paused);

/* Replaces the option `memory` from the next step on, and wakes gander_scheduler_wait() for that
 * step. Unlike in the option, 0 means as little as possible. */
GANDER_API void gander_scheduler_set_memory(gander_scheduler *scheduler, uint64_t bytes);

/* Does one step: it decodes a token of each reply, and prefills a chunk of the prompts. A failure
 * ends the requests that it concerns. Returns false if there was nothing to do. */
GANDER_API bool gander_scheduler_step(gander_scheduler *scheduler);

/* Sleeps until there is something to do, or until gander_scheduler_wake() is called. A wake that
 * comes before the wait is not lost. */
GANDER_API void gander_scheduler_wait(gander_scheduler *scheduler);
GANDER_API void gander_scheduler_wake(gander_scheduler *scheduler);

typedef struct gander_scheduler_stats {
    size_t size;
    size_t running, waiting, idle_jobs;
    uint64_t memory, memory_used; /* The budget, and what states take of it. */
    size_t snapshots, files, unwritten_files;
    uint64_t folder_used;
    /* Totals since the scheduler was created. */
    uint64_t requests, steps, prompt_tokens, reused_tokens, reply_tokens, idle_tokens;
    uint64_t drafted_tokens, accepted_tokens, evictions, failed_writes;
    uint64_t preemptions;
    size_t paused; /* These also count as running if they have begun, or else as waiting. */
    gander_error write_error; /* Why the latest of `failed_writes` failed. */
    uint64_t encoded_images;  /* A total, like `requests`. */
} gander_scheduler_stats;

/* Fills `stats`, whose `size` the caller has set. */
GANDER_API void gander_scheduler_describe(gander_scheduler *scheduler,
                                          gander_scheduler_stats *stats);

#endif
