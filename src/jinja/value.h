/* The values that templates compute with, which behave as Python's do.
 *
 * All of them live in the arena of one Render, and only namespaces ever change. A Render keeps its
 * first failure. After it, functions return something harmless and loops end early, so that
 * callers need no checks of their own. */
#ifndef JINJA_VALUE_H
#define JINJA_VALUE_H

#include "jinja/jinja.h"

typedef struct Value Value;
typedef struct Entry Entry;
typedef struct Node Node;
typedef struct Builtin Builtin;

typedef struct Render {
    Arena arena;
    JinjaLimits limits;
    size_t steps, depth, memory;
    size_t line;
    time_t now;
    gander_status status;
    gander_error *err;
} Render;

/* A string that is being written. A zeroed Writer is empty. */
typedef struct Writer {
    char *bytes;
    uint8_t *own;
    size_t length, capacity;
} Writer;

typedef struct String {
    Text text;
    const uint8_t *own; /* As in Rendering; NULL if it is all data. */
    /* The Writer that holds a concatenation, so that the next can append in place. */
    Writer *home;
} String;

typedef struct List {
    Value *items;
    size_t count, capacity;
} List;

typedef struct Dict {
    Entry *entries; /* In the order of insertion. */
    size_t count, capacity;
} Dict;

typedef struct Scope {
    Dict names;
    struct Scope *outer;
} Scope;

typedef struct Loop {
    const Node *node;
    Scope *outer;
    List items;
    size_t index, depth;
    List last_seen; /* By loop.changed(). */
} Loop;

typedef enum Kind {
    KIND_UNDEFINED,
    KIND_NONE,
    KIND_BOOLEAN,
    KIND_INTEGER,
    KIND_REAL,
    KIND_STRING,
    KIND_LIST,
    KIND_DICT,
    KIND_NAMESPACE,
    KIND_LOOP,
    KIND_MACRO,
    KIND_BUILTIN,
} Kind;

typedef enum Flavour {
    FLAVOUR_PLAIN,
    FLAVOUR_TUPLE,
    FLAVOUR_GENERATOR, /* A list that is true even when empty. */
    FLAVOUR_MARKUP,    /* A string that escapes for HTML whatever is added to it. */
} Flavour;

struct Value {
    Kind kind;
    Flavour flavour;
    union {
        Text missing;    /* The name under which an undefined value was looked up. */
        int64_t integer; /* Also a boolean. */
        double real;
        String string;
        List list;
        Dict dict;
        Dict *attributes;
        Loop *loop;
        struct {
            const Node *node;
            Scope *outer;
        } macro;
        struct {
            const Builtin *function;
            const Value *self; /* NULL unless it is a method. */
        } builtin;
    };
};

struct Entry {
    Value key, value;
};

#define UNDEFINED ((Value){KIND_UNDEFINED})
#define NONE ((Value){KIND_NONE})
#define BOOLEAN(truth) ((Value){KIND_BOOLEAN, .integer = (truth) ? 1 : 0})
#define INTEGER(number) ((Value){KIND_INTEGER, .integer = (int64_t)(number)})
#define REAL(number) ((Value){KIND_REAL, .real = (number)})
#define STRING(content) ((Value){KIND_STRING, .string = (content)})
#define LIST(content, its_flavour) ((Value){KIND_LIST, (its_flavour), .list = (content)})
#define DICT(content) ((Value){KIND_DICT, .dict = (content)})

/* Visits a List's items until the Render fails. */
#define FOR_ITEMS(r, item, of)             \
    for (const Value *(item) = (of).items; \
         (item) && (item) < (of).items + (of).count && render_spend(r, 1); (item)++)

/* value.c */
Value render_fail(Render *r, const char *format, ...) PRINTF_LIKE(2);
Value render_fail_type(Render *r, const char *expected, Value found);
bool render_spend(Render *r, size_t steps); /* These return false after any failure. */
bool render_scan(Render *r, Text text);     /* Spends what reading `text` once costs. */
bool render_descend(Render *r);             /* If true, the caller later decrements r->depth. */
void *render_alloc(Render *r, size_t count, size_t size);

const char *value_kind_name(Value value);
bool value_is_number(Value value);
bool value_is_true(Value value);
bool value_equals(Render *r, Value a, Value b);
int value_compare(Render *r, Value a, Value b);
Value value_pair(Render *r, Value first, Value second);
int64_t expect_integer(Render *r, Value value);
double expect_real(Render *r, Value value);
String expect_string(Render *r, Value value);
List expect_iterable(Render *r, Value value);
void list_append(Render *r, List *list, Value item);
void list_extend(Render *r, List *list, List more);
List list_reversed(Render *r, List list);
Value *dict_find(Render *r, Dict dict, Value key);
void dict_append(Render *r, Dict *dict, Value key, Value value); /* The key is new. */
void dict_set(Render *r, Dict *dict, Value key, Value value);
List dict_pairs(Render *r, Dict dict);
List dict_list_values(Render *r, Dict dict);

/* Sorts `entries` by key. Equal keys keep their order. */
void entries_sort(Render *r, Entry *entries, size_t count, bool descending);

/* string.c. Offsets are in bytes. */
Value string_of_data(Text text);
Value own_string(Render *r, Text text); /* Its bytes count as the template's own. */

static inline String string_slice(String string, size_t start, size_t end)
{
    return (String){text_slice(string.text, start, end), string.own ? string.own + start : NULL};
}

String string_join(Render *r, String a, String b);
String string_strip(Render *r, String string, Value characters, bool left, bool right);
size_t text_count_characters(Text text);
size_t text_find(Text text, Text part, size_t from); /* SIZE_MAX if it is not there. */
bool is_python_space(int32_t code);
void write_string(Render *r, Writer *w, String string);
void write_own(Render *r, Writer *w, const char *text);
void write_repeated(Render *r, Writer *w, String string, int64_t times);
void write_spaces(Render *r, Writer *w, int64_t count);
String writer_string(const Writer *w);
void write_value(Render *r, Writer *w, Value value); /* As str() does. */
void write_repr(Render *r, Writer *w, Value value);
String value_string(Render *r, Value value);
Value value_escaped(Render *r, Value value); /* For HTML. */

/* json.c */
Value value_from_json(Render *r, json_object *json, const char *const *own_words, bool all_own);

/* access.c */
Value value_attribute(Render *r, Value subject, Text name);
Value value_item(Render *r, Value subject, Value key);
Value value_slice(Render *r, Value subject, Value start, Value stop, Value step);

/* operators.c */
typedef enum Operator {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_JOIN,
    OPERATOR_EQUAL,
    OPERATOR_UNEQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
} Operator;

const char *operator_spelling(Operator op);
Value operator_apply(Render *r, Operator op, Value a, Value b);

#endif
