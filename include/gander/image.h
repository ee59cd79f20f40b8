/* Images, for the models that have a vision tower. docs/images.md has the formats and limits.
 *
 * A prompt has one image token for each image. gander_image_expand() repeats it as often as the
 * image needs. A step or a request then takes those tokens together with the images. */
#ifndef GANDER_IMAGE_H
#define GANDER_IMAGE_H

#include "gander/runner.h"

#define GANDER_IMAGE_HASH_BYTES 32
#define GANDER_MAX_IMAGES 100            /* In one prompt. */
#define GANDER_MAX_IMAGE_PIXELS 67108864 /* Before scaling: 8,192 by 8,192. */

/* Fails unless the model can take images, and then says what it lacks. It loads nothing. */
GANDER_API gander_status gander_model_check_images(const gander_model *model, gander_error *err);

/* Decodes the bytes of a PNG, JPEG or WebP file, turns the picture as its EXIF data say, lays it
 * over white, and scales it for `model`, which must outlive it. The model's first image also loads
 * its tower. Any thread may call this. Bad bytes give GANDER_ERROR_FORMAT, and another format or
 * too many pixels GANDER_ERROR_UNSUPPORTED. The caller adds which image it was. */
GANDER_API gander_status gander_image_load(const gander_model *model, const void *bytes,
                                           size_t size, gander_image **out, gander_error *err);

/* The same for decoded pixels, [height, width, channels]. With 1 to 4 channels they are grey, grey
 * and alpha, RGB, or RGB and alpha. */
GANDER_API gander_status gander_image_from_pixels(const gander_model *model, const uint8_t *pixels,
                                                  size_t width, size_t height, size_t channels,
                                                  gander_image **out, gander_error *err);

/* An image never changes, so threads may share one. gander_image_hold() returns `image` with one
 * more holder, and the last holder's gander_image_free() frees it. */
GANDER_API gander_image *gander_image_hold(const gander_image *image);
GANDER_API void gander_image_free(gander_image *image);

/* Later releases may append to this. */
typedef struct gander_image_info {
    size_t source_width, source_height; /* Before scaling. */
    size_t width, height;
    const uint8_t *pixels; /* [height, width, 3], or NULL if it has `embeddings`. */
    size_t rows, columns;  /* Of its tokens, which go row by row. */
    size_t n_tokens;
    /* The positions in the tower. Each token has a square of patches in turn, row by row. */
    size_t n_patches;
    const float *embeddings; /* After gander_image_encode(): [n_tokens, width of the model]. */
    uint8_t hash[GANDER_IMAGE_HASH_BYTES]; /* SHA-256 of all that decides the embeddings. */
} gander_image_info;

GANDER_API const gander_image_info *gander_image_describe(const gander_image *image);

/* Copies `tokens`, repeating each image token as often as its image needs. It fails unless there is
 * one for each image. The caller frees *out with gander_free(). */
GANDER_API gander_status gander_image_expand(const gander_model *model, const int32_t *tokens,
                                             size_t n_tokens, const gander_image *const *images,
                                             size_t n_images, int32_t **out, size_t *n_out,
                                             gander_error *err);

/* Where a sequence has an image. Later releases may append to this. */
typedef struct gander_image_place {
    size_t position; /* Of its first token. The sequence may end before its last. */
    size_t rows, columns;
    uint8_t hash[GANDER_IMAGE_HASH_BYTES];
} gander_image_place;

/* The images among a state's tokens, in order. NULL follows the last. */
GANDER_API const gander_image_place *gander_state_image(const gander_state *state, size_t index);

/* The tower, loaded if need be, as a model that `model` owns. It has no states. It has its own
 * description and hook points, whose names begin with "visual.", and a runner of it serves
 * gander_image_encode(). Any thread may call this. */
GANDER_API gander_status gander_model_tower(const gander_model *model, const gander_model **out,
                                            gander_error *err);

/* Steps and requests encode their images themselves. This does it ahead of them, on a runner of the
 * tower, whose hooks see one sequence with a position for each patch. *out is an image that has the
 * embeddings, and serves in place of `image`. If a hook may have edited them, its hash is theirs,
 * so that the prefix cache tells it from `image`. `progress` may be NULL. */
GANDER_API gander_status gander_image_encode(gander_runner *tower_runner, const gander_image *image,
                                             const gander_progress *progress, gander_image **out,
                                             gander_error *err);

#endif
