/* One commit of a repository: what files it has, and how each comes to be in the cache. */
#ifndef HUB_SNAPSHOT_H
#define HUB_SNAPSHOT_H

#include "hub/cache.h"
#include "hub/client.h"

typedef struct Snapshot {
    const Cache *cache;
    const gander_progress *progress;
    Client *client; /* NULL keeps to the cache. */
    Commit commit;
    Listing listing;
    bool scanned; /* The listing is only what another program left here, which may not be all. */
} Snapshot;

/* Fills in the listing: from its record, or else from the hub, or else by scanning. */
gander_status snapshot_list(Snapshot *snapshot, gander_error *err);

/* Makes sure that `file` is there, and gives its path. */
gander_status snapshot_fetch(const Snapshot *snapshot, const RepoFile *file, Path out,
                             gander_error *err);
gander_status snapshot_fetch_wanted(const Snapshot *snapshot, gander_error *err);

/* Whether any file of weights is wanted, and whether any is in the cache. */
bool snapshot_wants_weights(const Snapshot *snapshot);
bool snapshot_holds_weights(const Snapshot *snapshot);

#endif
