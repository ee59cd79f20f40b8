/* `run --batch`: the prompts of a JSON Lines file, and their results in another. */
#ifndef CLI_COMMANDS_BATCH_BATCH_H
#define CLI_COMMANDS_BATCH_BATCH_H

#include "cli.h"

/* input.c */
typedef struct Lines {
    FILE *stream;
    const char *name;
    size_t number; /* Of the latest line, from 1. */
    Text text;     /* That line, with a NUL after it. */
    TextBuffer buffer;
} Lines;

int lines_open(const char *path, Lines *lines); /* Even after a failure, the caller closes them. */
int lines_rewind(Lines *lines);
int lines_next(Lines *lines); /* Skips blank ones. At the end, the length is 0. */
void lines_close(Lines *lines);
int line_failure(const Lines *lines, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* line.c. A prompt, with the command line as its line overrides it. */
typedef struct Task {
    struct json_object *root;
    Arguments arguments;
    Choices choices;
    Prompt prompt;
    const char *id; /* As JSON, or NULL. */
    const char **own_stops;
    gander_logit_bias *own_biases;
} Task;

/* Reads the latest line over the arguments and choices that `task` holds. Even after a failure, the
 * caller calls task_free(). */
int task_read(const Lines *lines, Task *task);
void task_free(Task *task);

/* key.c */
int hash_setup(const Arguments *arguments, const Sequence *start, const Prompt *schema, int version,
               uint64_t *hash);
uint64_t hash_task(uint64_t setup, const Task *task, const gander_generate_options *generate);

/* output.c. A result opens with its index and its task's hash. */
enum { RESULTS_VERSION = 2 };

/* A result that was drawn with no seed given tells which it got. If the first is not such a one, it
 * tells what it would have got, so that any start of the file decides the rest. */
#define SEED_MEMBER "\"seed\": "
#define BATCH_SEED_MEMBER "\"batch_seed\": "

typedef struct Opening {
    char text[80];
    const char *seed_member; /* SEED_MEMBER or BATCH_SEED_MEMBER, if a seed follows. */
    uint64_t seed;
} Opening;

Opening result_opening(int version, size_t index, uint64_t key);
void print_opening(const Opening *opening);

/* What an earlier run left in the output file. */
typedef struct Earlier {
    const char *path;
    FILE *stream;        /* NULL if there is no such file. It is locked while open. */
    int version;         /* A file goes on in the version that it was begun in. */
    uint64_t first_seed; /* With no seed given, a prompt's is this plus its index. */
    bool is_read;
    size_t n_results;
    long long size; /* Of those. */
} Earlier;

int earlier_open(const char *path, Earlier *earlier);
int earlier_match(Earlier *earlier, const Opening *opening); /* For each prompt in turn. */

/* Cuts off a torn line, and makes standard output go on from there. */
int earlier_continue(Earlier *earlier);
void earlier_close(Earlier *earlier);

#endif
