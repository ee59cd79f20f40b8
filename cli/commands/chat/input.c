#include "chat.h"

#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000 };

struct Input {
    EditLine *editor; /* NULL for a pipe or a file. */
    History *history;
    FILE *message; /* Writes to `text`. */
    char *text;
    size_t length, n_read;
    bool continues; /* The line before ended in a backslash. */
};

static const char *prompt_of(EditLine *editor)
{
    void *input;
    el_get(editor, EL_CLIENTDATA, &input);
    return ((const Input *)input)->continues ? ". " : "> ";
}

static int open_editor(Input *input)
{
    /* Messages are UTF-8, and under another locale libedit would drop all but ASCII. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
    input->editor = el_init("gander", stdin, isatty(STDOUT_FILENO) ? stdout : stderr, stderr);
    input->history = history_init();
    if (!input->editor || !input->history)
        return out_of_memory();
    HistEvent event;
    history(input->history, &event, H_SETSIZE, HISTORY_LINES);
    history(input->history, &event, H_SETUNIQUE, 1);
    el_set(input->editor, EL_CLIENTDATA, input);
    el_set(input->editor, EL_PROMPT, prompt_of);
    el_set(input->editor, EL_EDITOR, "emacs");
    el_set(input->editor, EL_HIST, history, input->history);
    el_set(input->editor, EL_SIGNAL, 1); /* It restores the terminal, then passes the signal on. */
    el_source(input->editor, NULL);
    return 0;
}

int input_open(Input **out)
{
    Input *input = *out = calloc(1, sizeof *input);
    if (!input || !(input->message = open_memstream(&input->text, &input->length)))
        return out_of_memory();
    return isatty(STDIN_FILENO) ? open_editor(input) : 0;
}

void input_close(Input *input)
{
    if (!input)
        return;
    if (input->editor)
        el_end(input->editor);
    if (input->history)
        history_end(input->history);
    if (input->message)
        fclose(input->message);
    free(input->text);
    free(input);
}

bool input_is_typed(const Input *input)
{
    return input->editor;
}

/* These return false at the end of the input. */

static bool read_typed(Input *input)
{
    input->continues = false;
    do {
        int count;
        const char *line = el_gets(input->editor, &count);
        if (!line) {
            fputc('\n', stderr);
            rewind(input->message); /* Ctrl-C drops what was typed. */
            return interrupted() && forget_ctrl_c();
        }
        size_t length = strlen(line);
        length -= length && line[length - 1] == '\n';
        HistEvent event;
        char *entry = length ? strndup(line, length) : NULL;
        if (entry)
            history(input->history, &event, H_ENTER, entry);
        free(entry);
        input->continues = length && line[length - 1] == '\\';
        fwrite(line, 1, length - input->continues, input->message);
        fputs(input->continues ? "\n" : "", input->message);
    } while (input->continues);
    return true;
}

static bool read_piped(Input *input)
{
    for (int c, length = 0; length <= LONGEST_LINE && (c = getchar()) != '\n'; length++) {
        if (c == EOF)
            return feof(stdin) && ftell(input->message) > 0;
        fputc(c, input->message);
    }
    return true;
}

int input_read(Input *input, const char **text, size_t *length)
{
    *text = NULL;
    rewind(input->message);
    if (!(input->editor ? read_typed(input) : read_piped(input)))
        return interrupted() || (!input->editor && ferror(stdin))
                   ? failure("cannot read standard input: %s", strerror(errno))
                   : 0;
    if (fflush(input->message) || ferror(input->message))
        return out_of_memory();
    if (input->length > LONGEST_LINE)
        return failure("a message is longer than %d MiB; give each on a line", LONGEST_LINE >> 20);
    size_t end = input->length - (input->length && input->text[input->length - 1] == '\r');
    input->text[end] = '\0';
    Text message = {input->text, end};
    if (input->n_read++ == 0) {
        message = utf8_skip_mark(message);
        if (check_prompt_text(message, "standard input"))
            return EXIT_FAILED;
    }
    *text = message.bytes;
    *length = message.length;
    return 0;
}
