/* Running a model. A runner holds threads and working memory, and serves one thread at a time. */
#ifndef GANDER_RUNNER_H
#define GANDER_RUNNER_H

#include "gander/state.h"

typedef struct gander_runner gander_runner;
typedef struct gander_image gander_image; /* See gander/image.h. */

/* The model must outlive the runner. */
GANDER_API gander_status gander_runner_create(const gander_model *model, gander_runner **out,
                                              gander_error *err);
GANDER_API void gander_runner_free(gander_runner *runner);

/* Sets the most tokens that pass through the weights at once, which is also the most that a hook
 * sees at once. With 0 it is the model's `chunk`. It has no effect during a step. */
GANDER_API void gander_runner_set_chunk(gander_runner *runner, size_t n_tokens);

/* One sequence's part in a step. Parts may differ in length. */
typedef struct gander_input {
    size_t size;
    gander_state *state; /* Advanced in place; at most once in a step. */
    const int32_t *tokens;
    size_t n_tokens;
    float *all_logits; /* If set, receives every token's logits: [n_tokens, vocabulary]. */
    bool skip_logits;  /* Computes no logits, as when more of the prompt follows. */
    char padding[7];
    size_t sequence; /* Any number by which the caller knows the sequence. Hooks are shown it. */
    size_t source_length; /* For an encoder-decoder; see gander_step(). */
    /* These fill the image tokens in order, each as many as it has. The input may end within its
     * last image, which must then be the first of the state's next input too. */
    const gander_image *const *images;
    size_t n_images;
} gander_input;

/* Feeds each input's tokens to its state, sharing the passes over the weights. On the CPU a
 * sequence's logits are the same bits however its tokens are divided or batched.
 *
 * For an encoder-decoder, the first input of an empty state is its source: the whole prompt. The
 * encoder reads it, and the decoder takes its start token, which gives the state its logits. Later
 * inputs go to the decoder. With a `source_length`, only so many tokens are the source, and the
 * rest follow the start token. `skip_logits` and `all_logits` need one; the latter then has a row
 * for the start token and each after it.
 *
 * After a failure every state is as it was, unless a hook or a GPU stopped the step midway: its
 * states are then invalid until they are reset. */
GANDER_API gander_status gander_step(gander_runner *runner, const gander_input *inputs,
                                     size_t n_inputs, gander_error *err);

/* Feeds one long input a chunk at a time, and before each chunk reports to `progress`, which may be
 * NULL. A cancelled call leaves the state valid, at the position that it reached. */
GANDER_API gander_status gander_feed(gander_runner *runner, const gander_input *input,
                                     const gander_progress *progress, gander_error *err);

/* A profile times the steps between these two calls, which slows them a little. Hooks must not
 * change meanwhile. `row` then gets each kind of operation, longest first, with its seconds
 * averaged over the threads. The threads spent the rest of the steps' time waiting. */
typedef void (*gander_profile_row)(void *user, const char *operation, double seconds);
GANDER_API gander_status gander_profile_start(gander_runner *runner, gander_error *err);
GANDER_API gander_status gander_profile_stop(gander_runner *runner, gander_profile_row row,
                                             void *user, gander_error *err);

#endif
