#include "history.h"

#include <string.h>

#define MARK ",'cache_control':{'type':'ephemeral'}"

History history_begin(void)
{
    History h = {0};
    json_printf(&h.json, "{'messages':[");
    return h;
}

static void write_list(TextBuffer *out, const char *key, const TextBuffer *members)
{
    json_printf(out, ",%s:[", key);
    text_buffer_join(out, members);
    json_printf(out, "]");
}

static void end_message(History *h)
{
    if (h->role) {
        json_separate(&h->json);
        json_printf(&h->json, "{'role':%s", h->role);
        if (h->parts.length)
            write_list(&h->json, "content", &h->parts);
        else
            json_printf(&h->json, ",'content':''");
        if (h->thought.length)
            json_printf(&h->json, ",'reasoning_content':%.*s", SPAN(h->thought));
        if (h->calls.length)
            write_list(&h->json, "tool_calls", &h->calls);
        if (h->call_id.bytes)
            json_printf(&h->json, ",'tool_call_id':%.*s", SPAN(h->call_id));
        json_printf(&h->json, h->is_marked ? MARK "}" : "}");
    }
    h->json.failed |= h->parts.failed || h->thought.failed || h->calls.failed;
    text_buffer_free(&h->parts);
    text_buffer_free(&h->thought);
    text_buffer_free(&h->calls);
    *h = (History){h->json};
}

void history_speaker(History *h, const char *role, Text call_id)
{
    if (call_id.bytes || !h->role || strcmp(role, h->role) != 0)
        end_message(h);
    h->role = role;
    h->call_id = call_id;
}

void history_break(History *h)
{
    if (h->role && strcmp(h->role, "assistant") != 0)
        end_message(h);
}

void history_text(History *h, Text text, bool is_marked)
{
    json_separate(&h->parts);
    json_printf(&h->parts, "{'type':'text','text':%.*s", SPAN(text));
    json_printf(&h->parts, is_marked ? MARK "}" : "}");
}

void history_thought(History *h, Text text)
{
    text_buffer_add(&h->thought, text.bytes, text.length);
}

void history_call(History *h, Text id, Text name, Text arguments)
{
    json_separate(&h->calls);
    json_printf(&h->calls,
                "{'id':%.*s,'type':'function','function':{'name':%.*s,'arguments':%.*s}}", SPAN(id),
                SPAN(name), SPAN(arguments));
}

void history_mark(History *h)
{
    h->is_marked = true;
}

TextBuffer history_json(History *h)
{
    end_message(h);
    json_printf(&h->json, "]");
    return h->json;
}

void write_function(Problem *p, TextBuffer *out, json_object *tool, json_object *schema)
{
    Text name = field_required_text(p, tool, "name");
    json_separate(out);
    json_printf(out, "{'type':'function','function':{'name':%.*s", SPAN(name));
    copy_member(out, tool, "description");
    if (schema)
        json_printf(out, ",'parameters':%p", (void *)schema);
    copy_member(out, tool, "strict");
    json_printf(out, "}");
}

void write_forced_function(Problem *p, TextBuffer *out, json_object *choice)
{
    Text name = field_required_text(p, choice, "name");
    json_printf(out, ",'tool_choice':{'type':'function','function':{'name':%.*s}}", SPAN(name));
}

void copy_member(TextBuffer *out, json_object *object, const char *key)
{
    if (field(object, key))
        json_printf(out, ",%s:%p", key, (void *)field(object, key));
}

void refuse_part(Problem *p, Text type)
{
    refuse(p, PROBLEM_UNSUPPORTED, NULL,
           "content of type \"%.40s\" is not supported here: this model reads only text",
           type.bytes ? type.bytes : "");
}
