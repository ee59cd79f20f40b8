/* A zip archive is read from its end: a record there points to the directory, and that to each
 * entry. Tensors are used in place, so all we need is where an entry lies, which is the one thing
 * that libzip does not tell. */
#include "format/archive.h"

#include "format/catalog.h"
#include "format/cursor.h"

#include <string.h>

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

/* Numbers too large for 32 bits are in an extra field: only those, in this order. */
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

gander_status archive_read(const Mapping *file, Arena *arena, Archive *out, gander_error *err)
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

const Entry *archive_find(const Archive *archive, const char *name)
{
    return find_by_name(name, archive->entries, archive->n_entries, sizeof(Entry));
}
