/* Keeps a reply within a grammar, and if asked brings it to a valid end before its tokens run out.
 */
#ifndef GENERATE_CONSTRAINT_H
#define GENERATE_CONSTRAINT_H

#include "gander/generate.h"

typedef struct Constraint Constraint;

gander_status constraint_create(const gander_model *model, const gander_grammar *grammar,
                                bool force_close, Constraint **out, gander_error *err);
void constraint_free(Constraint *constraint);

/* Chooses a token, which at most `n_left` may follow. After a failure, it can only be freed. */
gander_status constraint_choose(Constraint *constraint, gander_sampler *sampler,
                                const float *logits, size_t n_left, int32_t *token,
                                gander_error *err);

/* Once the text has ended: GANDER_FINISH_LENGTH if its ending was forced, else GANDER_FINISH_EOS.
 */
gander_finish constraint_finish(const Constraint *constraint);

#endif
