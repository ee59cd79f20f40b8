#include "chat_attachments.h"
#include "chat_input.h"

#include "base/json_write.h"
#include "base/thread.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* ---- Showing a reply ---- */

/* Where a reply goes. Thoughts stay out of a pipe, so that it holds the answers alone. */
typedef struct Output {
    FILE *thoughts;
    bool as_json;
    TextBuffer thought, answer; /* Gathered for --json. */
    size_t n_tokens;
    bool in_thought;
    gander_finish finish;
} Output;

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
        CHECK_CALL(gander_chat_next, chat, &piece);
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

/* Shows a reply that has begun, until it ends or Ctrl-C ends it. */
static int show_reply(gander_chat *chat, bool as_json)
{
    Output o = {is_terminal(stdout) ? stdout : stderr, as_json};
    erase_progress();
    int status = stream(chat, &o);
    if (!status && as_json)
        status = print_json(&o, gander_chat_describe(chat));
    text_buffer_free(&o.thought);
    text_buffer_free(&o.answer);
    CHECK(status);
    putchar('\n');
    CHECK(flush_output());
    if (o.finish == GANDER_FINISH_NONE)
        notice("interrupted");
    else if (o.finish == GANDER_FINISH_LENGTH && !as_json)
        notice("the reply was cut at %zu tokens; -n raises that", o.n_tokens);
    const gander_chat_usage *usage = gander_chat_describe(chat);
    if (usage->shifted)
        notice(
            "the context was full and has shifted: %zu old tokens are dropped%s; --context raises "
            "it",
            usage->dropped_tokens,
            usage->start_is_cut ? ", with part of the start that was to stay" : "");
    return 0;
}

/* ---- The conversation ---- */

/* The limit on a piped reply, since nobody is there to stop one that repeats itself. */
enum { PIPED_TOKENS = 4096 };

#define COMMANDS                                                    \
    "  /undo           take back the last message and its reply\n"  \
    "  /retry          reply again to the last message\n"           \
    "  /think on|off   think before answering, or do not\n"         \
    "  /clear          start over\n"                                \
    "  /read FILE      put a text file before the next message\n"   \
    "  /image FILE     show an image with the next message\n"       \
    "  /save FILE      write the conversation and its state\n"      \
    "  /load FILE      go on from such a file, or from any state\n" \
    "  /exit           leave, as Ctrl-D does\n"                     \
    "Ctrl-C ends a reply. End a line with \\ to continue it. Begin a message with // to send a /."

typedef struct Session {
    const Arguments *arguments;
    ParsedSampling parsed;
    Input input;
    gander_model *model;
    gander_runner *runner;
    gander_template *chat_template;
    gander_chat *chat;
    gander_thinking thinking;
    Attachments attached;
    atomic_bool has_line;
    bool is_over;
} Session;

