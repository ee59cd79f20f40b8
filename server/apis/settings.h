/* Reads the settings for generating that all the APIs share. The model's defaults fill the rest. */
#ifndef SERVER_APIS_SETTINGS_H
#define SERVER_APIS_SETTINGS_H

#include "fields.h"

/* The stop strings and DRY's breakers are borrowed from the request. */
typedef struct Settings {
    gander_sampling sampling;
    gander_generate_options generate; /* Its max_tokens is 0 only if no token is wanted. */
    TextBuffer biases, stops, stop_tokens, breakers;
    size_t n; /* Choices for each prompt. */
    bool streams, prompt_logprobs;
    gander_thinking thinking; /* For a request that does not say. */
    CacheSalt salt;
    Upload *start; /* The uploaded state to go on from, or NULL. */
    Store *store;  /* Which `start` is held from. */
    /* The whole prompt is fed after `start`, even if it begins with the tokens `start` holds. */
    bool follows_start;
    size_t source_length; /* As in a gander_request. */
} Settings;

/* Checks the request's fields too. Even after a problem, the caller frees the settings. */
Settings settings_read(Exchange *x, Routes route);
void settings_free(Settings *settings);

gander_thinking settings_default_thinking(const Exchange *x, Routes route);

/* Checks the fields of a chat completion that affect the prompt, but that a turn does not read. */
void settings_check_chat(Exchange *x);

#endif
