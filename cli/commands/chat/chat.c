#include "chat.h"

#include "base/thread.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* With nobody there to press Ctrl-C, a reply that repeats itself must end somehow. */
enum { PIPED_TOKENS = 4096 };

#define COMMANDS                                                    \
    "  /undo           take back the last message and its reply\n"  \
    "  /retry          reply again to the last message\n"           \
    "  /think on|off   think before answering, or do not\n"         \
    "  /clear          start over\n"                                \
    "  /save FILE      write the conversation and its state\n"      \
    "  /load FILE      go on from such a file, or from any state\n" \
    "  /exit           leave, as Ctrl-D does\n"                     \
    "Ctrl-C ends a reply. A typed line that ends in \\ goes on, and // sends a first /."

typedef struct Talk {
    const Arguments *arguments;
    Choices choices;
    Input *input;
    gander_model *model;
    gander_runner *runner;
    gander_template *chat_template;
    gander_chat *chat;
    gander_thinking thinking;
    atomic_bool has_line;
    bool is_over;
} Talk;

/* Replies to `message`, or if that is NULL, again to the last one. */
static int reply(Talk *t, const char *message, size_t length)
{
    const Arguments *a = t->arguments;
    gander_sampling sampling = choose_sampling(a, &t->choices, t->model);
    if (t->choices.seed != GANDER_SEED_FRESH)
        t->choices.seed++; /* Or /retry would say the same again. */
    size_t most = input_is_typed(t->input) ? 0 : PIPED_TOKENS;
    gander_generate_options generate = {
        .size = sizeof generate,
        .max_tokens = a->n_tokens < 0 ? 0 : size_or(a->n_tokens, most),
        .sampling = &sampling,
        .stops = a->stops.items,
        .n_stops = a->stops.count,
    };
    gander_reply_options options = {sizeof options, t->thinking, &generate};
    gander_error err;
    gander_status status = message ? gander_chat_say(t->chat, message, length, &options, &err)
                                   : gander_chat_retry(t->chat, &options, &err);
    if (status == GANDER_OK)
        return show_reply(t->chat, a->json);
    if (status == GANDER_ERROR_CANCELLED)
        remark("interrupted before the reply; the conversation is as it was");
    else if (status == GANDER_ERROR_NOT_FOUND)
        remark("%s", err.message);
    else
        return report(&err);
    return 0;
}

static bool is_blank(const char *text)
{
    return text[strspn(text, " \t")] == '\0';
}

static bool is_command(const char *line, const char *name)
{
    return strncmp(line, name, strlen(name)) == 0 && is_blank(line + strlen(name));
}

/* What follows the command `name`, or NULL if `line` is another. */
static const char *operand_of(const char *line, const char *name)
{
    size_t length = strlen(name);
    if (strncmp(line, name, length) != 0 || (line[length] && line[length] != ' '))
        return NULL;
    return line + length + strspn(line + length, " \t");
}

typedef gander_status FileAction(gander_chat *chat, const char *path, gander_error *err);

/* No shell has seen the path, so a first ~ is expanded here. */
static int use_file(Talk *t, FileAction *action, const char *given, const char *done)
{
    int length = (int)strlen(given);
    while (length && isspace((unsigned char)given[length - 1]))
        length--;
    if (length == 0) {
        remark("name a file after the command");
        return 0;
    }
    const char *home = strncmp(given, "~/", 2) == 0 ? getenv("HOME") : NULL;
    char *path = mem_printf("%s%.*s", home ? home : "", length - !!home, given + !!home);
    if (!path)
        return out_of_memory();
    gander_error err;
    int status = action == gander_chat_save ? check_spares_inputs(t->arguments, path) : 0;
    if (!status && action(t->chat, path, &err))
        status = report(&err);
    if (!status)
        remark("%s %s", done, path);
    free(path);
    return status;
}

static int obey(Talk *t, const char *line)
{

    if (is_command(line, "/retry"))
        return reply(t, NULL, 0);
    if (operand_of(line, "/save"))
        return use_file(t, gander_chat_save, operand_of(line, "/save"), "saved as");
    if (operand_of(line, "/load"))
        return use_file(t, gander_chat_load, operand_of(line, "/load"), "going on from");
    if (is_command(line, "/undo")) {
        remark("%s", gander_chat_undo(t->chat) ? "the last message and its reply are taken back"
                                               : "there is nothing to take back");
    } else if (is_command(line, "/clear")) {
        while (gander_chat_undo(t->chat))
            continue;
        remark("the conversation starts over");
    } else if (is_command(line, "/exit") || is_command(line, "/quit")) {
        t->is_over = true;
    } else if (is_command(line, "/think on") || is_command(line, "/think off")) {
        bool on = is_command(line, "/think on");
        t->thinking = on ? GANDER_THINKING_ON : GANDER_THINKING_OFF;
        remark("thinking is %s", on ? "on" : "off");
    } else if (is_command(line, "/help")) {
        fputs(COMMANDS "\n", stderr);
    } else {
        remark("that is not a command; /help lists them");
    }
    return 0;
}

