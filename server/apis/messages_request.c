/* A request to Anthropic's Messages API, as a chat. */
#include "history.h"
#include "translate.h"

static bool is_marked(json_object *block)
{
    return field(block, "cache_control");
}

/* A system prompt or a tool's result: a string, or blocks of text. */
static void read_texts(Problem *p, History *h, json_object *owner, const char *key)
{
    Text text = string_of(field(owner, key));
    if (text.bytes) {
        history_text(h, text, false);
        return;
    }
    json_object *blocks = field_of_type(p, owner, key, json_type_array);
    for (size_t i = 0; i < list_length(blocks) && !p->kind; i++) {
        json_object *block = list_object(p, blocks, i, key);
        Text type = field_required_text(p, block, "type");
        if (text_is(type, "text"))
            history_text(h, field_required_text(p, block, "text"), is_marked(block));
        else
            refuse_part(p, type);
    }
}

static void read_tool_use(Problem *p, History *h, json_object *block)
{
    TextBuffer input = {0};
    json_printf(&input, "%p", (void *)field_required(p, block, "input", json_type_object));
    Text id = field_required_text(p, block, "id"), name = field_required_text(p, block, "name");
    history_call(h, id, name, text_buffer_view(&input));
    if (input.failed)
        refuse_for_memory(p);
    text_buffer_free(&input);
}

static void read_block(Problem *p, History *h, const char *role, json_object *block)
{
    Text type = field_required_text(p, block, "type");
    bool is_assistant = text_is(text_of(role), "assistant");
    bool is_result = text_is(type, "tool_result") && !is_assistant;
    history_speaker(h, is_result ? "tool" : role,
                    is_result ? field_required_text(p, block, "tool_use_id") : (Text){0});
    if (text_is(type, "text"))
        history_text(h, field_required_text(p, block, "text"), is_marked(block));
    else if (is_result)
        read_texts(p, h, block, "content");
    else if (is_assistant && text_is(type, "thinking"))
        history_thought(h, field_required_text(p, block, "thinking"));
    else if (is_assistant && text_is(type, "tool_use"))
        read_tool_use(p, h, block);
    else if (!text_is(type, "redacted_thinking")) /* Only its maker can read that. */
        refuse_part(p, type);
    if (is_marked(block) && !text_is(type, "text"))
        history_mark(h);
}

static void read_message(Problem *p, History *h, json_object *message)
{
    static const char *const roles[] = {"user", "assistant", "system"};
    Text given = field_required_text(p, message, "role");
    const char *role = NULL;
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        role = text_is(given, roles[i]) ? roles[i] : role;
    if (!role) {
        refuse(p, PROBLEM_INVALID, "role", "\"role\" must be user, assistant or system");
        return;
    }
    Text text = string_of(field(message, "content"));
    json_object *blocks =
        text.bytes ? NULL : field_required(p, message, "content", json_type_array);
    history_break(h);
    if (!list_length(blocks))
        history_speaker(h, role, (Text){0});
    if (text.bytes)
        history_text(h, text, false);
    for (size_t i = 0; i < list_length(blocks) && !p->kind; i++)
        read_block(p, h, role, list_object(p, blocks, i, "content"));
}

static void write_tools(Problem *p, json_object *body, TextBuffer *out)
{
    json_object *tools = field_of_type(p, body, "tools", json_type_array);
    json_printf(out, ",'tools':[");
    for (size_t i = 0; i < list_length(tools) && !p->kind; i++) {
        json_object *tool = list_object(p, tools, i, "tools");
        Text type = field_text(p, tool, "type");
        if (type.bytes && !text_is(type, "custom"))
            refuse(p, PROBLEM_UNSUPPORTED, "tools",
                   "a tool of type \"%.40s\" is not supported; give one with an \"input_schema\"",
                   type.bytes);
        write_function(p, out, tool, field_required(p, tool, "input_schema", json_type_object));
        copy_member(out, tool, "cache_control");
        json_printf(out, "}");
    }
    json_printf(out, "]");
}

static void write_tool_choice(Problem *p, json_object *body, TextBuffer *out)
{
    json_object *choice = field_of_type(p, body, "tool_choice", json_type_object);
    if (!choice)
        return;
    Text type = field_required_text(p, choice, "type");
    if (text_is(type, "tool"))
        write_forced_function(p, out, choice);
    else if (text_is(type, "any"))
        json_printf(out, ",'tool_choice':'required'");
    else if (text_is(type, "auto") || text_is(type, "none"))
        json_printf(out, ",'tool_choice':%s", type.bytes);
    else
        refuse(p, PROBLEM_INVALID, "tool_choice",
               "the type of \"tool_choice\" must be auto, any, tool or none");
    if (field_flag(p, choice, "disable_parallel_tool_use", false))
        json_printf(out, ",'parallel_tool_calls':false");
}

static void write_format(Problem *p, json_object *body, TextBuffer *out)
{
    json_object *config = field_of_type(p, body, "output_config", json_type_object);
    json_object *format = field(config, "format")
                              ? field_of_type(p, config, "format", json_type_object)
                              : field_of_type(p, body, "output_format", json_type_object);
    if (format)
        json_printf(out, ",'response_format':{'type':'json_schema','json_schema':{'schema':%p}}",
                    (void *)field_required(p, format, "schema", json_type_object));
}

TextBuffer translate_messages(Problem *p, json_object *body)
{
    refuse_fields(p, body, (const char *[]){"container", "mcp_servers", NULL});
    History h = history_begin();
    json_object *system = field(body, "system");
    if (string_of(system).length || list_length(system))
        history_speaker(&h, "system", (Text){0});
    read_texts(p, &h, body, "system");
    json_object *messages = field_required(p, body, "messages", json_type_array);
    if (!list_length(messages))
        refuse(p, PROBLEM_INVALID, "messages", "\"messages\" is empty");
    for (size_t i = 0; i < list_length(messages) && !p->kind; i++)
        read_message(p, &h, list_object(p, messages, i, "messages"));
    bool is_prefilled = h.role && text_is(text_of(h.role), "assistant");
    TextBuffer chat = history_json(&h);
    write_tools(p, body, &chat);
    write_tool_choice(p, body, &chat);
    write_format(p, body, &chat);
    copy_member(&chat, body, "chat_template_kwargs");
    json_printf(&chat, ",'continue_final_message':%i}", is_prefilled);
    if (chat.failed)
        refuse_for_memory(p);
    return chat;
}
