#include "image/formats.h"

#include <string.h>

gander_status check_pictures_are_built(gander_error *err)
{
    if (!GANDER_IMAGES)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "this build cannot read images; build with -DGANDER_IMAGES=ON");
    return GANDER_OK;
}

gander_status check_picture_size(size_t width, size_t height, gander_error *err)
{
    if (width == 0 || height == 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the image is %zu x %zu, so it has no pixels",
                    width, height);
    if (width > GANDER_MAX_IMAGE_PIXELS / height)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the image is %zu x %zu, but the limit is %d pixels; scale it down", width,
                    height, GANDER_MAX_IMAGE_PIXELS);
    return GANDER_OK;
}

gander_status picture_create(size_t width, size_t height, Picture *out, gander_error *err)
{
    TRY(check_picture_size(width, height, err));
    *out = (Picture){width, height, mem_alloc(width * height, 3)};
    return out->pixels ? GANDER_OK : FAIL_MEMORY(err);
}

static uint8_t over_white(unsigned value, unsigned alpha)
{
    return (uint8_t)((value * alpha + 255 * (255 - alpha) + 127) / 255);
}

void lay_over_white(uint8_t *out, const uint8_t *in, size_t count, size_t channels)
{
    if (channels == 3) {
        memmove(out, in, count * 3);
        return;
    }
    size_t step = channels == 4; /* Grey gives its one value to all three colours. */
    for (size_t i = 0; i < count; i++, in += channels, out += 3) {
        unsigned alpha = channels == 1 ? 255 : in[channels - 1];
        for (size_t c = 0; c < 3; c++)
            out[c] = alpha == 255 ? in[c * step] : over_white(in[c * step], alpha);
    }
}

gander_status picture_from_pixels(const uint8_t *pixels, size_t width, size_t height,
                                  size_t channels, Picture *out, gander_error *err)
{
    *out = (Picture){0};
    TRY(check_pictures_are_built(err));
    if (channels < 1 || channels > 4)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the image has %zu channels; give [height, width, channels] with 1 to 4",
                    channels);
    TRY(picture_create(width, height, out, err));
    lay_over_white(out->pixels, pixels, width * height, channels);
    return GANDER_OK;
}
