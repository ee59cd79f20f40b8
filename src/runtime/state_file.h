/* What the prefix cache needs of state files, beyond gander/state.h. */
#ifndef RUNTIME_STATE_FILE_H
#define RUNTIME_STATE_FILE_H

#include "runtime/state.h"

typedef struct StateSummary {
    int32_t *tokens; /* Released with free(). */
    size_t position, dropped, shifted_at, keep;
    bool has_logits;
    uint64_t file_bytes;
} StateSummary;

/* Reads a file's header and tokens alone, so the checksum is not checked. */
gander_status state_file_summary(const gander_model *model, const char *path, StateSummary *out,
                                 gander_error *err);

/* At least the size of the file that gander_state_save() would write, and little more. */
uint64_t state_file_bytes(const gander_state *state);

#endif
