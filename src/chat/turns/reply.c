#include "chat/turns/reply.h"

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

/* Where `marker` begins, or the part of it that ends a text of which more may come. */
static size_t find_marker(Text text, Text marker, bool is_last)
{
    size_t at = 0;
    while (at < text.length && !text_starts_with(text_from(text, at), marker) &&
           (is_last || !text_starts_with(marker, text_from(text, at))))
        at++;
    return at;
}

/* Keeps the calls from `first` on, which have just been read. */
static void accept_calls(Reply *reply, size_t first)
{
    for (size_t i = first; i < reply->calls.count; i++)
        reply->calls.items[i].answer_length = reply->answer.length;
    if (reply->rules->single_call)
        call_list_truncate(&reply->calls, 1);
    reply->skips_space = reply->answer.length == 0;
}

static bool ends_in_call(const Reply *reply)
{
    const CallList *calls = &reply->calls;
    return calls->count && calls->items[calls->count - 1].answer_length == reply->answer.length;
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
    size_t end = find_marker(text, CLOSING, is_last);
    Text certain = text_trim_end(text_slice(text, 0, end));
    text_buffer_append(&reply->thought, certain);
    if (!text_starts_with(text_from(text, end), CLOSING))
        return text_from(text, certain.length);
    begin_part(reply, PART_ANSWER);
    return text_from(text, end + CLOSING.length);
}

/* A call is held until it is whole, so that one that is malformed or cut off can stay text. */
static Text take_answer_and_calls(Reply *reply, Text text, bool is_last)
{
    const CallRules *rules = reply->rules;
    Text trigger = text_of(call_syntax(rules->format)->trigger);
    for (;;) {
        text = skip_lead(reply, text);
        size_t at = find_marker(text, trigger, is_last), n_calls = reply->calls.count;
        Text prose = text_trim_end(text_slice(text, 0, at));
        text_buffer_append(&reply->answer, prose);
        TextCursor c = {text_from(text, at)};
        text = text_from(text, prose.length);
        if (!text_starts_with(c.rest, trigger) || (rules->only_at_start && reply->answer.length))
            return text;
        bool found = take_calls(&c, rules, &reply->calls), waits = c.met_end && !is_last;
        if (waits || !found)
            call_list_truncate(&reply->calls, n_calls);
        if (waits)
            return text;
        if (found) {
            accept_calls(reply, n_calls);
            text = c.rest;
        } else { /* Going on from the fault, and not from the trigger, keeps the time linear. */
            Text faulty = text_trim_end(taken_since(&c, text));
            text_buffer_append(&reply->answer, faulty);
            text = text_from(text, faulty.length);
        }
    }
}

static Text take_answer(Reply *reply, Text text, bool is_last)
{
    if (reply->rules)
        text = take_answer_and_calls(reply, text, is_last);
    bool may_call = reply->rules && !(reply->rules->only_at_start && reply->answer.length);
    if (may_call && !is_last)
        return text;
    text = skip_lead(reply, text);
    if (!ends_in_call(reply) || text_trim_end(text).length)
        text_buffer_append(&reply->answer, text);
    return text_from(text, text.length);
}

static void sort_held(Reply *reply, bool is_last)
{
    Text text = text_buffer_view(&reply->held);
    if (reply->part == PART_UNKNOWN)
        text = take_start(reply, skip_lead(reply, text), is_last);
    if (reply->part == PART_THOUGHT)
        text = take_thought(reply, skip_lead(reply, text), is_last);
    if (reply->part == PART_ANSWER)
        text = take_answer(reply, text, is_last);
    if (text.length)
        memmove(reply->held.bytes, text.bytes, text.length);
    reply->held.length = text.length;
    /* Parsing a long call again after every token would take quadratic time. */
    reply->next_scan = text.length + text.length / 32;
}

gander_status reply_add(Reply *reply, Text text, bool is_last, gander_error *err)
{
    text_buffer_append(&reply->held, text);
    if (is_last || reply->held.length >= reply->next_scan)
        sort_held(reply, is_last);
    bool failed = reply->held.failed || reply->thought.failed || reply->answer.failed ||
                  reply->calls.text.failed;
    return failed ? FAIL_MEMORY(err) : GANDER_OK;
}

void reply_free(Reply *reply)
{
    free(reply->thought.bytes);
    free(reply->answer.bytes);
    free(reply->held.bytes);
    free(reply->calls.items);
    free(reply->calls.text.bytes);
    *reply = (Reply){0};
}
