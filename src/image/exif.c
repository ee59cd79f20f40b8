/* A camera stores its sensor's rows, and records in EXIF data which way up it was held. */
#include "image/formats.h"

#include <string.h>

enum { UPRIGHT = 1, ORIENTATION_TAG = 0x112, TYPE_SHORT = 3, TYPE_LONG = 4, ENTRY_BYTES = 12 };

/* EXIF data are a TIFF file, whose first directory has the orientation, from 1 to 8. */
static uint32_t read_orientation(Bytes exif)
{
    /* JPEG has this prefix, and some writers keep it in the other formats. */
    if (exif.size >= 6 && memcmp(exif.data, "Exif\0\0", 6) == 0)
        exif = (Bytes){exif.data + 6, exif.size - 6};
    if (exif.size < 8 || (memcmp(exif.data, "II*\0", 4) != 0 && memcmp(exif.data, "MM\0*", 4) != 0))
        return UPRIGHT;
    uint32_t (*number)(const uint8_t *, size_t) = exif.data[0] == 'I' ? little_endian : big_endian;
    size_t directory = number(exif.data + 4, 4);
    if (directory > exif.size - 2)
        return UPRIGHT;
    size_t room = (exif.size - directory - 2) / ENTRY_BYTES;
    size_t count = min_size(number(exif.data + directory, 2), room);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *entry = exif.data + directory + 2 + i * ENTRY_BYTES;
        uint32_t type = number(entry + 2, 2);
        if (number(entry, 2) == ORIENTATION_TAG && (type == TYPE_SHORT || type == TYPE_LONG))
            return number(entry + 8, type == TYPE_SHORT ? 2 : 4);
    }
    return UPRIGHT;
}

gander_status picture_orient(Picture *picture, Bytes exif, gander_error *err)
{
    /* For orientations 2 to 8: whether the stored columns and rows are read backwards, and whether
     * they change places. */
    static const struct {
        bool reverses_x, reverses_y, transposes;
    } TURNS[] = {{1, 0, 0}, {1, 1, 0}, {0, 1, 0}, {0, 0, 1}, {0, 1, 1}, {1, 1, 1}, {1, 0, 1}};
    enum { BAND = 64 }; /* This many stored rows stay in the cache while columns are read. */

    uint32_t turn = read_orientation(exif) - 2;
    if (turn >= COUNT_OF(TURNS))
        return GANDER_OK;
    bool transposes = TURNS[turn].transposes;
    size_t width = picture->width, height = picture->height;
    Picture out;
    TRY(picture_create(transposes ? height : width, transposes ? width : height, &out, err));
    size_t band = transposes ? BAND : out.width;
    for (size_t first = 0; first < out.width; first += band)
        for (size_t row = 0; row < out.height; row++)
            for (size_t column = first; column < min_size(first + band, out.width); column++) {
                size_t x = transposes ? row : column, y = transposes ? column : row;
                x = TURNS[turn].reverses_x ? width - 1 - x : x;
                y = TURNS[turn].reverses_y ? height - 1 - y : y;
                memcpy(out.pixels + (row * out.width + column) * 3,
                       picture->pixels + (y * width + x) * 3, 3);
            }
    free(picture->pixels);
    *picture = out;
    return GANDER_OK;
}
