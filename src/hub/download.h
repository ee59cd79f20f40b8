/* Downloads one file, so that it appears under its name only once its hash is right. */
#ifndef HUB_DOWNLOAD_H
#define HUB_DOWNLOAD_H

#include "hub/client.h"
#include "hub/listing.h"

/* The caller holds the lock of `blob`. What has arrived by a failure is kept for the next call. */
gander_status download_blob(Client *client, const char *revision, const RepoFile *file,
                            const char *blob, gander_error *err);

#endif
