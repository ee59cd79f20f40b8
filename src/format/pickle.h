/* Reading a Python pickle as data. Where Python would call something, this records the call. */
#ifndef FORMAT_PICKLE_H
#define FORMAT_PICKLE_H

#include "base/memory.h"

typedef enum ObjectKind {
    OBJECT_OTHER,   /* None or a float: nothing that describes a tensor. */
    OBJECT_INTEGER, /* Or a bool. */
    OBJECT_STRING,
    OBJECT_GLOBAL, /* `text` is "module.name". */
    OBJECT_TUPLE,
    OBJECT_LIST,
    OBJECT_DICT,       /* Items alternate between key and value. Also an OrderedDict. */
    OBJECT_CALL,       /* `text` is the global, and the items are its arguments. */
    OBJECT_PERSISTENT, /* The items of a tuple that identifies something outside the pickle. */
} ObjectKind;

/* Objects can be shared, and can contain themselves. */
typedef struct Object {
    ObjectKind kind;
    int64_t integer;
    const char *text; /* Ends in NUL. */
    struct Object **items;
    size_t length, capacity; /* Of the text of a string, or else of the items. */
} Object;

/* Reads protocols 2 to 5 into `arena`, and refuses any global that is not `allowed`. */
gander_status pickle_read(const uint8_t *bytes, size_t size, bool (*allowed)(const char *global),
                          Arena *arena, const Object **out, gander_error *err);

#endif
