/* The images of a sequence.
 *
 * All images have the same token ids. So a sequence also notes where each image is, with its hash.
 * And it has a key for each token, by which the prefix cache knows it: a text token's id, or for an
 * image's token a negative number that is drawn from the hash. */
#ifndef RUNTIME_SEQUENCE_IMAGES_H
#define RUNTIME_SEQUENCE_IMAGES_H

#include "backend/backend.h"

/* A zeroed one has no images. What lies beyond the sequence's length is void, so rewinding needs no
 * change here. */
typedef struct SequenceImages {
    gander_image_place *places;
    size_t count, capacity;
    int32_t *keys; /* NULL until it has had an image. */
    size_t key_capacity;
} SequenceImages;

void sequence_images_free(SequenceImages *images);

/* How many of the places begin before `position`. */
size_t places_before(const gander_image_place *places, size_t count, size_t position);

/* The places that the positions from `first` up to `end` touch. */
typedef struct PlaceRange {
    size_t first, count;
} PlaceRange;

PlaceRange places_within(const gander_image_place *places, size_t count, size_t first, size_t end);

/* Whether the two have the same images before `position`. Keys could agree by chance, so this has
 * the last word. */
bool same_images_before(const SequenceImages *a, const SequenceImages *b, size_t position);

/* The place of the image that a sequence of `length` tokens ends within, or NULL. */
const gander_image_place *unfinished_image(const SequenceImages *images, size_t length);

/* Checks the images of an input that follows `length` tokens, and gives each its place. `out` has
 * room for GANDER_MAX_IMAGES. */
gander_status place_images(const gander_model *model, const SequenceImages *before, size_t length,
                           const gander_input *input, gander_image_place *out, gander_error *err);

/* Follows the first `length` of `earlier`, which are the sequence's tokens, with `n_tokens` more
 * and the places in them. Returns false when out of memory. */
bool sequence_images_extend(SequenceImages *images, const int32_t *earlier, size_t length,
                            const int32_t *tokens, size_t n_tokens,
                            const gander_image_place *places, size_t n_places);

#endif
