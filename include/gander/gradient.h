/* Gradients of the logits with respect to activations and the starting state, for any decoder and
 * any type of weights. docs/gradients.md says what they mean and what they cost. */
#ifndef GANDER_GRADIENT_H
#define GANDER_GRADIENT_H

#include "gander/hooks.h"

/* Whether a point has a gradient. Those that a hook can edit do, unless they hold integers or
 * belong to a draft head. So do the points named hook_result. */
GANDER_API bool gander_point_has_gradient(const gander_point *point);

/* Sets all of *out but its data, for `n_tokens` that follow `position` earlier ones. `name` is that
 * of a hook point, an alias, or a recurrent tensor such as "state.3", and must outlive *out. A
 * point's gradient is shaped as its activation, and a state's as the state's tensor. */
GANDER_API gander_status gander_gradient_describe(const gander_model *model, const char *name,
                                                  size_t position, size_t n_tokens,
                                                  gander_tensor *out, gander_error *err);

/* Writes the gradient of some number, such as a loss, with respect to the logits after
 * tokens[index]. `d_logits` arrives filled with zeros. It is called once for each token, from the
 * last to the first, on the thread that called gander_vjp(). Returning false stops that call. */
typedef bool (*gander_metric)(void *user, size_t index, const float *logits, float *d_logits);

typedef struct gander_vjp_options {
    size_t size;
    const gander_state *state; /* What precedes the tokens, or NULL. It does not change. */
    const int32_t *tokens;
    size_t n_tokens;
    /* Give one of these two. A metric spares the memory of [n_tokens, vocabulary]. */
    const float *d_logits;
    gander_metric metric;
    void *user;
    /* Where the gradients go: tensors from gander_gradient_describe(), each with room at `data`. */
    const gander_tensor *wrt;
    size_t n_wrt;
    /* Tensors of the same shapes that are added at their points on the way forward, as a steering
     * vector is. A point within an op, such as a pattern or a state, takes none. */
    const gander_tensor *added;
    size_t n_added;
    gander_progress progress;
} gander_vjp_options;

/* Computes the gradient of sum(logits * d_logits), the vector-Jacobian product. The arithmetic is
 * F32 whatever the model's precision, and no hook takes part. Choices of experts and of an
 * indexer's blocks count as fixed. Threads may call it on one model at the same time.
 *
 * A model on a GPU and an encoder-decoder are GANDER_ERROR_UNSUPPORTED. All memory is taken before
 * the work begins. After a failure, the tensors of `wrt` hold nothing of use. */
GANDER_API gander_status gander_vjp(const gander_model *model, const gander_vjp_options *options,
                                    gander_error *err);

#endif
