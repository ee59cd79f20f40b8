/* The environment variables that Hugging Face's clients share. An empty one counts as unset. */
#ifndef HUB_SETTINGS_H
#define HUB_SETTINGS_H

#include "hub/name.h"

typedef struct HubSettings {
    Path endpoint;                             /* With no final slash. */
    Path token;                                /* Empty if there is none. */
    const char *ca_file, *ca_folder;           /* NULL for the system's certificates. */
    double metadata_timeout, download_timeout; /* The longest silence, in seconds. */
} HubSettings;

/* What is needed to go online. The cache needs none of it. */
gander_status settings_read(HubSettings *out, gander_error *err);

gander_status settings_endpoint(Path out, gander_error *err);
gander_status settings_cache_root(Path out, gander_error *err);
bool settings_offline(void);

#endif
