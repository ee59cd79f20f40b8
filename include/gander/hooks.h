/* Reading and editing a model's activations while it runs. Points without a hook cost nothing, and
 * a hook that only reads changes no bit of the logits. */
#ifndef GANDER_HOOKS_H
#define GANDER_HOOKS_H

#include "gander/runner.h"

/* The points, in the order that a step reaches them. A point is described by the tensor of one
 * token: its name and shape, with no data. NULL follows the last. */
GANDER_API const gander_tensor *gander_hook_point(const gander_model *model, size_t index);

/* Some consecutive tokens of one input, at one point. Later releases may append to this. */
typedef struct gander_activation {
    gander_tensor tensor; /* [tokens, ...]. Edits change all that follows. */
    size_t point;         /* Its index for gander_hook_point(). */
    size_t input;         /* Its index among the step's inputs. */
    size_t position;      /* Of the first token, in its sequence. */
} gander_activation;

/* Called on the thread that steps. It must not use the runner, nor the states of the step.
 * Returning false stops the step. */
typedef bool (*gander_hook)(void *user, const gander_activation *activation);

/* Hooks every point whose name matches `pattern`, in which `*` is any text. It fails if none does.
 * The hooks of a point are called in the order that they were added. */
GANDER_API gander_status gander_hook_add(gander_runner *runner, const char *pattern,
                                         gander_hook hook, void *user, gander_error *err);
GANDER_API void gander_hooks_clear(gander_runner *runner);

#endif
