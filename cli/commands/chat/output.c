#include "chat.h"

#include "base/json_write.h"

#include <stdarg.h>
#include <stdlib.h>

/* Where a reply goes. Thoughts stay out of a pipe, so that it holds the answers alone. */
typedef struct Output {
    FILE *thoughts;
    bool as_json;
    TextBuffer thought, answer; /* Gathered for --json. */
    size_t n_tokens;
    bool in_thought;
    gander_finish finish;
} Output;

static void set_dim(FILE *out, bool dim)
{
    if (is_terminal(out))
        fputs(dim ? "\033[2m" : "\033[0m", out);
}

void remark(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    erase_progress();
    set_dim(stderr, true);
    fputc('[', stderr);
    vfprintf(stderr, format, arguments);
    fputc(']', stderr);
    set_dim(stderr, false);
    fputc('\n', stderr);
    va_end(arguments);
}

static void end_thought(Output *o)
{
    if (o->in_thought)
        fputs("\n\n", o->thoughts);
    o->in_thought = false;
}

static int show_piece(Output *o, const gander_chat_piece *piece)
{
    if (piece->thought_length) { /* Dimmed piece by piece, in case the program is killed. */
        set_dim(o->thoughts, true);
        print_text(o->thoughts, piece->thought, piece->thought_length);
        set_dim(o->thoughts, false);
        o->in_thought = true;
    }
    if (piece->answer_length)
        end_thought(o);
    print_text(stdout, piece->answer, piece->answer_length);
    return flush_output();
}

static int gather_piece(Output *o, const gander_chat_piece *piece)
{
    text_buffer_add(&o->thought, piece->thought, piece->thought_length);
    text_buffer_add(&o->answer, piece->answer, piece->answer_length);
    return o->thought.failed || o->answer.failed ? out_of_memory() : 0;
}

static int stream(gander_chat *chat, Output *o)
{
    int status = 0;
    for (; !status && !o->finish && !interrupted(); o->n_tokens++) {
        const gander_chat_piece *piece;
        gander_error err;
        if (gander_chat_next(chat, &piece, &err))
            return report(&err);
        o->finish = piece->finish;
        status = (o->as_json ? gather_piece : show_piece)(o, piece);
    }
    end_thought(o);
    return status;
}

static int print_json(const Output *o, const gander_chat_usage *usage)
{
    TextBuffer json = {0};
    json_printf(&json,
                "{'text': %.*s, 'thought': %.*s, 'finish': %s, 'prompt_tokens': %zu, "
                "'reused_tokens': %zu, 'reply_tokens': %zu, 'dropped_tokens': %zu}",
                SPAN(text_buffer_view(&o->answer)), SPAN(text_buffer_view(&o->thought)),
                finish_name(o->finish), usage->prompt_tokens, usage->reused_tokens, o->n_tokens,
                usage->dropped_tokens);
    return print_buffer(&json);
}

int show_reply(gander_chat *chat, bool as_json)
{
    Output o = {is_terminal(stdout) ? stdout : stderr, as_json};
    erase_progress();
    int status = stream(chat, &o);
    if (!status && as_json)
        status = print_json(&o, gander_chat_describe(chat));
    text_buffer_free(&o.thought);
    text_buffer_free(&o.answer);
    if (status)
        return status;
    putchar('\n');
    if ((status = flush_output()))
        return status;
    if (o.finish == GANDER_FINISH_NONE)
        remark("interrupted");
    else if (o.finish == GANDER_FINISH_LENGTH && !as_json)
        remark("the reply was cut at %zu tokens; -n raises that", o.n_tokens);
    const gander_chat_usage *usage = gander_chat_describe(chat);
    if (usage->shifted)
        remark(
            "the context was full and has shifted: %zu old tokens are dropped%s; --context raises "
            "it",
            usage->dropped_tokens,
            usage->start_is_cut ? ", with part of the start that was to stay" : "");

    return 0;
}
