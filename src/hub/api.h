/* The two questions put to the hub: which commit is the newest, and what files it has. */
#ifndef HUB_API_H
#define HUB_API_H

#include "hub/client.h"
#include "hub/listing.h"

gander_status api_newest_commit(Client *client, Commit out, gander_error *err);

/* Fills the empty `out`, sorted, with files that are all sound. */
gander_status api_list_files(Client *client, const char *commit, Listing *out, gander_error *err);

#endif
