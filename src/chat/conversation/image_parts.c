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

static gander_status read_image(ConversationBuilder *b, Field part, ImagePart *out)
{
    if ((out->base64 = find_base64(part.value)).bytes)
        return GANDER_OK;
    if (b->n_given && text_is(field_text(part, "type"), "image")) {
        out->image = gander_image_hold(*b->given++);
        b->n_given--;
        return GANDER_OK;
    }
    return FAIL(&b->error, GANDER_ERROR_UNSUPPORTED,
                "%s: it has no inline data, and gander opens no URL, path or file id; send the "
                "file's bytes as %s",
                out->name,
                json_member(part.value, "source") ? "a \"source\" of the type \"base64\""
                                                  : "a URL like \"data:image/png;base64,...\"");
}

static gander_status add_image(ConversationBuilder *b, Field part)
{
    Conversation *c = b->conversation;
    ImagePart image = {
        arena_take(&c->arena, mem_printf("image %zu (%s)", c->n_images + 1, part.path))};
    if (!c->images)
        c->images = arena_alloc(&c->arena, GANDER_MAX_IMAGES, sizeof *c->images);
    if (!image.name || !c->images)
        return FAIL_MEMORY(&b->error);
    if (c->n_images == GANDER_MAX_IMAGES)
        return FAIL(&b->error, GANDER_ERROR_ARGUMENT,
                    "%s: a conversation can have at most %d images; leave some out", image.name,
                    GANDER_MAX_IMAGES);
    TRY(read_image(b, part, &image));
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
