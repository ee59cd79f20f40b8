/* DRY ("don't repeat yourself") penalises each token that would extend a run of tokens which the
 * text has had before. The longer the run, the greater the penalty. */
#ifndef GENERATE_DRY_H
#define GENERATE_DRY_H

#include "base/memory.h"
#include "gander/sampler.h"
#include "gander/tokenizer.h"

typedef struct Dry Dry;

/* Sets *out to NULL if the settings turn DRY off. It lives in `arena`. Without a tokenizer there
 * are no breakers. */
gander_status dry_create(const gander_sampling *settings, size_t n_logits,
                         const gander_tokenizer *tokenizer, Arena *arena, Dry **out,
                         gander_error *err);

/* Appends tokens to the text. It skips ids that are out of range. */
void dry_add(Dry *dry, const int32_t *tokens, size_t n_tokens);

/* Lowers the scores of the tokens that would repeat, in time linear in the window. */
void dry_penalize(Dry *dry, float *scores);

#endif
