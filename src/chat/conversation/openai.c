/* Reads the requests of OpenAI's two APIs: chat completions, and responses. */
#include "base/json_write.h"
#include "chat/conversation/constraint.h"
#include "chat/conversation/image_parts.h"
#include "chat/conversation/thinking.h"
#include "chat/conversation/toolset.h"

enum { FUNCTION, CUSTOM, NAMESPACE, SEARCH };
static const char *const chat_tool_types[] = {"function", "custom", NULL};
static const char *const response_tool_types[] = {"function", "custom", "namespace", TOOL_SEARCH,
                                                  NULL};

/* Chat completions wrap a tool, a call or a tool_choice as {"type": "function", "function": ...},
 * or likewise with "custom". */
static Field unwrap(Field wrapper, bool *is_custom)
{
    *is_custom = conversation_read_type(wrapper, chat_tool_types) == CUSTOM;
    return field_required(wrapper, *is_custom ? "custom" : "function", json_type_object);
}

static bool read_file(ConversationBuilder *b, json_object *file)
{
    return conversation_add_file(b, json_text(json_member(file, "filename")),
                                 json_text(json_member(file, "file_data")));
}

static void read_part(ConversationBuilder *b, Field part)
{
    Text type = field_required_text(part, "type");
    bool is_read = true;
    if (text_is_among(type, (const char *[]){"text", "input_text", "output_text", NULL}))
        conversation_add_text(b, field_required_text(part, "text"));
    else if (text_is(type, "refusal"))
        conversation_add_text(b, field_required_text(part, "refusal"));
    else if (text_is(type, "thinking") && b->role == ROLE_ASSISTANT)
        text_buffer_append(&b->thought, json_text(json_member(part.value, "thinking")));
    else if (text_is_among(type, (const char *[]){"image_url", "input_image", "image", NULL}))
        conversation_add_image(b, part);
    else if (text_is(type, "file"))
        is_read = read_file(b, json_member(part.value, "file"));
    else
        is_read = text_is(type, "input_file") && read_file(b, part.value);
    if (!is_read)
        conversation_add_unreadable(b, part);
    conversation_add_breakpoint(b, part);
}

static void read_content(ConversationBuilder *b, Field content)
{
    if (json_object_is_type(content.value, json_type_string))
        conversation_add_text(b, json_text(content.value));
    else if (!json_object_is_type(content.value, json_type_array))
        field_expected(content, "a string or a list of parts");
    for (size_t i = 0; i < field_count(content); i++)
        read_part(b, field_object_at(content, i));
}

/* Tools that only OpenAI's service can run, but that Codex offers unasked, and works without. */
static bool is_left_out(Field tool)
{
    Text type = field_required_text(tool, "type");
    return text_starts_with(type, text_of("web_search")) ||
           text_is_among(type, (const char *[]){"image_generation", "local_shell", NULL});
}

/* Applies a change to what an object such as {"type": "function", "name": ...} refers to. */
static void change_tools(ConversationBuilder *b, Field reference, ToolChange change)
{
    Text type = field_required_text(reference, "type");
    if (text_is(type, "namespace")) {
        Text space = field_required_text(reference, "name");
        if (space.bytes)
            toolset_change_all(b, space, change);
    } else if (!text_is_among(type, chat_tool_types)) {
        toolset_change(b, type, change);
    } else if (change == TOOL_ALLOW) {
        Field inner = field_optional(reference, type.bytes, json_type_object);
        toolset_allow(b, inner.value ? inner : reference);
    } else {
        Text name = field_required_text(reference, "name");
        toolset_change(b, toolset_full_name(b, field_text(reference, "namespace"), name), change);
    }
}

static void read_allowed_tools(ConversationBuilder *b, Field allowed)
{
    enum { AUTO, REQUIRED };
    Field mode = field_required(allowed, "mode", json_type_string);
    b->conversation->must_call =
        field_choice(mode, (const char *[]){"auto", "required", NULL}) == REQUIRED;
    b->toolset.allows_only_some = true;
    field_required(allowed, "tools", json_type_array);
    Field list = toolset_list(allowed, "tools");
    for (size_t i = 0; i < field_count(list); i++)
        change_tools(b, field_object_at(list, i), TOOL_ALLOW);
}

