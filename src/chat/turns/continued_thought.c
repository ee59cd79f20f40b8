#include "chat/turns/continued_thought.h"

#include "text/unicode.h"

Text take_open_thought(Conversation *c, ThoughtTags tags)
{
    if (!c->continues || c->n_messages < 2 || c->messages[c->n_messages - 1].n_images)
        return (Text){0};
    const Message *last = &c->messages[c->n_messages - 1];
    Text content = text_trim_start(last->content), thought = {0};
    if (content.length == 0)
        thought = last->thought;
    else if (!last->thought.bytes && text_starts_with(content, text_of(thought_opening(tags))) &&
             !text_search(content, text_of(thought_closing(tags))))
        thought = text_trim_start(text_from(content, strlen(thought_opening(tags))));
    if (thought.bytes) {
        c->n_messages--;
        c->continues = false;
        c->thinking = GANDER_THINKING_ON;
    }
    return thought;
}

/* Where the template's own `tag` begins, if only white space or ">" follows it; else the end. */
static size_t find_final(const Rendering *r, const char *tag)
{
    Text text = text_trim_end(text_buffer_view(&r->text));
    text.length -= text.length && text.bytes[text.length - 1] == '>';
    size_t length = strlen(tag), start = text.length - length;
    bool found = length <= text.length && text_equals(text_from(text, start), text_of(tag)) &&
                 !memchr(r->own.bytes + start, 0, length);
    return found ? start : r->text.length;
}

static void append(Rendering *r, Text text, bool is_own)
{
    text_buffer_append(&r->text, text);
    for (size_t i = 0; i < text.length; i++)
        text_buffer_append_byte(&r->own, is_own);
}

static void open_think_tag(Rendering *r)
{
    size_t closing = find_final(r, "</think");
    bool was_closed = closing < r->text.length;
    r->text.length = r->own.length = closing;
    size_t opening = find_final(r, "<think");
    if (was_closed || opening == r->text.length) {
        r->text.length = r->own.length = opening;
        bool follows_role = opening && r->text.bytes[opening - 1] == ':';
        append(r, text_of(follows_role ? " " THINK_OPENING "\n" : THINK_OPENING "\n"), true);
    } else if (r->text.bytes[r->text.length - 1] == 'k') { /* RWKV leaves the tag unfinished. */
        append(r, text_of(">"), true);
    }
}

static void open_channel(Rendering *r)
{
    r->text.length = r->own.length = find_final(r, "<channel|");
    r->text.length = r->own.length = find_final(r, CHANNEL_OPENING);
    append(r, text_of(CHANNEL_OPENING "\n"), true);
}

gander_status append_open_thought(Rendering *r, ThoughtTags tags, Text thought, gander_error *err)
{
    if (tags == THOUGHT_CHANNEL)
        open_channel(r);
    else
        open_think_tag(r);
    append(r, thought, false);
    TRY(text_buffer_status(&r->text, err));
    return text_buffer_status(&r->own, err);
}
