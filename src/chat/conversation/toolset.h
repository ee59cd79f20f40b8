/* The tools of a request. Its history can define, load and remove tools, so which of them the
 * prompt describes is known only once all of it is read.
 *
 * Templates know only functions. So a tool in a namespace becomes the function NAMESPACE__NAME, and
 * a custom tool becomes a function with one string parameter. */
#ifndef CHAT_CONVERSATION_TOOLSET_H
#define CHAT_CONVERSATION_TOOLSET_H

#include "chat/conversation/builder.h"

#define TOOL_SEARCH "tool_search" /* The type, and the name, of a GANDER_TOOL_SEARCH. */

typedef struct ToolDefinition {
    Field tool; /* It has the "name" and the "description". */
    gander_tool_kind kind;
    const char *schema_key;
    Text space;   /* Its namespace, or NULL bytes. */
    Text preface; /* What its description is to begin with. */
    /* What a template is shown. If NULL, it is the tool in the shape of chat completions. */
    json_object *original;
    bool is_deferred; /* The prompt leaves it out until the history loads or calls it. */
    bool has_breakpoint;
} ToolDefinition;

/* The optional list `key` of `owner`, which is refused if it is too long to be one of tools. */
Field toolset_list(Field owner, const char *key);

/* Defines a tool, in place of any with its name. */
void toolset_define(ConversationBuilder *b, const ToolDefinition *definition);

/* The name by which the model knows a tool. */
Text toolset_full_name(ConversationBuilder *b, Text space, Text name);

typedef enum ToolChange {
    TOOL_LOAD,
    TOOL_REMOVE,
    TOOL_ALLOW, /* It loads the tool too. With `allows_only_some`, only these can be called. */
} ToolChange;

/* Returns false if no tool has that full name. */
bool toolset_change(ConversationBuilder *b, Text name, ToolChange change);

/* Changes every tool of a namespace, or every tool if the bytes of `space` are NULL. */
void toolset_change_all(ConversationBuilder *b, Text space, ToolChange change);

/* Allows the tool that `reference` names, and refuses a name that no tool has. */
void toolset_allow(ConversationBuilder *b, Field reference);

/* Demands one call of the tool that `choice` names. */
void toolset_force(ConversationBuilder *b, Field choice);

/* Once the conversation is closed, gives it its lists of tools, and frees the toolset. */
void toolset_finish(ConversationBuilder *b);

#endif
