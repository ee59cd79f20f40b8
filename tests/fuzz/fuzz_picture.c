/* The input is an image file. Whatever is decoded is scaled too, if it is small. */
#include "fuzz.h"

#include "image/picture.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const Scaling scaling = {.multiple = 8, .min_pixels = 256, .max_pixels = 1024};
    Picture picture;
    bool is_decoded = succeeds(picture_decode(data, size, &picture, &why));
    size_t area = picture.width * picture.height;
    REQUIRE(is_decoded == (picture.pixels != NULL) && is_decoded == (area > 0));
    REQUIRE(area <= GANDER_MAX_IMAGE_PIXELS);
    if (is_decoded && area < 1 << 16 && succeeds(picture_scale(&picture, scaling, &why))) {
        REQUIRE(picture.width > 0 && picture.width % scaling.multiple == 0);
        REQUIRE(picture.height > 0 && picture.height % scaling.multiple == 0);
    }
    free(picture.pixels);
    return 0;
}
