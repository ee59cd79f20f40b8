/* Speculative decoding: which tokens to guess for each reply, and how many of them to check.
 *
 * Guesses come from n-grams, or from a proposer, which is the model's draft head or a smaller
 * model. A draft pays if the tokens that it is likely to gain outweigh the time that it adds, so
 * both are measured as replies go on. None of this can change a reply: see decode in step.c. */
#ifndef SCHEDULE_DRAFTS_H
#define SCHEDULE_DRAFTS_H

#include "base/buffer.h"
#include "runtime/draft_head.h"
#include "schedule/ngrams.h"

enum { N_CONFIDENCES = 4, MOST_TIMED_ROWS = 64 };

/* Counts in which older trials fade. */
typedef struct Tally {
    float hits, trials;
} Tally;

/* How often the proposer has been right: in all, and by how sure it was. */
typedef struct Acceptance {
    Tally overall, by_confidence[N_CONFIDENCES];
} Acceptance;

/* What drafting keeps for one reply. A zeroed one is new. */
typedef struct ReplyDrafts {
    /* The scheduler sets these three before each drafts_propose(). */
    gander_state *state;
    const IdList *tokens; /* Its last is sampled, but not yet in the state. */
    size_t longest;

    DraftTokens draft; /* The first `count` are to be checked. */
    size_t n_proposed; /* How many the proposer guessed, which may be more. */
    uint8_t confidences[LONGEST_DRAFT];
    Acceptance acceptance;
    size_t n_rounds_without; /* Since the proposer last ran. */
    bool has_begun, has_failed;

    NgramIndex ngrams;
    float *hidden;             /* For a head. */
    gander_state *small_state; /* For a smaller model. */
    size_t n_agreed;           /* How many first tokens of that are known to be the reply's. */
    int32_t unfed[LONGEST_DRAFT + 2];
} ReplyDrafts;

/* Times, as multiples of a step of one row. Zero means that one has not been measured. */
typedef struct Costs {
    float step[MOST_TIMED_ROWS + 1]; /* By its rows. */
    float pass;                      /* Of the proposer. */
    size_t last_rows, n_steps;
    double last_seconds;
} Costs;

/* What drafting keeps for a scheduler. Only `model` needs to be set at first. */
typedef struct Drafts {
    const gander_model *model;
    Costs costs;
    Acceptance acceptance; /* The latest reply's, from which the next one starts. */
    size_t n_decoding;     /* In the step that is being planned. */

    HeadRunner *head;
    gander_runner *small_runner;
    gander_state *spare_state; /* An ended reply's, which the next turn probably continues. */
    HeadInput *head_inputs;
    gander_input *small_inputs;
    size_t head_capacity, small_capacity;

    bool is_forced; /* For benchmarks: guesses are right with this chance, whatever they are. */
    float forced_acceptance;
    uint64_t n_forced;
} Drafts;

/* Sets each reply's `draft`. `n_decoding` requests share the step. A failure only means no draft.
 */
void drafts_propose(Drafts *drafts, ReplyDrafts **replies, size_t n_replies, size_t n_decoding);

/* Tells how the step went: `next` is the token that was sampled after the accepted ones. */
void drafts_note_outcome(Drafts *drafts, ReplyDrafts *reply, size_t n_accepted, int32_t next);

/* Tells how long a step that only decoded took, with its rewinds. */
void drafts_note_time(Drafts *drafts, size_t n_rows, double seconds);

/* In a benchmark, changes `logits` so that `token` is sampled with the forced chance. */
void drafts_force(Drafts *drafts, float *logits, int32_t token);

uint64_t drafts_bytes(const Drafts *drafts);
uint64_t reply_drafts_bytes(const ReplyDrafts *reply);
void drafts_end_reply(Drafts *drafts, ReplyDrafts *reply); /* It keeps what may serve the next. */
void reply_drafts_drop_state(ReplyDrafts *reply); /* A smaller model will catch up again. */
void reply_drafts_free(ReplyDrafts *reply);
void drafts_free(Drafts *drafts);

#endif
