/* What an assistant recalls between requests, so that a conversation's next prompt extends the
 * last: the date that the template printed, and each call's arguments as the model spelled them.
 * The oldest entries are forgotten first, which costs only some prefill. */
#ifndef CHAT_TURNS_RECALL_H
#define CHAT_TURNS_RECALL_H

#include "chat/conversation/conversation.h"

enum { MAX_DATES = 1024, MAX_CALLS = 4096, MAX_CALL_BYTES = 16 << 20 };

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

/* Two ring buffers. A zeroed Recall is empty. */
typedef struct Recall {
    RecalledDate dates[MAX_DATES];
    size_t n_dates;
    RecalledCall calls[MAX_CALLS];
    size_t first_call, n_calls, call_bytes;
} Recall;

/* The time at which the conversation began, so that a date in it does not change at midnight. */
time_t recall_date(Recall *recall, const Conversation *conversation, time_t now);

gander_status call_id_create(CallId *id, gander_error *err); /* A random one. */

/* Remembers what a model wrote. */
gander_status recall_add_call(Recall *recall, Text arguments, const CallId *id, gander_error *err);

/* Clients parse a call's arguments and write them again, with other spacing or order. Where the
 * values are unchanged, this puts back the model's own spelling. */
gander_status recall_arguments(const Recall *recall, Conversation *conversation, gander_error *err);
void recall_free(Recall *recall);

#endif