/* `has_wrapper` says whether the choice is wrapped, as in chat completions. */
static void read_tool_choice(ConversationBuilder *b, Field request, bool has_wrapper)
{
    enum { NONE, AUTO, REQUIRED };
    Conversation *c = b->conversation;
    Field choice = field_member(request, "tool_choice");
    c->single_call = !field_flag(request, "parallel_tool_calls", true);
    if (!json_object_is_type(choice.value, json_type_object)) {
        int mode = field_choice(choice, (const char *[]){"none", "auto", "required", NULL});
        c->must_call = mode == REQUIRED;
        b->toolset.allows_none = mode == NONE;
    } else if (text_is(field_text(choice, "type"), "allowed_tools")) {
        read_allowed_tools(
            b, has_wrapper ? field_required(choice, "allowed_tools", json_type_object) : choice);
    } else {
        bool is_custom;
        conversation_read_type(choice, chat_tool_types);
        toolset_force(b, has_wrapper ? unwrap(choice, &is_custom) : choice);
    }
}

static void read_verbosity(Conversation *c, Field owner)
{
    static const char *const wishes[] = {"Keep your answers brief.", NULL,
                                         "Give thorough, detailed answers."};
    int level = field_choice(field_member(owner, "verbosity"),
                             (const char *[]){"low", "medium", "high", NULL});
    if (level >= 0)
        c->style = wishes[level];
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

static void read_call(ConversationBuilder *b, Text id, Field call, bool is_custom)
{
    Text name = field_required_text(call, "name");
    if (is_custom)
        conversation_add_custom_call(b, id, name, field_required_text(call, "input"));
    else
        conversation_add_call(b, id, name, json_member(call.value, "arguments"));
}

static void read_reply(ConversationBuilder *b, Field message)
{
    Text reasoning = field_text(message, "reasoning"); /* vLLM's name for it. */
    Text thought = field_text(message, "reasoning_content");
    b->message.thought = thought.bytes ? thought : reasoning;
    conversation_add_text(b, field_text(message, "refusal"));
    Field calls = field_optional(message, "tool_calls", json_type_array);
    for (size_t i = 0; i < field_count(calls); i++) {
        bool is_custom;
        Field call = field_object_at(calls, i), inner = unwrap(call, &is_custom);
        read_call(b, field_text(call, "id"), inner, is_custom);
        conversation_add_breakpoint(b, call);
    }
    Field legacy = field_optional(message, "function_call", json_type_object);
    if (legacy.value && !field_count(calls))
        read_call(b, (Text){0}, legacy, false);
}

static void read_message(ConversationBuilder *b, Field message)
{
    Role role = read_role(message);
    Field content = field_member(message, "content");
    conversation_open_message(b, role, false);
    if (content.value || role == ROLE_SYSTEM || role == ROLE_USER)
        read_content(b, content);
    if (b->message.role != ROLE_SYSTEM) {
        b->message.name = field_text(message, "name");
        b->message.call_id = field_text(message, "tool_call_id");
    }
    if (role == ROLE_ASSISTANT)
        read_reply(b, message);
    conversation_add_breakpoint(b, message);
}

void read_chat_completions_request(ConversationBuilder *b, Field request)
{
    Field tools = toolset_list(request, "tools");
    for (size_t i = 0; i < field_count(tools); i++) {
        bool is_custom;
        Field tool = field_object_at(tools, i), inner = unwrap(tool, &is_custom);
        toolset_define(b, &(ToolDefinition){inner,
                                            is_custom ? GANDER_TOOL_CUSTOM : GANDER_TOOL_FUNCTION,
                                            "parameters", .original = is_custom ? NULL : tool.value,
                                            .has_breakpoint = has_breakpoint(tool)});
    }
    Field messages = field_required(request, "messages", json_type_array);
    for (size_t i = 0; i < field_count(messages); i++)
        read_message(b, field_object_at(messages, i));
    read_tool_choice(b, request, true);
    read_verbosity(b->conversation, request);
    b->conversation->continues = field_flag(request, "continue_final_message", false);
}

/* The tools of responses. Only those in the request's own list can be deferred. */

static void define_tool(ConversationBuilder *b, ToolDefinition d, bool may_defer)
{
    d.schema_key = "parameters";
    d.is_deferred = may_defer && field_flag(d.tool, "defer_loading", false);
    d.has_breakpoint = has_breakpoint(d.tool);
    toolset_define(b, &d);
}

/* A namespace's description is shown once, with its first tool. */
static void read_namespace(ConversationBuilder *b, Field space, bool may_defer)
{
    ToolDefinition d = {.space = field_required_text(space, "name"),
                        .preface = field_text(space, "description")};
    Field tools = toolset_list(space, "tools");
    for (size_t i = 0; i < field_count(tools); i++, d.preface = (Text){0}) {
        d.tool = field_object_at(tools, i);
        bool is_custom = conversation_read_type(d.tool, chat_tool_types) == CUSTOM;
        d.kind = is_custom ? GANDER_TOOL_CUSTOM : GANDER_TOOL_FUNCTION;
        define_tool(b, d, may_defer);
    }
}

/* gander runs no search of its own. So unless the client does, deferred tools are simply shown. */
static void read_tool(ConversationBuilder *b, Field tool, bool may_defer)
{
    int type = is_left_out(tool) ? -1 : conversation_read_type(tool, response_tool_types);
    if (type == NAMESPACE) {
        read_namespace(b, tool, may_defer);
    } else if (type == SEARCH && text_is(field_text(tool, "execution"), "client")) {
        b->toolset.shows_deferred = false;
        define_tool(b, (ToolDefinition){tool, GANDER_TOOL_SEARCH}, false);
    } else if (type == FUNCTION || type == CUSTOM) {
        define_tool(
            b, (ToolDefinition){tool, type == CUSTOM ? GANDER_TOOL_CUSTOM : GANDER_TOOL_FUNCTION},
            may_defer);
    }
}

static void read_tools(ConversationBuilder *b, Field owner, bool may_defer)
{
    Field tools = toolset_list(owner, "tools");
    for (size_t i = 0; i < field_count(tools); i++)
        read_tool(b, field_object_at(tools, i), may_defer);
}

static void read_tool_update(ConversationBuilder *b, Field update)
{
    Field removed = toolset_list(update, "remove"), added = toolset_list(update, "replace");
    if (added.value)
        toolset_change_all(b, (Text){0}, TOOL_REMOVE);
    else
        added = toolset_list(update, "add");
    for (size_t i = 0; i < field_count(removed); i++)
        change_tools(b, field_object_at(removed, i), TOOL_REMOVE);
    for (size_t i = 0; i < field_count(added); i++) {
        Field entry = field_object_at(added, i);
        if (json_member(entry.value, "reference"))
            change_tools(b, field_required(entry, "reference", json_type_object), TOOL_LOAD);
        else
            read_tool(b, field_required(entry, "definition", json_type_object), false);
    }
}

/* The items of responses. A reply comes back as several, which join into one message. */

static void read_text_settings(ConversationBuilder *b, Field owner)
{
    Field text = field_optional(owner, "text", json_type_object);
    constraint_read_format(b, field_optional(text, "format", json_type_object));
    read_verbosity(b->conversation, text);
}

static void read_configuration(ConversationBuilder *b, Field item)
{
    Field reasoning = field_optional(item, "reasoning", json_type_object);
    thinking_read_effort(b->conversation, field_member(reasoning, "effort"));
    read_text_settings(b, item);
    read_tool_update(b, field_optional(item, "tools", json_type_object));
}

static void read_thought(ConversationBuilder *b, Field item)
{
    const char *key = field_count(field_member(item, "content")) ? "content" : "summary";
    Field parts = field_optional(item, key, json_type_array);
    conversation_open_message(b, ROLE_ASSISTANT, true);
    for (size_t i = 0; i < field_count(parts); i++)
        text_buffer_append(&b->thought, field_required_text(field_object_at(parts, i), "text"));
}

static void read_named_call(ConversationBuilder *b, Field item, bool is_custom)
{
    Text id = field_required_text(item, "call_id"), own = field_required_text(item, "name");
    Text name = toolset_full_name(b, field_text(item, "namespace"), own);
    conversation_open_message(b, ROLE_ASSISTANT, true);
    if (is_custom)
        conversation_add_custom_call(b, id, name, field_required_text(item, "input"));
    else
        conversation_add_call(b, id, name, json_member(item.value, "arguments"));
}

/* The call of one of OpenAI's own tools, such as "shell_call", reads as a function's. */
static void read_typed_call(ConversationBuilder *b, Field item, Text type)
{
    static const char *const keys[] = {"arguments", "action", "operation"};
    json_object *arguments = NULL;
    for (size_t i = 0; i < COUNT_OF(keys) && !arguments; i++)
        arguments = json_member(item.value, keys[i]);
    TextBuffer name = {0};
    text_buffer_add(&name, type.bytes, type.length - strlen("_call"));
    conversation_open_message(b, ROLE_ASSISTANT, true);
    conversation_add_call(b, field_text(item, "call_id"), conversation_keep(b, &name), arguments);
}

static void read_output(ConversationBuilder *b, Field item)
{
    conversation_open_message(b, ROLE_TOOL, false);
    b->message.call_id = json_member(item.value, "name") ? field_text(item, "call_id")
                                                         : field_required_text(item, "call_id");
    read_content(b, field_member(item, "output"));
}

static void read_typed_output(ConversationBuilder *b, Field item, Text type)
{
    json_object *output = json_member(item.value, "output");
    conversation_open_message(b, ROLE_TOOL, false);
    b->message.call_id = field_text(item, "call_id");
    if (text_is(type, "tool_search_output")) {
        read_tools(b, item, false);
        conversation_add_note(b, field_count(field_member(item, "tools"))
                                     ? "The tools that were found are now in your list of tools."
                                     : "No tool was found.");
    } else if (text_is(type, "shell_call_output") && output) {
        json_write(&b->content, output);
    } else if (json_object_is_type(output, json_type_string)) {
        conversation_add_text(b, json_text(output));
    } else if (text_is(json_text(json_member(output, "type")), "computer_screenshot")) {
        conversation_add_image(b, field_member(item, "output"));
    } else {
        conversation_add_unreadable(b, item);
    }
}

static bool ends_with(Text text, const char *end)
{
    return text.length > strlen(end) && text_is(text_from(text, text.length - strlen(end)), end);
}

static void read_other_item(ConversationBuilder *b, Field item, Text type)
{
    bool is_call = ends_with(type, "_call");
    if (is_call && (json_member(item.value, "call_id") || text_is(type, "tool_search_call"))) {
        read_typed_call(b, item, type);
    } else if (ends_with(type, "_call_output") || text_is(type, "tool_search_output")) {
        read_typed_output(b, item, type);
    } else if (text_is(type, "current_time_reminder")) {
        conversation_open_message(b, ROLE_SYSTEM, false);
        conversation_add_note(b, "The time is %.*s.",
                              TEXT_SHOWN(field_required_text(item, "current_time")));
    } else {
        conversation_open_message(b, is_call ? ROLE_ASSISTANT : ROLE_SYSTEM, is_call);
        conversation_add_unreadable(b, item);
    }
}

static void read_item(ConversationBuilder *b, Field item)
{
    Text type = field_text(item, "type");
    if (!type.bytes || text_is(type, "message")) {
        Role role = read_role(item);
        conversation_open_message(b, role, role == ROLE_ASSISTANT);
        if (role == ROLE_TOOL)
            b->message.call_id = field_required_text(item, "call_id");
        read_content(b, field_member(item, "content"));
    } else if (text_is(type, "reasoning")) {
        read_thought(b, item);
    } else if (text_is(type, "function_call") || text_is(type, "custom_tool_call")) {
        read_named_call(b, item, text_is(type, "custom_tool_call"));
    } else if (text_is(type, "function_call_output") || text_is(type, "custom_tool_call_output")) {
        read_output(b, item);
    } else if (text_is(type, "additional_tools")) {
        read_tools(b, item, false);
    } else if (text_is(type, "configuration_update")) {
        read_configuration(b, item);
    } else if (text_is(type, "item_reference") || text_is(type, "compaction_trigger")) {
        conversation_read_type(item, (const char *[]){"message", NULL});
    } else {
        read_other_item(b, item, type);
    }
}

void read_responses_request(ConversationBuilder *b, Field request)
{
    enum { DISABLED, AUTO };
    Conversation *c = b->conversation;
    b->toolset.shows_deferred = true;
    read_tools(b, request, true);
    read_text_settings(b, request);
    Text instructions = field_text(request, "instructions");
    if (instructions.length) {
        conversation_open_message(b, ROLE_SYSTEM, false);
        conversation_add_text(b, instructions);
    }
    Field input = field_member(request, "input");
    if (json_object_is_type(input.value, json_type_string)) {
        conversation_open_message(b, ROLE_USER, false);
        conversation_add_text(b, json_text(input.value));
    } else {
        field_required(request, "input", json_type_array);
    }
    for (size_t i = 0; i < field_count(input); i++)
        read_item(b, field_object_at(input, i));
    read_tool_choice(b, request, false);
    c->truncates = field_choice(field_member(request, "truncation"),
                                (const char *[]){"disabled", "auto", NULL}) == AUTO;
}
