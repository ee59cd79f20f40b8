/* `run --batch`: the prompts of a JSON Lines file, and their results in another. */
#ifndef CLI_COMMANDS_BATCH_BATCH_H
#define CLI_COMMANDS_BATCH_BATCH_H

#include "generation.h"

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
int line_failure(const Lines *lines, const char *format, ...) PRINTF_LIKE(2);

/* One line's prompt, and the command line's options as that line overrides them. */
typedef struct Row {
    struct json_object *root;
    Arguments arguments;
    ParsedSampling parsed;
    Prompt prompt;
    const char *id; /* As JSON, or NULL. */
    const char **own_stops;
    gander_logit_bias *own_biases;
} Row;

/* Reads the latest line, whose members override the options that `row` holds. Even after a failure, the caller calls row_free(). */
int row_read(const Lines *lines, Row *row);
void row_free(Row *row);

/* output.c */
int hash_setup(const Arguments *arguments, const Sequence *start, const Prompt *schema, int version,
               uint64_t *hash);
uint64_t hash_row(uint64_t setup, const Row *row, const gander_generate_options *generate);

/* Each result begins with its index and its row's hash. */
enum { RESULTS_VERSION = 2 };

/* A result that was sampled with no given seed records the seed that it got. If the first result was not sampled that way, it records the seed that it would have got. So any prefix of the file determines the rest. */
#define SEED_MEMBER "\"seed\": "
#define BATCH_SEED_MEMBER "\"batch_seed\": "

typedef struct ResultPrefix {
    char text[80];
    const char *seed_member; /* SEED_MEMBER or BATCH_SEED_MEMBER, if a seed follows. */
    uint64_t seed;
} ResultPrefix;

ResultPrefix result_prefix(int version, size_t index, uint64_t key);
void print_prefix(const ResultPrefix *prefix);

/* What an earlier run left in the output file. */
typedef struct ResultFile {
    const char *path;
    FILE *stream;        /* NULL if there is no such file. It is locked while open. */
    int version;         /* A resumed file keeps the version that it began with. */
    uint64_t first_seed; /* With no seed given, a prompt's is this plus its index. */
    bool is_read;
    size_t n_results;
    long long size; /* The bytes of those results. */
} ResultFile;

int result_file_open(const char *path, ResultFile *file);
int result_file_match(ResultFile *file, const ResultPrefix *prefix); /* For each prompt in turn. */

/* Removes an incomplete last line, and sends standard output to the end of the file. */
int result_file_resume(ResultFile *file);
void result_file_close(ResultFile *file);

#endif
