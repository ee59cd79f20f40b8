/* All that a model remembers of one sequence. A state serves one thread at a time; its forks are
 * independent of it. */
#ifndef GANDER_STATE_H
#define GANDER_STATE_H

#include "gander/model.h"
#include "gander/tensor.h"

typedef struct gander_state gander_state;

/* Makes the state of an empty sequence. The model must outlive it. */
GANDER_API gander_status gander_state_create(const gander_model *model, gander_state **out,
                                             gander_error *err);

/* Copies `state`, without its mark. The two share their KV cache until one writes to it. */
GANDER_API gander_status gander_state_fork(const gander_state *state, gander_state **out,
                                           gander_error *err);

/* Empties the sequence, and makes an invalid state usable again. */
GANDER_API void gander_state_reset(gander_state *state);
GANDER_API void gander_state_free(gander_state *state);

/* Goes back to how the state was after its first `position` tokens, bit for bit, and makes an
 * invalid state usable again. The state then has logits only if `position` is that of its mark. A
 * model with recurrent layers can go back only to positions that the mark covers. So can a sequence
 * that is longer than the model's sliding window, except for the last 16 tokens that it was fed. No
 * model can go back past a context shift. Such a call is GANDER_ERROR_STATE, and changes nothing.
 */
GANDER_API gander_status gander_state_rewind(gander_state *state, size_t position,
                                             gander_error *err);

/* Sets a mark, in place of any earlier one, so that the state can be rewound to this position or to
 * any of the next `n_tokens`. It costs a copy of the recurrent state, and the recurrences' inputs
 * for each of those tokens; and sliding windows keep their rows for these positions. Asking for a
 * tensor of the state removes the mark. */
GANDER_API gander_status gander_state_mark(gander_state *state, size_t n_tokens, gander_error *err);
GANDER_API void gander_state_unmark(gander_state *state);

/* Makes the state save as it would from a model that was loaded without its draft head, until it
 * next advances. No result changes. */
GANDER_API gander_status gander_state_forget_draft(gander_state *state, gander_error *err);

/* The number of tokens so far, and their ids. Pointers that these functions return last until the
 * state next changes. */
GANDER_API size_t gander_state_position(const gander_state *state);
GANDER_API const int32_t *gander_state_tokens(const gander_state *state);

/* How many of those tokens have no row in the KV cache, because a context shift has dropped them.
 * In an encoder-decoder they are the prompt but for its last token, whose row is the start token's.
 */
GANDER_API size_t gander_state_dropped(const gander_state *state);

/* Sets how many first tokens later shifts keep, for this state and its forks; 0 is the model's. */
GANDER_API void gander_state_keep(gander_state *state, size_t n_tokens);

/* The logits that follow the last token, or NULL if the last step did not compute them or a tensor
 * or the KV cache has been edited since. Forks and files of an edited state have none either. */
GANDER_API const float *gander_state_logits(const gander_state *state);

/* The recurrent tensors, which may be edited between steps. `state.L` is layer L's matrix,
 * [heads, key, value]; `time_shift.L` and `channel_shift.L` are its token shifts, and
 * `conv_q.L`, `conv_k.L` and `conv_v.L` the inputs that its convolutions remember. On a GPU, the
 * data is a copy that goes back with the next step, so ask again after each. */
GANDER_API size_t gander_state_tensor_count(const gander_state *state);
GANDER_API gander_status gander_state_tensor(gander_state *state, size_t index, gander_tensor *out,
                                             gander_error *err);

/* Finds such a tensor by name. A name that the model lacks is GANDER_ERROR_NOT_FOUND. */
GANDER_API gander_status gander_state_find(gander_state *state, const char *name,
                                           gander_tensor *out, gander_error *err);

/* The KV cache, by name: `keys.L` and `values.L` are [tokens, heads, size], with the keys rotated.
 * A layer with a sliding window has rows only for the tokens in the last one's window. A latent
 * cache has `latent.L` and `rotated_keys.L`, each [tokens, 1, size], and an indexer has
 * `block_keys.L`, [complete blocks, 1, size]. `out` gets no data,
 * because the rows are stored in another layout. Use the read and write functions to copy them.
 * Writing rounds them to the cache's type, and leaves forks as they are. */
GANDER_API size_t gander_state_cache_count(const gander_state *state);
GANDER_API gander_status gander_state_cache(const gander_state *state, size_t index,
                                            gander_tensor *out, gander_error *err);
GANDER_API gander_status gander_state_cache_read(const gander_state *state, const char *name,
                                                 size_t first_row, size_t n_rows, float *values,
                                                 gander_error *err);
GANDER_API gander_status gander_state_cache_write(gander_state *state, const char *name,
                                                  size_t first_row, size_t n_rows,
                                                  const float *values, gander_error *err);

/* A text of the caller's that is saved and loaded with the state, or NULL. A fork has none. */
GANDER_API const char *gander_state_note(const gander_state *state);
GANDER_API gander_status gander_state_set_note(gander_state *state, const char *note,
                                               gander_error *err);

/* These write a state file, whole or not at all, or give its bytes, which the caller frees with
 * gander_free(). A state with a NaN or an infinity is GANDER_ERROR_NOT_FINITE, and a path to one of
 * the model's files is refused. Threads may save and fork one state at once, while none changes
 * it. */
GANDER_API gander_status gander_state_save(const gander_state *state, const char *path,
                                           gander_error *err);
GANDER_API gander_status gander_state_save_buffer(const gander_state *state, void **bytes,
                                                  size_t *size, gander_error *err);

/* Replaces `state` with what was saved from the same model, or with the starting state of an RWKV
 * state-tuning file. After a failure it is as it was. */
GANDER_API gander_status gander_state_load(gander_state *state, const char *path,
                                           gander_error *err);
GANDER_API gander_status gander_state_load_buffer(gander_state *state, const void *bytes,
                                                  size_t size, gander_error *err);

/* How a state-tuning file holds each head's matrix, which is square. */
typedef enum gander_orientation {
    GANDER_ORIENTATION_UNKNOWN,   /* Loading infers it from the file, or else fails. */
    GANDER_ORIENTATION_VALUE_KEY, /* As trainers write it. */
    GANDER_ORIENTATION_KEY_VALUE, /* As web-rwkv's converter does. */
} gander_orientation;

/* As gander_state_load_buffer(), for a tuned state whose bytes alone do not show its
 * orientation. */
GANDER_API gander_status gander_state_load_oriented(gander_state *state, const void *bytes,
                                                    size_t size, gander_orientation orientation,
                                                    gander_error *err);

#endif
