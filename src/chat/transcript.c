#include "chat/transcript.h"

#include "chat/template.h"

static void append_message(TextBuffer *json, const char *role, Text content, Text thought)
{
    text_buffer_append_byte(json, '{');
    append_json_member(json, "role", text_of(role));
    append_json_member(json, "content", content);
    if (thought.length)
        append_json_member(json, "reasoning_content", thought);
    json->length -= json->failed ? 0 : strlen(", ");
    text_buffer_append(json, text_of("}, "));
}

/* With `goes_on`, a made-up reply and another message follow the question. */
static gander_status encode(const Transcript *t, Question question, bool goes_on,
                            gander_prompt **out, gander_error *err)
{
    /* DeepSeek's templates call the switch "thinking". */
    static const char *const switches[] = {
        [GANDER_THINKING_DEFAULT] = "",
        [GANDER_THINKING_ON] = ", \"enable_thinking\": true, \"thinking\": true",
        [GANDER_THINKING_OFF] = ", \"enable_thinking\": false, \"thinking\": false",
    };
    const Text none = text_of("");
    TextBuffer json = {0};
    text_buffer_append(&json, text_of("{\"messages\": ["));
    if (t->system)
        append_message(&json, "system", text_of(t->system), none);
    for (size_t i = 0; i < question.n_turns; i++) {
        const Turn *turn = &t->turns[i];
        append_message(&json, "user", text_buffer_view(&turn->message), none);
        append_message(&json, "assistant", text_buffer_view(&turn->reply.answer),
                       text_buffer_view(&turn->reply.thought));
    }
    append_message(&json, "user", question.message, none);
    if (goes_on) {
        append_message(&json, "assistant", text_of("Yes"), none);
        append_message(&json, "user", text_of("Why"), none);
    }
    json.length -= json.failed ? 0 : strlen(", ");
    text_buffer_append(&json, text_of("], \"add_generation_prompt\": true"));
    text_buffer_append(&json, text_of(switches[question.thinking]));
    text_buffer_append_byte(&json, '}');
    gander_variables variables = {sizeof variables, json.bytes, json.length, .time = t->time};
    gander_status status = text_buffer_status(&json, err);
    if (status == GANDER_OK)
        status = gander_template_encode(t->chat_template, &variables, out, err);
    free(json.bytes);
    return status;
}

/* Only the template knows what it will rewrite, so it is tried on a conversation that differs. If
 * it refuses that one, nothing is taken to be shared. */
static gander_status count_shared(const Transcript *t, const gander_prompt *prompt, Question other,
                                  bool goes_on, size_t *count, gander_error *err)
{
    gander_prompt *probe = NULL;
    if (encode(t, other, goes_on, &probe, NULL) == GANDER_ERROR_MEMORY)
        return FAIL_MEMORY(err);
    size_t most = probe ? min_size(probe->n_tokens, prompt->n_tokens) : 0;
    for (*count = 0; *count < most && probe->tokens[*count] == prompt->tokens[*count];)
        ++*count;
    gander_free(probe);
    return GANDER_OK;
}

gander_status transcript_prompt(const Transcript *transcript, Question question,
                                gander_prompt **prompt, Branches *branches, gander_error *err)
{
    TRY(encode(transcript, question, false, prompt, err));
    if ((*prompt)->n_tokens == 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s makes an empty prompt of these messages",
                    transcript->chat_template->name);
    Question other = question;
    other.message = text_of(text_starts_with(question.message, text_of("W")) ? "How" : "Why");
    TRY(count_shared(transcript, *prompt, other, false, &branches->other_message, err));
    TRY(count_shared(transcript, *prompt, question, true, &branches->next_turn, err));
    /* The real reply's first characters may yet merge with the prompt's last token. */
    branches->next_turn = min_size(branches->next_turn, (*prompt)->n_tokens - 1);
    return GANDER_OK;
}
