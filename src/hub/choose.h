/* Decides which of a repository's files a name needs. */
#ifndef HUB_CHOOSE_H
#define HUB_CHOOSE_H

#include "hub/snapshot.h"

/* Marks the files as wanted, and gives the file or folder to open, relative to the snapshot. The
 * only file that it fetches is an index of shards. */
gander_status choose_files(Snapshot *snapshot, const HubName *name, bool tokenizer_only, Path out,
                           gander_error *err);

#endif
