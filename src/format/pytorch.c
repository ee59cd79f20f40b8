/* What torch.save() writes: a zip archive, in which data.pkl is a dict of tensors and each tensor
 * is a strided view of a storage, data/KEY. */
#include "format/catalog.h"
#include "format/cursor.h"
#include "format/pickle.h"

#include <string.h>

/* A zip archive is read from its end: a record there points to the directory, and the directory to
 * each entry. Tensors are used in place, so all that is needed is where an entry lies. libzip does
 * not tell that. */

/* A view into the archive's file. */
typedef struct Entry {
    const char *name; /* Without the top folder, whose name is arbitrary. */
    const uint8_t *data;
    size_t size;
} Entry;

typedef struct Archive {
    Entry *entries;
    size_t n_entries;
} Archive;

enum {
    END_BYTES = 22,
    MAX_COMMENT = 0xffff, /* It follows the end record. */
    LOCATOR_BYTES = 20,   /* It comes before the end record, and points to the zip64 one. */
    MIN_RECORD_BYTES = 46,
    ZIP64_FIELD = 1,
    FLAG_ENCRYPTED = 1,
};

/* What the directory says about an entry. */
typedef struct Record {
    const char *name;
    size_t name_length;
    size_t flags, method;
    size_t size, packed_size, header_offset;
} Record;

static void expect(Cursor *cursor, const char *signature)
{
    const uint8_t *found = cursor_bytes(cursor, 4);
    cursor->overrun = !found || memcmp(found, signature, 4) != 0;
}

/* A cursor `skip` bytes past the signature at `offset`. It is overrun if that is not there. */
static Cursor seek(const Mapping *file, size_t offset, const char *signature, size_t skip)
{
    Cursor cursor = {file->data, file->size};
    cursor_bytes(&cursor, offset);
    expect(&cursor, signature);
    cursor_bytes(&cursor, skip);
    return cursor;
}

static bool find_end_record(const Mapping *file, size_t *offset)
{
    for (size_t back = END_BYTES; back <= min_size(file->size, END_BYTES + MAX_COMMENT); back++) {
        *offset = file->size - back;
        if (!seek(file, *offset, "PK\5\6", 0).overrun)
            return true;
    }
    return false;
}

static gander_status find_directory(const Mapping *file, Cursor *directory, size_t *count,
                                    gander_error *err)
{
    size_t offset;
    if (!find_end_record(file, &offset))
        return FAIL_DAMAGED(err, "the zip archive stops at byte %zu, before its directory",
                            file->size);
    Cursor locator = seek(file, offset - LOCATOR_BYTES, "PK\6\7", 4);
    bool is_zip64 = !locator.overrun;
    Cursor end = is_zip64 ? seek(file, cursor_unsigned(&locator, 8), "PK\6\6", 28)
                          : seek(file, offset, "PK\5\6", 6);
    *count = cursor_unsigned(&end, is_zip64 ? 8 : 2);
    cursor_bytes(&end, is_zip64 ? 8 : 4); /* The directory's size. */
    *directory = (Cursor){file->data, file->size};
    cursor_bytes(directory, cursor_unsigned(&end, is_zip64 ? 8 : 4));
    if (end.overrun || directory->overrun || *count > directory->left / MIN_RECORD_BYTES)
        return FAIL_DAMAGED(err, "the zip directory does not fit the file's %zu bytes", file->size);
    return GANDER_OK;
}

/* Reads zip64's extra field. It holds only the numbers that are too large for 32 bits, in this
 * order. */
static bool widen(Record *record, Cursor extra)
{
    size_t *numbers[] = {&record->size, &record->packed_size, &record->header_offset};
    while (extra.left >= 4 && !extra.overrun) {
        size_t id = cursor_unsigned(&extra, 2);
        Cursor field = cursor_part(&extra, cursor_unsigned(&extra, 2));
        if (id != ZIP64_FIELD)
            continue;
        for (size_t i = 0; i < COUNT_OF(numbers); i++)
            if (*numbers[i] == UINT32_MAX)
                *numbers[i] = cursor_unsigned(&field, 8);
        return !field.overrun;
    }
    return true;
}

