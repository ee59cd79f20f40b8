#ifndef CHAT_TURN_H
#define CHAT_TURN_H

#include "chat/branches.h"
#include "chat/recall.h"
#include "chat/reply.h"
#include "chat/rwkv.h"

struct gander_assistant {
    Dialect dialect;
    Recall recall;
};

/* How much of the reply has been given out as deltas. */
typedef struct Given {
    size_t thought, answer, calls;
    bool name; /* Of the next call. */
} Given;

struct gander_turn {
    gander_assistant *assistant;
    Conversation conversation;
    char *cache_salt;
    gander_prompt *prompt;
    BranchList branches;
    gander_grammar *grammar;
    const char *stops[N_RWKV_STOPS + 1];
    gander_turn_prompt description;

    CallRules rules;
    Reply reply;
    bool has_ended, has_failed;
    CallId *ids; /* Of the reply's calls. */
    size_t n_ids, ids_capacity;
    Given given;
    gander_delta delta;
    char *delta_text; /* With room for whatever has not been given. */
    size_t delta_capacity;
};

#endif
