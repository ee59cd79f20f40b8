/* A dummy's config.json. */
#ifndef EXPORT_DUMMY_CONFIG_H
#define EXPORT_DUMMY_CONFIG_H

#include "base/json.h"
#include "export/byte_vocabulary.h"
#include "models/architecture.h"

/* Takes the sizes from the file `path`, or if that is NULL from the architecture, and the rest from
 * the dummy. Even after a failure, the caller releases *out with json_object_put(). */
gander_status dummy_config(const Architecture *architecture, const char *path,
                           const ByteVocabulary *vocabulary, DataType type, json_object **out,
                           gander_error *err);

#endif
