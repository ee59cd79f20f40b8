/* The images that recent requests brought, by the bytes of their files. An agent sends all of its
 * screenshots again with each turn, and decoding them all again would take seconds. */
#ifndef SERVER_DECODED_IMAGES_H
#define SERVER_DECODED_IMAGES_H

#include "budget.h"
#include "store.h"

typedef struct DecodedImages {
    Budget *budget;
    Mutex lock;                         /* For the rest. */
    TAILQ_HEAD(, DecodedImage) entries; /* The least recently used first. */
    size_t count;
    uint64_t bytes;
} DecodedImages;

/* A file that a request brought. Like a cached prefix, it is found only with the same salt. */
typedef struct ImageFile {
    const Model *model;
    CacheSalt salt;
    Text bytes;
} ImageFile;

void decoded_images_init(DecodedImages *decoded, Budget *budget);

/* The file's image, which the caller frees, or NULL. */
gander_image *decoded_images_find(DecodedImages *decoded, const ImageFile *file);

/* Keeps the image if there is room, for which it evicts only those last used before `since`. So a
 * conversation with more images than fit keeps its first ones, rather than none. */
void decoded_images_keep(DecodedImages *decoded, const ImageFile *file, const gander_image *image,
                         double since);

/* An image must not outlive its model. NULL stands for every model. */
void decoded_images_forget(DecodedImages *decoded, const Model *model);

#endif
