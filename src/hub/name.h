/* Takes a hub name apart, as people type or paste it, and tells one from a mistyped path. */
#ifndef HUB_NAME_H
#define HUB_NAME_H

#include "hub/path.h"

enum { MAX_NAME_PART = 96 }; /* The hub's own limit. */

typedef struct HubName {
    char owner[MAX_NAME_PART + 1], model[MAX_NAME_PART + 1];
    Path revision;          /* A branch, a git tag or a commit: "main" unless one is named. */
    const char *tag, *file; /* At most one is not NULL. They point into `text`. */
    Path text;
} HubName;

/* `text` is known not to be a path that exists, so a failure says "no such file". `endpoint` is
 * the address of the hub in use, whose links are taken as well as huggingface.co's. */
gander_status hub_name_parse(const char *text, const char *endpoint, HubName *out,
                             gander_error *err);

#endif
