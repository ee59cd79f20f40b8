#include "chat/transcript.h"

#include "base/json_write.h"

#define NOTE_START "{\"gander_chat\": "
enum { NOTE_VERSION = 1 };

static const char *const role_names[] = {ROLE_NAMES};

gander_status transcript_add(Transcript *t, Role role, Text content, gander_error *err)
{
    if (!RESERVE(t->entries, t->capacity, t->count + 1))
        return FAIL_MEMORY(err);
    ChatEntry entry = {role};
    text_buffer_append(&entry.content, content);
    TRY(text_buffer_status(&entry.content, err));
    t->entries[t->count++] = entry;
    return GANDER_OK;
}

/* A call's three strings are one allocation, which begins with its id. */
static gander_status set_call(gander_tool_call *call, Text id, Text name, Text arguments,
                              Text more_arguments, gander_error *err)
{
    char *strings = mem_printf("%.*s%c%.*s%c%.*s%.*s", SPAN(id), 0, SPAN(name), 0, SPAN(arguments),
                               SPAN(more_arguments));
    if (!strings)
        return FAIL_MEMORY(err);
    free((char *)call->id);
    const char *own_name = strings + strlen(strings) + 1;
    *call = (gander_tool_call){strings, own_name, own_name + strlen(own_name) + 1};
    return GANDER_OK;
}

static gander_status add_call(ChatEntry *e, Text id, Text name, Text arguments, gander_error *err)
{
    if (!RESERVE(e->calls, e->calls_capacity, e->n_calls + 1))
        return FAIL_MEMORY(err);
    e->calls[e->n_calls] = (gander_tool_call){0};
    TRY(set_call(&e->calls[e->n_calls], id, name, arguments, text_of(""), err));
    e->n_calls++;
    return GANDER_OK;
}

gander_status entry_add_delta(ChatEntry *e, const gander_delta *delta, gander_error *err)
{
    Text text = {delta->text, delta->length};
    if (delta->kind == GANDER_DELTA_CALL)
        return add_call(e, text_of(delta->call_id), text, text_of(""), err);
    if (delta->kind == GANDER_DELTA_ARGUMENTS) {
        if (delta->call >= e->n_calls) /* Its beginning was lost. */
            return FAIL_MEMORY(err);
        gander_tool_call *call = &e->calls[delta->call];
        return set_call(call, text_of(call->id), text_of(call->name), text_of(call->arguments),
                        text, err);
    }
    TextBuffer *part = delta->kind == GANDER_DELTA_THOUGHT ? &e->thought : &e->content;
    text_buffer_append(part, text);
    return text_buffer_status(part, err);
}

void entry_clear(ChatEntry *e)
{
    text_buffer_free(&e->content);
    text_buffer_free(&e->thought);
    while (e->n_calls)
        free((char *)e->calls[--e->n_calls].id);
    free(e->calls);
    *e = (ChatEntry){e->role};
}

void transcript_truncate(Transcript *t, size_t count)
{
    while (t->count > count)
        entry_clear(&t->entries[--t->count]);
}

void transcript_free(Transcript *t)
{
    transcript_truncate(t, 0);
    free(t->entries);
    free(t->system);
    *t = (Transcript){0};
}

size_t transcript_through_reply(const Transcript *t, size_t count)
{
    while (count > 0 && t->entries[count - 1].role != ROLE_ASSISTANT)
        count--;
    return count;
}

static void write_entry(const Transcript *t, size_t index, TextBuffer *out)
{
    const ChatEntry *e = &t->entries[index];
    json_printf(out, "{'role': %s, 'content': %.*s", role_names[e->role],
                SPAN(text_buffer_view(&e->content)));
    if (e->thought.length)
        json_printf(out, ", 'reasoning_content': %.*s", SPAN(e->thought));
    for (size_t i = 0; i < e->n_calls; i++) {
        const gander_tool_call *call = &e->calls[i];
        json_printf(out, i == 0 ? ", 'tool_calls': [" : ", ");
        json_printf(out, "{'id': %s, 'function': {'name': %s, 'arguments': %s}}", call->id,
                    call->name, call->arguments);
    }
    append_string(out, e->n_calls ? "]" : "");
    size_t first = e->role == ROLE_TOOL ? transcript_through_reply(t, index) : 0;
    if (first > 0 && index - first < t->entries[first - 1].n_calls)
        json_printf(out, ", 'tool_call_id': %s", t->entries[first - 1].calls[index - first].id);
    append_string(out, "}, ");
}

void transcript_write(const Transcript *t, size_t count, TextBuffer *out)
{
    json_printf(out, NOTE_START "%d, 'own_start': %i, 'start_tokens': %zu, 'messages': [",
                NOTE_VERSION, t->has_own_start, t->n_start_tokens);
    if (t->system)
        json_printf(out, "{'role': 'system', 'content': %s}, ", t->system);
    for (size_t i = 0; i < count; i++)
        write_entry(t, i, out);
    json_write_end(out, ']');
}

static gander_status read_message(Transcript *t, json_object *message, gander_error *err)
{
    Text content = json_string_text(json_member(message, "content"));
    size_t role = 0;
    while (role < COUNT_OF(role_names) &&
           !text_is(json_text(json_member(message, "role")), role_names[role]))
        role++;
    if (role == COUNT_OF(role_names) || !content.bytes || (role == ROLE_SYSTEM && t->system) ||
        (role > ROLE_USER && t->count == 0))
        return FAIL(err, GANDER_ERROR_FORMAT, "its conversation has a malformed message");
    if (role == ROLE_SYSTEM)
        return (t->system = strdup(content.bytes)) ? GANDER_OK : FAIL_MEMORY(err);
    TRY(transcript_add(t, (Role)role, content, err));
    ChatEntry *entry = &t->entries[t->count - 1];
    json_object *calls = json_member_of_type(message, "tool_calls", json_type_array);
    for (size_t i = 0; calls && i < json_object_array_length(calls); i++) {
        json_object *call = json_object_array_get_idx(calls, i),
                    *function = json_member(call, "function");
        TRY(add_call(entry, json_text(json_member(call, "id")),
                     json_text(json_member(function, "name")),
                     json_text(json_member(function, "arguments")), err));
    }
    text_buffer_append(&entry->thought, json_text(json_member(message, "reasoning_content")));
    return text_buffer_status(&entry->thought, err);
}

static gander_status read_root(Transcript *t, json_object *root, gander_error *err)
{
    if (json_object_get_int(json_member(root, "gander_chat")) != NOTE_VERSION)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "its conversation is from a later release; update gander");
    json_object *messages = json_member_of_type(root, "messages", json_type_array);
    for (size_t i = 0; messages && i < json_object_array_length(messages); i++)
        TRY(read_message(t, json_object_array_get_idx(messages, i), err));
    t->has_own_start = json_member_bool(root, "own_start", false);
    t->n_start_tokens = json_object_get_uint64(json_member(root, "start_tokens"));
    t->n_fixed = t->has_own_start ? t->count : 0;
    return GANDER_OK;
}

gander_status transcript_read(const char *note, Transcript *out, gander_error *err)
{
    *out = (Transcript){0};
    if (!note || !text_starts_with(text_of(note), text_of(NOTE_START)))
        return GANDER_ERROR_NOT_FOUND;
    json_object *root;
    TRY(json_parse(note, strlen(note), "its conversation", &root, err));
    gander_status status = read_root(out, root, err);
    json_object_put(root);
    return status;
}
