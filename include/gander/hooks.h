/* Reading and editing a model's activations while it runs. Points without a hook cost nothing, and
 * a hook that only reads changes no bit of the logits. docs/hooks.md says what each point means. */
#ifndef GANDER_HOOKS_H
#define GANDER_HOOKS_H

#include "gander/runner.h"

#define GANDER_NO_LAYER SIZE_MAX

/* A place where hooks can go. Later releases may append to this. */
typedef struct gander_point {
    gander_tensor token; /* The name, element and shape of one token's values, with no data. */
    const char *const *aliases;
    size_t n_aliases;
    size_t layer;
    bool has_heads;   /* The first axis of `token` counts heads. */
    bool heads_first; /* An activation is [heads, tokens, ...], and not [tokens, heads, ...]. */
    /* The last axis, 0 in `token`, has an entry for each position of the sequence so far. */
    bool over_keys;
    bool writable;   /* A hook may edit it. Editing any other point is an error. */
    bool on_request; /* It is computed only for hooks, as no step needs it. It may be large. */
    bool stepwise;   /* It is shown one position at a time, since an edit changes the next. */
    /* An encoder-decoder's points in its encoder are reached once, with the prompt's positions. The
     * others count positions from the decoder's start token. */
    bool in_encoder;
    bool over_source; /* It is `over_keys`, and those are the positions of that prompt. */
} gander_point;

/* The points, in the order that a step reaches them. NULL follows the last. */
GANDER_API const gander_point *gander_hook_point(const gander_model *model, size_t index);

/* Finds the point with this name or alias. If there is none, the error suggests the nearest
 * name. */
GANDER_API gander_status gander_hook_find(const gander_model *model, const char *name,
                                          size_t *index, gander_error *err);

/* One point's values, for some tokens of one input. It lasts only until the hook returns. Later
 * releases may append to it. */
typedef struct gander_activation {
    /* [tokens, ...] or [heads, tokens, ...], with only the tokens and heads that were chosen. It is
     * named as it was asked for, which may be by an alias. */
    gander_tensor tensor;
    size_t point;            /* Its index for gander_hook_point(). */
    size_t input;            /* Its index among the step's inputs. */
    size_t position;         /* Of the first token, in its sequence. */
    const size_t *positions; /* Of each token. */
    size_t n_tokens;
    const struct gander_activation *next; /* With `together`: the next input's, or NULL. */
    size_t sequence; /* The `sequence` of its gander_input or gander_request. */
} gander_activation;

/* A hook is called on the thread that steps. It must not use the runner, or any state of the step.
 * Returning false stops the step. */
typedef bool (*gander_hook)(void *user, const gander_activation *activation);

typedef struct gander_indices {
    const size_t *items; /* In rising order. */
    size_t count;        /* 0 for all. */
} gander_indices;

/* The points, heads and positions that a hook sees. The rest is neither computed for it nor
 * copied. */
typedef struct gander_selection {
    size_t size;
    /* A name or an alias, in which `*` is any text. A point that matches by its name is not shown
     * again for an alias. */
    const char *pattern;
    gander_indices layers; /* If any are given, points outside the blocks are left out. */
    /* In each layer, heads are numbered as in the matching point that has the most. A point with
     * fewer, such as grouped keys, shows the head that each chosen one uses, and a point without
     * heads is shown whole. At least one matching point must have heads. */
    gander_indices heads;
    gander_indices positions; /* Counted from the start of each sequence. */
    bool skip_on_request;     /* Leaves out the points that are `on_request`. */
    char padding[7];
} gander_selection;

typedef struct gander_hook_options {
    size_t size;
    const gander_selection *selection; /* It is copied. */
    gander_hook hook;
    void *user;
    bool reads_only; /* A promise not to edit, which saves a copy. */
    /* If set, the hook is called once for each pass through the weights. The inputs are linked by
     * `next`, and have all of their tokens unless the point is `stepwise`. If not, it is called for
     * each input, and values as large as a recurrent state come one position at a time. */
    bool together;
    char padding[6];
} gander_hook_options;

/* Hooks every point that the selection matches, and fails if there is none. The hooks of a point
 * are called in the order that they were added. `id` may be NULL.
 *
 * A step stops with GANDER_ERROR_ARGUMENT if a hook edits a point that is not writable, makes an
 * edit that would reach a head that was not chosen, or chooses an expert that does not exist. A
 * step whose hooks need more memory than there is does not begin. */
GANDER_API gander_status gander_hook_attach(gander_runner *runner,
                                            const gander_hook_options *options, uint64_t *id,
                                            gander_error *err);

/* As gander_hook_attach(), for all tokens and heads of the points that match `pattern`. */
GANDER_API gander_status gander_hook_add(gander_runner *runner, const char *pattern,
                                         gander_hook hook, void *user, gander_error *err);

/* These remove one hook, or all. During a step they do nothing. */
GANDER_API void gander_hook_remove(gander_runner *runner, uint64_t id);
GANDER_API void gander_hooks_clear(gander_runner *runner);

/* An array of the caller's that is to hold one point's values, for a batch of sequences. */
typedef struct gander_record_target {
    size_t size;
    const gander_point *point;
    void *data; /* [n_sequences, ...], where each is shaped as an activation of these sizes is. */
    size_t n_sequences, n_tokens;
    size_t n_heads; /* 1 for a point without heads. */
    size_t n_keys;  /* For a point that is `over_keys`. */
    /* [n_sequences, n_tokens]: the position whose values go there, or SIZE_MAX for none. */
    const size_t *positions;
    /* [n_heads]: which of the activation's heads goes there. NULL takes them in order. */
    const size_t *heads;
} gander_record_target;

/* A ready-made hook that only reads. Its `user` is a gander_record_target. It copies an activation
 * to the row of its `sequence`, and stops the step if that row or a named head is missing. */
GANDER_API bool gander_record(void *target, const gander_activation *activation);

/* A recording gathers what its hooks read of one sequence into whole tensors, however the tokens
 * are divided among steps. */
typedef struct gander_recording gander_recording;

typedef struct gander_recording_options {
    size_t size;
    const gander_selection *selections; /* A name that two of them match is recorded once. */
    size_t n_selections;
    size_t input;              /* The sequence's index among each step's inputs. */
    size_t position, n_tokens; /* The first position to record, and how many. */
} gander_recording_options;

/* Allocates the whole recording now, or says how large it would be. The runner must outlive it. */
GANDER_API gander_status gander_recording_create(gander_runner *runner,
                                                 const gander_recording_options *options,
                                                 gander_recording **out, gander_error *err);

/* The recording's tensors, in the order of their points; NULL follows the last. They are shaped as
 * activations are. Where a token cannot see a key, attention scores hold minus infinity, and other
 * points hold 0. */
GANDER_API const gander_tensor *gander_recording_tensor(const gander_recording *recording,
                                                        size_t index);

/* This also removes the recording's hooks, so do not call it during a step. */
GANDER_API void gander_recording_free(gander_recording *recording);

#endif
