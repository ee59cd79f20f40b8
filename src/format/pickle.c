/* A pickle is a program for a stack machine with a memo. This runs the part that builds data. */
#include "format/pickle.h"

#include "format/catalog.h"
#include "format/cursor.h"

#include <string.h>

/* Named as in Python's pickletools. */
typedef enum Opcode {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    BINFLOAT = 'G',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    BUILD = 'b',
    GLOBAL = 'c',
    APPENDS = 'e',
    BINGET = 'h',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    SHORT_BINUNICODE = 0x8c,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95,
} Opcode;

typedef struct Machine {
    Cursor cursor;
    Object stack, memo; /* Two lists. A mark on the stack is NULL. */
    size_t position;    /* Of the opcode being run, for messages. */
    bool (*allowed)(const char *global);
    Arena *arena;
    gander_error *err;
} Machine;

static gander_status malformed(const Machine *m)
{
    return FAIL_DAMAGED(m->err, "the pickle is malformed at byte %zu", m->position);
}

static gander_status append(Machine *m, Object *list, Object *item)
{
    if (list->length == list->capacity) {
        size_t capacity = max_size(2 * list->capacity, 2);
        Object **items = arena_alloc(m->arena, capacity, sizeof(Object *));
        if (!items)
            return FAIL_MEMORY(m->err);
        for (size_t i = 0; i < list->length; i++)
            items[i] = list->items[i];
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->length++] = item;
    return GANDER_OK;
}

/* The object `depth` places below the top, or NULL if there is none or a mark. */
static Object *peek(const Machine *m, size_t depth)
{
    return depth < m->stack.length ? m->stack.items[m->stack.length - 1 - depth] : NULL;
}

/* NULL unless the top is of that kind. */
static Object *pop(Machine *m, ObjectKind kind)
{
    Object *top = peek(m, 0);
    if (!top || top->kind != kind)
        return NULL;
    m->stack.length--;
    return top;
}

static gander_status push(Machine *m, Object value)
{
    Object *object = arena_alloc(m->arena, 1, sizeof *object);
    if (!object)
        return FAIL_MEMORY(m->err);
    *object = value;
    return append(m, &m->stack, object);
}

static gander_status push_integer(Machine *m, int64_t value)
{
    return push(m, (Object){OBJECT_INTEGER, .integer = value});
}

static gander_status push_long(Machine *m, size_t width)
{
    return width <= 8 ? push_integer(m, cursor_signed(&m->cursor, width)) : malformed(m);
}

static gander_status push_text(Machine *m, ObjectKind kind, const void *bytes, size_t length)
{
    const char *text = arena_string(m->arena, bytes, length);
    return text ? push(m, (Object){kind, .text = text, .length = length}) : FAIL_MEMORY(m->err);
}

static gander_status push_string(Machine *m, size_t length)
{
    const uint8_t *bytes = cursor_bytes(&m->cursor, length);
    return bytes ? push_text(m, OBJECT_STRING, bytes, length) : malformed(m);
}

static gander_status push_line(Machine *m)
{
    const uint8_t *end = memchr(m->cursor.at, '\n', m->cursor.left);
    if (!end)
        return malformed(m);
    TRY(push_string(m, (size_t)(end - m->cursor.at)));
    cursor_bytes(&m->cursor, 1);
    return GANDER_OK;
}

/* Replaces a module's name and a name within it by the global that they make. */
static gander_status make_global(Machine *m)
{
    const Object *name = pop(m, OBJECT_STRING), *module = pop(m, OBJECT_STRING);
    if (!name || !module)
        return malformed(m);
    char global[208];
    snprintf(global, sizeof global, "%.100s.%.100s", module->text, name->text);
    if (strcmp(global, "collections.OrderedDict") != 0 && !m->allowed(global))
        return FAIL(m->err, GANDER_ERROR_UNSUPPORTED,
                    "the pickle names %s, but gander reads only plain tensors and runs no code; "
                    "use a safetensors file, or one saved from a state_dict()",
                    global);
    return push_text(m, OBJECT_GLOBAL, global, strlen(global));
}

static gander_status record_call(Machine *m)
{
    const Object *arguments = pop(m, OBJECT_TUPLE), *callable = pop(m, OBJECT_GLOBAL);
    if (!arguments || !callable)
        return malformed(m);
    if (strcmp(callable->text, "collections.OrderedDict") == 0 && arguments->length == 0)
        return push(m, (Object){OBJECT_DICT});
    return push(m, (Object){OBJECT_CALL, .text = callable->text, .items = arguments->items,
                            .length = arguments->length});
}

static gander_status record_persistent(Machine *m)
{
    const Object *id = pop(m, OBJECT_TUPLE);
    return id ? push(m, (Object){OBJECT_PERSISTENT, .items = id->items, .length = id->length})
              : malformed(m);
}

/* Removes the topmost mark, and counts the objects above it. SIZE_MAX if there is none. */
static size_t unmark(Machine *m)
{
    size_t count = 0;
    while (peek(m, count))
        count++;
    if (count == m->stack.length)
        return SIZE_MAX;
    Object **mark = &m->stack.items[--m->stack.length - count];
    memmove(mark, mark + 1, count * sizeof(Object *));
    return count;
}

