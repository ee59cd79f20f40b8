/* A sequence that has a source: the prompt of an encoder-decoder.
 *
 * The first input of an empty state is its source. The encoder's plan runs once over all of it, and
 * fills pages that never change again. The decoder then takes the model's start token, whose
 * logits are the first of the reply.
 *
 * A state's tokens are the source and then the reply, as for any model. The start token is not
 * among them, but has the place of the source's last token. So the state looks as if a context
 * shift had dropped all of the source but that token, and nothing rewinds or cuts it further. */
#ifndef RUNTIME_SOURCE_H
#define RUNTIME_SOURCE_H

#include "gander/runner.h"
#include "runtime/state.h"

/* How many of a state's tokens are its source. */
static inline size_t source_length(const gander_state *state)
{
    return has_encoder(state->model) ? state->shifted_at : 0;
}

/* Whether the state's next input is its source. */
static inline bool awaits_source(const gander_state *state)
{
    return has_encoder(state->model) && state->position == 0;
}

/* How many of an input's tokens are a source. */
static inline size_t source_in(const gander_input *input)
{
    return !awaits_source(input->state) ? 0
           : input->source_length       ? input->source_length
                                        : input->n_tokens;
}

/* How many of them the decoder has no row for. */
static inline size_t only_encoded(size_t source_length)
{
    return source_length ? source_length - 1 : 0;
}

/* The memory of a source's pages. */
uint64_t source_bytes(const gander_model *model, size_t n_tokens);

/* Fails if `input` asks for what a source cannot give. */
gander_status source_check_input(const gander_input *input, gander_error *err);

/* Gives a state that awaits its source new pages for it. */
gander_status source_reserve(gander_state *state, size_t n_tokens, gander_error *err);
gander_status source_reserve_on_devices(gander_state *state, size_t n_tokens, gander_error *err);

/* Notes that the encoder has run. The state then lacks only the start token. */
void source_note_encoded(gander_state *state, const int32_t *tokens, size_t n_tokens);

/* Undoes source_reserve() and source_note_encoded(), so that a step can be tried again. */
void source_forget(gander_state *state);

void source_release(gander_state *state);
bool source_share(const gander_state *state, gander_state *fork); /* False when out of memory. */
gander_status source_fetch(const gander_state *state, gander_error *err);
void source_changed(gander_state *state);

#endif
