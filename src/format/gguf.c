/* GGUF: a header, typed key-value pairs, a list of tensors, then their aligned data. */
#include "format/catalog.h"
#include "format/cursor.h"

#include <string.h>

enum {
    DEFAULT_ALIGNMENT = 32,
    MAX_NESTING = 4,
    MAX_ITEMS = 1 << 24, /* Of all lists: each takes more memory than its bytes do. */
    MIN_PAIR_BYTES = 13,
    MIN_TENSOR_BYTES = 24,
};

typedef struct ValueType {
    SettingKind kind;
    uint8_t width; /* In bytes. For a string or a list, the least that it takes. */
    bool is_signed;
} ValueType;

/* By GGUF's id. */
static const ValueType value_types[] = {
    {SETTING_INTEGER, 1},       {SETTING_INTEGER, 1, true}, {SETTING_INTEGER, 2},
    {SETTING_INTEGER, 2, true}, {SETTING_INTEGER, 4},       {SETTING_INTEGER, 4, true},
    {SETTING_REAL, 4},          {SETTING_BOOL, 1},          {SETTING_STRING, 8},
    {SETTING_LIST, 12},         {SETTING_INTEGER, 8},       {SETTING_INTEGER, 8, true},
    {SETTING_REAL, 8},
};

typedef struct Reader {
    Checkpoint *checkpoint;
    const Mapping *file;
    Cursor cursor;
    const char *key; /* The one being read, for messages. */
    size_t n_items;
    gander_error *err;
} Reader;

static gander_status truncated(const Reader *r)
{
    r->checkpoint->header_cut_short = true;
    return FAIL_DAMAGED(r->err, "the GGUF header runs past the file's %zu bytes", r->file->size);
}

static gander_status read_text(Reader *r, const char **text, size_t *length)
{
    *length = cursor_unsigned(&r->cursor, 8);
    *text = (const char *)cursor_bytes(&r->cursor, *length);
    if (!*text)
        return truncated(r);
    if (r->file->size - r->cursor.left > LONGEST_TEXT)
        return FAIL_DAMAGED(r->err, "the GGUF header is longer than %d MiB", LONGEST_TEXT >> 20);
    return GANDER_OK;
}

static gander_status read_name(Reader *r, const char **out)
{
    const char *text;
    size_t length;
    TRY(read_text(r, &text, &length));
    return catalog_name(r->checkpoint, text, length, out, r->err);
}

static gander_status read_value_type(Reader *r, const ValueType **out)
{
    size_t id = cursor_unsigned(&r->cursor, 4);
    if (id >= COUNT_OF(value_types))
        return FAIL_DAMAGED(r->err, "key %s has a value of unknown type %zu", r->key, id);
    *out = &value_types[id];
    return GANDER_OK;
}

static int64_t read_integer(Cursor *cursor, const ValueType *type)
{
    if (type->is_signed)
        return cursor_signed(cursor, type->width);
    return (int64_t)min_size(cursor_unsigned(cursor, type->width), INT64_MAX);
}

static double read_real(Cursor *cursor, size_t width)
{
    union {
        uint64_t bits;
        float narrow;
        double wide;
    } value = {cursor_unsigned(cursor, width)};
    return width == sizeof value.narrow ? value.narrow : value.wide;
}

static gander_status read_string(Reader *r, Setting *out)
{
    const char *text;
    TRY(read_text(r, &text, &out->length));
    out->string = arena_string(&r->checkpoint->arena, text, out->length);
    return out->string ? GANDER_OK : FAIL_MEMORY(r->err);
}

static gander_status read_value(Reader *r, const ValueType *type, int depth, Setting *out);

