#include "grammar/reference.h"

#include "grammar/pointer.h"

Draft draft_of(json_object *root)
{
    static const char *const names[] = {"draft-03", "draft-04", "draft-06",
                                        "draft-07", "2019-09",  "2020-12"};
    enum { LONGEST_URI = 64 };
    Text uri = json_text(json_member(root, "$schema"));
    Draft draft = uri.length > LONGEST_URI ? DRAFT_UNNAMED : DRAFT_3;
    while (draft < DRAFT_UNNAMED && !text_search(uri, text_of(names[draft])))
        draft++;
    return draft;
}

typedef struct Index {
    GrammarBuilder *b;
    References *references;
    Draft draft;
} Index;

/* How much of `base` stays before a reference that is relative to it, as in RFC 3986. */
static size_t kept_length(const char *base, const char **reference)
{
    const char *relative = *reference, *authority = strstr(base, "://");
    if (relative[strcspn(relative, ":/#")] == ':')
        return 0;
    if (!*relative || *relative == '#')
        return strlen(base);
    size_t origin = authority ? (size_t)(authority - base) + 3 + strcspn(authority + 3, "/") : 0;
    if (*relative == '/')
        return origin;
    size_t length = strlen(base);
    for (;; relative += 3, length -= length > origin + 1) {
        while (length > origin && base[length - 1] != '/')
            length--;
        relative += strncmp(relative, "./", 2) == 0 ? 2 : 0;
        if (strncmp(relative, "../", 3) != 0)
            break;
    }
    *reference = relative;
    return length;
}

/* The result lives in the arena. NULL once the builder has failed. */
static char *resolve(const Index *index, const char *base, const char *prefix,
                     const char *reference)
{
    if (!grammar_spend(index->b, 1 + (strlen(base) + strlen(reference)) / 4))
        return NULL;
    size_t kept = *prefix ? strlen(base) : kept_length(base, &reference);
    const char *uri = arena_take(&index->references->arena,
                                 mem_printf("%.*s%s%s", (int)kept, base, prefix, reference));
    if (!uri)
        grammar_fail_memory(index->b);
    return (char *)uri;
}

/* The first value for a key stays. */
static void note(const Index *index, Memo *memo, const void *key, size_t size, void *value)
{
    uint32_t at;
    if (memo_find(index->b, memo, key, size, &at) && !memo->values[at].pointer)
        memo->values[at].pointer = value;
}

static void *look_up(const Index *index, Memo *memo, const void *key, size_t size)
{
    uint32_t at;
    return memo_find(index->b, memo, key, size, &at) ? memo->values[at].pointer : NULL;
}

/* Notes the names that a schema gives itself, and returns the base for all that is within it. */
static char *note_names(const Index *index, json_object *schema, char *base)
{
    Memo *schemas = &index->references->schemas;
    const char *id = json_member_string(schema, index->draft <= DRAFT_4 ? "id" : "$id");
    const char *anchor = json_member_string(schema, "$anchor");
    if (index->draft < DRAFT_2019 && json_member(schema, "$ref"))
        id = NULL;
    char *uri = id ? resolve(index, base, "", id) : NULL;
    if (uri) {
        size_t length = strcspn(uri, "#");
        note(index, schemas, uri, uri[length] && uri[length + 1] ? strlen(uri) : length, schema);
        uri[length] = 0;
        note(index, schemas, uri, length, schema);
        base = uri;
    }
    if (anchor && (uri = resolve(index, base, "#", anchor)))
        note(index, schemas, uri, strlen(uri), schema);
    return base;
}

/* `is_map` says that the keys of `value` are names, and not keywords. */
static void index_value(const Index *index, json_object *value, char *base, bool is_map)
{
    static const char *const data[] = {"const", "enum", "default", "examples", NULL};
    static const char *const maps[] = {"properties",   "patternProperties", "definitions", "$defs",
                                       "dependencies", "dependentSchemas",  NULL};
    if (json_object_is_type(value, json_type_array))
        for (size_t i = 0; i < json_object_array_length(value); i++)
            index_value(index, json_object_array_get_idx(value, i), base, false);
    if (!json_object_is_type(value, json_type_object))
        return;
    if (!is_map)
        base = note_names(index, value, base);
    uintptr_t address = (uintptr_t)value;
    if (json_member(value, "$ref"))
        note(index, &index->references->bases, &address, sizeof address, base);
    for (struct lh_entry *e = json_object_get_object(value)->head; e; e = e->next) {
        Text key = text_of(lh_entry_k(e));
        if (is_map || !text_is_among(key, data))
            index_value(index, lh_entry_v(e), base, !is_map && text_is_among(key, maps));
    }
}

bool reference_follow(GrammarBuilder *b, References *references, json_object *root,
                      json_object *schema, json_object **out)
{
    Index index = {b, references, draft_of(root)};
    Memo *schemas = &references->schemas;
    if (!schemas->keys.count) {
        note(&index, schemas, "", 0, root);
        index_value(&index, root, "", false);
    }
    *out = NULL;
    uintptr_t address = (uintptr_t)schema;
    const char *base = look_up(&index, &references->bases, &address, sizeof address);
    const char *uri = resolve(&index, base ? base : "", "", json_member_string(schema, "$ref"));
    if (!uri)
        return true;
    const char *fragment = uri + strcspn(uri, "#");
    json_object *resource = look_up(&index, schemas, uri, (size_t)(fragment - uri));
    if (*fragment && fragment[1] && fragment[1] != '/')
        *out = look_up(&index, schemas, uri, strlen(uri));
    else if (resource && !pointer_follow(resource, text_of(*fragment ? fragment : "#"), out))
        grammar_fail_memory(b);
    return resource;
}

void references_free(References *references)
{
    memo_free(&references->schemas);
    memo_free(&references->bases);
    arena_free(&references->arena);
}
