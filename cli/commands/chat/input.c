#include "chat.h"

#include <errno.h>
#include <histedit.h>
#include <stdlib.h>
#include <string.h>

enum { HISTORY_LINES = 1000 };

struct Input {
    EditLine *editor; /* NULL for a pipe or a file. */
    History *history;
    TextBuffer message;
    size_t n_read;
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
    use_utf8_locale();
    input->editor = el_init("gander", stdin, is_terminal(stdout) ? stdout : stderr, stderr);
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
    if (!input)
        return out_of_memory();
    return is_terminal(stdin) ? open_editor(input) : 0;
}

void input_close(Input *input)
{
    if (!input)
        return;
    if (input->editor)
        el_end(input->editor);
    if (input->history)
        history_end(input->history);
    text_buffer_free(&input->message);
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
            input->message.length = 0; /* Ctrl-C drops what was typed. */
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
        text_buffer_add(&input->message, line, length - input->continues);
        append_string(&input->message, input->continues ? "\n" : "");
    } while (input->continues);
    return true;
}

static bool read_piped(Input *input)
{
    for (int c, length = 0; length <= LONGEST_LINE && (c = getchar()) != '\n'; length++) {
        if (c == EOF)
            return feof(stdin) && length > 0;
        text_buffer_append_byte(&input->message, (uint8_t)c);
    }
    return true;
}

int input_read(Input *input, const char **text, size_t *length)
{
    *text = NULL;
    input->message.length = 0;
    if (!(input->editor ? read_typed(input) : read_piped(input)))
        return interrupted() || (!input->editor && ferror(stdin))
                   ? failure("cannot read standard input: %s", strerror(errno))
                   : 0;
    TextBuffer *line = &input->message;
    if (line->length > LONGEST_LINE)
        return failure("a message is longer than %d MiB; give each on a line", LONGEST_LINE >> 20);
    line->length -= line->length && line->bytes[line->length - 1] == '\r';
    if (!text_buffer_string(line))
        return out_of_memory();
    Text message = text_buffer_view(line);
    if (input->n_read++ == 0) {
        message = utf8_skip_mark(message);
        if (check_prompt_text(message, "standard input"))
            return EXIT_FAILED;
    }
    *text = message.bytes;
    *length = message.length;
    return 0;
}