/* NOLINTNEXTLINE(misc-no-recursion): at most MAX_NESTING deep. */
static gander_status read_list(Reader *r, int depth, Setting *out)
{
    const ValueType *type;
    TRY(read_value_type(r, &type));
    out->length = cursor_unsigned(&r->cursor, 8);
    if (out->length > r->cursor.left / type->width)
        return truncated(r);
    r->n_items += out->length;
    if (r->n_items > MAX_ITEMS || depth == MAX_NESTING)
        return FAIL_DAMAGED(r->err, "at key %s, lists have more than %d items or %d levels", r->key,
                            MAX_ITEMS, MAX_NESTING);
    Setting *items = arena_alloc(&r->checkpoint->arena, out->length, sizeof *items);
    if (!items)
        return FAIL_MEMORY(r->err);
    out->items = items;
    for (size_t i = 0; i < out->length; i++)
        TRY(read_value(r, type, depth + 1, &items[i]));
    return GANDER_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static gander_status read_value(Reader *r, const ValueType *type, int depth, Setting *out)
{
    *out = (Setting){.kind = type->kind};
    switch (type->kind) {
    case SETTING_BOOL:
        out->integer = read_integer(&r->cursor, type) != 0;
        break;
    case SETTING_INTEGER:
        out->integer = read_integer(&r->cursor, type);
        break;
    case SETTING_REAL:
        out->real = read_real(&r->cursor, type->width);
        break;
    case SETTING_STRING:
        TRY(read_string(r, out));
        break;
    case SETTING_LIST:
        TRY(read_list(r, depth, out));
        break;
    }
    return r->cursor.overrun ? truncated(r) : GANDER_OK;
}

/* The field for a key that describes this file rather than the model, or NULL. */
static size_t *layout_field(const char *key, size_t *alignment, GgufSplit *split)
{
    return strcmp(key, "general.alignment") == 0     ? alignment
           : strcmp(key, "split.no") == 0            ? &split->index
           : strcmp(key, "split.count") == 0         ? &split->count
           : strcmp(key, "split.tensors.count") == 0 ? &split->n_tensors
                                                     : NULL;
}

static gander_status read_settings(Reader *r, size_t count, size_t *alignment, GgufSplit *split)
{
    size_t n_before = r->checkpoint->n_settings;
    for (size_t i = 0; i < count; i++) {
        const ValueType *type;
        Setting value;
        TRY(read_name(r, &r->key));
        size_t left = r->cursor.left;
        TRY(read_value_type(r, &type));
        TRY(read_value(r, type, 0, &value));
        TRY(catalog_add_setting(r->checkpoint, r->key, value, r->err));
        NamedSetting *added = &r->checkpoint->settings[r->checkpoint->n_settings - 1];
        added->encoded = r->file->data + r->file->size - left;
        added->encoded_size = left - r->cursor.left;
        size_t *field = layout_field(r->key, alignment, split);
        if (!field)
            continue;
        if (value.kind != SETTING_INTEGER || value.integer < 0 || value.integer > INT32_MAX)
            return FAIL_DAMAGED(r->err, "key %s is not a count", r->key);
        *field = (size_t)value.integer;
    }
    if (*alignment == 0 || (*alignment & (*alignment - 1)))
        return FAIL_DAMAGED(r->err, "general.alignment is %zu, not a power of two", *alignment);
    if (split->index >= max_size(split->count, 1))
        return FAIL_DAMAGED(r->err, "split.no is %zu, but split.count is %zu", split->index,
                            split->count);
    if (split->index > 0)
        r->checkpoint->n_settings = n_before;
    return GANDER_OK;
}

static gander_status read_tensor(Reader *r, size_t *offset)
{
    Tensor tensor = {0};
    TRY(read_name(r, &tensor.name));
    TRY(tensor_set_rank(&tensor, cursor_unsigned(&r->cursor, 4), r->err));
    for (size_t i = tensor.rank; i-- > 0;) /* GGUF lists the innermost dimension first. */
        tensor.shape[i] = cursor_unsigned(&r->cursor, 8);
    uint32_t type = (uint32_t)cursor_unsigned(&r->cursor, 4);
    *offset = cursor_unsigned(&r->cursor, 8);
    if (r->cursor.overrun)
        return truncated(r);
    if (type >= GGUF_TYPE_COUNT || !type_info(type))
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "tensor %s has unknown type %u; use a file in " SUPPORTED_TYPES, tensor.name,
                    type);
    tensor.type = (DataType)type;
    TRY(tensor_measure(&tensor, r->err));
    return catalog_add_tensor(r->checkpoint, &tensor, r->err);
}

/* Offsets count from the end of the list of tensors, so they are kept in `offsets` until all of it
 * has been read. */
static gander_status read_tensors(Reader *r, size_t count, size_t alignment, size_t *offsets)
{
    size_t first = r->checkpoint->n_tensors;
    for (size_t i = 0; i < count; i++)
        TRY(read_tensor(r, &offsets[i]));
    size_t start = round_up(r->file->size - r->cursor.left, alignment);
    for (size_t i = 0; i < count; i++) {
        Tensor *tensor = &r->checkpoint->tensors[first + i];
        if (offsets[i] % alignment)
            return FAIL_DAMAGED(r->err, "tensor %s is at offset %zu, not a multiple of %zu",
                                tensor->name, offsets[i], alignment);
        TRY(tensor_place(tensor, r->file, start, offsets[i], r->err));
    }
    return catalog_check_disjoint(r->checkpoint, first, r->err);
}

static gander_status read_version(Reader *r)
{
    cursor_bytes(&r->cursor, strlen("GGUF"));
    uint32_t version = (uint32_t)cursor_unsigned(&r->cursor, 4);
    if (r->cursor.overrun)
        return truncated(r);
    if (version != 0 && (version & 0xffff) == 0)
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "this GGUF file is big-endian; use the model's little-endian file");
    if (version != 2 && version != 3)
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "this is GGUF version %u, but gander reads versions 2 and 3; use another "
                    "conversion or the original weights",
                    version);
    return GANDER_OK;
}

gander_status gguf_read(Checkpoint *checkpoint, const Mapping *file, GgufSplit *split,
                        gander_error *err)
{
    Reader r = {checkpoint, file, {file->data, file->size}, .err = err};
    TRY(read_version(&r));
    size_t n_tensors = cursor_unsigned(&r.cursor, 8), n_settings = cursor_unsigned(&r.cursor, 8);
    if (r.cursor.overrun || n_tensors > r.cursor.left / MIN_TENSOR_BYTES ||
        n_settings > r.cursor.left / MIN_PAIR_BYTES)
        return truncated(&r);
    TRY(catalog_check_room(checkpoint, n_tensors, n_settings, err));
    size_t alignment = DEFAULT_ALIGNMENT;
    *split = (GgufSplit){0};
    TRY(read_settings(&r, n_settings, &alignment, split));
    size_t *offsets = mem_alloc(n_tensors, sizeof *offsets);
    if (!offsets)
        return FAIL_MEMORY(err);
    gander_status status = read_tensors(&r, n_tensors, alignment, offsets);
    free(offsets);
    return status;
}
