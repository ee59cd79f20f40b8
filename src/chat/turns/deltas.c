/* From the pieces of a turn's reply to its deltas. */
#include "chat/turns/turn.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

/* Some vocabularies make the tags of thoughts and calls special tokens, which decode to nothing. */
static Text hidden_marker(const gander_turn *turn, const gander_piece *piece)
{
    const gander_tokenizer *tokenizer = turn->assistant->traits.chat_template->tokenizer;
    Text spelling = text_of("");
    if (piece->finish == GANDER_FINISH_EOS || piece->finish == GANDER_FINISH_STOP ||
        !tokenizer_is_special(tokenizer, piece->token))
        return spelling;
    spelling.bytes = gander_token_bytes(tokenizer, piece->token, &spelling.length);
    bool is_marker = is_thought_tag(spelling) ||
                     (turn->reply.rules && is_call_marker(turn->input->rules.format, spelling));
    return is_marker ? spelling : text_of("");
}

static gander_status name_calls(gander_turn *turn, gander_error *err)
{
    const CallList *calls = &turn->reply.calls;
    if (!RESERVE(turn->ids, turn->ids_capacity, calls->count))
        return FAIL_MEMORY(err);
    for (; turn->n_ids < calls->count; turn->n_ids++)
        TRY(recall_add_call(&turn->assistant->recall, call_list_get(calls, turn->n_ids).arguments,
                            &turn->ids[turn->n_ids], err));
    return GANDER_OK;
}

static gander_status add_text(gander_turn *turn, Text text, Text marker, gander_error *err)
{
    Reply *reply = &turn->reply;
    TRY(reply_add(reply, text, false, err));
    if (marker.length || turn->has_ended)
        TRY(reply_add(reply, marker, turn->has_ended, err));
    TRY(name_calls(turn, err));
    size_t longest = max_size(max_size(reply->thought.length - turn->delivered.thought,
                                       reply->answer.length - turn->delivered.answer),
                              reply->calls.text.length);
    return RESERVE(turn->delta_text, turn->delta_capacity, longest + 1) ? GANDER_OK
                                                                        : FAIL_MEMORY(err);
}

gander_status gander_turn_read(gander_turn *turn, const gander_piece *piece, gander_error *err)
{
    Text text = piece && piece->text ? (Text){piece->text, piece->length} : text_of("");
    if (turn->has_failed)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "an earlier piece of this reply was lost");
    if (turn->has_ended)
        return piece ? FAIL(err, GANDER_ERROR_ARGUMENT, "the reply has already ended") : GANDER_OK;
    if (utf8_valid_length(text) < text.length)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the text of a piece must be UTF-8");
    turn->has_ended = !piece || piece->finish;
    gander_status status =
        add_text(turn, text, piece ? hidden_marker(turn, piece) : text_of(""), err);
    turn->has_failed = status != GANDER_OK;
    return status;
}

static const gander_delta *give(gander_turn *turn, gander_delta_kind kind, Text text)
{
    memcpy(turn->delta_text, text.bytes, text.length);
    turn->delta_text[text.length] = '\0';
    turn->delta = (gander_delta){kind, turn->delta_text, text.length};
    return &turn->delta;
}

static const gander_delta *give_up_to(gander_turn *turn, gander_delta_kind kind,
                                      const TextBuffer *part, size_t *given, size_t end)
{
    Text text = text_slice(text_buffer_view(part), *given, end);
    *given = end;
    return give(turn, kind, text);
}

static const gander_delta *give_call(gander_turn *turn)
{
    Delivered *delivered = &turn->delivered;
    ToolCall call = call_list_get(&turn->reply.calls, delivered->calls);
    give(turn, delivered->name ? GANDER_DELTA_ARGUMENTS : GANDER_DELTA_CALL,
         delivered->name ? call.arguments : call.name);
    turn->delta.call = delivered->calls;
    turn->delta.call_id = turn->ids[delivered->calls].text;
    delivered->calls += delivered->name;
    delivered->name = !delivered->name;
    return &turn->delta;
}

const gander_delta *gander_turn_next(gander_turn *turn)
{
    const Reply *reply = &turn->reply;
    Delivered *delivered = &turn->delivered;
    if (turn->has_failed)
        return NULL;
    if (delivered->thought < reply->thought.length)
        return give_up_to(turn, GANDER_DELTA_THOUGHT, &reply->thought, &delivered->thought,
                          reply->thought.length);
    bool has_call = delivered->calls < reply->calls.count;
    size_t end =
        has_call ? reply->calls.items[delivered->calls].answer_length : reply->answer.length;
    if (delivered->answer < end)
        return give_up_to(turn, GANDER_DELTA_ANSWER, &reply->answer, &delivered->answer, end);
    return has_call ? give_call(turn) : NULL;
}
