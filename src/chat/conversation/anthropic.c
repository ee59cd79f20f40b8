/* Reads a request of Anthropic's Messages API. */
#include "chat/conversation/builder.h"

/* A system prompt or a tool's result is a string, or blocks of text. */
static void read_texts(ConversationBuilder *b, Field owner, const char *key)
{
    Text text = json_string_text(json_member(owner.value, key));
    conversation_add_text(b, text);
    Field blocks = text.bytes ? (Field){0} : field_optional(owner, key, json_type_array);
    for (size_t i = 0; i < field_count(blocks); i++) {
        Field block = field_object_at(blocks, i);
        field_required_text(block, "type");
        conversation_read_type(block, (const char *[]){"text", NULL});
        conversation_add_text(b, field_required_text(block, "text"));
        conversation_add_breakpoint(b, block);
    }
}

/* Each tool result is a message of its own. A redacted thought is skipped, since only its maker can
 * read it. */
static void read_block(ConversationBuilder *b, Role role, bool joins, Field block)
{
    static const char *const of_assistant[] = {"text", "redacted_thinking", "thinking", "tool_use",
                                               NULL};
    static const char *const of_others[] = {"text", "redacted_thinking", "tool_result", NULL};
    Text type = field_required_text(block, "type");
    conversation_read_type(block, role == ROLE_ASSISTANT ? of_assistant : of_others);
    bool is_result = text_is(type, "tool_result");
    conversation_open_message(b, is_result ? ROLE_TOOL : role, joins && !is_result);
    if (text_is(type, "text")) {
        conversation_add_text(b, field_required_text(block, "text"));
    } else if (text_is(type, "thinking")) {
        text_buffer_append(&b->thought, field_required_text(block, "thinking"));
    } else if (text_is(type, "tool_use")) {
        Text id = field_required_text(block, "id");
        Field name = field_required(block, "name", json_type_string);
        conversation_add_call(b, id, name, field_required(block, "input", json_type_object));
    } else if (is_result) {
        b->message.call_id = field_required_text(block, "tool_use_id");
        read_texts(b, block, "content");
    }
    conversation_add_breakpoint(b, block);
}

/* Consecutive messages of the assistant are one reply, and join. */
static void read_message(ConversationBuilder *b, Field message)
{
    static const char *const roles[] = {"system", "user", "assistant", NULL};
    int index = field_choice(field_required(message, "role", json_type_string), roles);
    Role role = index < 0 ? ROLE_USER : (Role)index;
    Text text = json_string_text(json_member(message.value, "content"));
    Field blocks = text.bytes ? (Field){0} : field_required(message, "content", json_type_array);
    if (field_count(blocks) == 0) {
        conversation_open_message(b, role, role == ROLE_ASSISTANT);
        conversation_add_text(b, text);
    }
    for (size_t i = 0; i < field_count(blocks); i++)
        read_block(b, role, i > 0 || role == ROLE_ASSISTANT, field_object_at(blocks, i));
}

static Tool read_tool(ConversationBuilder *b, Field tool)
{
    conversation_read_type(tool, (const char *[]){"custom", NULL});
    field_required(tool, "input_schema", json_type_object);
    return conversation_make_tool(b, tool, "input_schema", NULL);
}

static void read_tool_choice(ConversationBuilder *b, Field choice)
{
    enum { AUTO, ANY, TOOL, NONE };
    Conversation *c = b->conversation;
    if (!choice.value)
        return;
    int type = field_choice(field_required(choice, "type", json_type_string),
                            (const char *[]){"auto", "any", "tool", "none", NULL});
    c->must_call = type == ANY;
    c->single_call = field_flag(choice, "disable_parallel_tool_use", false);
    if (type == TOOL)
        conversation_force_tool(b, choice);
    if (type == NONE)
        c->callable.count = 0;
}

static void read_format(Conversation *c, Field request)
{
    Field config = field_optional(request, "output_config", json_type_object);
    Field format = field_optional(config, "format", json_type_object);
    if (!format.value)
        format = field_optional(request, "output_format", json_type_object);
    c->wants_json = format.value;
    if (format.value)
        c->schema = field_required(format, "schema", json_type_object).value;
}

void read_messages_request(ConversationBuilder *b, Field request)
{
    field_refuse_unsupported(request, (const char *[]){"container", "mcp_servers", NULL});
    conversation_read_tools(b, request, read_tool);
    Field system = field_member(request, "system");
    if (json_text(system.value).length || field_count(system))
        conversation_open_message(b, ROLE_SYSTEM, false);
    read_texts(b, request, "system");
    Field messages = field_required(request, "messages", json_type_array);
    if (field_count(messages) == 0)
        field_refuse(messages, GANDER_ERROR_ARGUMENT, "is empty");
    for (size_t i = 0; i < field_count(messages); i++)
        read_message(b, field_object_at(messages, i));
    b->conversation->continues = b->role == ROLE_ASSISTANT;
    read_tool_choice(b, field_optional(request, "tool_choice", json_type_object));
    read_format(b->conversation, request);
}
