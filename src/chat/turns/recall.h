/* The little that is remembered between requests, so that a conversation's prompts stay alike.
 * The oldest is forgotten first, which costs only computing. */
#ifndef CHAT_TURNS_RECALL_H
#define CHAT_TURNS_RECALL_H

#include "chat/conversation/conversation.h"

enum { MOST_DATES = 1024, MOST_CALLS = 4096, MOST_CALL_BYTES = 16 << 20 };

typedef struct CallId {
    char text[sizeof "call_0123456789abcdef"];
} CallId;

typedef struct RecalledDate {
    uint64_t opening; /* A hash of how the conversation begins. */
    time_t date;
} RecalledDate;

typedef struct RecalledCall {
    CallId id;
    char *arguments;
    size_t length;
} RecalledCall;

/* Two rings. A zeroed Recall is empty. */
typedef struct Recall {
    RecalledDate dates[MOST_DATES];
    size_t n_dates;
    RecalledCall calls[MOST_CALLS];
    size_t first_call, n_calls, call_bytes;
} Recall;

/* The time at which the conversation began, so that a date in it does not change at midnight. */
time_t recall_date(Recall *recall, const Conversation *conversation, time_t now);

/* Remembers what a model wrote, under a new random id. */
gander_status recall_add_call(Recall *recall, Text arguments, CallId *id, gander_error *err);

/* Gives each call that a client has only spaced or ordered anew the arguments as they were sent. */
gander_status recall_arguments(const Recall *recall, Conversation *conversation, gander_error *err);
void recall_free(Recall *recall);

#endif
