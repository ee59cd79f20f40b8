/* WebP, through libwebp. Of an animation this gives the first frame. */
#include "image/formats.h"

#include <webp/decode.h>
#include <webp/demux.h>

enum { RIFF_HEAD = 8 };

/* A frame may cover only part of the canvas, and the rest is then transparent. */
static gander_status decode_frame(const WebPIterator *frame, size_t width, size_t height,
                                  Picture *out, gander_error *err)
{
    TRY(check_picture_size(width, height, err));
    bool has_alpha =
        frame->has_alpha || (size_t)frame->width < width || (size_t)frame->height < height;
    size_t channels = has_alpha ? 4 : 3, stride = width * channels;
    *out = (Picture){width, height, mem_alloc(height, stride)};
    WebPDecoderConfig config;
    if (!out->pixels || !WebPInitDecoderConfig(&config))
        return FAIL_MEMORY(err);
    /* The demuxer has checked that the frame lies inside the canvas. */
    size_t start = (size_t)frame->y_offset * stride + (size_t)frame->x_offset * channels;
    config.output.colorspace = has_alpha ? MODE_RGBA : MODE_RGB;
    config.output.is_external_memory = 1;
    config.output.u.RGBA =
        (WebPRGBABuffer){out->pixels + start, (int)stride, height * stride - start};
    VP8StatusCode code = WebPDecode(frame->fragment.bytes, frame->fragment.size, &config);
    if (code == VP8_STATUS_OUT_OF_MEMORY)
        return FAIL_MEMORY(err);
    if (code != VP8_STATUS_OK)
        return FAIL_UNDECODABLE(err, "WebP", "invalid pixel data");
    lay_over_white(out->pixels, out->pixels, width * height, channels);
    return GANDER_OK;
}

gander_status decode_webp(Bytes file, Picture *out, Bytes *exif, gander_error *err)
{
    if (little_endian(file.data + 4, 4) > file.size - RIFF_HEAD)
        return FAIL_TRUNCATED(err, "WebP");
    WebPDemuxer *chunks = WebPDemux(&(WebPData){file.data, file.size});
    WebPIterator frame;
    if (!chunks || !WebPDemuxGetFrame(chunks, 1, &frame)) {
        WebPDemuxDelete(chunks);
        return FAIL_UNDECODABLE(err, "WebP", "invalid chunks");
    }
    WebPChunkIterator chunk;
    if (WebPDemuxGetChunk(chunks, "EXIF", 1, &chunk))
        *exif = (Bytes){chunk.chunk.bytes, chunk.chunk.size};
    gander_status status = decode_frame(&frame, WebPDemuxGetI(chunks, WEBP_FF_CANVAS_WIDTH),
                                        WebPDemuxGetI(chunks, WEBP_FF_CANVAS_HEIGHT), out, err);
    WebPDemuxReleaseChunkIterator(&chunk);
    WebPDemuxReleaseIterator(&frame);
    WebPDemuxDelete(chunks);
    return status;
}
