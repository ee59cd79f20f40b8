/* The decoder of each file format, and what they share. */
#ifndef IMAGE_FORMATS_H
#define IMAGE_FORMATS_H

#include "base/memory.h"
#include "image/picture.h"

typedef struct Bytes {
    const uint8_t *data;
    size_t size;
} Bytes;

/* Each is given a file that begins with its format's signature. It leaves the picture as it is
 * stored, and points *exif into the file if that has EXIF data. After a failure *out may have
 * pixels to release. */
typedef gander_status Decoder(Bytes file, Picture *out, Bytes *exif, gander_error *err);
Decoder decode_png, decode_jpeg, decode_webp;

#define FAIL_TRUNCATED(err, format) \
    FAIL(err, GANDER_ERROR_FORMAT, "the " format " file is truncated; get a whole copy of it")
#define FAIL_UNDECODABLE(err, format, why)                                                       \
    FAIL(err, GANDER_ERROR_FORMAT, "the " format " file is damaged (%s); get a good copy of it", \
         why)

/* picture.c. Fails if a picture of this size would have no pixels, or too many. */
gander_status check_picture_size(size_t width, size_t height, gander_error *err);

/* Checks the size and allocates. The pixels take no memory until they are written. */
gander_status picture_create(size_t width, size_t height, Picture *out, gander_error *err);

/* Turns `count` pixels of 1 to 4 channels into RGB over white. With 3 or 4, `out` may be `in`. */
void lay_over_white(uint8_t *out, const uint8_t *in, size_t count, size_t channels);

/* exif.c. Turns and mirrors a picture as its EXIF data say. Data that make no sense leave it as it
 * is, as they do in a browser. */
gander_status picture_orient(Picture *picture, Bytes exif, gander_error *err);

static inline uint32_t big_endian(const uint8_t *bytes, size_t size)
{
    uint32_t value = 0;
    for (size_t i = 0; i < size; i++)
        value = value << 8 | bytes[i];
    return value;
}

static inline uint32_t little_endian(const uint8_t *bytes, size_t size)
{
    uint32_t value = 0;
    while (size--)
        value = value << 8 | bytes[size];
    return value;
}

#endif
