/* One turn of the assistant, for a program whose clients bring their own messages: from messages
 * and tools to a request, and from its pieces to thought, answer and tool calls. */
#ifndef GANDER_TURN_H
#define GANDER_TURN_H

#include "gander/scheduler.h"
#include "gander/template.h"

/* A template, its way of calling tools, and the little that keeps a conversation's prompts alike
 * from turn to turn. It and its turns serve one thread at a time. */
typedef struct gander_assistant gander_assistant;
typedef struct gander_turn gander_turn;

/* The template, which needs a tokenizer, must outlive the assistant, and that its turns. */
GANDER_API gander_status gander_assistant_create(const gander_template *chat_template,
                                                 gander_assistant **out, gander_error *err);
GANDER_API void gander_assistant_free(gander_assistant *assistant);

typedef enum gander_thinking {
    GANDER_THINKING_DEFAULT, /* As the template has it. */
    GANDER_THINKING_ON,
    GANDER_THINKING_OFF,
} gander_thinking;

typedef struct gander_turn_options {
    size_t size;
    /* An object as for OpenAI's chat completions. Read are "messages", "tools", "tool_choice",
     * "parallel_tool_calls", "response_format" and "chat_template_kwargs". A message, part or tool
     * with a "cache_control" marks a branch. With "continue_final_message", the reply goes on from
     * a last message of the assistant. */
    const char *json;
    size_t length;
    gander_thinking thinking; /* Unless "chat_template_kwargs" say. */
    bool count_only;          /* Only the prompt's tokens are wanted. */
    const char *cache_salt;   /* That of the turn's request, for gander_turn_prepare_next(). */
} gander_turn_options;

/* What is wrong with the JSON, or what the template refuses, is GANDER_ERROR_ARGUMENT; and what
 * gander lacks, such as images, is GANDER_ERROR_UNSUPPORTED. */
GANDER_API gander_status gander_turn_create(gander_assistant *assistant,
                                            const gander_turn_options *options, gander_turn **out,
                                            gander_error *err);
GANDER_API void gander_turn_free(gander_turn *turn);

/* Makes a turn for another reply to the same request. The two share their prompt and grammar, and
 * may be freed in either order. */
GANDER_API gander_status gander_turn_fork(const gander_turn *turn, gander_turn **out,
                                          gander_error *err);

/* For a gander_request and its options. It lasts as the turn does. Later releases may append. */
typedef struct gander_turn_prompt {
    const int32_t *tokens;
    size_t n_tokens;
    const size_t *branches;
    size_t n_branches;
    size_t context_keep;      /* The tokens before the user's first message. */
    const char *const *stops; /* The format's own. */
    size_t n_stops;
    const gander_grammar *grammar; /* Or NULL. */
} gander_turn_prompt;

GANDER_API const gander_turn_prompt *gander_turn_describe(const gander_turn *turn);

/* Fills in all that `request` needs from the turn: the tokens, branches, salt and tokens to keep,
 * and a copy of its `generate` with the turn's stops and grammar. Submit it before the turn is
 * freed or this is called again. */
GANDER_API gander_status gander_turn_fill_request(gander_turn *turn, gander_request *request,
                                                  gander_error *err);

typedef enum gander_delta_kind {
    GANDER_DELTA_THOUGHT,
    GANDER_DELTA_ANSWER,
    GANDER_DELTA_CALL,      /* A tool call begins. The text is the function's name. */
    GANDER_DELTA_ARGUMENTS, /* More of the latest call's arguments, which add up to a JSON object.
                             */
} gander_delta_kind;

/* Later releases may append to this, and add kinds. */
typedef struct gander_delta {
    gander_delta_kind kind;
    const char *text; /* Valid UTF-8, not empty, and a NUL. */
    size_t length;
    size_t call;         /* For the last two kinds: which, counted from 0... */
    const char *call_id; /* ...and its id, such as "call_3fa85f64b2c1d7e9". */
} gander_delta;

/* Takes the reply's next piece, of which it reads `token`, `text`, `length` and `finish`. NULL ends
 * a reply that was cut off. The deltas add up to the same however the text is divided. */
GANDER_API gander_status gander_turn_read(gander_turn *turn, const gander_piece *piece,
                                          gander_error *err);

/* The next delta that is certain, or NULL. It lasts until the next call with this turn. */
GANDER_API const gander_delta *gander_turn_next(gander_turn *turn);

/* Has `scheduler`, when it is idle, compute the conversation as the template will render it once
 * this reply is history, so that the next turn costs only its new message. */
GANDER_API gander_status gander_turn_prepare_next(gander_turn *turn, gander_scheduler *scheduler,
                                                  gander_error *err);

#endif
