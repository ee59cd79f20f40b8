/* What the rest of the library asks of the hub, beyond gander/hub.h. */
#ifndef HUB_PULL_H
#define HUB_PULL_H

#include "format/checkpoint.h"
#include "gander/hub.h"

/* How a caller refuses a model before its weights are downloaded. */
typedef struct PullScreen {
    /* Is shown config.json alone, if the model has one. */
    gander_status (*config)(const Checkpoint *config, gander_error *err);
    /* Is shown the model with zeros for its weights, and closes it. Only GANDER_ERROR_UNSUPPORTED
     * refuses it. */
    gander_status (*model)(Checkpoint *outline, const void *user, gander_error *err);
    const void *user;
} PullScreen;

/* As gander_pull(), but weights come only once `screen`, which may be NULL, has accepted them. */
gander_status pull_screened(const char *name, const gander_pull_options *options,
                            const PullScreen *screen, char **path, gander_error *err);

#endif