static bool read_record(Cursor *directory, Record *record)
{
    expect(directory, "PK\1\2");
    cursor_bytes(directory, 4); /* Versions. */
    record->flags = cursor_unsigned(directory, 2);
    record->method = cursor_unsigned(directory, 2);
    cursor_bytes(directory, 8); /* Time and checksum. */
    record->packed_size = cursor_unsigned(directory, 4);
    record->size = cursor_unsigned(directory, 4);
    record->name_length = cursor_unsigned(directory, 2);
    size_t extra_length = cursor_unsigned(directory, 2);
    size_t comment_length = cursor_unsigned(directory, 2);
    cursor_bytes(directory, 8); /* Disk and attributes. */
    record->header_offset = cursor_unsigned(directory, 4);
    record->name = (const char *)cursor_bytes(directory, record->name_length);
    Cursor extra = cursor_part(directory, extra_length);
    cursor_bytes(directory, comment_length);
    return !directory->overrun && widen(record, extra);
}

static gander_status read_entry(const Mapping *file, Cursor *directory, Arena *arena, Entry *entry,
                                gander_error *err)
{
    Record record;
    if (!read_record(directory, &record))
        return FAIL_DAMAGED(err, "the zip directory is damaged");
    const char *path = arena_string(arena, record.name, record.name_length);
    if (!path)
        return FAIL_MEMORY(err);
    if (record.method != 0 || (record.flags & FLAG_ENCRYPTED))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "zip entry %s is compressed or encrypted; unpack the archive if it holds a "
                    "model, or else save it again with PyTorch",
                    path);
    /* The entry's own header lacks sizes, but only it tells of the padding before the data. */
    Cursor header = seek(file, record.header_offset, "PK\3\4", 22);
    size_t name_length = cursor_unsigned(&header, 2), extra_length = cursor_unsigned(&header, 2);
    cursor_bytes(&header, name_length + extra_length);
    const char *slash = strchr(path, '/');
    *entry = (Entry){slash ? slash + 1 : path, cursor_bytes(&header, record.size), record.size};
    if (!entry->data || record.size != record.packed_size)
        return FAIL_DAMAGED(err, "zip entry %s is not where the directory says", path);
    return GANDER_OK;
}

/* Lists the entries, in `arena`. */
static gander_status archive_read(const Mapping *file, Arena *arena, Archive *out,
                                  gander_error *err)
{
    Cursor directory;
    TRY(find_directory(file, &directory, &out->n_entries, err));
    if (out->n_entries > MAX_TENSORS)
        return FAIL_DAMAGED(err, "the zip archive has more than %d entries", MAX_TENSORS);
    out->entries = arena_alloc(arena, out->n_entries, sizeof(Entry));
    if (!out->entries)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < out->n_entries; i++)
        TRY(read_entry(file, &directory, arena, &out->entries[i], err));
    const char *repeated = sort_by_name(out->entries, out->n_entries, sizeof(Entry));
    return repeated ? FAIL_DAMAGED(err, "zip entry %s appears twice", repeated) : GANDER_OK;
}

/* NULL when absent. */
static const Entry *archive_find(const Archive *archive, const char *name)
{
    return find_by_name(name, archive->entries, archive->n_entries, sizeof(Entry));
}

/* ---- Tensors ---- */

#define REBUILD_TENSOR "torch._utils._rebuild_tensor_v2"
#define REBUILD_PARAMETER "torch._utils._rebuild_parameter"

enum {
    /* With shared storages or a stride of 0, a small file can stand for tensors of any size. */
    MAX_EXPANSION = 4,
    LONGEST_PICKLE = 8 << 20, /* A tensor takes 200 bytes of it, but each byte can be an object. */
};

static const struct {
    const char *global;
    DataType type;
} storage_types[] = {
    {"torch.FloatStorage", TYPE_F32},        {"torch.HalfStorage", TYPE_F16},
    {"torch.BFloat16Storage", TYPE_BF16},    {"torch.DoubleStorage", TYPE_F64},
    {"torch.CharStorage", TYPE_I8},          {"torch.ShortStorage", TYPE_I16},
    {"torch.IntStorage", TYPE_I32},          {"torch.LongStorage", TYPE_I64},
    {"torch.ByteStorage", TYPE_U8},          {"torch.BoolStorage", TYPE_BOOL},
    {"torch.ComplexFloatStorage", TYPE_C64},
};

typedef struct Reader {
    Checkpoint *checkpoint;
    const Mapping *file;
    Archive archive;
    size_t allowance; /* The bytes that tensors may yet have. */
    gander_error *err;
} Reader;

/* Where a tensor's values are. The offset and strides count values, not bytes. */
typedef struct View {
    const char *storage_class, *storage_key;
    size_t offset, strides[GANDER_MAX_RANK];
} View;

