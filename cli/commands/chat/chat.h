/* The parts of `gander chat`. */
#ifndef CLI_COMMANDS_CHAT_CHAT_H
#define CLI_COMMANDS_CHAT_CHAT_H

#include "cli.h"

/* input.c: the user's messages, from a line editor or a pipe. */
typedef struct Input Input;

int input_open(Input **out);
void input_close(Input *input);
bool input_is_typed(const Input *input);

/* Gives the next message, which ends in NUL and lasts until the next call; NULL at the end. */
int input_read(Input *input, const char **text, size_t *length);

/* output.c: shows a reply that has begun, until it ends or Ctrl-C ends it. */
int show_reply(gander_chat *chat, bool as_json);

/* A remark of the program's, on standard error. */
void remark(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
