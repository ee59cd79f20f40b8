#include "chat_input.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { HISTORY_LINES = 1000 };

/* Once asked to, a terminal puts these brackets around whatever is pasted. */
#define ASK_FOR_BRACKETS "\033[?2004h"
#define STOP_BRACKETS "\033[?2004l"
#define PASTE_START L"\033[200~"
#define PASTE_END L"\033[201~"

static Input *input_of(EditLine *editor)
{
    void *input;
    el_get(editor, EL_CLIENTDATA, &input);
    return input;
}

/* A shell turns the brackets off while the program is suspended, so each prompt asks again. They
 * stay on during a reply, since the next message may be pasted meanwhile. */
static const char *prompt_of(EditLine *editor)
{
    const Input *input = input_of(editor);
    if (input->screen)
        fputs(ASK_FOR_BRACKETS, input->screen);
    return input->continues ? ". " : "> ";
}

static bool ends_with_bracket(const TextBuffer *pasted)
{
    size_t size = sizeof PASTE_END - sizeof(wchar_t);
    return pasted->length >= size &&
           memcmp(pasted->bytes + pasted->length - size, PASTE_END, size) == 0;
}

/* Gathers wide characters up to the closing bracket. Terminals send a line break as CR, LF or both,
 * and libedit's settings swap the two. */
static bool read_paste(EditLine *editor, TextBuffer *pasted)
{
    for (wchar_t c, open_break = 0; !ends_with_bracket(pasted) && !pasted->failed;) {
        if (el_wgetc(editor, &c) != 1)
            return false;
        bool is_break = c == L'\r' || c == L'\n';
        bool completes_break = is_break && open_break && c != open_break;
        open_break = is_break && !completes_break ? c : 0;
        if (c && !completes_break)
            text_buffer_add(pasted, &(wchar_t){is_break ? L'\n' : c}, sizeof c);
        pasted->failed |= pasted->length / sizeof c > LONGEST_LINE;
    }
    if (pasted->failed)
        return false;
    pasted->length -= sizeof PASTE_END - sizeof(wchar_t);
    text_buffer_add(pasted, &(wchar_t){0}, sizeof(wchar_t));
    return true;
}

/* A paste goes into the line as text, so its line breaks send nothing and its tabs are no keys. */
static unsigned char insert_paste(EditLine *editor, wint_t key)
{
    (void)key;
    TextBuffer pasted = {0};
    bool is_whole = read_paste(editor, &pasted);
    const wchar_t *text = (const wchar_t *)pasted.bytes;
    bool has_failed = pasted.failed || (is_whole && *text && el_winsertstr(editor, text) != 0);
    text_buffer_free(&pasted);
    const LineInfoW *line = el_wline(editor);
    input_of(editor)->pasted_end = (size_t)(line->cursor - line->buffer);
    input_of(editor)->message.failed |= has_failed;
    return is_whole && !has_failed ? CC_REFRESH : CC_EOF;
}

static void take_pastes(Input *input, FILE *screen)
{
    el_wset(input->editor, EL_ADDFN, L"paste", L"Insert a bracketed paste", insert_paste);
    el_wset(input->editor, EL_BIND, PASTE_START, L"paste", NULL);
    const char *terminal = getenv("TERM");
    if (is_terminal(screen) && terminal && strcmp(terminal, "dumb") != 0)
        input->screen = screen;
}

int input_open_editor(Input *input)
{
    /* Messages are UTF-8, and under another locale libedit would drop all but ASCII. */
    use_utf8_locale();
    FILE *screen = is_terminal(stdout) ? stdout : stderr;
    input->editor = el_init("gander", stdin, screen, stderr);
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
    take_pastes(input, screen); /* After ~/.editrc, which may reset the keys. */
    return 0;
}

void input_close(Input *input)
{
    if (input->screen)
        fputs(STOP_BRACKETS, input->screen);
    if (input->editor)
        el_end(input->editor);
    if (input->history)
        history_end(input->history);
    text_buffer_free(&input->message);
}

/* These return false at the end of the input. */

static bool read_typed(Input *input)
{
    input->continues = false;
    do {
        int count;
        input->pasted_end = 0;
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
        input->continues = length && line[length - 1] == '\\' &&
                           utf8_count((Text){line, length}) != input->pasted_end;
        text_buffer_add(&input->message, line, length - input->continues);
        append_string(&input->message, input->continues ? "\n" : "");
    } while (input->continues);
    TextBuffer *message = &input->message; /* A paste often ends with its last line's break. */
    while (message->length && message->bytes[message->length - 1] == '\n')
        message->length--;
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
    bool has_message = input->editor ? read_typed(input) : read_piped(input);
    if (input->message.failed)
        return failure("a message does not fit in memory, or in %d MiB", LONGEST_LINE >> 20);
    if (!has_message)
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
        CHECK(check_prompt_text(message, "standard input"));
    }
    *text = message.bytes;
    *length = message.length;
    return 0;
}
