/* Reads the requests of OpenAI's two APIs: chat completions, and responses. */
#include "chat/conversation/builder.h"

static const char *const function_type[] = {"function", NULL};

/* Chat completions wrap a tool, a call or a tool_choice as {"type": "function", "function": ...}.
 */
static Field unwrap_function(Field wrapper)
{
    conversation_read_type(wrapper, function_type);
    return field_required(wrapper, "function", json_type_object);
}

/* Content is a string or a list of parts. The first of `types` is a part of plain text. */
static void read_content(ConversationBuilder *b, Field content, const char *const *types)
{
    if (json_object_is_type(content.value, json_type_string))
        conversation_add_text(b, json_text(content.value));
    else if (!json_object_is_type(content.value, json_type_array))
        field_expected(content, "a string or a list of parts");
    for (size_t i = 0; i < field_count(content); i++) {
        Field part = field_object_at(content, i);
        bool is_refusal = text_is(field_required_text(part, "type"), "refusal");
        conversation_read_type(part, types);
        conversation_add_text(b, field_required_text(part, is_refusal ? "refusal" : "text"));
        conversation_add_breakpoint(b, part);
    }
}

/* `has_wrapper` says whether a function is named as in chat completions. */
static void read_tool_choice(ConversationBuilder *b, Field request, bool has_wrapper)
{
    enum { NONE, AUTO, REQUIRED };
    Conversation *c = b->conversation;
    Field choice = field_member(request, "tool_choice");
    c->single_call = !field_flag(request, "parallel_tool_calls", true);
    if (json_object_is_type(choice.value, json_type_object)) {
        conversation_read_type(choice, function_type);
        conversation_force_tool(b, has_wrapper ? unwrap_function(choice) : choice);
        return;
    }
    int mode = field_choice(choice, (const char *[]){"none", "auto", "required", NULL});
    c->must_call = mode == REQUIRED;
    c->callable.count = mode == NONE ? 0 : c->tools.count;
}

/* `has_wrapper` says whether the schema lies within a "json_schema", as in chat completions. */
static void read_format(Conversation *c, Field format, bool has_wrapper)
{
    enum { TEXT, JSON_OBJECT, JSON_SCHEMA };
    if (!format.value)
        return;
    int type = field_choice(field_required(format, "type", json_type_string),
                            (const char *[]){"text", "json_object", "json_schema", NULL});
    c->wants_json = type != TEXT;
    if (type == JSON_SCHEMA && has_wrapper)
        format = field_required(format, "json_schema", json_type_object);
    if (type == JSON_SCHEMA)
        c->schema = field_optional(format, "schema", json_type_object).value;
}

static Field read_list(Field request, const char *key)
{
    Field list = field_required(request, key, json_type_array);
    if (field_count(list) == 0)
        field_refuse(list, GANDER_ERROR_ARGUMENT, "is empty");
    return list;
}

static Role read_role(Field message)
{
    static const char *const names[] = {ROLE_NAMES, "developer", "function", NULL};
    int index = field_choice(field_required(message, "role", json_type_string), names);
    return index < 0          ? ROLE_USER
           : index < N_ROLES  ? (Role)index
           : index == N_ROLES ? ROLE_SYSTEM
                              : ROLE_TOOL;
}

/* Chat completions. */

static void read_reply(ConversationBuilder *b, Field message)
{
    Text reasoning = field_text(message, "reasoning"); /* vLLM's name for it. */
    Text thought = field_text(message, "reasoning_content");
    b->message.thought = thought.bytes ? thought : reasoning;
    Field calls = field_optional(message, "tool_calls", json_type_array);
    for (size_t i = 0; i < field_count(calls); i++) {
        Field call = field_object_at(calls, i), function = unwrap_function(call);
        Field name = field_required(function, "name", json_type_string);
        conversation_add_call(b, field_text(call, "id"), name, field_member(function, "arguments"));
        conversation_add_breakpoint(b, call);
    }
}

