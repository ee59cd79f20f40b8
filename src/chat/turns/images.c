#include "chat/turns/images.h"

#include "base/base64.h"
#include "base/utf8.h"
#include "chat/conversation/image_parts.h"

/* The first of the images that the assistant has not yet replied to. */
static size_t first_new_image(const Conversation *c)
{
    size_t index = c->n_messages - 1;
    while (index > 0 && c->messages[index - 1].role != ROLE_ASSISTANT)
        index--;
    return c->messages[index].first_image;
}

/* An agent cannot shorten its history, so the oldest images give way to notes. They do so many at a
 * time, so that most turns find their prefix cached. A program's own images are never left out. */
static gander_status limit_count(Conversation *c, const gander_turn_options *o, gander_error *err)
{
    enum { AT_A_TIME = GANDER_MAX_IMAGES / 2 };
    if (c->n_images <= GANDER_MAX_IMAGES)
        return GANDER_OK;
    size_t n_old = o->n_images ? 0 : first_new_image(c), excess = c->n_images - GANDER_MAX_IMAGES;
    if (excess > n_old)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "%s: a prompt can have at most %d images; leave some out",
                    c->images[n_old + GANDER_MAX_IMAGES].name, GANDER_MAX_IMAGES);
    size_t count = min_size(round_up(excess, AT_A_TIME), n_old);
    for (size_t i = 0; i < count; i++)
        c->images[i].note = "[An image is left out, to make room for newer ones.]";
    return GANDER_OK;
}

static gander_status decode(ImagePart *part, const gander_turn_options *o, gander_error *err)
{
    TextBuffer file = {0};
    gander_status status =
        base64_read_forgiving(part->base64, &file)
            ? text_buffer_status(&file, err)
            : FAIL(err, GANDER_ERROR_FORMAT,
                   "its data are not base64, which has only letters, digits, + and /");
    Text bytes = text_buffer_view(&file);
    if (status == GANDER_OK)
        status = o->load_image
                     ? o->load_image(o->user, bytes.bytes, bytes.length, &part->image, err)
                     : gander_image_load(o->model, bytes.bytes, bytes.length, &part->image, err);
    text_buffer_free(&file);
    return status;
}

/* Some agents hand over a tool's image in a message of the user, right after the tool's result. */
static bool is_past_result(const Conversation *c, size_t index)
{
    const Message *m = &c->messages[index];
    bool follows_result = m->role == ROLE_USER && index > 0 && m[-1].role == ROLE_TOOL;
    return index + 1 < c->n_messages && (m->role == ROLE_TOOL || follows_result);
}

/* Nobody can take back a tool's result. So once the conversation has gone past a bad image in one,
 * that becomes a note, and does not fail every later turn. */
static gander_status load(Conversation *c, size_t message, ImagePart *part,
                          const gander_turn_options *o, gander_error *err)
{
    gander_error why;
    gander_status status = decode(part, o, &why);
    if (status == GANDER_OK)
        return GANDER_OK;
    bool is_bad = status == GANDER_ERROR_FORMAT || status == GANDER_ERROR_UNSUPPORTED;
    if (!is_bad || !is_past_result(c, message))
        return FAIL(err, status, "%s: %s", part->name, why.message);
    part->note = arena_take(&c->arena,
                            mem_printf("[An image is left out: %.*s.]",
                                       (int)utf8_valid_length(text_of(why.message)), why.message));
    return part->note ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status images_load(Conversation *c, const gander_turn_options *options, gander_error *err)
{
    TRY(limit_count(c, options, err));
    size_t n_tokens = 0;
    for (size_t i = 0, message = 0; i < c->n_images; i++) {
        ImagePart *part = &c->images[i];
        while (i >= c->messages[message].first_image + c->messages[message].n_images)
            message++;
        if (!part->image && !part->note)
            TRY(load(c, message, part, options, err));
        n_tokens += part->image ? gander_image_describe(part->image)->n_tokens : 0;
        /* OpenAI's and Anthropic's clients each know a full context by one of these phrases. */
        if (c->context && !c->truncates && n_tokens > c->context)
            return FAIL(err, GANDER_ERROR_CONTEXT,
                        "prompt is too long: %zu tokens > %zu maximum; with %s, its images alone "
                        "exceed the available context size, so send fewer or smaller ones",
                        n_tokens, c->context, part->name);
    }
    return conversation_replace_images(c, err);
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
