/* What a tokenizer's files say about chat. It is only kept here; src/chat makes sense of it. */
#ifndef TEXT_CHAT_SETTINGS_H
#define TEXT_CHAT_SETTINGS_H

#include "text/stage.h"

enum { NAMED_BOS, NAMED_EOS, NAMED_UNKNOWN, NAMED_PADDING, NAMED_SEPARATOR, N_NAMED_TOKENS };

/* "bos_token" and its like, as templates and tokenizer_config.json call them. */
extern const char *const named_token_keys[N_NAMED_TOKENS];

/* A zeroed ChatSettings is empty. What the files lack has NULL bytes. */
typedef struct ChatSettings {
    Text source, tool_source; /* Jinja. Some models have a second template, for use with tools. */
    Text named_tokens[N_NAMED_TOKENS];
    Arena arena;
} ChatSettings;

/* Reads a file of Jinja or, if its name ends in .json, of JSON. */
gander_status chat_settings_read_file(ChatSettings *chat, const char *path, gander_error *err);

#endif
