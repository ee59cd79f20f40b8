/* What the commands that generate share: the sampling options, and showing what a model says. */
#ifndef CLI_GENERATION_H
#define CLI_GENERATION_H

#include "cli.h"

typedef struct ParsedSampling {
    uint64_t seed;
    gander_logit_bias *biases; /* The caller frees them, even after a failure. */
} ParsedSampling;

int parse_sampling(const Arguments *arguments, ParsedSampling *parsed);
gander_sampling choose_sampling(const Arguments *arguments, const ParsedSampling *parsed,
                                const gander_model *model);
void print_text(FILE *out, const char *text, size_t length);
const char *finish_name(gander_finish finish);

typedef struct Softmax {
    size_t likeliest;
    double log_total; /* A logit less this is a log-probability. */
} Softmax;

Softmax softmax_of(const float *logits, size_t n);

/* A reply that is gathered whole, to be printed as JSON. A zeroed one is empty. */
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
