#include "chat/turns/images.h"

#include "base/base64.h"

static gander_status load(ImagePart *part, const gander_turn_options *o, gander_error *err)
{
    TextBuffer file = {0};
    gander_status status =
        base64_read(part->base64, &file)
            ? text_buffer_status(&file, err)
            : FAIL(err, GANDER_ERROR_FORMAT,
                   "its data are not base64; encode the file with padding and no line breaks");
    Text bytes = text_buffer_view(&file);
    if (status == GANDER_OK)
        status = o->load_image
                     ? o->load_image(o->user, bytes.bytes, bytes.length, &part->image, err)
                     : gander_image_load(o->model, bytes.bytes, bytes.length, &part->image, err);
    text_buffer_free(&file);
    return error_at(err, status, part->name);
}

gander_status images_load(Conversation *c, const gander_turn_options *options, gander_error *err)
{
    size_t n_tokens = 0;
    for (ImagePart *part = c->images; part != END_OF(c->images, c->n_images); part++) {
        if (!part->image)
            TRY(load(part, options, err));
        n_tokens += gander_image_describe(part->image)->n_tokens;
        /* OpenAI's and Anthropic's clients each know a full context by one of these phrases. */
        if (c->context && !c->truncates && n_tokens > c->context)
            return FAIL(err, GANDER_ERROR_CONTEXT,
                        "prompt is too long: %zu tokens > %zu maximum; with %s, its images alone "
                        "exceed the available context size, so send fewer or smaller ones",
                        n_tokens, c->context, part->name);
    }
    return GANDER_OK;
}

ImageList images_list(const Conversation *c)
{
    ImageList list = {c->model};
    for (const Message *m = c->messages; m != END_OF(c->messages, c->n_messages); m++)
        for (size_t i = 0; i < m->n_images; i++)
            list.items[list.count++] = c->images[m->first_image + i].image;
    return list;
}

size_t images_count_tokens(const Conversation *c, const Message *m)
{
    size_t count = 0;
    for (size_t i = 0; i < m->n_images; i++)
        count += gander_image_describe(c->images[m->first_image + i].image)->n_tokens;
    return count;
}

size_t images_expanded_count(const ImageList *images, const int32_t *tokens, size_t count)
{
    size_t expanded = count;
    for (size_t i = 0, next = 0; i < count && next < images->count; i++)
        if (tokens[i] == gander_model_describe(images->model)->image_token)
            expanded += gander_image_describe(images->items[next++])->n_tokens - 1;
    return expanded;
}

gander_status images_expand(const ImageList *images, const int32_t *tokens, size_t count,
                            IdList *out, gander_error *err)
{
    *out = (IdList){0};
    int32_t image_token = gander_model_describe(images->model)->image_token;
    size_t n_written = 0;
    for (size_t i = 0; i < count; i++)
        n_written += tokens[i] == image_token;
    if (n_written != images->count)
        return FAIL(
            err, GANDER_ERROR_ARGUMENT,
            "the chat template writes %zu image tokens, but the messages have %zu images; "
            "use the model's own template, and put images in messages of the user or a tool",
            n_written, images->count);
    return gander_image_expand(images->model, tokens, count, images->items, images->count,
                               &out->ids, &out->count, err);
}
