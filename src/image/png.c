/* PNG, through libspng. Of an animation this gives the image that a viewer of stills shows. */
#include "image/formats.h"

#include <spng.h>
#include <string.h>

/* A chunk is its length, its type, its data and a checksum. */
enum { SIGNATURE_BYTES = 8, CHUNK_HEAD = 8, CHUNK_FRAME = 12 };
enum { MAX_INFLATION = 1032 }; /* The most bytes that one byte of a deflate stream can stand for. */

static bool is_chunk(const uint8_t *chunk, const char *type)
{
    return memcmp(chunk + 4, type, 4) == 0;
}

/* Walks the chunks, so that a truncated file is refused before anything is decoded. */
static gander_status survey(Bytes file, Bytes *exif, size_t *deflated, gander_error *err)
{
    for (size_t at = SIGNATURE_BYTES; file.size - at >= CHUNK_FRAME;) {
        const uint8_t *chunk = file.data + at;
        size_t length = big_endian(chunk, 4);
        if (length > file.size - at - CHUNK_FRAME)
            break;
        if (is_chunk(chunk, "IEND"))
            return GANDER_OK;
        if (is_chunk(chunk, "IDAT"))
            *deflated += length;
        if (is_chunk(chunk, "eXIf"))
            *exif = (Bytes){chunk + CHUNK_HEAD, length};
        at += CHUNK_FRAME + length;
    }
    return FAIL_TRUNCATED(err, "PNG");
}

/* A surveyed file as libspng sees it: without the ancillary chunks, but for transparency. The
 * others change no pixel here, and their compressed text and profiles could inflate to gigabytes.
 */
typedef struct Stream {
    const uint8_t *next;
    size_t left; /* Of the signature or the current chunk. */
    bool is_last;
} Stream;

static int read_stream(spng_ctx *png, void *user, void *out, size_t size)
{
    (void)png;
    Stream *stream = user;
    for (size_t done = 0; done < size;) {
        if (stream->left == 0) {
            if (stream->is_last)
                return SPNG_IO_EOF;
            size_t length = CHUNK_FRAME + (size_t)big_endian(stream->next, 4);
            bool is_ancillary = stream->next[4] & 0x20;
            if (is_ancillary && !is_chunk(stream->next, "tRNS")) {
                stream->next += length;
                continue;
            }
            stream->left = length;
            stream->is_last = is_chunk(stream->next, "IEND");
        }
        size_t count = min_size(size - done, stream->left);
        memcpy((uint8_t *)out + done, stream->next, count);
        stream->next += count;
        stream->left -= count;
        done += count;
    }
    return SPNG_OK;
}

static gander_status check(int code, gander_error *err)
{
    if (code == SPNG_EMEM)
        return FAIL_MEMORY(err);
    return code == SPNG_OK ? GANDER_OK : FAIL_UNDECODABLE(err, "PNG", spng_strerror(code));
}

static gander_status decode(spng_ctx *png, size_t deflated, Picture *out, gander_error *err)
{
    struct spng_ihdr header;
    struct spng_trns transparency;
    TRY(check(spng_set_crc_action(png, SPNG_CRC_ERROR, SPNG_CRC_ERROR), err));
    TRY(check(spng_get_ihdr(png, &header), err));
    TRY(check_picture_size(header.width, header.height, err));
    size_t count = (size_t)header.width * header.height;
    if (count * header.bit_depth / 8 / MAX_INFLATION > deflated)
        return FAIL_UNDECODABLE(err, "PNG", "too little data for its size");

    int code = spng_get_trns(png, &transparency);
    TRY(check(code == SPNG_ECHUNKAVAIL ? SPNG_OK : code, err));
    bool has_alpha = code == SPNG_OK || header.color_type == SPNG_COLOR_TYPE_GRAYSCALE_ALPHA ||
                     header.color_type == SPNG_COLOR_TYPE_TRUECOLOR_ALPHA;
    size_t channels = has_alpha ? 4 : 3;
    *out = (Picture){header.width, header.height, mem_alloc(count, channels)};
    if (!out->pixels)
        return FAIL_MEMORY(err);
    TRY(check(spng_decode_image(png, out->pixels, count * channels,
                                has_alpha ? SPNG_FMT_RGBA8 : SPNG_FMT_RGB8,
                                has_alpha ? SPNG_DECODE_TRNS : 0),
              err));
    /* The last chunk of pixels has its checksum after them. */
    TRY(check(spng_decode_chunks(png), err));
    lay_over_white(out->pixels, out->pixels, count, channels);
    return GANDER_OK;
}

gander_status decode_png(Bytes file, Picture *out, Bytes *exif, gander_error *err)
{
    size_t deflated = 0;
    TRY(survey(file, exif, &deflated, err));
    spng_ctx *png = spng_ctx_new(0);
    if (!png)
        return FAIL_MEMORY(err);
    Stream stream = {file.data, SIGNATURE_BYTES};
    gander_status status = check(spng_set_png_stream(png, read_stream, &stream), err);
    if (status == GANDER_OK)
        status = decode(png, deflated, out, err);
    spng_ctx_free(png);
    return status;
}
