/* Tells a file's format by its first bytes. Names and media types are too often wrong. */
#include "image/formats.h"

#if GANDER_IMAGES
#define IF_BUILT(decoder) decoder
#else
#define IF_BUILT(decoder) NULL
#endif

typedef struct Format {
    const char *signature; /* '?' stands for any byte. */
    const char *name;
    Decoder *decode; /* NULL if the format is known only so that a refusal can name it. */
} Format;

static const Format FORMATS[] = {
    {"\x89PNG\r\n\x1a\n", "PNG", IF_BUILT(decode_png)},
    {"\xff\xd8\xff", "JPEG", IF_BUILT(decode_jpeg)},
    {"RIFF????WEBP", "WebP", IF_BUILT(decode_webp)},
    {"GIF8?a", "GIF"},
    {"BM", "BMP"},
    {"II*", "TIFF"},
    {"MM?*", "TIFF"},
    {"????ftypavi", "AVIF"},
    {"????ftyphe", "HEIC"},
    {"????ftypmif1", "HEIC"},
    {"\xff\x0a", "JPEG XL"},
    {"????JXL ", "JPEG XL"},
    {"%PDF-", "PDF"},
    {"<svg", "SVG"},
    {"<?xml", "SVG or other XML"},
};

static bool has_signature(Bytes file, const char *signature)
{
    for (size_t i = 0; signature[i]; i++)
        if (i == file.size || (signature[i] != '?' && (uint8_t)signature[i] != file.data[i]))
            return false;
    return true;
}

static gander_status decode(Bytes file, Picture *out, gander_error *err)
{
    TRY(check_pictures_are_built(err));
    if (file.size == 0)
        return FAIL(err, GANDER_ERROR_FORMAT, "the file is empty; give a PNG, JPEG or WebP image");
    for (const Format *format = FORMATS; format < FORMATS + COUNT_OF(FORMATS); format++) {
        if (!has_signature(file, format->signature))
            continue;
        if (!format->decode)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "the format %s is not supported; convert the image to PNG, JPEG or WebP",
                        format->name);
        Bytes exif = {0};
        TRY(format->decode(file, out, &exif, err));
        return picture_orient(out, exif, err);
    }
    return FAIL(err, GANDER_ERROR_FORMAT, "the format is unknown; give a PNG, JPEG or WebP image");
}

gander_status picture_decode(const uint8_t *bytes, size_t size, Picture *out, gander_error *err)
{
    *out = (Picture){0};
    gander_status status = decode((Bytes){bytes, size}, out, err);
    if (status != GANDER_OK) {
        free(out->pixels);
        *out = (Picture){0};
    }
    return status;
}
