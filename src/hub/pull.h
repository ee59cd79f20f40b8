/* What the rest of the library asks of the hub, beyond gander/hub.h. */
#ifndef HUB_PULL_H
#define HUB_PULL_H

#include "gander/hub.h"

typedef gander_status ModelTypeCheck(const char *model_type, gander_error *err);

/* As gander_pull(), but if the weights come with a config.json that states a model_type, they are
 * downloaded only once `check`, which may be NULL, has accepted that. */
gander_status pull_checked(const char *name, const gander_pull_options *options,
                           ModelTypeCheck *check, char **path, gander_error *err);

#endif
