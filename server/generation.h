/* A generation is an HTTP request that runs the model. It gathers the reply of each choice, and an
 * ApiWriter turns that into one API's JSON, either as it grows or when it is whole. Both ways read
 * the same record, so a stream and a whole response always agree. */
#ifndef SERVER_GENERATION_H
#define SERVER_GENERATION_H

#include "apis/settings.h"

#define COMMENT_PING ": keep-alive\n\n"

typedef struct Generation Generation;

typedef enum PartKind { PART_THOUGHT, PART_ANSWER, PART_CALL } PartKind;

/* A stretch of a reply that is all thought, all answer, or one tool call. */
typedef struct Part {
    PartKind kind;
    TextBuffer text;      /* For a call, its arguments. */
    char *name, *call_id; /* Only for a call. */
    size_t call;          /* Which of the reply's calls it is. */
    bool is_cut;          /* The reply ran out of tokens here, or the call is broken. */
} Part;

/* One reply to one prompt. */
typedef struct Choice {
    Generation *generation;
    size_t index;
    Ticket ticket;
    gander_turn *turn; /* NULL for a plain completion. */
    bool is_running;

    TextBuffer tokens;                        /* The prompt's and then the reply's, as int32_t. */
    size_t n_prompt, n_skipped, context_keep; /* The uploaded state holds the skipped ones. */
    size_t n_skipped_images;
    TextBuffer scores; /* See choice_scores(). */
    Part *parts;
    size_t n_parts, parts_capacity, n_calls, n_broken_calls, thought_tokens;
    gander_finish finish;
    size_t stop; /* Which stop string ended it. The request's own are numbered first. */
    gander_usage usage;
    gander_state *state; /* If the generation keeps it. */

    /* For the API's writer. */
    TextBuffer echo;
    size_t n_written, text_offset;
} Choice;

/* These functions append to the generation's `out`. `whole` writes a response that is not streamed.
 * The others write a stream's events, and those that an API has no use for are NULL. */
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
    Exchange *exchange;
    Model *model;
    CacheSalt salt;
    Mailbox mailbox;
    bool is_abandoned; /* It has failed, or its client is gone, and its choices are cancelled. */
    bool is_paused;    /* Until its client has read more. */
    bool is_flowing;   /* It is counted in the server's `n_flowing`. */
    uint64_t n_bytes;  /* About what its replies take, and will take as JSON. */
    const ApiWriter *writer;
    Id id;
    Id start; /* The uploaded state that it goes on from, or empty. */
    size_t created, start_position;
    Problem problem;
    TextBuffer out;

    Choice *choices;
    size_t n_choices, n_added, n_running;
    size_t n, n_top;  /* Choices for each prompt, and alternatives for each token. */
    size_t n_entries; /* Counted against MAX_ENTRIES. */
    bool streams, has_begun, keeps_state;
    bool has_logprobs, has_prompt_logprobs;
    gander_grammar *grammar; /* Of plain completions. */

    /* For the API's writer. */
    bool wants_usage, wants_ids, echoes, hides_thought, stores;
    TextBuffer kept; /* What it must repeat of the request. */
    size_t n_events;
};

/* A route makes a generation, adds its prompts, and runs it, which answers the exchange and frees
 * the generation. Once the exchange has a problem,
 * adding does nothing, and generation_run() reports the problem. If generation_create() gives
 * NULL, it has already answered the exchange with an error. */
Generation *generation_create(Exchange *x, const ApiWriter *writer, const Settings *settings,
                              size_t n_prompts);
void generation_run(Generation *generation);

/* Each of these adds the settings' `n` choices. A chat's messages are in the exchange's body. */
void generation_add_prompt(Generation *generation, const Settings *settings,
                           const gander_turn_prompt *prompt);
void generation_add_chat(Generation *generation, const Settings *settings, gander_chat_api api);

/* Makes a turn of the exchange's body, for the caller to free, or records the exchange's problem.
 */
gander_turn *turn_create(Exchange *x, gander_turn_options options);

/* Whether the prompt begins with all the tokens and images that the settings' start holds. */
bool start_begins(const Settings *settings, const gander_turn_prompt *prompt);

size_t choice_length(const Choice *choice);
const int32_t *choice_tokens(const Choice *choice);
bool choice_is_cut(const Choice *choice);

/* The token at `position` and the generation's `n_top` likeliest there, of which missing ones are
 * -1. */
const gander_candidate *choice_scores(const Choice *choice, size_t position);

/* The sums over the choices, in which each prompt counts once. */
gander_usage generation_usage(const Generation *generation);
size_t generation_thought_tokens(const Generation *generation);
void generation_write_report(Generation *generation); /* A comma, and the member "gander". */

#endif
