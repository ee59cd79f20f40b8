/* Reading the fields of a JSON request. A Field knows its path, such as messages[2].content, and an
 * error about it begins with that path in quotes. Only the first error is kept, so a caller can
 * read a whole request and check once. A field that is null, or that was refused, reads as absent.
 */
#ifndef BASE_JSON_FIELD_H
#define BASE_JSON_FIELD_H

#include "base/json.h"

typedef struct Field {
    json_object *value; /* NULL if it is absent. */
    gander_error *err;  /* Never NULL. Its status is GANDER_OK until something is refused. */
    char path[96];
} Field;

/* A member of any type, one that has `type` if it is present, and one that must be present. */
Field field_member(Field object, const char *key);
Field field_optional(Field object, const char *key, json_type type);
Field field_required(Field object, const char *key, json_type type);

/* The count is 0 for anything but a list, and after an error, which therefore ends every loop. */
size_t field_count(Field list);
Field field_object_at(Field list, size_t index);

bool field_flag(Field object, const char *key, bool fallback);
double field_number(Field object, const char *key, double least, double most, double fallback);
int64_t field_integer(Field object, const char *key, int64_t least, int64_t most, int64_t fallback);

/* The bytes are NULL if there is no such string. Otherwise a NUL follows them. */
Text field_text(Field object, const char *key);
Text field_required_text(Field object, const char *key);

/* Which of `words`, a list that ends with NULL, the field is. It is -1 if absent or refused. */
int field_choice(Field field, const char *const *words);

/* Records an error that consists of the field's path and then the formatted text. */
void field_refuse(Field field, gander_status status, const char *format, ...) PRINTF_LIKE(3);

/* Records that the field must be what is `expected`, and what it is instead. */
void field_expected(Field field, const char *expected);

/* Refuses those of `keys`, a list that ends with NULL, that are neither false nor empty. */
void field_refuse_unsupported(Field object, const char *const *keys);

#endif
