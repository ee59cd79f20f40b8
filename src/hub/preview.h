/* A look at a model before its weights are downloaded. */
#ifndef HUB_PREVIEW_H
#define HUB_PREVIEW_H

#include "hub/pull.h"
#include "hub/snapshot.h"

/* Shows `screen` the wanted config.json, and then the wanted weights' headers, which come by range
 * requests. Afterwards all the wanted files but the weights are in the cache. */
gander_status preview_snapshot(const Snapshot *snapshot, const PullScreen *screen,
                               gander_error *err);

#endif
