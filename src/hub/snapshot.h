/* One commit of a repository: what files it has, and how each comes to be in the cache. */
#ifndef HUB_SNAPSHOT_H
#define HUB_SNAPSHOT_H

#include "hub/client.h"

/* The ways to learn what a revision holds, best first. The hub supports them all, but a mirror may
 * name a commit that it cannot list or serve, or may have no API at all. */
typedef enum Route {
    ROUTE_COMMIT,   /* The API names the commit, and every later request uses that. */
    ROUTE_REVISION, /* Requests use the branch or tag. A file's headers name the commit. */
    ROUTE_PROBE,    /* There is no listing: each file is asked for by name, as transformers does. */
    N_ROUTES,
} Route;

typedef struct Snapshot {
    const Cache *cache;
    const gander_progress *progress;
    Client *client; /* NULL to use only the cache. */
    Route route;
    Commit commit;
    Listing listing;
    bool scanned; /* The listing is only what another program left here, which may not be all. */
} Snapshot;

/* Fills in the commit and the listing from the cache: by its record, or else by scanning. */
gander_status snapshot_list_cached(Snapshot *snapshot, gander_error *err);

/* Fills them in from the hub, in place of what any other route gave. */
gander_status snapshot_list(Snapshot *snapshot, Route route, gander_error *err);

/* With ROUTE_PROBE, adds `path` to the listing if the repository has it. That may move the
 * listing's other RepoFiles. */
gander_status snapshot_look_for(Snapshot *snapshot, const char *path, gander_error *err);

/* A branch may move, and a mirror's listing of it may lag. This fails unless the wanted files are
 * what the listing says, and only then records it for the commit. */
gander_status snapshot_confirm(const Snapshot *snapshot, gander_error *err);

/* The revision under which the hub serves the snapshot's files. */
const char *snapshot_source(const Snapshot *snapshot);

/* Makes sure that `file` is there, and gives its path. */
gander_status snapshot_fetch(const Snapshot *snapshot, const RepoFile *file, Path out,
                             gander_error *err);
bool snapshot_holds(const Snapshot *snapshot, const RepoFile *file); /* It needs no download. */

/* Fetches the wanted files that are weights, or else those that are not. */
gander_status snapshot_fetch_wanted(const Snapshot *snapshot, bool weights, gander_error *err);

/* Whether any of a model's weights are wanted, and whether any are in the cache. */
bool snapshot_wants_weights(const Snapshot *snapshot);
bool snapshot_holds_weights(const Snapshot *snapshot);

/* choose.c. Marks the files that `name` needs as wanted, and gives the file or folder to open,
 * relative to the snapshot. The only file that it fetches is an index of shards. */
gander_status choose_files(Snapshot *snapshot, const HubName *name, bool tokenizer_only, Path out,
                           gander_error *err);

#endif
