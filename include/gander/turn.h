/* One turn of the assistant, for a program whose clients send their own messages. A turn makes a
 * scheduler request of the messages and tools, and then sorts the reply's pieces into thought,
 * answer and tool calls. */
#ifndef GANDER_TURN_H
#define GANDER_TURN_H

#include "gander/scheduler.h"
#include "gander/template.h"

/* An assistant holds a chat template, and what was found out about its format of tool calls. It
 * also remembers dates and call arguments, so that a conversation's next prompt extends the last.
 * Threads may share an assistant. A turn and its forks serve one thread at a time. */
typedef struct gander_assistant gander_assistant;
typedef struct gander_turn gander_turn;

/* The template needs a tokenizer. It must outlive the assistant, which must outlive its turns. */
GANDER_API gander_status gander_assistant_create(const gander_template *chat_template,
                                                 gander_assistant **out, gander_error *err);
GANDER_API void gander_assistant_free(gander_assistant *assistant);

typedef enum gander_thinking {
    GANDER_THINKING_DEFAULT, /* As the template has it. */
    GANDER_THINKING_ON,
    GANDER_THINKING_OFF,
} gander_thinking;

/* The API whose request a turn is made from. */
typedef enum gander_chat_api {
    GANDER_API_CHAT_COMPLETIONS, /* OpenAI's /v1/chat/completions. */
    GANDER_API_RESPONSES,        /* OpenAI's /v1/responses. */
    GANDER_API_MESSAGES,         /* Anthropic's /v1/messages. */
} gander_chat_api;

struct json_object;

typedef struct gander_turn_options {
    size_t size;
    /* The request, a JSON object. A turn reads the fields that shape the prompt and constrain the
     * reply, such as "messages", "tools", "tool_choice", "response_format", "reasoning_effort" and
     * "chat_template_kwargs". The cache keeps a snapshot after each message, part or tool that has
     * a "cache_control". */
    const char *json;
    size_t length;
    gander_thinking thinking; /* The request's own fields override this. */
    bool count_only;          /* Only the prompt's tokens are wanted. */
    const char *cache_salt; /* The salt of the turn's request, and of the next that it prepares. */
    gander_chat_api api;
    /* In place of `json`, for a program that has parsed the request with json-c. The turn holds a
     * reference to it, and the program must not change it meanwhile. */
    struct json_object *parsed;
    const char *system; /* The system message, for a request that has none. */
    /* Unless `context` is 0, a prompt that is far longer gives GANDER_ERROR_CONTEXT at little cost,
     * and a request with "truncation": "auto" loses its oldest messages until it fits. That leaves
     * room for `reply_tokens`, or for a quarter of the context if they are more, or 0. */
    size_t context, reply_tokens;
    /* Gives a call's name and arguments as they are written, and not once the call is whole. The
     * program must then heed GANDER_DELTA_CALL_BROKEN. */
    bool streams_calls;
    char padding[7];
    /* If this model has a vision tower, the request's image parts become images. Their data must be
     * inline: no URL, path or file id is opened. The model must outlive the turn. */
    const gander_model *model;
    /* Images that the program has loaded for `model`. They fill, in order, the parts
     * {"type": "image"} that have no inline data, and there must be one for each. The turn holds
     * them. */
    const gander_image *const *images;
    size_t n_images;
    /* Called in place of gander_image_load() for each inline image, if it is set. With it, a server
     * can bound the memory that its requests take together. */
    gander_status (*load_image)(void *user, const void *bytes, size_t size, gander_image **out,
                                gander_error *err);
    void *user;
} gander_turn_options;

/* A malformed request, or one that the template refuses, gives GANDER_ERROR_ARGUMENT. One that
 * needs what gander or the model lacks, such as audio in the user's new message, gives
 * GANDER_ERROR_UNSUPPORTED. An error about an image says which it is. */
GANDER_API gander_status gander_turn_create(gander_assistant *assistant,
                                            const gander_turn_options *options, gander_turn **out,
                                            gander_error *err);
GANDER_API void gander_turn_free(gander_turn *turn);

