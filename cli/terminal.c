/* Signals, progress, error lines and output. */
#include "cli.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>

static volatile sig_atomic_t stop_requested;

static struct {
    char task[40];
    double started, drawn;
    bool on_screen;
} bar;

static void request_stop(int signal_number)
{
    stop_requested = signal_number;
}

void catch_signals(void)
{
    /* The first Ctrl-C ends the work at the next safe point, and a second one at once. */
    signal_catch_once(SIGINT, request_stop, false);
    signal_catch_once(SIGTERM, request_stop, false);
    if (!signal_is_ignored(SIGHUP))
        signal_catch_once(SIGHUP, request_stop, false);
    signal(SIGXFSZ, SIG_IGN); /* The write then fails, and its file is removed. */
}

bool forget_ctrl_c(void)
{
    /* The program goes on afterwards, so a write that is waiting must not fail. */
    signal_catch_once(SIGINT, request_stop, true);
    if (stop_requested == SIGINT)
        stop_requested = 0;
    return !stop_requested;
}

bool interrupted(void)
{
    return stop_requested;
}

void end_if_interrupted(void)
{
    if (!stop_requested)
        return;
    /* A shell leaves its loop or script only if the signal itself ended the command. */
    fflush(stdout);
    signal(stop_requested, SIG_DFL);
    raise(stop_requested);
}

void erase_progress(void)
{
    if (bar.on_screen)
        fputs("\r\033[K", stderr);
    bar.on_screen = false;
}

static void make_printable(char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || *text == 0x7f)
            *text = '?';
}

static void draw_progress(uint64_t done, uint64_t total, bool terminal)
{
    static const char filled[] = "====================";
    enum { WIDTH = sizeof filled - 1 };
    double share = total ? (double)done / (double)total : 0;
    erase_progress();
    fprintf(stderr, "%s [%-*.*s] %3.0f%%", bar.task, WIDTH, (int)(share * WIDTH), filled,
            100 * share);
    if (total > 10000000)
        fprintf(stderr, " of %.0f MB", (double)total / 1e6);
    fputs(terminal ? "" : "\n", stderr);
    bar.on_screen = terminal;
}

/* Quick work shows no progress. A terminal gets one line that is redrawn, and a log gets a new line
 * now and then. */
static bool show_progress(void *user, const char *task, uint64_t done, uint64_t total)
{
    (void)user;
    char name[sizeof bar.task];
    snprintf(name, sizeof name, "%s", task);
    make_printable(name);
    double time = seconds_now();
    if (strcmp(name, bar.task) != 0) {
        memcpy(bar.task, name, sizeof name);
        bar.started = time;
    }
    bool terminal = is_terminal(stderr);
    double patience = terminal ? 0.2 : 5, pause = terminal ? 0.1 : 10;
    if (total && done >= total) {
        erase_progress();
    } else if (time - bar.started > patience && time - bar.drawn > pause) {
        draw_progress(done, total, terminal);
        bar.drawn = time;
    }
    return !interrupted();
}

gander_progress progress_bar(void)
{
    return (gander_progress){show_progress, NULL};
}

static void print_line(const char *label, const char *format, va_list arguments)
{
    char line[sizeof(gander_error)];
    vsnprintf(line, sizeof line, format, arguments);
    make_printable(line);
    erase_progress();
    fprintf(stderr, "%s: %s", label, line);
}

int failure(const char *format, ...)
{
    if (interrupted()) { /* The interruption is then the real cause. */
        erase_progress();
        fputs("gander: interrupted\n", stderr);
        return 128 + stop_requested;
    }
    va_list arguments;
    va_start(arguments, format);
    print_line("gander", format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    return EXIT_FAILED;
}

void set_dim(FILE *out, bool dim)
{
    if (is_terminal(out))
        fputs(dim ? "\033[2m" : "\033[0m", out);
}

void notice(const char *format, ...)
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

void warning(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line("warning", format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

int usage_error(const char *command, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line("gander", format, arguments);
    va_end(arguments);
    fprintf(stderr, "; see `gander %s%s--help`\n", command ? command : "", command ? " " : "");
    return EXIT_USAGE;
}

int report(const gander_error *err)
{
    return failure("%s", err->message);
}

int out_of_memory(void)
{
    return failure("out of memory; free some, or use a shorter prompt");
}

int flush_output(void)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return 0;
    return failure("cannot write the output: %s; free some space, or write elsewhere",
                   strerror(errno));
}

int print_buffer(TextBuffer *text)
{
    int status = text->failed ? out_of_memory() : 0;
    if (!status)
        fwrite(text_buffer_view(text).bytes, 1, text->length, stdout);
    text_buffer_free(text);
    return status;
}

void print_json_ids(const int32_t *ids, size_t count)
{
    putchar('[');
    for (size_t i = 0; i < count; i++)
        printf("%s%d", i ? ", " : "", ids[i]);
    puts("]");
}
