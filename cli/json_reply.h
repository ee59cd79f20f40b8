/* A reply that is gathered whole, to be printed as JSON. */
#ifndef CLI_JSON_REPLY_H
#define CLI_JSON_REPLY_H

#include "cli.h"

/* A zeroed one is empty. */
typedef struct JsonReply {
    IdList tokens;
    TextBuffer text, logprobs; /* The second holds JSON numbers. */
    gander_finish finish;
} JsonReply;

/* What the options of `run` ask for. It points to `sampling`. */
gander_generate_options generate_options(const Arguments *arguments,
                                         const gander_sampling *sampling);

bool json_reply_add(JsonReply *reply, const gander_piece *piece); /* False without memory. */

/* Prints the members of `run --json`'s object, without its braces. */
int json_reply_print(const JsonReply *reply, size_t prompt_tokens);
void json_reply_free(JsonReply *reply);

#endif
