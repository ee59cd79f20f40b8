/* Pictures as 8-bit RGB: decoding them from files, and scaling them. Nothing here knows a model. */
#ifndef IMAGE_PICTURE_H
#define IMAGE_PICTURE_H

#include "base/error.h"
#include "gander/image.h"

typedef struct Picture {
    size_t width, height;
    uint8_t *pixels; /* [height][width][3]. Released with free(). */
} Picture;

/* Fails if the build has no images. */
gander_status check_pictures_are_built(gander_error *err);

/* These two are as gander_image_load() and gander_image_from_pixels(), without the scaling. After a
 * failure, *out has no pixels. */
gander_status picture_decode(const uint8_t *bytes, size_t size, Picture *out, gander_error *err);
gander_status picture_from_pixels(const uint8_t *pixels, size_t width, size_t height,
                                  size_t channels, Picture *out, gander_error *err);

typedef struct Scaling {
    size_t multiple; /* Of each side. */
    size_t min_pixels, max_pixels;
} Scaling;

/* Scales a picture in place, to about the same shape within the bounds, with the bits that
 * transformers' Qwen2-VL processor gives. After a failure it still has pixels to release. */
gander_status picture_scale(Picture *picture, Scaling scaling, gander_error *err);

/* A cryptographic hash of some settings and then some data, so that nobody can make a second image
 * that passes for the first. */
gander_status hash_with_settings(const void *settings, size_t settings_size, const void *data,
                                 size_t size, uint8_t out[GANDER_IMAGE_HASH_BYTES],
                                 gander_error *err);

#endif
