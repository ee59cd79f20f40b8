/* How to generate: what the APIs have in common, over the model's own defaults. */
#ifndef SERVER_APIS_SETTINGS_H
#define SERVER_APIS_SETTINGS_H

#include "http/exchange.h"

/* Its stops and `start` last while the route's function runs. */
typedef struct Settings {
    gander_sampling sampling;
    gander_generate_options generate; /* Its max_tokens is 0 only if no token is wanted. */
    TextBuffer biases, stops;
    size_t n; /* Choices for each prompt. */
    bool streams, prompt_logprobs;
    gander_thinking thinking;
    CacheSalt salt;
    const Upload *start;
    bool follows_start; /* Even a prompt that begins with its tokens. */
} Settings;

/* `stop_key` names the stop strings, or is NULL. Even after a problem, the caller frees them. */
Settings settings_read(Exchange *x, const char *stop_key);
void settings_free(Settings *settings);

/* Each of these reads a field that may be absent. */
void settings_read_limit(Exchange *x, Settings *settings, const char *key, size_t least);
void settings_read_effort(Exchange *x, Settings *settings, json_object *object, const char *key);

/* What shapes the prompt in a body of OpenAI's "messages", and is not read by its turn. */
void settings_read_chat(Exchange *x, Settings *settings);

#endif