/* Replies to `message`, or if that is NULL, again to the last one. */
static int reply(Session *s, const char *message, size_t length)
{
    const Arguments *a = s->arguments;
    gander_sampling sampling = choose_sampling(a, &s->parsed, s->model);
    if (s->parsed.seed != GANDER_SEED_FRESH)
        s->parsed.seed++; /* Otherwise /retry would repeat the reply. */
    gander_generate_options generate =
        generate_options(a, &sampling, s->input.editor ? 0 : PIPED_TOKENS);
    gander_reply_options options = {sizeof options, s->thinking, &generate,
                                    .images = (const gander_image *const *)s->attached.images,
                                    .n_images = s->attached.n_images};
    gander_error err;
    gander_status status = message ? gander_chat_say(s->chat, message, length, &options, &err)
                                   : gander_chat_retry(s->chat, &options, &err);
    if (status == GANDER_OK && message)
        drop_images(&s->attached);
    else if (message && s->attached.n_images && s->input.editor)
        notice("the images wait for your next message; /undo takes them back");
    if (status == GANDER_OK)
        return show_reply(s->chat, a->json);
    if (status == GANDER_ERROR_CANCELLED)
        notice("interrupted before the reply; the conversation is as it was");
    else if (status == GANDER_ERROR_NOT_FOUND)
        notice("%s", err.message);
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

/* A path that exists as it is written keeps its backslashes. */
static void remove_escapes(char *path)
{
    if (path_exists(path))
        return;
    char *out = path;
    for (const char *c = path; *c; c++) {
        c += *c == '\\' && (c[1] == ' ' || ispunct((unsigned char)c[1]));
        *out++ = *c;
    }
    *out = '\0';
}

/* No shell has seen the path. So a first ~ is expanded here, and the quotes or backslashes are
 * removed that a terminal adds to a dropped file. Without a path, *path is NULL. */
static int parse_path(const Session *s, const char *given, const char **path)
{
    int length = (int)strlen(given);
    while (length && isspace((unsigned char)given[length - 1]))
        length--;
    bool is_quoted = length >= 2 && strchr("'\"", *given) && given[length - 1] == *given;
    if (is_quoted) {
        given++;
        length -= 2;
    }
    *path = NULL;
    if (length == 0) {
        notice("name a file after the command");
        return 0;
    }
    const char *home = strncmp(given, "~/", 2) == 0 ? getenv("HOME") : NULL;
    char *parsed = mem_printf("%s%.*s", home ? home : "", length - !!home, given + !!home);
    if (parsed && !is_quoted)
        remove_escapes(parsed);
    *path = arena_take(s->arguments->arena, parsed);
    return *path ? 0 : out_of_memory();
}

static int read_text(Session *s, const char *given)
{
    const char *path;
    CHECK(parse_path(s, given, &path));
    return path ? attach_text(&s->attached, path) : 0;
}

static int read_image(Session *s, const char *given)
{
    const char *path;
    CHECK(parse_path(s, given, &path));
    return path ? attach_image(&s->attached, s->model, path) : 0;
}

/* Sends a message, which may be empty, after any files that were read for it. */
static int say(Session *s, Text message)
{
    TextBuffer whole = s->attached.files;
    s->attached.files = (TextBuffer){0};
    append_string(&whole, whole.length && message.length ? "\n\n" : "");
    text_buffer_append(&whole, message);
    int status =
        whole.failed ? out_of_memory() : reply(s, text_buffer_view(&whole).bytes, whole.length);
    text_buffer_free(&whole);
    return status;
}

typedef gander_status FileAction(gander_chat *chat, const char *path, gander_error *err);

static int use_file(Session *s, FileAction *action, const char *given, const char *done)
{
    const char *path;
    CHECK(parse_path(s, given, &path));
    if (!path)
        return 0;
    if (action == gander_chat_save) {
        CHECK(check_spares_inputs(s->arguments, path));
        CHECK(check_spares_attachments(&s->attached, path));
    }
    CHECK_CALL(action, s->chat, path);
    notice("%s %s", done, path);
    return 0;
}

static int run_chat_command(Session *s, const char *line)
{
    if (is_command(line, "/retry"))
        return reply(s, NULL, 0);
    if (operand_of(line, "/save"))
        return use_file(s, gander_chat_save, operand_of(line, "/save"), "saved as");
    if (operand_of(line, "/load"))
        return use_file(s, gander_chat_load, operand_of(line, "/load"), "going on from");
    if (operand_of(line, "/read"))
        return read_text(s, operand_of(line, "/read"));
    if (operand_of(line, "/image"))
        return read_image(s, operand_of(line, "/image"));
    if (is_command(line, "/undo") && has_attachments(&s->attached)) {
        notice("what %s added is taken back", !s->attached.n_images      ? "/read"
                                              : s->attached.files.length ? "/read and /image"
                                                                         : "/image");
        text_buffer_free(&s->attached.files);
        drop_images(&s->attached);
    } else if (is_command(line, "/undo")) {
        notice("%s", gander_chat_undo(s->chat) ? "the last message and its reply are taken back"
                                               : "there is nothing to take back");
    } else if (is_command(line, "/clear")) {
        text_buffer_free(&s->attached.files);
        drop_images(&s->attached);
        while (gander_chat_undo(s->chat))
            continue;
        notice("the conversation starts over");
    } else if (is_command(line, "/exit") || is_command(line, "/quit")) {
        s->is_over = true;
    } else if (is_command(line, "/think on") || is_command(line, "/think off")) {
        bool on = is_command(line, "/think on");
        s->thinking = on ? GANDER_THINKING_ON : GANDER_THINKING_OFF;
        notice("thinking is %s", on ? "on" : "off");
    } else if (is_command(line, "/help")) {
        fputs(COMMANDS "\n", stderr);
    } else {
        notice("that is not a command; /help lists them");
    }
    return 0;
}

/* A command is a slash and one word. So a path, such as /etc/hosts, may begin a message. So may
 * anything that a paste of several lines begins with. */
static bool looks_like_command(const char *line)
{
    if (*line++ != '/' || !islower((unsigned char)*line) || strchr(line, '\n'))
        return false;
    while (islower((unsigned char)*line))
        line++;
    return *line == '\0' || *line == ' ';
}

static void *prepare(void *session)
{
    Session *s = session;
    while (!atomic_load(&s->has_line) && gander_chat_prepare(s->chat))
        continue;
    return NULL;
}

/* While a person reads and types, another thread computes what the next prompt will begin with. */
static int read_line(Session *s, const char **line, size_t *length)
{
    atomic_store(&s->has_line, false);
    Thread thread;
    bool prepares = s->input.editor && thread_start(&thread, prepare, s);
    int status = input_read(&s->input, line, length);
    atomic_store(&s->has_line, true);
    if (prepares)
        thread_join(thread);
    return status;
}

static int converse(Session *s)
{
    bool is_typed = s->input.editor;
    if (is_typed)
        notice("/help lists the commands, and Ctrl-D leaves");
    while (!s->is_over) {
        const char *line;
        size_t length = 0;
        int status = read_line(s, &line, &length);
        if (status)
            return status;
        if (!line) /* A pipe's last files have no message to wait for. */
            return !is_typed && has_attachments(&s->attached) ? say(s, text_of("")) : 0;
        if (!forget_ctrl_c()) /* A Ctrl-C from before this line must not end its reply. */
            return failure("interrupted");
        if (strspn(line, " \t\n") == length)
            continue;
        bool is_escaped = line[0] == '/' && looks_like_command(line + 1);
        status = looks_like_command(line) ? run_chat_command(s, line)
                                          : say(s, text_from((Text){line, length}, is_escaped));
        if (!forget_ctrl_c())
            return status ? status : failure("interrupted");
        if (status && (!is_typed || ferror(stdout))) /* A person can try something else. */
            return status;
        if (is_typed && !s->is_over)
            fputc('\n', stderr);
    }
    return 0;
}

static int open_session(Session *s)
{
    const Arguments *a = s->arguments;
    if (a->n_tokens == 0)
        return usage_error(a->command, "--max-tokens is at least 1, or -1 for no limit");
    gander_model_options model;
    CHECK(think_option(a, &s->thinking));
    CHECK(parse_sampling(a, &s->parsed));
    CHECK(model_options(a, &model));
    CHECK(check_state_paths(a));
    CHECK(check_image_paths(a));
    for (size_t i = 0; i < a->images.count; i++)
        if (strcmp(a->images.items[i], "-") == 0)
            return usage_error(a->command,
                               "standard input has the messages, so --image needs a file");
    model.tokenizer_need = GANDER_TOKENIZER_REQUIRED;
    model.context_shift = true;
    gander_chat_options options = {sizeof options, a->system, progress_bar(), model.context_keep};
    CHECK_CALL(gander_model_load, a->model, &model, &s->model);
    options.system = a->system ? a->system : gander_model_describe(s->model)->system_prompt;
    CHECK_CALL(template_for_model, a, s->model, &s->chat_template);
    CHECK_CALL(gander_runner_create, s->model, &s->runner);
    CHECK_CALL(gander_chat_create, s->runner, s->chat_template, &options, &s->chat);
    if (a->load_state)
        CHECK_CALL(gander_chat_load, s->chat, a->load_state);
    print_load_notes(s->model);
    for (size_t i = 0; i < a->images.count; i++)
        CHECK(attach_image(&s->attached, s->model, a->images.items[i]));
    return is_terminal(stdin) ? input_open_editor(&s->input) : 0;
}

/* It saves even after a failure, whose status it then gives. */
static int save_on_exit(Session *s, int status)
{
    const char *path = s->arguments->save_state;
    if (!path)
        return status;
    CHECK(check_spares_attachments(&s->attached, path));
    gander_error err;
    return gander_chat_save(s->chat, path, &err) && !status ? report(&err) : status;
}

static int chat(const Arguments *a)
{
    Session s = {a};
    int status = open_session(&s);
    if (!status) {
        status = converse(&s);
        status = save_on_exit(&s, status);
    }
    input_close(&s.input);
    attachments_free(&s.attached);
    gander_chat_free(s.chat);
    gander_template_free(s.chat_template);
    gander_runner_free(s.runner);
    gander_model_free(s.model);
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
    FOR_CHAT | TAKES_STATE | TAKES_SAMPLING | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON |
        TAKES_IMAGES,
    chat,
};