/* Every storage class passes, so that an unsupported one is reported with its tensor. */
static bool is_allowed(const char *global)
{
    const char *last_dot = strrchr(global, '.');
    return strcmp(global, REBUILD_TENSOR) == 0 || strcmp(global, REBUILD_PARAMETER) == 0 ||
           (strncmp(global, "torch.", 6) == 0 && last_dot == global + 5 &&
            path_has_suffix(global, "Storage"));
}

static bool is_call(const Object *object, const char *global)
{
    return object->kind == OBJECT_CALL && strcmp(object->text, global) == 0;
}

/* NULL if `object` is, or has no item of that kind there. */
static const Object *item(const Object *object, size_t index, ObjectKind kind)
{
    bool found = object && index < object->length && object->items[index]->kind == kind;
    return found ? object->items[index] : NULL;
}

static bool read_size(const Object *object, size_t index, size_t *out)
{
    const Object *number = item(object, index, OBJECT_INTEGER);
    *out = number ? (size_t)number->integer : 0;
    return number && number->integer >= 0;
}

/* The arguments are (storage, offset, shape, strides, requires_grad, hooks[, metadata]), and a
 * storage is ("storage", class, key, device, size). */
static gander_status read_view(const Object *call, Tensor *tensor, View *view, gander_error *err)
{
    const Object *storage = item(call, 0, OBJECT_PERSISTENT);
    const Object *class = item(storage, 1, OBJECT_GLOBAL), *key = item(storage, 2, OBJECT_STRING);
    const Object *shape = item(call, 2, OBJECT_TUPLE), *strides = item(call, 3, OBJECT_TUPLE);
    const Object *metadata = item(call, 6, OBJECT_DICT);
    bool valid = class && key && shape && strides && shape->length == strides->length &&
                 read_size(call, 1, &view->offset);
    if (valid)
        TRY(tensor_set_rank(tensor, shape->length, err));
    for (size_t i = 0; valid && i < tensor->rank; i++)
        valid = read_size(shape, i, &tensor->shape[i]) && read_size(strides, i, &view->strides[i]);
    if (!valid)
        return FAIL_DAMAGED(err, "tensor %s has an invalid storage, shape or stride", tensor->name);
    if (metadata && metadata->length)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "tensor %s is a negated or conjugated view; save a clone() of it",
                    tensor->name);
    view->storage_class = class->text;
    view->storage_key = key->text;
    return GANDER_OK;
}

static gander_status read_type(Tensor *tensor, const char *storage_class, gander_error *err)
{
    for (size_t i = 0; i < COUNT_OF(storage_types); i++) {
        if (strcmp(storage_types[i].global, storage_class) == 0) {
            tensor->type = storage_types[i].type;
            return GANDER_OK;
        }
    }
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "tensor %s is in a %s, which gander cannot read; use weights in F32, F16 or BF16",
                tensor->name, storage_class);
}

/* Whether the last value of a view that is not empty is among a storage's `n_stored`. */
static bool fits(const Tensor *tensor, const View *view, size_t n_stored)
{
    size_t last = view->offset, span;
    for (size_t i = 0; i < tensor->rank; i++)
        if (__builtin_mul_overflow(tensor->shape[i] - 1, view->strides[i], &span) ||
            __builtin_add_overflow(last, span, &last))
            return false;
    return last < n_stored;
}

static bool is_dense(const Tensor *tensor, const View *view)
{
    size_t expected = 1;
    for (size_t i = tensor->rank; i-- > 0; expected *= tensor->shape[i])
        if (tensor->shape[i] > 1 && view->strides[i] != expected)
            return false;
    return true;
}

/* Points the tensor, which points at the view's first value, at a row-major copy. */
static gander_status make_dense(Reader *r, Tensor *tensor, const View *view)
{
    uint8_t *copy = arena_alloc(&r->checkpoint->arena, tensor->size, 1);
    if (!copy)
        return FAIL_MEMORY(r->err);
    size_t width = type_bytes(tensor->type, 1), index[GANDER_MAX_RANK] = {0}, from = 0;
    for (size_t to = 0; to < tensor->n_values; to++) {
        memcpy(copy + to * width, tensor->data + from * width, width);
        for (size_t axis = tensor->rank; axis-- > 0;) { /* Advance like an odometer. */
            from += view->strides[axis];
            if (++index[axis] < tensor->shape[axis])
                break;
            from -= index[axis] * view->strides[axis];
            index[axis] = 0;
        }
    }
    tensor->data = copy;
    return GANDER_OK;
}

