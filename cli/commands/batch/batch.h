/* What the files of `run --batch` share. Start at batch.c. */
#ifndef CLI_BATCH_H
#define CLI_BATCH_H

#include "cli.h"
#include "server.h"

#include "base/json_write.h"

enum {
    MOST_RUNNING = 32,
    CHAT_TOKENS = 4096, /* The default limit on a chat's reply, which needs room to think. */
};

/* ---- lines.c ---- */

typedef struct Lines {
    FILE *stream;
    const char *name;
    size_t number; /* Of the latest line, from 1. */
    Text text;     /* That line, with a NUL after it. */
    TextBuffer buffer;
} Lines;

/* Even after a failure, the caller calls lines_close(). */
int lines_open(const char *path, Lines *lines);
int lines_rewind(Lines *lines);
/* Reads the next line that is not blank. At the end of the file, its length is 0. */
int lines_next(Lines *lines);
void lines_close(Lines *lines);
int line_failure(const Lines *lines, const char *format, ...) PRINTF_LIKE(2);

/* ---- row.c ---- */

typedef enum RowKind {
    ROW_PROMPT,
    ROW_CHAT,
    ROW_REQUEST, /* A line of one of OpenAI's batch files. */
} RowKind;

/* What one line asks for, and the command line's options as that line overrides them. */
typedef struct Row {
    RowKind kind;
    struct json_object *root;
    Arguments arguments; /* They have an arena of the row's own. */
    ParsedSampling parsed;
    Prompt prompt;
    const char *id;  /* As JSON, or NULL. */
    const char *url; /* Of a request. */
    TextBuffer body; /* The JSON of a chat or a request. */
    /* The members that go into the result unread, each after a comma; and their names, a line each.
     */
    TextBuffer columns, column_names;
} Row;

/* Reads the latest line, whose members override the options that `row` holds. `schema` is that of
 * --json-schema. Even after a failure, the caller calls row_free(). */
int row_read(const Lines *lines, const Prompt *schema, Row *row);
void row_free(Row *row);

/* ---- keys.c ---- */

int hash_setup(const Arguments *a, const Sequence *start, const Prompt *schema, int version,
               uint64_t *hash);

/* Adds to hash_setup()'s hash. `system` is the model's own system prompt, or NULL. */
int hash_chat_setup(const Arguments *a, const char *system, uint64_t *hash);

uint64_t hash_row(uint64_t setup, const Row *row, const gander_generate_options *generate);

/* ---- results.c ---- */

enum { RESULTS_VERSION = 2 };

/* A result that was sampled with no given seed records the seed that it got. If the first result
 * was not sampled that way, it records the seed that it would have got. So any prefix of the file
 * determines the rest. */
#define SEED_MEMBER "\"seed\": "
#define BATCH_SEED_MEMBER "\"batch_seed\": "

/* Each result begins with its index and its row's hash. */
typedef struct ResultPrefix {
    char text[80];
    uint64_t key;
    const char *seed_member; /* SEED_MEMBER or BATCH_SEED_MEMBER, if a seed follows. */
    uint64_t seed;
} ResultPrefix;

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

ResultPrefix result_prefix(int version, RowKind kind, size_t index, uint64_t key);
void print_prefix(const ResultPrefix *prefix);

int result_file_open(const char *path, ResultFile *file);
/* Checks that the file's next line, if it is whole, is the result that begins with `prefix`. */
int result_file_match(ResultFile *file, const ResultPrefix *prefix);
/* Removes an incomplete last line, and sends standard output to the end of the file. */
int result_file_resume(ResultFile *file);
void result_file_close(ResultFile *file);

/* ---- chats.c ---- */

typedef struct Chats {
    const gander_model *model;
    gander_thinking thinking;
    gander_template *chat_template; /* Or NULL, and then `why_not` says why. */
    gander_error why_not;
    gander_assistant *assistant;
    const char *system; /* The model's own, for a chat that has none. Or NULL. */
} Chats;

/* A reply, as it is sorted into its parts. A zeroed one is empty. */
typedef struct ChatReply {
    gander_turn *turn;
    TextBuffer thought, answer;
    TextBuffer calls;     /* As JSON, up to the last call's arguments. */
    TextBuffer arguments; /* Of the last call. */
} ChatReply;

/* It succeeds without a template, unless --chat-template names one. */
int chats_open(const Arguments *a, const gander_model *model, Chats *chats);
void chats_close(Chats *chats);

/* Makes the reply's turn, and fills in `request` from it. */
gander_status chat_reply_begin(const Chats *chats, const Row *row, gander_request *request,
                               ChatReply *reply, gander_error *err);
gander_status chat_reply_add(ChatReply *reply, const gander_piece *piece, gander_error *err);
/* Prints the members that a chat adds to a result, each after a comma. */
int chat_reply_print(const ChatReply *reply);
void chat_reply_free(ChatReply *reply);

/* ---- requests.c ---- */

typedef struct Requests {
    ModelSource source;
    OpenedModel model;
    Server *server;
} Requests;

/* Fails if the command line has an option that a request's line could not obey. */
int check_request_options(const Arguments *a, const Lines *lines);

/* The caller frees `requests->server`, before the model and the template. */
int requests_open(const Arguments *a, gander_model *model, const Chats *chats, Requests *requests);

/* Prints the members that follow "custom_id", each after a comma. */
int response_print(uint64_t key, int status, Text body);
int response_failure(const Lines *lines, Text body); /* Reports the error that it holds. */

#endif
