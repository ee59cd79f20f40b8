#include "grammar/schema.h"

#include "base/utf8.h"
#include "grammar/compiler.h"
#include "grammar/json_syntax.h"
#include "text/unicode.h"

enum { MAX_SCHEMA_SIZE = 4 << 20 };

static NodeId compile(GrammarBuilder *b, json_object *schema, const char *name, unsigned types)
{
    Compiler c = {{b, schema, name}};
    Shape root = {0};
    shape_add(&c.d, &root, schema);
    NodeId rule = compile_terms(&c, &root, types);
    compiler_finish(&c);
    return rule;
}

NodeId schema_values(GrammarBuilder *b, json_object *schema)
{
    return compile(b, schema, NULL, TYPE_ANY);
}

NodeId schema_arguments(GrammarBuilder *b, json_object *schema, const char *name)
{
    return compile(b, schema, name, TYPE_OBJECT);
}

static gander_status parse_schema(Text text, json_object **out, gander_error *err)
{
    if (text.length > MAX_SCHEMA_SIZE)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the schema has %zu bytes, and the most is %d MiB; shorten it", text.length,
                    MAX_SCHEMA_SIZE >> 20);
    text = utf8_skip_mark(text);
    TRY(utf8_check(text, "the schema", err));
    Text word = text_trim_end(text_trim_start(text));
    bool is_true = text_equals(word, text_of("true"));
    if (!is_true && !text_equals(word, text_of("false")))
        return json_parse(text.bytes, text.length, "the schema", out, err);
    return (*out = json_object_new_boolean(is_true)) ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status gander_grammar_from_schema(const char *json, size_t length, gander_grammar **out,
                                         gander_error *err)
{
    *out = NULL;
    json_object *schema;
    TRY(parse_schema(json ? (Text){json, length} : text_of(""), &schema, err));
    GrammarBuilder b;
    grammar_begin(&b, err);
    NodeId root = grammar_gap(&b, schema_values(&b, schema));
    json_object_put(schema);
    return grammar_finish(&b, root, out);
}
