#include "chat/turns/reply.h"

#include "text/unicode.h"

bool is_thought_marker(ThoughtTags tags, Text spelling)
{
    return text_is(spelling, tags == THOUGHT_CHANNEL ? CHANNEL_MARKER : THINK_OPENING) ||
           text_is(spelling, thought_closing(tags));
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

static void add_to_answer(Reply *reply, Text text)
{
    text_buffer_append(&reply->answer, text);
    for (size_t i = 0; i < text.length; i++) {
        reply->n_backticks = text.bytes[i] == '`' ? reply->n_backticks + 1 : 0;
        reply->context.in_fence ^= reply->n_backticks == strlen("```");
    }
}

/* The first place from `at` on where a call may begin, or the end. */
static size_t find_candidate(Text text, size_t at, CallContext *context)
{
    for (; at < text.length; at++) {
        char byte = text.bytes[at];
        bool is_space = byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
        if (!is_space && may_begin_call(byte, context))
            break;
        context->starts_line = byte == '\n' || (is_space && context->starts_line);
    }
    return at;
}

/* Where the search goes on after take_call() has been tried at `at`, and has not had to wait. Going
 * on from a fault, and not from where the call began, keeps the time linear. */
static size_t pass_candidate(Text text, size_t at, const TextCursor *c, CallState state,
                             CallContext *context)
{
    Text taken = taken_since(c, text_from(text, at));
    context->starts_line = state == CALL_WHOLE;
    return at + (state == CALL_WHOLE ? taken.length : max_size(text_trim_end(taken).length, 1));
}

static bool ends_in_call(const Reply *reply)
{
    return reply->has_whole_call && reply->after_call == reply->answer.length;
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
    Text visible = text_trim_start(text), opening = text_of(thought_opening(reply->thought_tags));
    if (text_starts_with(visible, opening)) {
        begin_part(reply, PART_THOUGHT);
        return text_from(visible, opening.length);
    }
    if (is_last || !text_starts_with(opening, visible))
        reply->part = PART_ANSWER;
    return text;
}

/* A model may forget to close its thought before it calls a tool. But it may also draft a call
 * there, so calls count only if the reply ends with them. Returns where such calls begin, or yet
 * may; or else `limit`. */
static size_t find_final_calls(Reply *reply, Text text, size_t limit)
{
    CallContext context = {reply->context.end, .starts_line = reply->thought.length == 0};
    size_t first = limit;
    for (size_t at = 0; (at = find_candidate(text, at, &context)) < limit;) {
        TextCursor c = {text_from(text, at)};
        CallState state = take_call(&c, reply->rules, &context, &reply->calls);
        call_list_truncate(&reply->calls, 0);
        first = state == CALL_BROKEN ? limit : min_size(first, at);
        if (state == CALL_PARTIAL)
            break;
        at = pass_candidate(text, at, &c, state, &context);
    }
    return first;
}

static Text take_thought(Reply *reply, Text text, bool is_last)
{
    Text tag = text_of(thought_closing(reply->thought_tags));
    size_t closing = find_marker(text, tag, is_last);
    bool is_closed = text_starts_with(text_from(text, closing), tag);
    bool may_call = !is_closed && reply->rules && !reply->rules->is_constrained &&
                    reply->context.end != TEXT_CUT;
    size_t end = may_call ? find_final_calls(reply, text, closing) : closing;
    Text certain = text_trim_end(text_slice(text, 0, end));
    text_buffer_append(&reply->thought, certain);
    if (!is_closed && !(is_last && end < closing))
        return text_from(text, certain.length);
    begin_part(reply, PART_ANSWER);
    return text_from(text, is_closed ? closing + tag.length : end);
}

/* `was_listed` says that this call has been listed as a partial one, and so cannot just vanish. */
static CallState read_call(Reply *reply, TextCursor *c, bool was_listed)
{
    const CallRules *rules = reply->rules;
    CallList *calls = &reply->calls;
    size_t index = calls->count;
    CallState state = take_call(c, rules, &reply->context, calls);
    bool is_kept = state == CALL_WHOLE || (state == CALL_PARTIAL ? rules->streams : was_listed);
    if (!is_kept || (rules->single_call && reply->has_whole_call))
        call_list_truncate(calls, index);
    if (index < calls->count)
        calls->items[index].answer_length = reply->answer.length;
    reply->has_whole_call |= state == CALL_WHOLE;
    return state;
}

/* A call's text is held until it is whole, so that one that is malformed or cut off can stay text.
 */
static Text take_answer_and_calls(Reply *reply, Text text)
{
    CallList *calls = &reply->calls;
    CallContext *context = &reply->context;
    bool was_listed = calls->count && calls->items[calls->count - 1].state == CALL_PARTIAL;
    call_list_truncate(calls, calls->count - was_listed);
    text = skip_lead(reply, text);
    context->starts_line = reply->answer.length == 0 || ends_in_call(reply);
    for (size_t at = 0;; was_listed = false) {
        at = find_candidate(text, at, context);
        Text prose = text_trim_end(text_slice(text, 0, at));
        add_to_answer(reply, prose);
        text = text_from(text, prose.length);
        at -= prose.length;
        if (at == text.length || (reply->rules->only_at_start && reply->answer.length))
            return text;
        TextCursor c = {text_from(text, at)};
        CallState state = read_call(reply, &c, was_listed);
        if (state == CALL_PARTIAL)
            return text;
        at = pass_candidate(text, at, &c, state, context);
        if (state == CALL_WHOLE) {
            reply->after_call = reply->answer.length;
            reply->skips_space = reply->answer.length == 0;
            text = skip_lead(reply, text_from(text, at));
            at = 0;
        }
    }
}

static Text take_answer(Reply *reply, Text text, bool is_last)
{
    if (reply->rules)
        text = take_answer_and_calls(reply, text);
    bool may_call = reply->rules && !(reply->rules->only_at_start && reply->answer.length);
    if (may_call && !is_last)
        return text;
    text = skip_lead(reply, text);
    if (!ends_in_call(reply) || text_trim_end(text).length)
        add_to_answer(reply, text);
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
    reply->next_scan = text.length + text.length / 128;
}

gander_status reply_add(Reply *reply, Text text, TextEnd end, gander_error *err)
{
    bool is_last = end != TEXT_OPEN;
    reply->context.end = end;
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
