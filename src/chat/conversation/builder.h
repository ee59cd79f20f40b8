/* Putting a Conversation together, for the reader of each API. The builder keeps the first error,
 * its own or a Field's, so a reader checks nothing. */
#ifndef CHAT_CONVERSATION_BUILDER_H
#define CHAT_CONVERSATION_BUILDER_H

#include "base/json_field.h"
#include "chat/conversation/conversation.h"

/* Only `conversation` needs to be set at first. */
typedef struct ConversationBuilder {
    Conversation *conversation;
    gander_error error;
    size_t messages_capacity;

    /* The open message. APIs give one in several parts, which gather in the buffers. */
    bool is_open;
    Role role; /* As the client gave it. */
    Message message;
    TextBuffer content, thought, calls;
} ConversationBuilder;

typedef void RequestReader(ConversationBuilder *b, Field request);
RequestReader read_chat_completions_request, read_responses_request, read_messages_request;

/* Opens a message. If `joins` is set and the open one has this role, that stays open instead. */
void conversation_open_message(ConversationBuilder *b, Role role, bool joins);

/* These add to the open message. The arguments are an object, or a string that holds one. */
void conversation_add_text(ConversationBuilder *b, Text text);
void conversation_add_call(ConversationBuilder *b, Text id, Field name, Field arguments);

/* Puts a breakpoint after all that was added so far, if `owner` has a "cache_control". */
void conversation_add_breakpoint(ConversationBuilder *b, Field owner);

/* Reads the list "tools". `read` gives each as a Tool, or one without a name to leave it out. */
void conversation_read_tools(ConversationBuilder *b, Field request,
                             Tool (*read)(ConversationBuilder *b, Field tool));

/* The Tool for an object with a "name", a "description" and, under `schema_key`, a schema. A
 * template is shown `original`, or if that is NULL, the same in the shape of OpenAI's chat
 * completions. */
Tool conversation_make_tool(ConversationBuilder *b, Field function, const char *schema_key,
                            json_object *original);

/* Demands one call of the tool that `choice` has the "name" of. */
void conversation_force_tool(ConversationBuilder *b, Field choice);

/* Refuses the "type" of a part or tool, unless it is absent or among `types`, which end with NULL.
 * Returns its index there, or else -1. */
int conversation_read_type(Field object, const char *const *types);

/* Closes the last message, frees the builder's memory, and reports its first error. */
gander_status conversation_finish(ConversationBuilder *b, gander_error *err);

#endif
