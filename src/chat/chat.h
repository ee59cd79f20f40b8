#ifndef CHAT_CHAT_H
#define CHAT_CHAT_H

#include "chat/transcript.h"
#include "gander/chat.h"

/* A token of the reply that the caller has not asked for yet: one step may give several. */
typedef struct QueuedPiece {
    int32_t token;
    gander_finish finish;
    size_t start, length; /* Of its text. */
} QueuedPiece;

/* The request under way. */
typedef struct Submission {
    uint64_t id;
    bool is_running;
    gander_error error;
    gander_usage usage;
    gander_state *state;
    QueuedPiece *unread;
    size_t n_unread, n_read, capacity;
    TextBuffer text;
} Submission;

struct gander_chat {
    gander_runner *runner;
    gander_chat_options options;
    char *tools;                   /* Or NULL. */
    gander_template *own_template; /* NULL if the caller gave one. */
    gander_assistant *assistant;
    gander_scheduler *scheduler;
    const gander_state *origin; /* The scheduler's, or NULL. */
    Transcript transcript;
    gander_thinking thinking; /* Of the latest reply. */
    size_t context_keep;
    gander_turn *turn; /* Of the latest reply, while that can go on or be prepared for. */
    Submission submission;
    gander_chat_piece piece;
    gander_message message;
    gander_chat_usage usage;
};

/* The turn that replies to the first `count` entries. `tool_choice` may be NULL. */
gander_status chat_make_turn(gander_chat *chat, size_t count, const char *tool_choice,
                             bool count_only, gander_turn **out, gander_error *err);

/* submission.c. The request's tokens and counts are a turn's: any start of the chat's goes first.
 */
gander_status submission_begin(gander_chat *chat, gander_request request, gander_error *err);
gander_status submission_wait(gander_chat *chat, gander_error *err); /* For a token, or the end. */
void submission_end(gander_chat *chat);

/* Replaces the scheduler, and with it the cache. `origin` may be NULL. */
gander_status chat_start_from(gander_chat *chat, const gander_state *origin, gander_error *err);

#endif
