/* A number that tells one model from another, whatever container holds it and however it is run.
 * Stored states record it, so it must not change between releases.
 *
 * It has two parts. The sample covers the settings and a few rows of each weight, and is taken as
 * the model loads. The sum covers every row, and is taken only once someone asks. */
#ifndef RUNTIME_FINGERPRINT_H
#define RUNTIME_FINGERPRINT_H

#include "models/loading/binding.h"

typedef struct Fingerprint Fingerprint;

/* Takes the sample. Call it before the weights load, with the checkpoint open. */
gander_status fingerprint_begin(gander_model *model, gander_error *err);
void fingerprint_free(Fingerprint *fingerprint);

/* Takes the file's values of rows that are converted as they load, and so cannot be read back
 * later. It overwrites them. Threads call it at once. */
void fingerprint_add_rows(Fingerprint *fingerprint, const Binding *b, size_t entry,
                          size_t first_row, size_t n_rows, float *values);

/* If loading has hashed nearly every row, finishes and remembers the fingerprint, so that the next
 * load hashes none. A failure shows only once someone asks for it. */
void fingerprint_end_load(const gander_model *model);

#endif
