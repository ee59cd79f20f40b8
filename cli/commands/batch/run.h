/* What checking a batch and running it share. */
#ifndef CLI_COMMANDS_BATCH_RUN_H
#define CLI_COMMANDS_BATCH_RUN_H

#include "batch.h"
#include "json_reply.h"

enum {
    MOST_RUNNING = 32,
    WINDOW =
        1024, /* Prompts from the first unfinished one on. Results wait there for their turn. */
};

typedef struct Batch Batch;

typedef struct Result {
    Batch *batch;
    size_t line_number;
    Opening opening;
    char *id;
    JsonReply reply;
    size_t prompt_tokens, reused_tokens;
    bool ended;
    char *failure; /* It is reported in its turn, so that the results before it are kept. */
} Result;

struct Batch {
    const Arguments *arguments;
    Choices choices;
    Prompt schema;
    gander_grammar *grammar;
    Lines lines;
    Earlier earlier;
    Sequence start; /* Its state is what every prompt follows. */
    uint64_t setup; /* A hash of what decides every result. */
    gander_scheduler *scheduler;
    bool needs_tokenizer;
    bool draws_afresh; /* Some prompt draws with no seed given. */
    size_t longest;    /* The most tokens that a prompt and its reply can have. */
    size_t n_prompts, n_running, n_written;
    uint64_t prompt_tokens, reused_tokens;
    int status; /* The first failure that a listener saw. */
    Result results[WINDOW];
};

/* A task in the library's terms. */
typedef struct Order {
    gander_sampling sampling;
    gander_generate_options generate;
    Opening opening;
} Order;

typedef int Visit(Batch *batch, Task *task, size_t index);

int visit_tasks(Batch *batch, size_t first, Visit *visit);
int make_order(const Batch *batch, Task *task, size_t index, Order *order);
int run_missing(Batch *batch);

#endif
