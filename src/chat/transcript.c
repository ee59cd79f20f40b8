#include "chat/transcript.h"

#include "base/base64.h"
#include "base/json_write.h"

#define NOTE_START "{\"gander_chat\": "
enum { TEXT_VERSION = 1, IMAGES_VERSION = 2 }; /* Older releases can open a chat with no images. */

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

gander_status entry_add_images(ChatEntry *e, const gander_image *const *images, size_t count,
                               gander_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (!images || !images[i])
            return FAIL(err, GANDER_ERROR_ARGUMENT, "image %zu is NULL", i + 1);
        if (!RESERVE(e->images, e->images_capacity, e->n_images + 1))
            return FAIL_MEMORY(err);
        e->images[e->n_images++] = gander_image_hold(images[i]);
    }
    return GANDER_OK;
}

void entry_clear(ChatEntry *e)
{
    while (e->n_images)
        gander_image_free(e->images[--e->n_images]);
    free((void *)e->images);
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

static void write_content(const ChatEntry *e, TextBuffer *out)
{
    for (size_t i = 0; i < e->n_images; i++)
        json_printf(out, i == 0 ? "[{'type': 'image'}, " : "{'type': 'image'}, ");
    json_printf(out, e->n_images ? "{'type': 'text', 'text': %.*s}]" : "%.*s",
                SPAN(text_buffer_view(&e->content)));
}

static void write_entry(const Transcript *t, size_t index, TextBuffer *out)
{
    const ChatEntry *e = &t->entries[index];
    json_printf(out, "{'role': %s, 'content': ", role_names[e->role]);
    write_content(e, out);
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

void transcript_write(const Transcript *t, size_t count, TextBuffer *out, TextBuffer *images)
{
    for (const ChatEntry *e = t->entries; e != END_OF(t->entries, count); e++)
        text_buffer_add(images, (const void *)e->images, e->n_images * sizeof(gander_image *));
    json_printf(out, NOTE_START "%d, 'own_start': %i, 'start_tokens': %zu, 'messages': [",
                images->length ? IMAGES_VERSION : TEXT_VERSION, t->has_own_start,
                t->n_start_tokens);
    if (t->system)
        json_printf(out, "{'role': 'system', 'content': %s}, ", t->system);
    for (size_t i = 0; i < count; i++)
        write_entry(t, i, out);
    json_write_end(out, ']');
}

/* The pixels are the scaled ones, from which the model makes the same image again. */
static gander_status write_images(const gander_image *const *images, size_t count, TextBuffer *out,
                                  gander_error *err)
{
    for (size_t i = 0; i < count; i++) {
        const gander_image_info *info = gander_image_describe(images[i]);
        if (!info->pixels)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "image %zu has only embeddings, which a saved chat cannot hold", i + 1);
        json_printf(out, i == 0 ? ", 'images': [" : ", ");
        json_printf(out, "{'width': %zu, 'height': %zu, 'pixels': '", info->width, info->height);
        base64_write(out, info->pixels, info->width * info->height * 3);
        json_printf(out, i + 1 == count ? "'}]" : "'}");
        if (out->length >= LONGEST_TEXT)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "a saved chat holds up to %d MiB, which image %zu would pass; take back "
                        "the messages from there on",
                        LONGEST_TEXT >> 20, i + 1);
    }
    return GANDER_OK;
}

gander_status transcript_write_note(const Transcript *t, TextBuffer *out, gander_error *err)
{
    TextBuffer images = {0};
    transcript_write(t, t->count, out, &images);
    gander_status status = text_buffer_status(&images, err);
    if (status == GANDER_OK)
        status = write_images((const gander_image *const *)images.bytes,
                              images.length / sizeof(gander_image *), out, err);
    text_buffer_free(&images);
    TRY(status);
    append_string(out, "}");
    return text_buffer_string(out) ? GANDER_OK : FAIL_MEMORY(err);
}

/* The note's list of images, which fill the messages' image parts in order. */
typedef struct SavedImages {
    const gander_model *model;
    json_object *list;
    size_t n_read;
} SavedImages;

static gander_status read_image(SavedImages *saved, ChatEntry *entry, gander_error *err)
{
    size_t index = saved->n_read++;
    json_object *item = saved->list && index < GANDER_MAX_IMAGES
                            ? json_object_array_get_idx(saved->list, index)
                            : NULL;
    int width = json_object_get_int(json_member(item, "width")),
        height = json_object_get_int(json_member(item, "height"));
    TextBuffer pixels = {0};
    bool is_whole = base64_read(json_text(json_member(item, "pixels")), &pixels) && width > 0 &&
                    height > 0 && pixels.length == (uint64_t)width * (uint64_t)height * 3;
    gander_image *image = NULL;
    gander_status status = text_buffer_status(&pixels, err);
    if (status == GANDER_OK && !is_whole)
        status =
            FAIL(err, GANDER_ERROR_FORMAT, "image %zu of its conversation is malformed", index + 1);
    if (status == GANDER_OK)
        status = gander_image_from_pixels(saved->model, (const uint8_t *)pixels.bytes,
                                          (size_t)width, (size_t)height, 3, &image, err);
    if (status == GANDER_OK)
        status = entry_add_images(entry, (const gander_image *[]){image}, 1, err);
    gander_image_free(image);
    text_buffer_free(&pixels);
    return status;
}

static gander_status read_message(Transcript *t, json_object *message, SavedImages *saved,
                                  gander_error *err)
{
    json_object *parts = json_member_of_type(message, "content", json_type_array);
    size_t n_images = parts ? max_size(json_object_array_length(parts), 1) - 1 : 0;
    Text content =
        json_string_text(parts ? json_member(json_object_array_get_idx(parts, n_images), "text")
                               : json_member(message, "content"));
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
    for (size_t i = 0; i < n_images; i++)
        TRY(read_image(saved, entry, err));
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

static gander_status read_root(Transcript *t, json_object *root, const gander_model *model,
                               gander_error *err)
{
    int version = json_object_get_int(json_member(root, "gander_chat"));
    if (version != TEXT_VERSION && version != IMAGES_VERSION)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "its conversation is from a later release; update gander");
    SavedImages saved = {model, json_member_of_type(root, "images", json_type_array)};
    json_object *messages = json_member_of_type(root, "messages", json_type_array);
    for (size_t i = 0; messages && i < json_object_array_length(messages); i++)
        TRY(read_message(t, json_object_array_get_idx(messages, i), &saved, err));
    t->has_own_start = json_member_bool(root, "own_start", false);
    t->n_start_tokens = json_object_get_uint64(json_member(root, "start_tokens"));
    t->n_fixed = t->has_own_start ? t->count : 0;
    return GANDER_OK;
}

gander_status transcript_read(const char *note, const gander_model *model, Transcript *out,
                              gander_error *err)
{
    *out = (Transcript){0};
    if (!note || !text_starts_with(text_of(note), text_of(NOTE_START)))
        return GANDER_ERROR_NOT_FOUND;
    json_object *root;
    TRY(json_parse(note, strlen(note), "its conversation", &root, err));
    gander_status status = read_root(out, root, model, err);
    json_object_put(root);
    return status;
}
