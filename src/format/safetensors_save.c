#include "format/safetensors_save.h"

#include "format/catalog.h"

#include <string.h>
#include <utf8proc.h>

enum { ELEMENT_BYTES = 4, LENGTH_BYTES = 8, BYTES_PER_REPORT = 16 << 20 };

/* A growing string. Running out of memory is sticky, and is checked once at the end. */
typedef struct Header {
    char *text;
    size_t length, capacity;
    bool failed;
} Header;

static void append(Header *header, const char *text)
{
    size_t length = strlen(text);
    header->failed |= !RESERVE(header->text, header->capacity, header->length + length + 1);
    if (header->failed)
        return;
    memcpy(header->text + header->length, text, length + 1);
    header->length += length;
}

static void append_size(Header *header, const char *before, size_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%zu", value);
    append(header, before);
    append(header, digits);
}

static void append_escaped(Header *header, const char *text)
{
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        char piece[8];
        snprintf(piece, sizeof piece, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
        append(header, piece);
    }
}

/* False if the size is beyond any memory. */
static bool measure(const gander_tensor *tensor, size_t *size)
{
    *size = ELEMENT_BYTES;
    for (size_t i = 0; i < tensor->rank; i++)
        if (__builtin_mul_overflow(*size, tensor->shape[i], size))
            return false;
    return *size <= PTRDIFF_MAX;
}

static size_t size_of(const gander_tensor *checked)
{
    size_t size;
    measure(checked, &size);
    return size;
}

static bool is_valid_name(const char *name)
{
    if (!name || strlen(name) > MAX_NAME || strcmp(name, "__metadata__") == 0)
        return false;
    const uint8_t *text = (const uint8_t *)name;
    return utf8proc_decompose(text, 0, NULL, 0, UTF8PROC_NULLTERM) >= 0; /* Is it UTF-8? */
}

static gander_status check_tensor(const gander_tensor *tensor, size_t index, gander_error *err)
{
    if (!is_valid_name(tensor->name))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "tensor %zu needs a name: up to %d bytes of UTF-8, other than __metadata__",
                    index, MAX_NAME);
    if (tensor->element != GANDER_F32 && tensor->element != GANDER_I32)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "tensor %s is neither GANDER_F32 nor GANDER_I32",
                    tensor->name);
    size_t size;
    if (tensor->rank > GANDER_MAX_RANK || !measure(tensor, &size))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "tensor %s has an impossible shape", tensor->name);
    if (size && !tensor->data)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "tensor %s has no data", tensor->name);
    return GANDER_OK;
}

static gander_status check_tensors(const gander_tensor *tensors, size_t count, gander_error *err)
{
    for (size_t i = 0; i < count; i++)
        TRY(check_tensor(&tensors[i], i, err));
    const char **names = mem_alloc(count, sizeof *names);
    if (!names)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        names[i] = tensors[i].name;
    const char *repeated = sort_by_name(names, count, sizeof *names);
    free(names);
    if (repeated)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "two tensors are named %s; rename one", repeated);
    return GANDER_OK;
}

char *safetensors_header(const Tensor *tensors, size_t count, const char *metadata)
{
    Header header = {0};
    size_t offset = 0;
    append(&header, "{");
    if (metadata) {
        append(&header, "\"__metadata__\":");
        append(&header, metadata);
    }
    for (size_t i = 0; i < count; i++) {
        const Tensor *tensor = &tensors[i];
        append(&header, i || metadata ? ",\"" : "\"");
        append_escaped(&header, tensor->name);
        append(&header, "\":{\"dtype\":\"");
        append(&header, type_info(tensor->type)->name);
        append(&header, "\",\"shape\":[");
        for (size_t axis = 0; axis < tensor->rank; axis++)
            append_size(&header, axis ? "," : "", tensor->shape[axis]);
        append_size(&header, "],\"data_offsets\":[", offset);
        offset += tensor->size;
        append_size(&header, ",", offset);
        append(&header, "]}");
    }
    append(&header, "}");
    for (size_t i = header.length; i % LENGTH_BYTES; i++) /* So that the data is aligned. */
        append(&header, " ");
    if (!header.failed)
        return header.text;
    free(header.text);
    return NULL;
}

gander_status safetensors_write_header(const Tensor *tensors, size_t count, const char *metadata,
                                       OutputFile *file, gander_error *err)
{
    char *header = safetensors_header(tensors, count, metadata);
    if (!header)
        return FAIL_MEMORY(err);
    uint64_t length = strlen(header);
    gander_status status = output_write(file, &length, LENGTH_BYTES, err);
    if (status == GANDER_OK)
        status = output_write(file, header, length, err);
    free(header);
    return status;
}

static gander_status write_header(OutputFile *file, const gander_tensor *given, size_t count,
                                  gander_error *err)
{
    Tensor *tensors = mem_alloc(count, sizeof *tensors);
    if (!tensors)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        DataType type = given[i].element == GANDER_F32 ? TYPE_F32 : TYPE_I32;
        tensors[i] = (Tensor){given[i].name, type, given[i].rank, .size = size_of(&given[i])};
        memcpy(tensors[i].shape, given[i].shape, sizeof tensors[i].shape);
    }
    gander_status status = safetensors_write_header(tensors, count, NULL, file, err);
    free(tensors);
    return status;
}

static gander_status write_all(OutputFile *file, const gander_tensor *tensors, size_t count,
                               const gander_progress *progress, gander_error *err)
{
    TRY(write_header(file, tensors, count, err));
    uint64_t done = 0, total = 0;
    for (size_t i = 0; i < count; i++)
        total += size_of(&tensors[i]);
    for (size_t i = 0; i < count; i++) {
        for (size_t at = 0, size = size_of(&tensors[i]); at < size; at += BYTES_PER_REPORT) {
            size_t piece = min_size(BYTES_PER_REPORT, size - at);
            TRY(progress_report(progress, "saving", done, total, err));
            TRY(output_write(file, (const uint8_t *)tensors[i].data + at, piece, err));
            done += piece;
        }
    }
    return progress_report(progress, "saving", done, total, err);
}

gander_status gander_tensors_save(const char *path, const gander_tensor *tensors, size_t n_tensors,
                                  const gander_progress *progress, gander_error *err)
{
    if (!path || (n_tensors && !tensors))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "gander_tensors_save needs a path and tensors");
    TRY(error_at(err, check_tensors(tensors, n_tensors, err), path));
    OutputFile file;
    TRY(output_open(&file, path, err));
    return output_close(&file, write_all(&file, tensors, n_tensors, progress, err), err);
}
