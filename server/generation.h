/* A request that runs the model. A generation gathers each choice's reply, and an ApiWriter words
 * it for one API: as it grows, or when it is whole. Both read the same record, so they agree. */
#ifndef SERVER_GENERATION_H
#define SERVER_GENERATION_H

#include "apis/settings.h"

#define COMMENT_PING ": keep-alive\n\n"

typedef struct Generation Generation;

typedef enum PartKind { PART_THOUGHT, PART_ANSWER, PART_CALL } PartKind;

/* A run of one kind in a reply. */
typedef struct Part {
    PartKind kind;
    TextBuffer text;      /* Of a call, its arguments. */
    char *name, *call_id; /* Of a call... */
    size_t call;          /* ...and which of the reply's it is. */
    bool is_cut;          /* The reply ran out of tokens here. */
} Part;

/* One reply to one prompt. */
typedef struct Choice {
    Generation *generation;
    size_t index;
    Ticket ticket;
    gander_turn *turn; /* NULL for a plain completion. */
    bool is_running;

    TextBuffer tokens;                        /* The prompt's and then the reply's, as int32_t. */
    size_t n_prompt, n_skipped, context_keep; /* Skipped are those that the start holds. */
    TextBuffer scores;                        /* See choice_scores(). */
    Part *parts;
    size_t n_parts, n_calls, thought_tokens;
    gander_finish finish;
    size_t stop; /* With GANDER_FINISH_STOP: which. The request's own come first. */
    gander_usage usage;
    gander_state *state; /* If the generation keeps it. */

    /* For the API's writer. */
    TextBuffer echo;
    size_t n_written, text_offset;
} Choice;

/* Its functions append to the generation's `out`. All but `whole` serve streams, and may be NULL.
 */
typedef struct ApiWriter {
    const char *id_prefix, *content_type;
    const char *ping;
    void (*whole)(Generation *generation);
    void (*begin)(Generation *generation);
    void (*open_part)(Choice *choice, const Part *part);
    void (*extend_part)(Choice *choice, const Part *part, Text more);
    void (*close_part)(Choice *choice, const Part *part);
    void (*end_choice)(Choice *choice);
    void (*end)(Generation *generation);
    void (*fail)(Generation *generation);
} ApiWriter;

struct Generation {
    Server *server;
    Tenant *tenant;
    CacheSalt salt;
    Exchange *exchange; /* NULL once it is answered, or its client is gone. */
    const ApiWriter *writer;
    Id id, start;
    size_t created, start_position;
    Problem problem;
    TextBuffer out;

    Choice *choices;
    size_t n_choices, n_added, n_running;
    size_t n, n_top, n_entries;
    bool streams, has_begun, keeps_state;
    bool has_logprobs, has_prompt_logprobs;
    gander_grammar *grammar; /* Of plain completions. */

    /* For the API's writer. */
    bool wants_usage, wants_ids, echoes;
    TextBuffer kept;
    size_t n_events;
};

/* A route makes a generation, adds its prompts, and launches it. A problem, the exchange's
 * included, makes each of these do nothing, until generation_launch() reports it. If
 * generation_create() gives NULL, it has refused the exchange. */
Generation *generation_create(Exchange *x, const ApiWriter *writer, const Settings *settings,
                              size_t n_prompts);
void generation_launch(Generation *generation);
void generation_receive(void *user, const gander_event *event); /* Of a Choice. */

/* submit.c: each adds the settings' `n` choices. A chat is JSON as gander_turn_create() takes it.
 */
void generation_add_prompt(Generation *generation, const Settings *settings,
                           const gander_turn_prompt *prompt);
void generation_add_chat(Generation *generation, const Settings *settings, Text chat);

/* The caller frees it. */
gander_turn *turn_create(Exchange *x, const gander_turn_options *options);

/* Whether the tokens begin with all of those that the settings' start holds. */
bool start_begins(const Settings *settings, const int32_t *tokens, size_t n_tokens);

/* choice.c */
void choice_score(Choice *choice, const gander_piece *piece);
void choice_read(Choice *choice, const gander_piece *piece); /* NULL if it was cut off. */
void choice_free(Choice *choice);

size_t choice_length(const Choice *choice);
const int32_t *choice_tokens(const Choice *choice);
bool choice_is_cut(const Choice *choice);

/* The token at `position` and the generation's `n_top` likeliest there, of which missing ones are
 * -1. */
const gander_candidate *choice_scores(const Choice *choice, size_t position);

/* usage.c: the sums over the choices, in which each prompt counts once. */
gander_usage generation_usage(const Generation *generation);
size_t generation_thought_tokens(const Generation *generation);
void generation_write_report(Generation *generation); /* A comma, and the member "gander". */

#endif
