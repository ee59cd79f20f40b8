#include "chat.h"

#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

/* Where a reply goes. Thoughts stay out of a pipe, so that it holds the answers alone. */
typedef struct Output {
    FILE *thoughts, *answers;
    char *thought, *answer; /* What those two collect, for --json. */
    size_t thought_length, answer_length, n_tokens;
    bool in_thought;
    gander_finish finish;
} Output;

static void set_dim(FILE *out, bool dim)
{
    if (isatty(fileno(out)))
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

static void end_thought(Output *o, bool as_json)
{
    if (o->in_thought && !as_json)
        fputs("\n\n", o->thoughts);
    o->in_thought = false;
}

static int stream(gander_chat *chat, Output *o, bool as_json)
{
    int status = 0;
    for (; !status && !o->finish && !interrupted(); o->n_tokens++) {
        const gander_chat_piece *piece;
        gander_error err;
        if (gander_chat_next(chat, &piece, &err))
            return report(&err);
        if (piece->thought_length) { /* Dimmed piece by piece, in case the program is killed. */
            set_dim(o->thoughts, true);
            print_text(o->thoughts, piece->thought, piece->thought_length);
            set_dim(o->thoughts, false);
            o->in_thought = true;
        }
        if (piece->answer_length)
            end_thought(o, as_json);
        print_text(o->answers, piece->answer, piece->answer_length);
        o->finish = piece->finish;
        status = flush_output();
    }
    end_thought(o, as_json);
    return status;
}

static void print_json(const Output *o, const gander_chat_usage *usage)
{
    fputs("{\"text\": \"", stdout);
    print_json_text(o->answer, o->answer_length);
    fputs("\", \"thought\": \"", stdout);
    print_json_text(o->thought, o->thought_length);
    printf("\", \"finish\": \"%s\", \"prompt_tokens\": %zu, \"reused_tokens\": %zu, "
           "\"reply_tokens\": %zu, \"dropped_tokens\": %zu}",
           finish_name(o->finish), usage->prompt_tokens, usage->reused_tokens, o->n_tokens,
           usage->dropped_tokens);
}

static int collect(gander_chat *chat, Output *o)
{
    o->thoughts = open_memstream(&o->thought, &o->thought_length);
    o->answers = open_memstream(&o->answer, &o->answer_length);
    int status = o->thoughts && o->answers ? stream(chat, o, true) : out_of_memory();
    FILE *streams[] = {o->thoughts, o->answers};
    for (size_t i = 0; i < 2; i++)
        if (streams[i] && (ferror(streams[i]) | fclose(streams[i])) && !status)
            status = out_of_memory();
    if (!status)
        print_json(o, gander_chat_describe(chat));
    free(o->thought);
    free(o->answer);
    return status;
}

int show_reply(gander_chat *chat, bool as_json)
{
    Output o = {isatty(STDOUT_FILENO) ? stdout : stderr, stdout};
    erase_progress();
    int status = as_json ? collect(chat, &o) : stream(chat, &o, false);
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
