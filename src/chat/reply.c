#include "chat/reply.h"

#include "text/unicode.h"

#define OPENING text_of("<think>")
#define CLOSING text_of("</think>")

bool is_thought_tag(Text text)
{
    return text_equals(text, OPENING) || text_equals(text, CLOSING);
}

Reply reply_after(const gander_prompt *prompt, bool skips_space)
{
    return (Reply){.part = prompt->opens_thought ? PART_THOUGHT : PART_UNKNOWN,
                   .skips_bracket = prompt->ends_in_tag,
                   .skips_space = skips_space || prompt->opens_thought || prompt->ends_in_tag};
}

static void begin_part(Reply *reply, ReplyPart part)
{
    reply->part = part;
    reply->skips_space = true;
}

/* Each of these takes what it can of `text`, and returns the rest. */

static Text skip_lead(Reply *reply, Text text)
{
    if (reply->skips_bracket && text.length) {
        text = text_from(text, text.bytes[0] == '>');
        reply->skips_bracket = false;
    }
    if (reply->skips_space) {
        text = text_trim_start(text);
        reply->skips_space = text.length == 0;
    }
    return text;
}

/* Only a tag at the very start opens a thought: an answer may well speak of such tags. */
static Text take_start(Reply *reply, Text text, bool is_last)
{
    Text visible = text_trim_start(text);
    if (text_starts_with(visible, OPENING)) {
        begin_part(reply, PART_THOUGHT);
        return text_from(visible, OPENING.length);
    }
    if (is_last || !text_starts_with(OPENING, visible))
        reply->part = PART_ANSWER;
    return text;
}

static Text take_thought(Reply *reply, Text text, bool is_last)
{
    size_t end = 0;
    while (end < text.length && !text_starts_with(text_from(text, end), CLOSING) &&
           (is_last || !text_starts_with(CLOSING, text_from(text, end))))
        end++;
    Text certain = text_trim_end(text_slice(text, 0, end));
    text_buffer_append(&reply->thought, certain);
    if (!text_starts_with(text_from(text, end), CLOSING))
        return text_from(text, certain.length);
    begin_part(reply, PART_ANSWER);
    return text_from(text, end + CLOSING.length);
}

gander_status reply_add(Reply *reply, Text text, bool is_last, gander_error *err)
{
    text_buffer_append(&reply->held, text);
    text = text_buffer_view(&reply->held);
    if (reply->part == PART_UNKNOWN)
        text = take_start(reply, skip_lead(reply, text), is_last);
    if (reply->part == PART_THOUGHT)
        text = take_thought(reply, skip_lead(reply, text), is_last);
    if (reply->part == PART_ANSWER) {
        text_buffer_append(&reply->answer, skip_lead(reply, text));
        text.length = 0;
    }
    if (text.length)
        memmove(reply->held.bytes, text.bytes, text.length);
    reply->held.length = text.length;
    bool failed = reply->held.failed || reply->thought.failed || reply->answer.failed;
    return failed ? FAIL_MEMORY(err) : GANDER_OK;
}

void reply_free(Reply *reply)
{
    free(reply->thought.bytes);
    free(reply->answer.bytes);
    free(reply->held.bytes);
    *reply = (Reply){0};
}
