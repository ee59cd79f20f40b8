#include "chat/conversation/image_parts.h"

gander_status check_given_images(const gander_turn_options *o, gander_error *err)
{
    if (o->n_images == 0)
        return GANDER_OK;
    if (!o->model || !o->images)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_images is set, but `model` or `images` is NULL");
    for (size_t i = 0; i < o->n_images; i++)
        if (!o->images[i])
            return FAIL(err, GANDER_ERROR_ARGUMENT, "image %zu is NULL", i + 1);
    return gander_model_check_images(o->model, err);
}

/* Anthropic has a "source", OpenAI an "image_url" that may wrap its "url", and transformers an
 * "image" or a "url". The media type is not read, since clients often name a wrong one. */
static Text find_base64(json_object *part)
{
    json_object *source = json_member(part, "source"), *image_url = json_member(part, "image_url");
    if (text_is(json_text(json_member(source, "type")), "base64"))
        return json_string_text(json_member(source, "data"));
    json_object *urls[] = {image_url, json_member(image_url, "url"), json_member(source, "url"),
                           json_member(part, "image"), json_member(part, "url")};
    Text found = {0};
    for (size_t i = 0; i < COUNT_OF(urls) && !found.bytes; i++)
        found = data_url_base64(json_text(urls[i]));
    return found;
}

/* Like any part that the model cannot read, a URL is refused only in the user's new message. */
static void leave_out_link(ConversationBuilder *b, Field part, const char *name)
{
    if (!b->unreadable.status)
        error_set(&b->unreadable, GANDER_ERROR_UNSUPPORTED,
                  "%s: it has no inline data, and gander opens no URL, path or file id; send the "
                  "file's bytes as %s",
                  name,
                  json_member(part.value, "source") ? "a \"source\" of the type \"base64\""
                                                    : "a URL like \"data:image/png;base64,...\"");
    conversation_add_note(b, "An image is left out: it is a link, which you cannot open.");
}

static gander_status add_image(ConversationBuilder *b, Field part)
{
    Conversation *c = b->conversation;
    ImagePart image = {
        arena_take(&c->arena, mem_printf("image %zu (%s)", ++b->n_image_parts, part.path)),
        find_base64(part.value)};
    if (!image.name || !RESERVE(c->images, c->images_capacity, c->n_images + 1))
        return FAIL_MEMORY(&b->error);
    if (!image.base64.bytes) {
        if (!b->given || !text_is(field_text(part, "type"), "image")) {
            leave_out_link(b, part, image.name);
            return GANDER_OK;
        }
        if (!b->n_given)
            return FAIL(&b->error, GANDER_ERROR_ARGUMENT,
                        "%s: it has no inline data, and none of `images` is left for it",
                        image.name);
        image.image = gander_image_hold(*b->given++);
        b->n_given--;
    }
    c->images[c->n_images++] = image;
    b->message.n_images++;
    conversation_add_text(b, text_of(IMAGE_MARK));
    return GANDER_OK;
}

void conversation_add_image(ConversationBuilder *b, Field part)
{
    const gander_model *model = b->conversation->model;
    gander_error why;
    if (!model)
        conversation_add_unreadable(b, part);
    else if (gander_model_check_images(model, &why))
        conversation_leave_out(b, part, why.message);
    else if (!b->error.status)
        add_image(b, part);
}

/* Keeps a message's breakpoints at their text, once `growth` bytes have been inserted at `at`. */
static void move_breakpoints(Conversation *c, Place at, size_t growth)
{
    for (Place *p = c->breakpoints; p < c->breakpoints + c->n_breakpoints; p++)
        if (!p->is_tool && p->index == at.index && p->offset > at.offset)
            p->offset += growth;
}

static gander_status write_notes(Conversation *c, size_t index, gander_error *err)
{
    Message *m = &c->messages[index];
    TextBuffer content = {0};
    Text rest = m->content;
    for (size_t i = 0; i < m->n_images; i++) {
        const char *note = c->images[m->first_image + i].note;
        size_t before = (size_t)(text_search(rest, text_of(IMAGE_MARK)) - rest.bytes);
        text_buffer_append(&content, text_slice(rest, 0, before));
        rest = text_from(rest, before + 1);
        if (note)
            move_breakpoints(c, (Place){index, content.length}, strlen(note) - 1);
        append_string(&content, note ? note : IMAGE_MARK);
    }
    text_buffer_append(&content, rest);
    char *kept = content.failed ? NULL : arena_alloc(&c->arena, content.length + 1, 1);
    if (kept)
        m->content = (Text){memcpy(kept, content.bytes, content.length), content.length};
    text_buffer_free(&content);
    return kept ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status conversation_replace_images(Conversation *c, gander_error *err)
{
    for (size_t i = 0; i < c->n_messages; i++)
        if (c->messages[i].n_images)
            TRY(write_notes(c, i, err));
    size_t n_kept = 0;
    for (Message *m = c->messages; m != END_OF(c->messages, c->n_messages); m++) {
        size_t first = n_kept;
        for (size_t i = m->first_image; i < m->first_image + m->n_images; i++)
            if (!c->images[i].note)
                c->images[n_kept++] = c->images[i];
        m->first_image = first;
        m->n_images = n_kept - first;
    }
    c->n_images = n_kept;
    return GANDER_OK;
}
