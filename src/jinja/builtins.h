/* Filters, tests, methods and global functions. Each is a row of a table. */
#ifndef JINJA_BUILTINS_H
#define JINJA_BUILTINS_H

#include "jinja/value.h"

enum { MOST_PARAMETERS = 4 };

typedef struct Arguments {
    List positional;
    Dict named;
} Arguments;

typedef struct Call {
    Value self;                /* What is filtered or tested, or has the method. */
    Value at[MOST_PARAMETERS]; /* In the order of Builtin.parameters; undefined if left out. */
    bool given[MOST_PARAMETERS];
    Arguments all; /* Their arrays do not outlive the call. */
    int variant;
} Call;

struct Builtin {
    const char *name;
    Value (*run)(Render *r, const Call *call);
    const char *parameters; /* Names with spaces between, or "*" for any arguments at all. */
    int variant;            /* Tells apart the rows that share a function. */
};

/* Each table ends with a zeroed row. */
extern const Builtin jinja_filters[], jinja_json_filters[], jinja_tests[], jinja_globals[],
    jinja_string_methods[];

/* builtins.c */
const Builtin *builtin_find(const Builtin *table, Text name);
const Builtin *builtin_method(Value self, Text name);
Value builtin_call(Render *r, const Builtin *builtin, Value self, Arguments arguments);
Value apply_filter(Render *r, Text name, Value self, Arguments arguments);
bool apply_test(Render *r, Text name, Value self, Arguments arguments);
int64_t integer_argument(Render *r, const Call *call, size_t index, int64_t fallback);
Value named_argument(Render *r, const Call *call, const char *name);

/* string_methods.c */
typedef enum Case { CASE_LOWER, CASE_UPPER, CASE_CAPITAL, CASE_TITLE, CASE_TITLE_FILTER } Case;
String string_in_case(Render *r, String string, Case wanted);
bool text_has_case(Text text, Case wanted); /* Lower or upper. */
String string_replace(Render *r, String string, String old, String with, int64_t most);
List string_lines(Render *r, String string, bool keep_ends);

/* format.c */
Value format_with_percent(Render *r, String format, Value values);
Value format_with_braces(Render *r, const Call *call);

#endif
