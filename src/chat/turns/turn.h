#ifndef CHAT_TURNS_TURN_H
#define CHAT_TURNS_TURN_H

#include "chat/templates/rwkv.h"
#include "chat/turns/branches.h"
#include "chat/turns/recall.h"
#include "chat/turns/reply.h"

struct gander_assistant {
    TemplateTraits traits;
    Recall recall;
};

/* How much of the reply has been given out as deltas. */
typedef struct Delivered {
    size_t thought, answer, calls;
    bool name; /* Of the next call. */
} Delivered;

/* What a request comes to before any reply. A turn shares it with its forks. */
typedef struct TurnInput {
    size_t n_turns;
    Conversation conversation;
    char *cache_salt;
    gander_prompt *prompt;
    BranchList branches;
    gander_grammar *grammar;
    const char *stops[N_RWKV_STOPS + 1];
    gander_turn_prompt description;
    CallRules rules;
    Reply empty_reply; /* It knows what the prompt has begun, and owns no memory. */
} TurnInput;

struct gander_turn {
    gander_assistant *assistant;
    TurnInput *input;
    gander_generate_options generate; /* For gander_turn_fill_request(), which also... */
    const char **stops;               /* ...joins the caller's stops and the turn's here. */

    Reply reply;
    bool has_ended, has_failed;
    CallId *ids; /* Of the reply's calls. */
    size_t n_ids, ids_capacity;
    Delivered delivered;
    gander_delta delta;
    char *delta_text; /* With room for whatever has not been delivered. */
    size_t delta_capacity;
};

#endif