static void read_message(ConversationBuilder *b, Field message)
{
    Role role = read_role(message);
    Field content = field_member(message, "content");
    conversation_open_message(b, role, false);
    if (content.value || role == ROLE_SYSTEM || role == ROLE_USER)
        read_content(b, content, (const char *[]){"text", "refusal", NULL});
    if (b->message.role != ROLE_SYSTEM) {
        b->message.name = field_text(message, "name");
        b->message.call_id = field_text(message, "tool_call_id");
    }
    if (role == ROLE_ASSISTANT)
        read_reply(b, message);
    conversation_add_breakpoint(b, message);
}

static Tool read_wrapped_tool(ConversationBuilder *b, Field tool)
{
    return conversation_make_tool(b, unwrap_function(tool), "parameters", tool.value);
}

void read_chat_completions_request(ConversationBuilder *b, Field request)
{
    conversation_read_tools(b, request, read_wrapped_tool);
    Field messages = read_list(request, "messages");
    for (size_t i = 0; i < field_count(messages); i++)
        read_message(b, field_object_at(messages, i));
    read_tool_choice(b, request, true);
    read_format(b->conversation, field_optional(request, "response_format", json_type_object),
                true);
    b->conversation->continues = field_flag(request, "continue_final_message", false);
}

/* Responses. A reply comes back as several items, which join into one message. */

static void read_thought(ConversationBuilder *b, Field item)
{
    const char *key = field_count(field_member(item, "content")) ? "content" : "summary";
    Field parts = field_optional(item, key, json_type_array);
    for (size_t i = 0; i < field_count(parts); i++)
        text_buffer_append(&b->thought, field_required_text(field_object_at(parts, i), "text"));
}

static void read_item(ConversationBuilder *b, Field item)
{
    enum { MESSAGE, REASONING, CALL, OUTPUT };
    static const char *const item_types[] = {"message", "reasoning", "function_call",
                                             "function_call_output", NULL};
    static const char *const part_types[] = {"input_text", "output_text", "text", "refusal", NULL};
    int type = conversation_read_type(item, item_types);
    Role role = type <= MESSAGE ? read_role(item) : type == OUTPUT ? ROLE_TOOL : ROLE_ASSISTANT;
    conversation_open_message(b, role, role == ROLE_ASSISTANT);
    if (type == REASONING) {
        read_thought(b, item);
    } else if (type == CALL) {
        Text id = field_required_text(item, "call_id");
        Field name = field_required(item, "name", json_type_string);
        conversation_add_call(b, id, name, field_required(item, "arguments", json_type_string));
    } else {
        if (role == ROLE_TOOL)
            b->message.call_id = field_required_text(item, "call_id");
        read_content(b, field_member(item, type == OUTPUT ? "output" : "content"), part_types);
    }
}

/* Tools that are not functions are left out: Codex always offers some, and works without them. */
static Tool read_plain_tool(ConversationBuilder *b, Field tool)
{
    bool is_function = text_is(field_required_text(tool, "type"), "function");
    return is_function ? conversation_make_tool(b, tool, "parameters", NULL) : (Tool){0};
}

void read_responses_request(ConversationBuilder *b, Field request)
{
    conversation_read_tools(b, request, read_plain_tool);
    Text instructions = field_text(request, "instructions");
    if (instructions.length) {
        conversation_open_message(b, ROLE_SYSTEM, false);
        conversation_add_text(b, instructions);
    }
    Field input = field_member(request, "input");
    if (json_object_is_type(input.value, json_type_string)) {
        conversation_open_message(b, ROLE_USER, false);
        conversation_add_text(b, json_text(input.value));
    } else if (!json_object_is_type(input.value, json_type_array) || !b->is_open) {
        read_list(request, "input"); /* The instructions alone will do. */
    }
    for (size_t i = 0; i < field_count(input); i++)
        read_item(b, field_object_at(input, i));
    read_tool_choice(b, request, false);
    Field text = field_optional(request, "text", json_type_object);
    read_format(b->conversation, field_optional(text, "format", json_type_object), false);
}
