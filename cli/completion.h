/* A reply that is gathered whole, to be printed as JSON. */
#ifndef CLI_COMPLETION_H
#define CLI_COMPLETION_H

#include "cli.h"

/* A zeroed one is empty. */
typedef struct Completion {
    IdList tokens;
    TextBuffer text, logprobs; /* The second holds JSON numbers. */
    gander_finish finish;
} Completion;

/* What the options of `run` ask for. It points to `sampling`. */
gander_generate_options completion_options(const Arguments *arguments,
                                           const gander_sampling *sampling);

bool completion_add(Completion *completion, const gander_piece *piece); /* False without memory. */

/* Prints the members of `run --json`'s object, without its braces. */
int completion_print(const Completion *completion, size_t prompt_tokens);
void completion_free(Completion *completion);

#endif