static gander_status find_values(Reader *r, Tensor *tensor, const View *view)
{
    char name[MAX_NAME];
    snprintf(name, sizeof name, "data/%.1000s", view->storage_key);
    const Entry *storage = archive_find(&r->archive, name);
    if (!storage)
        return FAIL_DAMAGED(r->err, "tensor %s needs zip entry %s, which is missing", tensor->name,
                            name);
    tensor->data = storage->data;
    if (tensor->n_values == 0)
        return GANDER_OK;
    size_t width = type_bytes(tensor->type, 1);
    if (!fits(tensor, view, storage->size / width))
        return FAIL_DAMAGED(r->err, "tensor %s reaches past the %zu bytes of its storage",
                            tensor->name, storage->size);
    if (tensor->size > r->allowance)
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "tensor %s is a view that expands far beyond the file's size; save a "
                    "contiguous() clone() of it",
                    tensor->name);
    r->allowance -= tensor->size;
    tensor->data += view->offset * width;
    if (is_dense(tensor, view))
        return GANDER_OK;
    TRY(make_dense(r, tensor, view));
    file_release(r->file, storage->data, storage->size);
    return GANDER_OK;
}

static gander_status read_tensor(Reader *r, const Object *name, const Object *value)
{
    Tensor tensor = {0};
    View view = {0};
    TRY(catalog_name(r->checkpoint, name->text, name->length, &tensor.name, r->err));
    if (is_call(value, REBUILD_PARAMETER) && value->length)
        value = value->items[0];
    if (!is_call(value, REBUILD_TENSOR))
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "entry %s is not a tensor; save the model's state_dict() alone", tensor.name);
    TRY(read_view(value, &tensor, &view, r->err));
    TRY(read_type(&tensor, view.storage_class, r->err));
    TRY(tensor_measure(&tensor, r->err));
    TRY(find_values(r, &tensor, &view));
    return catalog_add_tensor(r->checkpoint, &tensor, r->err);
}

static gander_status check_byte_order(const Reader *r)
{
    const Entry *order = archive_find(&r->archive, "byteorder");
    if (order && (order->size != 6 || memcmp(order->data, "little", 6) != 0))
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "its values are big-endian; load it and save it again on this machine");
    return GANDER_OK;
}

static gander_status read_state_dict(Reader *r, Arena *scratch)
{
    TRY(archive_read(r->file, scratch, &r->archive, r->err));
    const Entry *pickle = archive_find(&r->archive, "data.pkl");
    if (!pickle)
        return FAIL(r->err, GANDER_ERROR_FORMAT,
                    "this zip archive has no data.pkl, so PyTorch did not write it; if it holds a "
                    "model, unpack it");
    if (pickle->size > LONGEST_PICKLE)
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "its data.pkl has %zu bytes, but gander reads up to %d; save the tensors as "
                    "safetensors",
                    pickle->size, LONGEST_PICKLE);
    TRY(check_byte_order(r));
    const Object *root;
    TRY(pickle_read(pickle->data, pickle->size, is_allowed, scratch, &root, r->err));
    bool is_state_dict = root->kind == OBJECT_DICT;
    for (size_t i = 0; is_state_dict && i < root->length; i += 2)
        is_state_dict = item(root, i, OBJECT_STRING);
    if (!is_state_dict)
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "it does not hold a dict of named tensors; save the model's state_dict()");
    TRY(catalog_check_room(r->checkpoint, root->length / 2, 0, r->err));
    for (size_t i = 0, name_bytes = 0; i < root->length; i += 2) {
        name_bytes += root->items[i]->length; /* Two bytes of a pickle can repeat any name. */
        if (name_bytes > pickle->size)
            return FAIL_DAMAGED(r->err, "the pickle repeats the names of tensors");
        TRY(read_tensor(r, root->items[i], root->items[i + 1]));
    }
    return GANDER_OK;
}

gander_status pytorch_read(Checkpoint *checkpoint, const Mapping *file, gander_error *err)
{
    Reader r = {checkpoint, file, .allowance = MAX_EXPANSION * file->size, .err = err};
    Arena scratch = {0};
    gander_status status = read_state_dict(&r, &scratch);
    arena_free(&scratch);
    return status;
}
