/* The messages of a conversation, and the prompts that they make. */
#ifndef CHAT_TRANSCRIPT_H
#define CHAT_TRANSCRIPT_H

#include "chat/reply.h"
#include "chat/timeline.h"
#include "gander/chat.h"

typedef struct Turn {
    TextBuffer message;
    Reply reply;
} Turn;

typedef struct Transcript {
    const gander_template *chat_template;
    char *system; /* Or NULL. */
    int64_t time; /* Fixed, so that a date in the prompt does not change at midnight. */
    Turn *turns;
    size_t count, capacity;
} Transcript;

/* A message of the user, after the first `n_turns` turns. */
typedef struct Question {
    size_t n_turns;
    Text message;
    gander_thinking thinking;
} Question;

/* The caller frees *prompt with gander_free(), even after a failure. */
gander_status transcript_prompt(const Transcript *transcript, Question question,
                                gander_prompt **prompt, Branches *branches, gander_error *err);

#endif
