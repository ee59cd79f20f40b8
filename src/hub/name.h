/* Takes a hub name apart, and tells one from a mistyped path. */
#ifndef HUB_NAME_H
#define HUB_NAME_H

#include "base/error.h"

enum { MAX_NAME_PART = 96 }; /* The hub's own limit. */

typedef struct HubName {
    char owner[MAX_NAME_PART + 1], model[MAX_NAME_PART + 1];
    const char *tag, *file; /* At most one is not NULL. They point into the text. */
} HubName;

/* `text` is known not to be a path that exists, so a failure says "no such file". */
gander_status hub_name_parse(const char *text, HubName *out, gander_error *err);

#endif
