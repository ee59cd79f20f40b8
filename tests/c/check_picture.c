/* Passes standard input through src/image, so that pytest can compare the result with Pillow's.
 *
 *     check_picture decode [MULTIPLE MIN_PIXELS MAX_PIXELS]
 *     check_picture pixels WIDTH HEIGHT CHANNELS [MULTIPLE MIN_PIXELS MAX_PIXELS]
 *     check_picture hash SETTINGS
 *
 * A picture comes out as a PPM file. A failure gives the status's name and the message. */
#include "base/buffer.h"
#include "image/picture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static size_t number(const char *text)
{
    return strtoull(text, NULL, 10);
}

static gander_status run(int argc, char **argv, Text input, Picture *picture, gander_error *err)
{
    const uint8_t *bytes = (const uint8_t *)input.bytes;
    if (argc == 3 && strcmp(argv[1], "hash") == 0) {
        uint8_t hash[GANDER_IMAGE_HASH_BYTES];
        TRY(hash_with_settings(argv[2], strlen(argv[2]), bytes, input.length, hash, err));
        fwrite(hash, 1, sizeof hash, stdout);
        return GANDER_OK;
    }
    bool is_raw = argc >= 5 && strcmp(argv[1], "pixels") == 0;
    if (is_raw)
        TRY(picture_from_pixels(bytes, number(argv[2]), number(argv[3]), number(argv[4]), picture,
                                err));
    else
        TRY(picture_decode(bytes, input.length, picture, err));
    if (argc == (is_raw ? 8 : 5)) {
        Scaling scaling = {number(argv[argc - 3]), number(argv[argc - 2]), number(argv[argc - 1])};
        TRY(picture_scale(picture, scaling, err));
    }
    printf("P6 %zu %zu 255\n", picture->width, picture->height);
    fwrite(picture->pixels, 3, picture->width * picture->height, stdout);
    return GANDER_OK;
}

int main(int argc, char **argv)
{
    TextBuffer input = {0};
    char piece[65536];
    for (size_t n; (n = fread(piece, 1, sizeof piece, stdin));)
        text_buffer_add(&input, piece, n);
    Picture picture = {0};
    gander_error err;
    gander_status status = run(argc, argv, text_buffer_view(&input), &picture, &err);
    free(picture.pixels);
    text_buffer_free(&input);
    if (status == GANDER_OK)
        return fflush(stdout) != 0;
    const char *name = status == GANDER_ERROR_FORMAT        ? "format"
                       : status == GANDER_ERROR_UNSUPPORTED ? "unsupported"
                                                            : "other";
    fprintf(stderr, "%s: %s\n", name, err.message);
    return 1;
}
