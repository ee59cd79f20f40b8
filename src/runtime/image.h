#ifndef RUNTIME_IMAGE_H
#define RUNTIME_IMAGE_H

#include "gander/image.h"
#include "runtime/model.h"

/* It has either pixels or embeddings. */
struct gander_image {
    gander_image_info info;
    const gander_model *model, *tower;
    atomic_size_t holders;
};

/* Makes the encoded image for `source`, and takes over `embeddings` even if it fails. */
gander_status image_with_embeddings(const gander_image *source, float *embeddings, bool are_edited,
                                    gander_image **out, gander_error *err);

size_t image_embedding_bytes(const gander_image *image);

static inline bool hashes_equal(const uint8_t *a, const uint8_t *b)
{
    return memcmp(a, b, GANDER_IMAGE_HASH_BYTES) == 0;
}

/* Fails unless the list has so many images, and all are for this model. */
gander_status check_image_list(const gander_model *model, const gander_image *const *images,
                               size_t n_images, gander_error *err);

#endif
