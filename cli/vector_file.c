/* A vector from a NumPy file, or from a text of numbers such as a JSON list. */
#include "edits.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define NPY_MAGIC "\x93NUMPY"

static size_t little_endian(const char *bytes, size_t size)
{
    size_t value = 0;
    while (size--)
        value = value << 8 | (unsigned char)bytes[size];
    return value;
}

static float half_value(size_t bits)
{
    int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    float size = exponent == 31 ? INFINITY
                 : exponent     ? ldexpf((float)(1024 + fraction), exponent - 25)
                                : ldexpf((float)fraction, -24);
    return bits >> 15 ? -size : size;
}

static float npy_value(const char *bytes, size_t size)
{
    float single;
    double wide;
    if (size == sizeof single)
        return *(float *)memcpy(&single, bytes, size);
    if (size == sizeof wide)
        return (float)*(double *)memcpy(&wide, bytes, size);
    return half_value(little_endian(bytes, size));
}

/* The product of a tuple like "(16, 128)". */
static double npy_count(const char *header)
{
    const char *at = strstr(header, "'shape': (");
    double count = 1, length;
    for (at = at ? strchr(at, '(') : NULL; at && parse_number(at + 1, &at, &length);)
        count *= length;
    return at ? count : -1;
}

static int read_npy(const char *path, Prompt *file, Vector *out)
{
    enum { VERSION_AT = 6, LENGTH_AT = 8 };
    size_t start = LENGTH_AT + (file->length > LENGTH_AT && file->text[VERSION_AT] > 1 ? 4 : 2);
    size_t data =
        start +
        (start <= file->length ? little_endian(file->text + LENGTH_AT, start - LENGTH_AT) : 0);
    if (data > file->length || data == start)
        return failure("%s ends within its header; save it again", path);
    file->text[data - 1] = '\0'; /* In place of its newline. */
    const char *header = file->text + start;
    size_t size = strstr(header, "'<f2'") ? 2 : strstr(header, "'<f4'") ? 4 : 8;
    if ((size == 8 && !strstr(header, "'<f8'")) || strstr(header, "'fortran_order': True"))
        return failure("%s is no C-ordered array of float16, float32 or float64; save "
                       "np.ascontiguousarray(x, np.float32)",
                       path);
    out->count = (file->length - data) / size;
    if (npy_count(header) != (double)out->count)
        return failure("%s is not as long as its shape says; save it again", path);
    if (!(out->values = calloc(out->count + 1, sizeof *out->values)))
        return out_of_memory();
    for (size_t i = 0; i < out->count; i++)
        out->values[i] = npy_value(file->text + data + i * size, size);
    return 0;
}

static int read_numbers(const char *path, const Prompt *file, Vector *out)
{
    static const char separators[] = ", []\t\r\n";
    Text numbers = utf8_skip_mark((Text){file->text, file->length});
    gander_error err;
    if (utf8_check(numbers, path, &err))
        return failure("%s, or as a .npy file", err.message);
    int status = 0;
    char *text = strndup(numbers.bytes, numbers.length);
    out->values = text ? calloc(file->length / 2 + 1, sizeof *out->values) : NULL;
    if (!out->values) {
        free(text);
        return out_of_memory();
    }
    const char *at = text, *end = text + numbers.length;
    for (double value; !status && (at += strspn(at, separators)) < end;) {
        if (parse_number(at, &at, &value) && (at == end || strspn(at, separators)))
            out->values[out->count++] = (float)value;
        else
            status = failure("%s is neither a .npy file nor a list of numbers: see its item %zu",
                             path, out->count + 1);
    }
    free(text);
    return status;
}

int vector_read(const char *path, Vector *out)
{
    Prompt file = {0};
    int status = prompt_read_bytes(&(Arguments){.file = path}, &file);
    bool is_npy = !status && file.length >= strlen(NPY_MAGIC) &&
                  memcmp(file.text, NPY_MAGIC, strlen(NPY_MAGIC)) == 0;
    if (!status)
        status = is_npy ? read_npy(path, &file, out) : read_numbers(path, &file, out);
    prompt_free(&file);
    for (size_t i = 0; !status && out->values && i < out->count; i++)
        if (!isfinite(out->values[i]))
            status = failure("item %zu of %s is not a finite F32 number", i + 1, path);
    return status || out->count ? status : failure("%s holds no numbers", path);
}
