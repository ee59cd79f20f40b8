/* Checks a download against the hash in the listing. This is all that knows OpenSSL. */
#ifndef HUB_DIGEST_H
#define HUB_DIGEST_H

#include "base/file.h"
#include "hub/listing.h"

/* Reads `stream`, which is open on `path`, and says whether it holds the content of `file`. */
gander_status digest_check(FILE *stream, const char *path, const RepoFile *file,
                           const gander_progress *progress, bool *matches, gander_error *err);

#endif
