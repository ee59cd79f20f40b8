/* The tables of commands and options, for what describes them. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include "cli.h"

typedef enum Kind { FLAG, TEXT, LIST, WHOLE, REAL } Kind;

typedef struct Option {
    unsigned sets;
    char letter;
    const char *name, *value;
    Kind kind;
    size_t field;
    const char *help;
    double least, most;
} Option;

extern const Command *const commands[]; /* Ends with NULL. */
extern const Command manual_command, shell_completion_command;

/* The command's option that follows `after`, its first after NULL, and NULL after its last. */
const Option *next_option(const Command *command, const Option *after);

#endif
