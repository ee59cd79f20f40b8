/* What the rest of the library asks of the hub, beyond gander/hub.h. */
#ifndef HUB_PULL_H
#define HUB_PULL_H

#include "format/checkpoint.h"
#include "gander/hub.h"

/* Checks by which a caller can refuse a model before its weights are downloaded. */
typedef struct PullChecks {
    /* Checks config.json alone, if the model has one. */
    gander_status (*config)(const Checkpoint *config, gander_error *err);
    /* Checks the model with zeros for its weights, and closes it. */
    gander_status (*model)(Checkpoint *outline, const void *user, gander_error *err);
    const void *user;
} PullChecks;

/* As gander_pull(), but downloads weights only once `checks`, which may be NULL, have passed. It
 * then opens the model, with any settings that its store keeps apart. */
gander_status pull_and_open(const char *name, const gander_pull_options *options,
                            const PullChecks *checks, Checkpoint **out, gander_error *err);

#endif
