/* Reads the settings for generating that all the APIs share. The model's defaults fill the rest. */
#ifndef SERVER_APIS_SETTINGS_H
#define SERVER_APIS_SETTINGS_H

#include "http/exchange.h"

/* The stop strings are borrowed from the request. */
typedef struct Settings {
    gander_sampling sampling;
    gander_generate_options generate; /* Its max_tokens is 0 only if no token is wanted. */
    TextBuffer biases, stops;
    size_t n; /* Choices for each prompt. */
    bool streams, prompt_logprobs;
    gander_thinking thinking;
    CacheSalt salt;
    Upload *start; /* The uploaded state to go on from, or NULL. */
    Store *store;  /* Which `start` is held from. */
    /* The whole prompt is fed after `start`, even if it begins with the tokens `start` holds. */
    bool follows_start;
} Settings;

/* `stop_key` names the stop strings, or is NULL. Even after a problem, the caller frees them. */
Settings settings_read(Exchange *x, const char *stop_key);
void settings_free(Settings *settings);

/* Each of these reads a field that may be absent. */
void settings_read_limit(Exchange *x, Settings *settings, const char *key, size_t least);
void settings_read_effort(Settings *settings, Field effort);

/* Reads the fields of a chat completion that affect the prompt, but that a turn does not read. */
void settings_read_chat(Exchange *x, Settings *settings);

#endif
