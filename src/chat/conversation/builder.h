/* Putting a Conversation together, for the reader of each API. The builder keeps the first error,
 * its own or a Field's, so a reader checks nothing. */
#ifndef CHAT_CONVERSATION_BUILDER_H
#define CHAT_CONVERSATION_BUILDER_H

#include "base/json_field.h"
#include "chat/conversation/conversation.h"

/* The tools that a request has defined so far, and what its "tool_choice" says. See toolset.h. */
typedef struct Toolset {
    struct DefinedTool *items;
    size_t count, capacity, n_sweeps;
    json_object *indices; /* By the name that the model sees. */
    bool shows_deferred, allows_none, allows_only_some;
} Toolset;

/* Only `conversation` needs to be set at first. */
typedef struct ConversationBuilder {
    Conversation *conversation;
    gander_error error;
    size_t messages_capacity;
    Toolset toolset;
    const gander_image *const *given; /* The program's own images that no part has taken yet. */
    size_t n_given;
    size_t n_image_parts; /* Errors number them all, even those that became notes. */

    /* The open message. APIs give one in several parts, which gather in the buffers. */
    bool is_open;
    Role role; /* As the client gave it. */
    Message message;
    TextBuffer content, thought, calls;
    bool is_at_gap;          /* A blank line is due before any more text. */
    gander_error unreadable; /* The request's error, should this be the user's new message. */
} ConversationBuilder;

typedef void RequestReader(ConversationBuilder *b, Field request);
RequestReader read_chat_completions_request, read_responses_request, read_messages_request;

void conversation_fail_for_memory(ConversationBuilder *b);

/* Moves a buffer's bytes to the conversation's arena, and puts a NUL after them. */
Text conversation_keep(ConversationBuilder *b, TextBuffer *buffer);

/* Parses a JSON object, which the conversation then owns, or else refuses `source`. */
json_object *conversation_parse(ConversationBuilder *b, Text json, Field source);

/* Opens a message. If `joins` is set and the open one has this role, that stays open instead. */
void conversation_open_message(ConversationBuilder *b, Role role, bool joins);

/* The following functions add to the open message. */
void conversation_add_text(ConversationBuilder *b, Text text);

/* Parts the text so far from the next by a blank line, if both exist. */
void conversation_add_gap(ConversationBuilder *b);

/* A short remark of gander's own to the model, in brackets. */
void conversation_add_note(ConversationBuilder *b, const char *format, ...) PRINTF_LIKE(2);

/* Puts a note in place of a part or block that the model cannot read. The request is refused only
 * if the part is in the user's new message, which the user can still take back. */
void conversation_add_unreadable(ConversationBuilder *b, Field part);
void conversation_leave_out(ConversationBuilder *b, Field part, const char *why); /* Likewise. */

/* Refuses `field` if it is in the user's new message, and otherwise does nothing. */
void conversation_refuse_if_new(ConversationBuilder *b, Field field);

/* A line such as "Document: NAME", unless there is no such `text`. */
void conversation_add_heading(ConversationBuilder *b, const char *label, Text text);

/* What follows the head of a data URL in base64. For any other text, the bytes are NULL. */
Text data_url_base64(Text url);

/* Adds a file that is given in base64 or as a data URL, or returns false if it is not text. */
bool conversation_add_file(ConversationBuilder *b, Text name, Text data);

/* The arguments should be an object, or a string that holds one. If they are not, or the name could
 * not be a tool's, a note takes their place. */
void conversation_add_call(ConversationBuilder *b, Text id, Text name, json_object *arguments);
void conversation_add_custom_call(ConversationBuilder *b, Text id, Text name, Text input);

/* Whether the client marked this part, message or tool as the end of a prefix to cache. */
bool has_breakpoint(Field owner);

/* Puts a breakpoint after all that was added so far, if `owner` has one. */
void conversation_add_breakpoint(ConversationBuilder *b, Field owner);

/* Refuses the "type" of a tool or a call, unless it is absent or among `types`, which end with
 * NULL. Returns its index there, or else -1. */
int conversation_read_type(Field object, const char *const *types);

/* Closes the last message, and frees the buffers. */
void conversation_close(ConversationBuilder *b);

/* Once the conversation is closed, adds a paragraph to its system message, which it may create. */
void conversation_extend_system(ConversationBuilder *b, Text text);

#endif
