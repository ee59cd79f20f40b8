/* What reading and writing state files share. docs/state.md describes the format. */
#ifndef RUNTIME_STATE_FORMAT_H
#define RUNTIME_STATE_FORMAT_H

#include "runtime/state_file.h"

#include <xxhash.h>

#define STATE_FORMAT "gander state"
#define TOKENS_NAME "tokens"
#define LOGITS_NAME "logits"
#define NOTE_NAME "note"
#define CHECKSUM_NAME "checksum" /* The last tensor: a hash of every byte before it. */

enum { STATE_VERSION = 2, CHECKSUM_BYTES = sizeof(XXH64_canonical_t) };

#define FAIL_STATE(err, ...) \
    (error_set(err, GANDER_ERROR_FORMAT, __VA_ARGS__), advise_on_state(err), GANDER_ERROR_FORMAT)
#define FAIL_NOT_A_STATE(err)      \
    FAIL(err, GANDER_ERROR_FORMAT, \
         "this is neither a state that gander saved nor a tuned RWKV state")
void advise_on_state(gander_error *err);

typedef struct TensorName {
    char text[48];
} TensorName;

/* These describe a file's tensors, without their data. */
Tensor state_vector(const char *name, DataType type, size_t length);
Tensor state_recurrent(const SlotTensor *recurrent);
Tensor state_cache(const Cache *cache, DataType type, size_t n_entries, TensorName *name);

/* Fails, naming the tensor that they came from, unless all of the values are finite. */
gander_status check_finite(const float *values, size_t count, const char *name, gander_error *err);

/* state_header.c. Opening takes over `bytes` even if it fails. Only its messages name the file. */
gander_status state_file_open(Mapping bytes, const char *name, Checkpoint **out, gander_error *err);
bool is_state_file(const Checkpoint *file);
gander_status state_check_version(const Checkpoint *file, gander_error *err);
gander_status state_read_summary(const gander_model *model, const Checkpoint *file,
                                 StateSummary *out, gander_error *err);

/* state_tuning.c. Loads an RWKV state-tuning file into an empty state. `path` is NULL for bytes. */
bool is_tuning_file(const Checkpoint *file);
gander_status read_tuning_file(gander_state *state, const Checkpoint *file, const char *path,
                               gander_orientation orientation, gander_error *err);

#endif