/* For a plain completion: the grammar of the constraint in the request of `options`, such as
 * "response_format", "regex" or "grammar". The caller frees *out, which is NULL if there is none.
 */
GANDER_API gander_status gander_request_grammar(const gander_turn_options *options,
                                                gander_grammar **out, gander_error *err);

/* Makes a turn for another reply to the same request. The two share their prompt and grammar, and
 * may be freed in either order. */
GANDER_API gander_status gander_turn_fork(const gander_turn *turn, gander_turn **out,
                                          gander_error *err);

/* What a gander_request needs from a turn. It lasts as long as the turn. Later releases may append
 * to it. */
typedef struct gander_turn_prompt {
    const int32_t *tokens;
    size_t n_tokens;
    const size_t *branches;
    size_t n_branches;
    size_t context_keep;      /* The tokens before the user's first message. */
    const char *const *stops; /* Stop strings that the chat format needs. */
    size_t n_stops;
    const gander_grammar *grammar; /* Or NULL. */
    const gander_reply_format *format;
    const gander_image *const *images; /* `tokens` has all their tokens already. */
    size_t n_images;
} gander_turn_prompt;

GANDER_API const gander_turn_prompt *gander_turn_describe(const gander_turn *turn);

/* Fills in all that `request` needs from the turn: the tokens, images, branches, salt and tokens to
 * keep, and a copy of its `generate` with the turn's stops, grammar and format. Submit it before
 * the turn is freed or this is called again. */
GANDER_API gander_status gander_turn_fill_request(gander_turn *turn, gander_request *request,
                                                  gander_error *err);

#define GANDER_CUSTOM_INPUT "input"

typedef enum gander_tool_kind {
    GANDER_TOOL_FUNCTION,
    GANDER_TOOL_CUSTOM, /* It takes a text, which the model gives as GANDER_CUSTOM_INPUT. */
    GANDER_TOOL_SEARCH, /* The client's search for more tools. */
} gander_tool_kind;

/* A tool as its request defined it. Later releases may append to this. */
typedef struct gander_tool_identity {
    gander_tool_kind kind;
    const char *name;
    const char *space; /* Its namespace, or NULL. */
} gander_tool_identity;

/* The model sees every tool as a function. This gives the tool that a called function stands for,
 * or NULL. It lasts as long as the turn. */
GANDER_API const gander_tool_identity *gander_turn_find_tool(const gander_turn *turn,
                                                             const char *name);

typedef enum gander_delta_kind {
    GANDER_DELTA_THOUGHT,
    GANDER_DELTA_ANSWER,
    GANDER_DELTA_CALL,      /* A tool call begins. The text is the function's name. */
    GANDER_DELTA_ARGUMENTS, /* More of that call's arguments, which add up to a JSON object. */
    /* Only with `streams_calls`: that call has proved malformed, or was cut off, and must not be
     * run. Its arguments stay unclosed. The text is its name; what the model wrote follows as
     * answer. */
    GANDER_DELTA_CALL_BROKEN,
} gander_delta_kind;

/* Later releases may append to this, and add kinds. */
typedef struct gander_delta {
    gander_delta_kind kind;
    const char *text; /* Valid UTF-8, never empty, with a NUL after it. */
    size_t length;
    /* For the kinds of a call: its number from 0, and its id, as in "call_3fa85f64b2c1d7e9". */
    size_t call;
    const char *call_id;
} gander_delta;

/* Takes the reply's next piece, of which it reads `token`, `text`, `length` and `finish`. NULL ends
 * a reply that was cut off. Broken calls apart, the deltas add up to the same however the text is
 * divided. */
GANDER_API gander_status gander_turn_read(gander_turn *turn, const gander_piece *piece,
                                          gander_error *err);

/* The next delta that is certain, or NULL. It lasts until the next call with this turn. */
GANDER_API const gander_delta *gander_turn_next(gander_turn *turn);

/* Has `scheduler`, when it is idle, compute the conversation as the template will render it once
 * this reply is history, so that the next turn costs only its new message. */
GANDER_API gander_status gander_turn_prepare_next(gander_turn *turn, gander_scheduler *scheduler,
                                                  gander_error *err);

#endif