/* Moves the top `count` objects to the end of `list`. */
static gander_status move_into(Machine *m, Object *list, size_t count)
{
    for (size_t depth = count; depth-- > 0;) {
        Object *item = peek(m, depth);
        if (!item)
            return malformed(m);
        TRY(append(m, list, item));
    }
    m->stack.length -= count;
    return GANDER_OK;
}

static gander_status make_tuple(Machine *m, size_t count)
{
    Object tuple = {OBJECT_TUPLE};
    TRY(move_into(m, &tuple, count));
    return push(m, tuple);
}

/* Moves the top `count` objects into the list or dict below them. */
static gander_status extend(Machine *m, ObjectKind kind, size_t count)
{
    Object *target = peek(m, count);
    if (!target || target->kind != kind || (kind == OBJECT_DICT && count % 2))
        return malformed(m);
    return move_into(m, target, count);
}

/* Picklers number their memos in order, which keeps a huge index from costing memory. */
static gander_status remember(Machine *m, size_t index)
{
    Object *top = peek(m, 0);
    return top && index == m->memo.length ? append(m, &m->memo, top) : malformed(m);
}

static gander_status recall(Machine *m, size_t index)
{
    return index < m->memo.length ? append(m, &m->stack, m->memo.items[index]) : malformed(m);
}

static gander_status run(Machine *m, Opcode opcode)
{
    Cursor *in = &m->cursor;
    switch (opcode) {
    case FRAME: /* A hint for buffering. */
        cursor_bytes(in, 8);
        return GANDER_OK;
    case MARK:
        return append(m, &m->stack, NULL);
    case BINFLOAT:
        cursor_bytes(in, 8);
        return push(m, (Object){OBJECT_OTHER});
    case NONE:
        return push(m, (Object){OBJECT_OTHER});
    case NEWTRUE:
    case NEWFALSE:
        return push_integer(m, opcode == NEWTRUE);
    case BININT1:
    case BININT2:
        return push_integer(m, (int64_t)cursor_unsigned(in, opcode == BININT1 ? 1 : 2));
    case BININT:
        return push_long(m, 4);
    case LONG1:
        return push_long(m, cursor_unsigned(in, 1));
    case SHORT_BINUNICODE:
    case BINUNICODE:
        return push_string(m, cursor_unsigned(in, opcode == BINUNICODE ? 4 : 1));
    case EMPTY_TUPLE:
        return make_tuple(m, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return make_tuple(m, opcode - TUPLE1 + 1);
    case TUPLE:
        return make_tuple(m, unmark(m));
    case EMPTY_LIST:
        return push(m, (Object){OBJECT_LIST});
    case APPEND:
    case APPENDS:
        return extend(m, OBJECT_LIST, opcode == APPEND ? 1 : unmark(m));
    case EMPTY_DICT:
        return push(m, (Object){OBJECT_DICT});
    case SETITEM:
    case SETITEMS:
        return extend(m, OBJECT_DICT, opcode == SETITEM ? 2 : unmark(m));
    case BINPUT:
    case LONG_BINPUT:
        return remember(m, cursor_unsigned(in, opcode == BINPUT ? 1 : 4));
    case MEMOIZE:
        return remember(m, m->memo.length);
    case BINGET:
    case LONG_BINGET:
        return recall(m, cursor_unsigned(in, opcode == BINGET ? 1 : 4));
    case GLOBAL:
        TRY(push_line(m));
        TRY(push_line(m));
        return make_global(m);
    case STACK_GLOBAL:
        return make_global(m);
    case REDUCE:
        return record_call(m);
    case BINPERSID:
        return record_persistent(m);
    case BUILD: /* Sets attributes, such as a state dict's _metadata, which nothing here reads. */
        return pop(m, OBJECT_DICT) ? GANDER_OK : malformed(m);
    default:
        return FAIL(m->err, GANDER_ERROR_UNSUPPORTED,
                    "the pickle has opcode 0x%02x at byte %zu, which plain tensors do not need; "
                    "use a safetensors file, or one saved from a state_dict()",
                    (unsigned)opcode, m->position);
    }
}

gander_status pickle_read(const uint8_t *bytes, size_t size, bool (*allowed)(const char *global),
                          Arena *arena, const Object **out, gander_error *err)
{
    Machine m = {{bytes, size}, .allowed = allowed, .arena = arena, .err = err};
    if (cursor_unsigned(&m.cursor, 1) != PROTO || cursor_unsigned(&m.cursor, 1) > 5)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the pickle is not of protocol 2 to 5; save it again with PyTorch's defaults");
    for (;;) {
        m.position = size - m.cursor.left;
        Opcode opcode = (Opcode)cursor_unsigned(&m.cursor, 1);
        if (m.cursor.overrun)
            return FAIL_DAMAGED(err, "the pickle ends too soon");
        if (opcode == STOP)
            break;
        TRY(run(&m, opcode));
    }
    *out = peek(&m, 0);
    return *out ? GANDER_OK : malformed(&m);
}
