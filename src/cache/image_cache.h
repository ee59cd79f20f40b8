/* The embeddings of recent images, so that one which comes again after another prefix is not
 * encoded again. As in the prefix cache, only requests with the same salt share any. */
#ifndef CACHE_IMAGE_CACHE_H
#define CACHE_IMAGE_CACHE_H

#include "cache/tree.h"
#include "gander/image.h"

typedef struct CachedImage {
    Salt salt;
    gander_image *image;
} CachedImage;

/* A zeroed ImageCache is empty. */
typedef struct ImageCache {
    CachedImage *items; /* The latest used comes last. */
    size_t count, capacity;
    uint64_t bytes;
} ImageCache;

/* The encoded form of `image`, which the caller then holds; or NULL. */
gander_image *image_cache_find(ImageCache *cache, Salt salt, const gander_image *image);

/* Holds an encoded image, unless there is no memory for that. */
void image_cache_keep(ImageCache *cache, Salt salt, const gander_image *image);

/* Drops the images that have been unused longest, until the rest fit in `room`. */
void image_cache_fit(ImageCache *cache, uint64_t room);
void image_cache_free(ImageCache *cache);

#endif
