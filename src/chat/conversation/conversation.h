/* The messages and tools of a request, checked and in the one shape that every template takes. */
#ifndef CHAT_CONVERSATION_CONVERSATION_H
#define CHAT_CONVERSATION_CONVERSATION_H

#include "chat/tools/call_syntax.h"
#include "chat/tools/json_text.h"
#include "gander/turn.h"

#include <time.h>

typedef enum Role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } Role;

typedef struct Message {
    Role role;
    Text content;
    Text thought, name, call_id; /* Those that it lacks have NULL bytes. */
    ToolCall *calls;
    size_t n_calls;
} Message;

/* A byte of a message's content, or else the end of a tool. */
typedef struct Position {
    size_t index, offset;
    bool is_tool;
} Position;

enum { MOST_MARKS = 4 };

/* A zeroed Conversation is empty. */
typedef struct Conversation {
    Message *messages; /* Only the first can be the system's. */
    size_t n_messages;
    json_object *tools;     /* A list that is not empty, or NULL. */
    json_object *variables; /* More for the template, or NULL. */
    gander_thinking thinking;
    bool continues;             /* The reply goes on from the last message. */
    Position marks[MOST_MARKS]; /* The last that have a "cache_control". */
    size_t n_marks;
    time_t now;
    json_object *request;
    Arena arena;
} Conversation;

/* The caller frees `out`, even after a failure. */
gander_status conversation_read(Text json, gander_thinking thinking, Conversation *out,
                                gander_error *err);
void conversation_free(Conversation *conversation);

#endif
