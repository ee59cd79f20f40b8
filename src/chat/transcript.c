#include "chat/transcript.h"

#include "chat/json_text.h"

#include <stdio.h>

#define NOTE_START "{\"gander_chat\": "
enum { NOTE_VERSION = 1 };

gander_status transcript_add(Transcript *t, Text message, gander_error *err)
{
    if (!RESERVE(t->exchanges, t->capacity, t->count + 1))
        return FAIL_MEMORY(err);
    Exchange exchange = {0};
    text_buffer_append(&exchange.message, message);
    TRY(text_buffer_status(&exchange.message, err));
    t->exchanges[t->count++] = exchange;
    return GANDER_OK;
}

void transcript_drop_last(Transcript *t)
{
    Exchange *last = &t->exchanges[--t->count];
    free(last->message.bytes);
    free(last->thought.bytes);
    free(last->answer.bytes);
}

void transcript_free(Transcript *t)
{
    while (t->count)
        transcript_drop_last(t);
    free(t->exchanges);
    free(t->system);
    *t = (Transcript){0};
}

static void write_message(TextBuffer *out, const char *role, Text content, Text thought)
{
    append_string(out, "{\"role\": ");
    json_write_string(out, text_of(role));
    append_string(out, ", \"content\": ");
    json_write_string(out, content);
    if (thought.length) {
        append_string(out, ", \"reasoning_content\": ");
        json_write_string(out, thought);
    }
    append_string(out, "}, ");
}

gander_status transcript_write(const Transcript *t, size_t count, const Text *question,
                               TextBuffer *out, gander_error *err)
{
    const Text none = text_of("");
    char start[96];
    snprintf(start, sizeof start, NOTE_START "%d, \"own_start\": %s, \"start_tokens\": %zu, ",
             NOTE_VERSION, t->has_own_start ? "true" : "false", t->n_start_tokens);
    append_string(out, start);
    append_string(out, "\"messages\": [");
    if (t->system)
        write_message(out, "system", text_of(t->system), none);
    for (size_t i = 0; i < count; i++) {
        const Exchange *exchange = &t->exchanges[i];
        write_message(out, "user", text_buffer_view(&exchange->message), none);
        write_message(out, "assistant", text_buffer_view(&exchange->answer),
                      text_buffer_view(&exchange->thought));
    }
    if (question)
        write_message(out, "user", *question, none);
    json_write_end(out, ']');
    text_buffer_append_byte(out, '}');
    return text_buffer_status(out, err);
}

static gander_status read_message(Transcript *t, json_object *message, gander_error *err)
{
    const char *role = json_member_string(message, "role");
    Text content = json_string_text(json_member(message, "content"));
    Text thought = json_string_text(json_member(message, "reasoning_content"));
    if (role && content.bytes && strcmp(role, "user") == 0)
        return transcript_add(t, content, err);
    if (role && content.bytes && strcmp(role, "system") == 0 && !t->system)
        return (t->system = strdup(content.bytes)) ? GANDER_OK : FAIL_MEMORY(err);
    if (!role || !content.bytes || strcmp(role, "assistant") != 0 || t->count == 0)
        return FAIL(err, GANDER_ERROR_FORMAT, "its conversation has a malformed message");
    Exchange *exchange = &t->exchanges[t->count - 1];
    text_buffer_append(&exchange->answer, content);
    text_buffer_append(&exchange->thought, thought.bytes ? thought : text_of(""));
    return exchange->answer.failed || exchange->thought.failed ? FAIL_MEMORY(err) : GANDER_OK;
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
