/* Antialiased bicubic scaling in fixed point, first of the width and then of the height. The
 * weights are rounded as torchvision rounds them, and all that follows is exact. */
#include "image/formats.h"

#include <math.h>
#include <string.h>

enum { MAX_ASPECT_RATIO = 200, MAX_PRECISION = 22 };

/* Both passes blend lines of LINE bytes, in a loop that compilers vectorise. For the height a line
 * is a piece of a row. For the width it is one column of a strip of rows. */
enum { STRIP = 16, LINE = STRIP * 3 };

typedef struct Span {
    size_t first, count;
} Span;

/* How each output pixel along one axis is made from input pixels. */
typedef struct Filter {
    Span *spans;      /* [n_out] */
    int16_t *weights; /* [n_out][max_taps], with `precision` bits after the point. */
    size_t max_taps;
    int precision;
} Filter;

static double cubic(double x)
{
    x = fabs(x);
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* Sets the weights of output pixel `i`, which add up to 1. */
static Span weigh(size_t i, size_t n_in, double scale, double *weights)
{
    double centre = scale * ((double)i + 0.5), stretch = fmax(scale, 1), sum = 0;
    size_t first = (size_t)fmax(centre - 2 * stretch + 0.5, 0);
    size_t count = min_size((size_t)(centre + 2 * stretch + 0.5), n_in) - first;
    for (size_t j = 0; j < count; j++)
        sum += weights[j] = cubic(((double)(first + j) - centre + 0.5) * (1 / stretch));
    for (size_t j = 0; j < count; j++)
        weights[j] /= sum;
    return (Span){first, count};
}

static bool filter_create(Arena *arena, size_t n_in, size_t n_out, Filter *f)
{
    double scale = (double)n_in / (double)n_out, largest = 0;
    *f = (Filter){.max_taps = 2 * (size_t)ceil(2 * fmax(scale, 1)) + 1, .precision = 1};
    size_t n_weights = n_out * f->max_taps;
    double *exact = arena_alloc(arena, n_weights, sizeof *exact);
    f->weights = arena_alloc(arena, n_weights, sizeof *f->weights);
    f->spans = arena_alloc(arena, n_out, sizeof *f->spans);
    if (!exact || !f->weights || !f->spans)
        return false;
    for (size_t i = 0; i < n_out; i++)
        f->spans[i] = weigh(i, n_in, scale, exact + i * f->max_taps);
    for (size_t i = 0; i < n_weights; i++)
        largest = fmax(largest, exact[i]);
    while (f->precision < MAX_PRECISION && round(ldexp(largest, f->precision + 1)) <= INT16_MAX)
        f->precision++;
    for (size_t i = 0; i < n_weights; i++)
        f->weights[i] = (int16_t)round(ldexp(exact[i], f->precision));
    return true;
}

/* Makes output line `i` from input lines that lie `stride` bytes apart. */
static void blend(uint8_t *restrict out, const uint8_t *restrict in, size_t stride, const Filter *f,
                  size_t i)
{
    const int16_t *weights = f->weights + i * f->max_taps;
    int precision = f->precision;
    int32_t sums[LINE];
    for (size_t k = 0; k < LINE; k++)
        sums[k] = 1 << (precision - 1);
    in += f->spans[i].first * stride;
    for (size_t j = 0; j < f->spans[i].count; j++, in += stride)
        for (size_t k = 0; k < LINE; k++)
            sums[k] += weights[j] * (int16_t)in[k];
    for (size_t k = 0; k < LINE; k++) {
        int32_t value = sums[k] >> precision;
        out[k] = (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
    }
}

/* `columns` has room for a line for each column of `in`. */
static void scale_width(const Picture *in, const Filter *f, uint8_t *columns, const Picture *out)
{
    size_t in_stride = in->width * 3, out_stride = out->width * 3;
    for (size_t top = 0; top < in->height; top += STRIP) {
        size_t n_rows = min_size(STRIP, in->height - top);
        const uint8_t *from = in->pixels + top * in_stride;
        uint8_t *to = out->pixels + top * out_stride, line[LINE];
        for (size_t x = 0; x < in->width; x++)
            for (size_t y = 0; y < n_rows; y++)
                memcpy(columns + x * LINE + y * 3, from + y * in_stride + x * 3, 3);
        for (size_t x = 0; x < out->width; x++) {
            blend(line, columns, LINE, f, x);
            for (size_t y = 0; y < n_rows; y++)
                memcpy(to + y * out_stride + x * 3, line + y * 3, 3);
        }
    }
}

/* `rest` has room for a line for each row of `in`, to pad the rows' ends to whole lines. */
static void scale_height(const Picture *in, const Filter *f, uint8_t *rest, const Picture *out)
{
    size_t stride = in->width * 3, whole = stride - stride % LINE;
    for (size_t y = 0; y < in->height; y++)
        memcpy(rest + y * LINE, in->pixels + y * stride + whole, stride - whole);
    for (size_t y = 0; y < out->height; y++) {
        uint8_t *to = out->pixels + y * stride, line[LINE];
        for (size_t at = 0; at < whole; at += LINE)
            blend(to + at, in->pixels + at, stride, f, y);
        blend(line, rest, LINE, f, y);
        memcpy(to + whole, line, stride - whole);
    }
}

/* Changes either the width or the height, or neither. */
static gander_status scale_axis(Picture *picture, size_t width, size_t height, gander_error *err)
{
    bool is_width = width != picture->width;
    if (!is_width && height == picture->height)
        return GANDER_OK;
    size_t n_in = is_width ? picture->width : picture->height;
    Arena arena = {0};
    Filter filter;
    Picture out = {width, height, mem_alloc(width * height, 3)};
    uint8_t *lines = arena_alloc(&arena, n_in, LINE);
    bool has_memory =
        out.pixels && lines && filter_create(&arena, n_in, is_width ? width : height, &filter);
    if (has_memory)
        (is_width ? scale_width : scale_height)(picture, &filter, lines, &out);
    arena_free(&arena);
    if (!has_memory) {
        free(out.pixels);
        return FAIL_MEMORY(err);
    }
    free(picture->pixels);
    picture->pixels = out.pixels;
    picture->width = width;
    picture->height = height;
    return GANDER_OK;
}

gander_status picture_scale(Picture *picture, Scaling scaling, gander_error *err)
{
    double w = (double)picture->width, h = (double)picture->height, unit = (double)scaling.multiple;
    if (fmax(w, h) > MAX_ASPECT_RATIO * fmin(w, h))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the image is %zu x %zu, but one side may be at most %d times the other; crop "
                    "or pad it",
                    picture->width, picture->height, MAX_ASPECT_RATIO);
    /* Halves round to even, as in Python. */
    double across = nearbyint(w / unit), down = nearbyint(h / unit);
    double area = across * down * unit * unit;
    if (area > (double)scaling.max_pixels) {
        double shrink = sqrt(h * w / (double)scaling.max_pixels);
        across = floor(w / shrink / unit);
        down = floor(h / shrink / unit);
    } else if (area < (double)scaling.min_pixels) {
        double grow = sqrt((double)min_size(scaling.min_pixels, GANDER_MAX_IMAGE_PIXELS) / (h * w));
        across = ceil(w * grow / unit);
        down = ceil(h * grow / unit);
    }
    size_t width = (size_t)fmax(across, 1) * scaling.multiple;
    size_t height = (size_t)fmax(down, 1) * scaling.multiple;
    TRY(scale_axis(picture, width, picture->height, err));
    return scale_axis(picture, width, height, err);
}