/* A slash and a word. A path, such as /etc/hosts, begins a message. */
static bool looks_like_command(const char *line)
{
    if (*line++ != '/' || !islower((unsigned char)*line))
        return false;
    while (islower((unsigned char)*line))
        line++;
    return *line == '\0' || *line == ' ';
}

static void *prepare(void *talk)
{
    Talk *t = talk;
    while (!atomic_load(&t->has_line) && gander_chat_prepare(t->chat))
        continue;
    return NULL;
}

/* While a person reads and types, another thread computes what the next prompt will begin with. */
static int read_line(Talk *t, const char **line, size_t *length)
{
    atomic_store(&t->has_line, false);
    Thread thread;
    bool prepares = input_is_typed(t->input) && thread_start(&thread, prepare, t);
    int status = input_read(t->input, line, length);
    atomic_store(&t->has_line, true);
    if (prepares)
        thread_join(thread);
    return status;
}

static int converse(Talk *t)
{
    bool is_typed = input_is_typed(t->input);
    if (is_typed)
        remark("/help lists the commands, and Ctrl-D leaves");
    while (!t->is_over) {
        const char *line;
        size_t length;
        int status = read_line(t, &line, &length);
        if (status || !line)
            return status;
        if (!forget_ctrl_c()) /* One that came while waiting was not meant for this reply. */
            return failure("interrupted");
        if (strspn(line, " \t\n") == length)
            continue;
        bool is_escaped = line[0] == '/' && looks_like_command(line + 1);
        status = looks_like_command(line) ? obey(t, line)
                                          : reply(t, line + is_escaped, length - is_escaped);
        if (!forget_ctrl_c())
            return status ? status : failure("interrupted");
        if (status && (!is_typed || ferror(stdout))) /* A person can try something else. */
            return status;
        if (is_typed && !t->is_over)
            fputc('\n', stderr);
    }
    return 0;
}

static int open_talk(Talk *t)
{
    const Arguments *a = t->arguments;
    if (a->n_tokens == 0)
        return usage_error(a->command, "--max-tokens is at least 1, or -1 for no limit");
    gander_model_options model;
    int status = think_option(a, &t->thinking);
    if (status || (status = choices_read(a, &t->choices)) || (status = model_options(a, &model)) ||
        (status = check_state_paths(a)))
        return status;
    model.tokenizer_need = GANDER_TOKENIZER_REQUIRED;
    model.context_shift = true;
    gander_chat_options options = {sizeof options, a->system, progress_bar(), model.context_keep,
                                   a->no_draft};
    gander_error err;
    if (gander_model_load(a->model, &model, &t->model, &err) ||
        template_for_model(a, t->model, &t->chat_template, &err) ||
        gander_runner_create(t->model, &t->runner, &err) ||
        gander_chat_create(t->runner, t->chat_template, &options, &t->chat, &err) ||
        (a->load_state && gander_chat_load(t->chat, a->load_state, &err)))
        return report(&err);
    tell_placement(t->model);
    warn_of_unfit_tokenizer(t->model);
    return input_open(&t->input);
}

static int chat(const Arguments *a)
{
    Talk t = {a};
    int status = open_talk(&t);
    if (!status) {
        status = converse(&t);
        gander_error err;
        if (a->save_state && gander_chat_save(t.chat, a->save_state, &err) && !status)
            status = report(&err);
    }
    input_close(t.input);
    gander_chat_free(t.chat);
    gander_template_free(t.chat_template);
    gander_runner_free(t.runner);
    gander_model_free(t.model);
    free(t.choices.biases);
    return status;
}

const Command chat_command = {
    "chat",
    "MODEL [OPTIONS]",
    "Talk with a model, in its chat template",
    "From a pipe, each line is a message, and the answers go to standard output.\n"
    "The context always shifts when it is full, and keeps the system prompt unless --keep is "
    "given.\n\n" COMMANDS,
    "  gander chat HuggingFaceTB/SmolLM2-135M-Instruct\n"
    "  gander chat fla-hub/rwkv7-0.4B-g1 --think off --system \"Answer briefly.\"\n"
    "  echo \"Why do geese honk?\" | gander chat model.gguf --temperature 0",
    FOR_CHAT | TAKES_STATE | TAKES_SAMPLING | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON,
    chat,
};
