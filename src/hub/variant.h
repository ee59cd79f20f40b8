/* Picks one model from a repository of several, by their files' names and sizes. */
#ifndef HUB_VARIANT_H
#define HUB_VARIANT_H

#include "hub/listing.h"

/* The name of one part of a split model, as in "goose-00002-of-00003.gguf". */
typedef struct PartName {
    int stem_length, n_digits; /* Of "goose-" and "00002". */
    unsigned long number, count;
} PartName;

bool part_name_parse(const char *path, PartName *out);

/* Finds the one model under `folder`, which is empty or ends in '/': the GGUF with `tag`, or for
 * a NULL tag the best that there is. A failure lists the choices. */
gander_status variant_pick(const Listing *listing, const char *folder, const char *tag,
                           RepoFile **out, gander_error *err);

#endif
