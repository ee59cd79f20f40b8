/* A value of a request that knows its path, such as messages[2].content, for errors. */
#ifndef CHAT_CONVERSATION_FIELD_H
#define CHAT_CONVERSATION_FIELD_H

#include "chat/tools/json_text.h"

typedef struct Field {
    json_object *value; /* NULL if it is absent or null. */
    char path[96];
} Field;

Field field_member(const Field *object, const char *key);
Field field_item(const Field *list, size_t index);
size_t field_count(const Field *list); /* 0 for anything but a list. */
bool field_equals(const Field *field, const char *string);

/* Says that `field` is not what was `expected`. Returns GANDER_ERROR_ARGUMENT. */
#define FAIL_FIELD(err, field, expected) (field_blame(field, expected, err), GANDER_ERROR_ARGUMENT)
void field_blame(const Field *field, const char *expected, gander_error *err);

gander_status field_expect(const Field *field, json_type type, gander_error *err);

/* These get a member of the given type. An optional one may be absent or null. */
gander_status field_required(const Field *object, const char *key, json_type type, Field *out,
                             gander_error *err);
gander_status field_optional(const Field *object, const char *key, json_type type, Field *out,
                             gander_error *err);

#endif
