/* JPEG, through libjpeg-turbo. Phones put depth maps, further views and videos after the first
 * image's end, and those are ignored. */
#include "image/formats.h"

#include <setjmp.h>
#include <stdio.h> /* jpeglib.h needs it. */
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

/* Encoders write about ten scans. Each is a pass over the whole image, but may take few bytes. */
enum { MAX_SCANS = 100 };
enum { START_OF_SCAN = 0xda, APP1 = JPEG_APP0 + 1 };

/* A marker is 0xff and a code. This tells whether a code begins a segment, which has a length. The
 * others are an escaped 0xff, padding, or stand alone. */
static bool begins_segment(uint8_t code)
{
    return code > 1 && code != 0xff && (code < JPEG_RST0 || code > JPEG_EOI);
}

/* Walks the markers, so that a truncated file is refused before anything is decoded. */
static gander_status survey(Bytes file, Bytes *exif, gander_error *err)
{
    const uint8_t *at = file.data, *end = file.data + file.size;
    size_t n_scans = 0;
    while ((at = memchr(at, 0xff, (size_t)(end - at))) && ++at < end) {
        uint8_t code = *at;
        if (code == JPEG_EOI)
            return GANDER_OK;
        if (!begins_segment(code))
            continue;
        size_t left = (size_t)(end - ++at);
        if (left < 2 || big_endian(at, 2) > left)
            break;
        size_t length = big_endian(at, 2); /* It counts its own two bytes. */
        if (code == APP1 && !exif->data && length >= 8 && memcmp(at + 2, "Exif\0\0", 6) == 0)
            *exif = (Bytes){at + 2, length - 2};
        if (code == START_OF_SCAN && ++n_scans > MAX_SCANS)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "the JPEG file has more than %d scans; save it again", MAX_SCANS);
        at += length;
    }
    return FAIL_TRUNCATED(err, "JPEG");
}

typedef struct Decoding {
    struct jpeg_decompress_struct jpeg; /* First, so that a handler finds the rest. */
    struct jpeg_error_mgr errors;
    jmp_buf failure;
    Bytes file;
} Decoding;

static _Noreturn void on_error(j_common_ptr jpeg)
{
    longjmp(((Decoding *)jpeg)->failure, 1);
}

/* Whether the bytes that libjpeg has just skipped before a marker are an encoder's padding: they
 * are in the header, or few, or zeros. Otherwise damage has made the pixels end too soon. */
static bool skipped_padding(const Decoding *d)
{
    enum { FEW = 16 };
    size_t count = (size_t)d->errors.msg_parm.i[0];
    if (d->jpeg.input_scan_number == 0 || count <= FEW)
        return true;
    /* The count includes what libjpeg had read ahead, which is less than FEW. */
    size_t end = d->file.size - d->jpeg.src->bytes_in_buffer;
    while (end > 0 && d->file.data[end - 1] == 0xff)
        end--;
    for (size_t i = 1; i <= min_size(count - FEW, end); i++)
        if (d->file.data[end - i] != 0)
            return false;
    return true;
}

/* libjpeg only warns of most damage, and makes up the pixels that it lacks. So a warning is an
 * error here, unless it is about a quirk that changes no pixel. */
static void on_message(j_common_ptr jpeg, int level)
{
    int code = jpeg->err->msg_code;
    bool is_harmless = level >= 0 || code == JWRN_JFIF_MAJOR || code == JWRN_ADOBE_XFORM ||
                       code == JWRN_NOT_SEQUENTIAL ||
                       (code == JWRN_EXTRANEOUS_DATA && skipped_padding((Decoding *)jpeg));
    if (!is_harmless)
        on_error(jpeg);
}

static gander_status explain_failure(Decoding *d, gander_error *err)
{
    char message[JMSG_LENGTH_MAX];
    int code = d->errors.msg_code;
    if (code == JERR_OUT_OF_MEMORY)
        return FAIL_MEMORY(err);
    d->errors.format_message((j_common_ptr)&d->jpeg, message);
    if (code == JERR_BAD_PRECISION || code == JERR_SOF_UNSUPPORTED || code == JERR_IMAGE_TOO_BIG)
        return FAIL(
            err, GANDER_ERROR_UNSUPPORTED,
            "the JPEG file is of a kind that cannot be read (%s); convert it to an ordinary "
            "one of at most %d pixels",
            message, GANDER_MAX_IMAGE_PIXELS);
    return FAIL_UNDECODABLE(err, "JPEG", message);
}

/* Adobe's programs store each ink inverted, so that 255 is none. Other writers follow them. */
static void inks_to_rgb(uint8_t *out, const uint8_t *inks, size_t count)
{
    for (size_t i = 0; i < count; i++, inks += 4, out += 3)
        for (size_t c = 0; c < 3; c++)
            out[c] = (uint8_t)((inks[c] * inks[3] + 127) / 255);
}

static gander_status read_pixels(Decoding *d, Picture *out, gander_error *err)
{
    j_decompress_ptr jpeg = &d->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, d->file.data, d->file.size);
    jpeg_read_header(jpeg, TRUE);
    TRY(check_picture_size(jpeg->image_width, jpeg->image_height, err));
    /* Its data may end anywhere, so damage cannot be told. Browsers refuse it too. */
    if (jpeg->arith_code)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the JPEG file uses arithmetic coding; convert it to an ordinary one");
    const jpeg_component_info *first = jpeg->comp_info;
    if ((size_t)first->width_in_blocks * first->height_in_blocks / 8 > d->file.size)
        return FAIL_UNDECODABLE(err, "JPEG", "too little data for its size"); /* A bit a block. */

    TRY(picture_create(jpeg->image_width, jpeg->image_height, out, err));
    bool has_inks = jpeg->num_components == 4;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    JSAMPARRAY inks =
        jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->output_width * 4, 1);
    for (size_t y = 0; y < out->height; y++) {
        uint8_t *row = out->pixels + y * out->width * 3;
        jpeg_read_scanlines(jpeg, has_inks ? inks : &row, 1);
        if (has_inks)
            inks_to_rgb(row, inks[0], out->width);
    }
    jpeg_finish_decompress(jpeg);
    return GANDER_OK;
}

/* A function of its own, because longjmp() may lose changes to the variables of its target. */
static gander_status read_or_explain(Decoding *d, Picture *out, gander_error *err)
{
    if (setjmp(d->failure))
        return explain_failure(d, err);
    return read_pixels(d, out, err);
}

gander_status decode_jpeg(Bytes file, Picture *out, Bytes *exif, gander_error *err)
{
    TRY(survey(file, exif, err));
    Decoding d = {.file = file};
    d.jpeg.err = jpeg_std_error(&d.errors);
    d.errors.error_exit = on_error;
    d.errors.emit_message = on_message;
    gander_status status = read_or_explain(&d, out, err);
    jpeg_destroy_decompress(&d.jpeg);
    return status;
}
