/* A request to OpenAI's Responses API, as a chat. */
#include "history.h"
#include "translate.h"

/* A string, or parts with text. */
static void read_content(Problem *p, History *h, json_object *item, const char *key)
{
    Text text = string_of(field(item, key));
    if (text.bytes) {
        history_text(h, text, false);
        return;
    }
    json_object *parts = field_required(p, item, key, json_type_array);
    for (size_t i = 0; i < list_length(parts) && !p->kind; i++) {
        json_object *part = list_object(p, parts, i, key);
        Text type = field_required_text(p, part, "type");
        if (text_is(type, "input_text") || text_is(type, "output_text") || text_is(type, "text"))
            history_text(h, field_required_text(p, part, "text"), false);
        else if (text_is(type, "refusal"))
            history_text(h, field_required_text(p, part, "refusal"), false);
        else
            refuse_part(p, type);
    }
}

static void read_thought(Problem *p, History *h, json_object *item)
{
    const char *key = list_length(field(item, "content")) ? "content" : "summary";
    json_object *parts = field_of_type(p, item, key, json_type_array);
    for (size_t i = 0; i < list_length(parts) && !p->kind; i++)
        history_thought(h, field_required_text(p, list_object(p, parts, i, key), "text"));
}

static void read_item(Problem *p, History *h, json_object *item)
{
    Text type = field_text(p, item, "type");
    if (!type.bytes || text_is(type, "message")) {
        Text role = field_required_text(p, item, "role");
        if (!text_is_among(role,
                           (const char *[]){"user", "assistant", "system", "developer", NULL}))
            refuse(p, PROBLEM_INVALID, "role",
                   "\"role\" must be user, assistant, system or developer");
        history_break(h);
        history_speaker(h, role.bytes ? role.bytes : "", (Text){0});
        read_content(p, h, item, "content");
    } else if (text_is(type, "reasoning")) {
        history_speaker(h, "assistant", (Text){0});
        read_thought(p, h, item);
    } else if (text_is(type, "function_call")) {
        Text id = field_required_text(p, item, "call_id");
        Text name = field_required_text(p, item, "name");
        history_speaker(h, "assistant", (Text){0});
        history_call(h, id, name, field_required_text(p, item, "arguments"));
    } else if (text_is(type, "function_call_output")) {
        history_speaker(h, "tool", field_required_text(p, item, "call_id"));
        read_content(p, h, item, "output");
    } else {
        refuse(p, PROBLEM_UNSUPPORTED, "input", "an item of type \"%.40s\" is not supported",
               type.bytes);
    }
}

/* Tools that are not functions are left out: Codex always offers some, and works without them. */
static void write_tools(Problem *p, json_object *body, TextBuffer *out)
{
    json_object *tools = field_of_type(p, body, "tools", json_type_array);
    json_printf(out, ",'tools':[");
    for (size_t i = 0; i < list_length(tools) && !p->kind; i++) {
        json_object *tool = list_object(p, tools, i, "tools");
        if (!text_is(field_required_text(p, tool, "type"), "function"))
            continue;
        write_function(p, out, tool, field_of_type(p, tool, "parameters", json_type_object));
        json_printf(out, "}");
    }
    json_printf(out, "]");
    json_object *choice = field(body, "tool_choice");
    if (!json_object_is_type(choice, json_type_object))
        copy_member(out, body, "tool_choice");
    else if (text_is(field_required_text(p, choice, "type"), "function"))
        write_forced_function(p, out, choice);
    else
        refuse(p, PROBLEM_UNSUPPORTED, "tool_choice", "only a function can be chosen as the tool");
    copy_member(out, body, "parallel_tool_calls");
}

static void write_format(Problem *p, json_object *body, TextBuffer *out)
{
    json_object *text = field_of_type(p, body, "text", json_type_object);
    json_object *format = field_of_type(p, text, "format", json_type_object);
    if (!format)
        return;
    Text type = field_required_text(p, format, "type");
    json_printf(out, ",'response_format':{'type':%.*s", SPAN(type));
    if (text_is(type, "json_schema"))
        json_printf(out, ",'json_schema':%p", (void *)format);
    json_printf(out, "}");
}

TextBuffer translate_responses(Problem *p, json_object *body)
{
    History h = history_begin();
    Text instructions = field_text(p, body, "instructions"), text = string_of(field(body, "input"));
    if (instructions.length) {
        history_speaker(&h, "system", (Text){0});
        history_text(&h, instructions, false);
    }
    if (text.bytes) {
        history_speaker(&h, "user", (Text){0});
        history_text(&h, text, false);
    }
    json_object *items = text.bytes ? NULL : field_required(p, body, "input", json_type_array);
    for (size_t i = 0; i < list_length(items) && !p->kind; i++)
        read_item(p, &h, list_object(p, items, i, "input"));
    if (!h.role)
        refuse(p, PROBLEM_INVALID, "input", "\"input\" is empty");
    TextBuffer chat = history_json(&h);
    write_tools(p, body, &chat);
    write_format(p, body, &chat);
    copy_member(&chat, body, "chat_template_kwargs");
    json_printf(&chat, "}");
    if (chat.failed)
        refuse_for_memory(p);
    return chat;
}
