/* A conversation. Each reply is what the model would say to the whole of it as the template renders
 * it, but only the tokens that changed are computed. It serves one thread at a time. */
#ifndef GANDER_CHAT_H
#define GANDER_CHAT_H

#include "gander/turn.h"

typedef struct gander_chat gander_chat;

typedef struct gander_chat_options {
    size_t size;
    const char *system;       /* The system message; whatever the template supplies. */
    gander_progress progress; /* Of reading a prompt. */
    /* How many first tokens a context shift keeps; all before the first message of the user. */
    size_t context_keep;
    bool no_drafts;
    /* Functions that the model may call: a JSON list, as "tools" in OpenAI's chat completions. */
    const char *tools;
} gander_chat_options;

/* The runner and the template, which needs a tokenizer, must outlive the chat. With a NULL
 * template, it uses the model's own. */
GANDER_API gander_status gander_chat_create(gander_runner *runner,
                                            const gander_template *chat_template,
                                            const gander_chat_options *options, gander_chat **out,
                                            gander_error *err);
GANDER_API void gander_chat_free(gander_chat *chat);

typedef struct gander_reply_options {
    size_t size;
    gander_thinking thinking;
    const gander_generate_options *generate; /* The format's own stops are added to these. */
    const char *tool_choice; /* "auto", "none", "required", or the name of the function to call. */
    /* The images of the new message or result, from gander_image_load(). They come before its text.
     * The chat holds them. gander_chat_retry() adds no message, and so does not read these. */
    const gander_image *const *images;
    size_t n_images;
} gander_reply_options;

/* Adds a message of the user, in UTF-8, and begins the reply to it. After a failure or a
 * cancellation, the conversation is as it was. */
GANDER_API gander_status gander_chat_say(gander_chat *chat, const char *text, size_t length,
                                         const gander_reply_options *options, gander_error *err);

/* Likewise begins another reply to the last message, in place of the one that it has. */
GANDER_API gander_status gander_chat_retry(gander_chat *chat, const gander_reply_options *options,
                                           gander_error *err);

/* Gives the result, in UTF-8, of the latest reply's first call that has none yet. Once each has
 * one, it begins the next reply, with these options. After a failure the call still has none. */
GANDER_API gander_status gander_chat_give_result(gander_chat *chat, const char *text, size_t length,
                                                 const gander_reply_options *options,
                                                 gander_error *err);

/* Takes back the last reply, and the message or results that it answered. Returns false if there is
 * none. */
GANDER_API bool gander_chat_undo(gander_chat *chat);

/* What one token adds to a reply: valid UTF-8, with no NUL after it and without a thought's tags.
 * Later releases may append to this. */
typedef struct gander_chat_piece {
    int32_t token;
    const char *thought, *answer;
    size_t thought_length, answer_length;
    gander_finish finish;
} gander_chat_piece;

/* Gives the next piece, which lasts until the next call. The caller may stop asking at any time:
 * the reply is then what it has been given. */
GANDER_API gander_status gander_chat_next(gander_chat *chat, const gander_chat_piece **piece,
                                          gander_error *err);

typedef struct gander_tool_call {
    const char *id, *name;
    const char *arguments; /* A JSON object. */
} gander_tool_call;

/* A whole reply. Its texts end in NUL. Later releases may append to this. */
typedef struct gander_message {
    const char *thought, *answer;
    size_t thought_length, answer_length;
    const gander_tool_call *calls;
    size_t n_calls;
    gander_finish finish;
} gander_message;

/* Called for each piece. Returning false stops the reply there. */
typedef bool (*gander_chat_listener)(void *user, const gander_chat_piece *piece);

/* Reads what is left of the latest reply, showing each piece to `listener` unless that is NULL, and
 * gives the whole. *message lasts until this is called again, or that reply is taken back. */
GANDER_API gander_status gander_chat_finish(gander_chat *chat, gander_chat_listener listener,
                                            void *user, const gander_message **message,
                                            gander_error *err);

/* Ends any reply, and does a short step toward the next prompt, for a caller with time to spare.
 * Returns false when nothing is left to do. */
GANDER_API bool gander_chat_prepare(gander_chat *chat);

/* Ends any reply, and writes a state file that holds the conversation too, with its images. */
GANDER_API gander_status gander_chat_save(gander_chat *chat, const char *path, gander_error *err);

/* Goes on with the conversation of such a file, in place of this one. From any other file that
 * gander_state_load() takes, a new conversation follows that state. */
GANDER_API gander_status gander_chat_load(gander_chat *chat, const char *path, gander_error *err);

/* Of the latest reply. Later releases may append to this. */
typedef struct gander_chat_usage {
    size_t prompt_tokens;
    size_t reused_tokens;  /* Those of the prompt that did not have to be computed. */
    size_t dropped_tokens; /* By context shifts, up to now. */
    bool start_is_cut;     /* They include some that were to be kept, but left too little room. */
    bool shifted;          /* The context has shifted for this reply. */
} gander_chat_usage;

GANDER_API const gander_chat_usage *gander_chat_describe(const gander_chat *chat);

#endif
