/* Continuing a sequence, token by token. */
#ifndef GANDER_GENERATE_H
#define GANDER_GENERATE_H

#include "gander/grammar.h"
#include "gander/runner.h"
#include "gander/sampler.h"

typedef struct gander_generator gander_generator;

/* Where a chat's reply has its thought and its tool calls, and how long it may think. A
 * gander_turn makes one. */
typedef struct gander_reply_format gander_reply_format;

#define GANDER_MAX_TOP 64

typedef struct gander_generate_options {
    size_t size;
    size_t max_tokens;               /* 0 for no limit but the context. */
    const gander_sampling *sampling; /* NULL for gander_model_sampling(). */
    const char *const *stops; /* Texts or special tokens that end the reply, and are cut off. */
    size_t n_stops;
    bool ignore_eos;     /* Go on past the tokens that end a text. */
    bool logprobs;       /* Fill in gander_piece.logprob. */
    size_t top_logprobs; /* Fill in gander_piece.top, with up to GANDER_MAX_TOP tokens. */
    /* The reply must match this grammar, and `stops`, `stop_tokens`, `min_tokens` and `ignore_eos`
     * then have no effect. If tokens run out, the text is cut off. The grammar must outlive the
     * reply. */
    const gander_grammar *grammar;
    /* If tokens run short, completes the grammar's text in the shortest way, with values that the
     * model did not choose. The finish is still GANDER_FINISH_LENGTH. */
    bool force_close;
    char padding[7];
    /* More tokens that end the text, even with `ignore_eos`. They give GANDER_FINISH_EOS. */
    const int32_t *stop_tokens;
    size_t n_stop_tokens;
    /* The first this many tokens are not ones that end the text, and complete no stop string. */
    size_t min_tokens;
    /* From gander_turn_prompt, whose stops must then be the last of `stops`. The others apply only
     * to the answer, and a thought that has spent its budget is closed. It is copied. */
    const gander_reply_format *format;
} gander_generate_options;

typedef enum gander_finish {
    GANDER_FINISH_NONE,    /* More follows. */
    GANDER_FINISH_EOS,     /* The token ends a text, or completes the grammar. */
    GANDER_FINISH_STOP,    /* The token completed a stop string. */
    GANDER_FINISH_LENGTH,  /* max_tokens is reached. */
    GANDER_FINISH_CONTEXT, /* The context is full. */
} gander_finish;

typedef struct gander_candidate {
    int32_t token;
    float logprob;
} gander_candidate;

/* One generated token, with its text. Later releases may append to this. */
typedef struct gander_piece {
    int32_t token;
    float logprob; /* From the logits before any bias, penalty or temperature. */
    /* The text that is now certain: valid UTF-8 and a NUL. What may yet become a character or a
     * stop string comes with a later piece. Empty if the model has no tokenizer. */
    const char *text;
    size_t length;
    gander_finish finish;
    size_t stop;                 /* With GANDER_FINISH_STOP: the index of the stop string. */
    const gander_candidate *top; /* The likeliest tokens by the raw logits, best first. */
    size_t n_top;
} gander_piece;

/* Continues `state`, which must hold a prompt and its logits by the first gander_generate(). The
 * runner and the state must outlive the generator; the options need not. */
GANDER_API gander_status gander_generator_create(gander_runner *runner, gander_state *state,
                                                 const gander_generate_options *options,
                                                 gander_generator **out, gander_error *err);
GANDER_API void gander_generator_free(gander_generator *generator);

/* Gives the next piece, which lasts until the next call. A token enters the state only when the
 * next one is asked for, so the caller may feed the last token or drop it. A token that the caller
 * has already fed is not fed again. It is an error to ask again after a piece with a `finish`. */
GANDER_API gander_status gander_generate(gander_generator *generator, const gander_piece **piece,
                                         gander_error *err);

/* Feeds the latest token of each generator, even one that ends its reply, in one step of their
 * common runner. Unlike gander_step(), it lets a GPU sample the next tokens, so their logits need
 * not be copied to the host. */
GANDER_API gander_status gander_generators_feed(gander_generator *const *generators, size_t count,
                                                gander_error *err);

#endif
