/* Reads the messages and tools of a request into a conversation. */
#ifndef CHAT_CONVERSATION_MESSAGES_H
#define CHAT_CONVERSATION_MESSAGES_H

#include "chat/conversation/conversation.h"
#include "chat/conversation/field.h"

gander_status read_tools(Conversation *conversation, const Field *request, gander_error *err);
gander_status read_messages(Conversation *conversation, const Field *request, gander_error *err);

/* Of a tool, a call or a tool_choice: {"type": "function", "function": {"name": ...}}. */
gander_status read_function(const Field *parent, Field *function, Text *name, gander_error *err);

#endif
