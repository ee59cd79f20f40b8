/* The messages of `gander chat`, from a line editor or a pipe. */
#ifndef CLI_CHAT_INPUT_H
#define CLI_CHAT_INPUT_H

#include "cli.h"

#include <histedit.h>

/* A zeroed one reads a pipe or a file. */
typedef struct Input {
    EditLine *editor;
    History *history;
    FILE *screen; /* Where pastes have been asked for in brackets, or NULL. */
    TextBuffer message;
    size_t n_read;
    bool continues;    /* The line before ended in a backslash. */
    size_t pasted_end; /* The characters in this line up to the end of its latest paste. */
} Input;

int input_open_editor(Input *input);
void input_close(Input *input);

/* Gives the next message, which ends in NUL and lasts until the next call. At the end of the input,
 * it gives NULL. */
int input_read(Input *input, const char **text, size_t *length);

#endif
