#include "format/safetensors_save.h"

#include "base/json_write.h"
#include "base/utf8.h"
#include "format/catalog.h"

enum { ELEMENT_BYTES = 4, LENGTH_BYTES = 8, BYTES_PER_REPORT = 16 << 20 };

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
    return name && strlen(name) <= MAX_NAME && strcmp(name, "__metadata__") != 0 &&
           utf8_valid_length(text_of(name)) == strlen(name);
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
    TextBuffer header = {0};
    size_t offset = 0;
    append_string(&header, "{");
    if (metadata)
        text_buffer_printf(&header, "\"__metadata__\":%s", metadata);
    for (const Tensor *tensor = tensors; tensor != END_OF(tensors, count); tensor++) {
        json_separate(&header);
        json_printf(&header, "%s:{'dtype':%s,'shape':[", tensor->name,
                    type_info(tensor->type)->name);
        for (size_t axis = 0; axis < tensor->rank; axis++)
            json_printf(&header, axis ? ",%zu" : "%zu", tensor->shape[axis]);
        json_printf(&header, "],'data_offsets':[%zu,%zu]}", offset, offset + tensor->size);
        offset += tensor->size;
    }
    append_string(&header, "}");
    for (size_t i = header.length; i % LENGTH_BYTES; i++) /* So that the data is aligned. */
        append_string(&header, " ");
    return text_buffer_release(&header);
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
