#include "grammar/schema.h"

#include "grammar/expansion.h"
#include "grammar/json_syntax.h"
#include "grammar/multiples.h"
#include "grammar/string_shapes.h"
#include "text/unicode.h"

#include <math.h>
#include <stdio.h>

/* Only `d` needs to be set at first. */
typedef struct Compiler {
    Document d;
    Memo rules; /* By their terms, so that each is made once and may recur. */
} Compiler;

/* Names a rule: for a shape with its choices made, or else for terms that are yet to expand. */
typedef struct RuleKey {
    uint32_t types; /* UNEXPANDED for the latter. With AS_KEYWORDS, only the root may use it. */
    uint32_t numbers[MAX_TERMS];
} RuleKey;

enum { UNEXPANDED = TYPE_ANY + 1, AS_KEYWORDS = 2 * UNEXPANDED };

/* The rule's place in c->rules, where a new one is NEVER. */
static bool find_rule(Compiler *c, const Shape *shape, unsigned types, uint32_t *index)
{
    RuleKey key = {types};
    size_t count = 0;
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        size_t at = 0;
        while (at < count && key.numbers[at] != term->number)
            at++;
        if (at == count && (term->constrains || (types == UNEXPANDED && term->combines)))
            key.numbers[count++] = term->number;
    }
    return grammar_spend(c->d.b, 16 + shape->count) &&
           memo_find(c->d.b, &c->rules, &key, (1 + count) * sizeof(uint32_t), index);
}

/* A value within an array or object. Its rule is only declared, so nesting takes no stack. */
static NodeId inner_value(Compiler *c, Shape terms, NodeId next)
{
    uint32_t index;
    if (!find_rule(c, &terms, UNEXPANDED, &index))
        return NEVER;
    if (!c->rules.values[index].number)
        c->rules.values[index].number = grammar_declare(c->d.b);
    return grammar_repeat(c->d.b, c->rules.values[index].number, (Count){1, 1}, next);
}

/* ---- Arrays ---- */

static NodeId array_rule(Compiler *c, const Shape *shape, Count count)
{
    GrammarBuilder *b = c->d.b;
    bool is_set = false;
    for (size_t i = 0; i < shape->count; i++)
        is_set |= shape->terms[i]->is_set;
    b->grammar.has_dead_ends |= is_set;
    uint8_t item_end = is_set ? MARK_ITEM_END : 0;
    /* The first item has no comma, so it too stands apart. */
    size_t n_first = min_size(max_size(shape_n_first_items(shape), 1), count.most);
    NodeId close = grammar_gap(b, grammar_marked(b, text_of("]"), MARK_CLOSE | item_end, DONE));
    NodeId other = grammar_gap(b, inner_value(c, shape_of_item(&c->d, shape, n_first), DONE));
    other = grammar_marked(b, text_of(","), item_end, other);
    NodeId rest = grammar_repeat(b, other, count_after(count, (uint32_t)n_first), close);
    for (size_t i = n_first; i-- > 0 && !b->status;) {
        rest = grammar_gap(b, inner_value(c, shape_of_item(&c->d, shape, i), rest));
        if (i)
            rest = grammar_marked(b, text_of(","), item_end, rest);
        if (i >= count.least)
            rest = grammar_either(b, rest, close);
    }
    return grammar_marked(b, text_of("["), MARK_OPEN | (is_set ? MARK_SET_START : 0), rest);
}

/* ---- Objects ---- */

/* The standard allows other properties by default. But an author who lists properties or patterns,
 * and says nothing of others, hardly wants a model to invent some. */
static bool invites_others(const Shape *shape)
{
    bool lists = false, invites = false;
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        lists |= term->properties || term->pattern_properties;
        invites |= term->other_properties || term->unevaluated_properties;
    }
    return invites || !lists;
}

/* The keys that an object does not name, and that match some of its patterns but not the rest. */
typedef struct OtherKeys {
    Text *avoided;
    size_t n_avoided;
    TextTest *tests; /* One for each pattern, and room for one more. */
    size_t n_patterns;
    NodeId any;
} OtherKeys;

/* The shape is one of "propertyNames". */
static void add_keys(Document *d, const Shape *shape, void *user)
{
    OtherKeys *k = user;
    GrammarBuilder *b = d->b;
    Limits limits = shape_declared_limits(shape);
    if (!(limits.types & TYPE_STRING))
        return;
    if (!k->n_patterns && strings_are_free(shape) && !shape_listing(shape).term &&
        !limits.length.least && limits.length.most == UNBOUNDED) {
        k->any = grammar_either(b, k->any, grammar_other_key(b, k->avoided, k->n_avoided, DONE));
        return;
    }
    b->grammar.has_dead_ends = true;
    size_t n_tests = k->n_patterns;
    if (k->n_avoided)
        k->tests[n_tests++] =
            (TextTest){regex_of_texts(b, k->avoided, k->n_avoided, &d->arena), true};
    NodeId key = key_contents(d, shape, k->tests, n_tests);
    key = grammar_start_key(b, grammar_call(b, key, grammar_end_key(b, DONE)));
    k->any = grammar_either(b, k->any, key);
}

/* A member whose key matches just the patterns of `key`. */
static NodeId other_member(Compiler *c, const Shape *shape, const Properties *properties, Key key)
{
    Document *d = &c->d;
    Shape value = shape_of_member(d, shape, key), names = {0};
    if (!shape_declared_limits(&value).types)
        return NEVER;
    const Interner *patterns = &properties->patterns;
    OtherKeys k = {mem_alloc(properties->names.count, sizeof(Text)), 0,
                   mem_alloc(patterns->count + 1, sizeof(TextTest)), patterns->count};
    if (!k.avoided || !k.tests) {
        free(k.avoided);
        free(k.tests);
        return grammar_fail_memory(d->b);
    }
    const Regex *matched = NULL;
    for (size_t i = 0; i < patterns->count && !d->b->status; i++) {
        bool matches = key_has_pattern(key, patterns->keys[i]);
        k.tests[i] =
            (TextTest){document_regex(d, shape->terms[0], patterns->keys[i], !matches), !matches};
        matched = matches ? k.tests[i].regex : matched;
    }
    for (size_t i = 0; i < properties->names.count && !d->b->status; i++)
        if (!matched || regex_accepts(d->b, matched, properties->names.keys[i]))
            k.avoided[k.n_avoided++] = properties->names.keys[i];
    for (size_t i = 0; i < shape->count; i++)
        shape_add(d, &names, term_within(d, shape->terms[i], shape->terms[i]->names));
    shape_expand(d, &names, TYPE_STRING, add_keys, &k);
    free(k.avoided);
    free(k.tests);
    return grammar_call(d->b, k.any, inner_value(c, value, DONE));
}

/* Any member that the object does not name. With many patterns, its key may match only one. */
static NodeId other_members(Compiler *c, const Shape *shape, const Properties *properties,
                            Count count)
{
    enum { MAX_OVERLAPPING = 3 };
    const Interner *patterns = &properties->patterns;
    NodeId any = NEVER;
    if (invites_others(shape) || (!patterns->count && count.least > properties->names.count))
        any = other_member(c, shape, properties, (Key){0});
    bool may_overlap = patterns->count <= MAX_OVERLAPPING;
    size_t n_kinds = may_overlap ? (1u << patterns->count) - 1 : patterns->count;
    for (size_t kind = 1; kind <= n_kinds && !c->d.b->status; kind++) {
        Text matched[MAX_OVERLAPPING];
        Key key = {.patterns = matched};
        for (size_t i = 0; i < patterns->count; i++)
            if (may_overlap ? kind >> i & 1 : kind == i + 1)
                matched[key.n_patterns++] = patterns->keys[i];
        any = grammar_either(c->d.b, any, other_member(c, shape, properties, key));
    }
    c->d.b->grammar.has_dead_ends |= any && count.least > 1;
    return any;
}

/* The most members that need to be counted, of those that an object names. */
static uint32_t most_counted(Count count, size_t n_names)
{
    return (uint32_t)min_size(n_names, count.most == UNBOUNDED ? count.least : count.most);
}

/* What may come once some members have been written. */
typedef struct Rest {
    NodeId members; /* After a comma, or the opening brace. */
    NodeId after;   /* After a member. */
} Rest;

static int lower_case(char byte)
{
    return byte >= 'A' && byte <= 'Z' ? byte - 'A' + 'a' : (uint8_t)byte;
}

/* As Jinja's dictsort has it, which ignores case. */
static int by_name(const void *a, const void *b, void *names)
{
    Text one = ((Text *)names)[*(const uint32_t *)a], other = ((Text *)names)[*(const uint32_t *)b];
    int order = 0;
    for (size_t i = 0; !order && i <= min_size(one.length, other.length); i++) /* With the NUL. */
        order = lower_case(one.bytes[i]) - lower_case(other.bytes[i]);
    return order ? order : text_compare(one, other);
}

/* The numbers of the properties, in the order in which they are written. The caller frees it. */
static uint32_t *written_order(const GrammarBuilder *b, const Interner *names)
{
    uint32_t *order = mem_alloc(names->count, sizeof *order);
    for (uint32_t i = 0; order && i < names->count; i++)
        order[i] = i;
    if (order && b->notation == NOTATION_GEMMA)
        sort_with(order, names->count, sizeof *order, by_name, names->keys);
    return order;
}

static NodeId members_rule(Compiler *c, const Shape *shape, const Properties *properties,
                           Count count)
{
    GrammarBuilder *b = c->d.b;
    NodeId other = other_members(c, shape, properties, count);
    if (!other && count.most >= properties->names.count)
        count.most = UNBOUNDED;
    uint32_t top = most_counted(count, properties->names.count);
    Rest *rests = mem_alloc(top + 1, sizeof *rests); /* By the number of members so far. */
    uint32_t *order = written_order(b, &properties->names);
    if (!rests || !order) {
        free(rests);
        free(order);
        return grammar_fail_memory(b);
    }
    NodeId close = grammar_close_object(b, DONE), more = grammar_comma(b, other);
    for (uint32_t n = 0; n <= top; n++) {
        rests[n].after = grammar_repeat(b, more, count_after(count, n), close);
        if (n < count.most)
            rests[n].members =
                grammar_call(b, other, grammar_repeat(b, more, count_after(count, n + 1), close));
    }
    bool may_close = true;
    for (size_t i = properties->names.count; i-- > 0 && grammar_spend(b, top);) {
        Text name = properties->names.keys[order[i]];
        bool is_required = properties->is_required[order[i]];
        Shape value = shape_of_member(&c->d, shape, (Key){name.bytes});
        NodeId member = grammar_key(b, name, inner_value(c, value, top ? DONE : rests[0].after));
        may_close &= !is_required;
        for (uint32_t n = 0; n <= min_size(top, i); n++) {
            NodeId own = top ? grammar_call(b, member, rests[min_size(n + 1, top)].after) : member;
            rests[n].members = grammar_either(b, n < count.most ? own : NEVER,
                                              is_required ? NEVER : rests[n].members);
            rests[n].after = grammar_either(b, grammar_comma(b, rests[n].members),
                                            may_close && n >= count.least ? close : NEVER);
        }
    }
    NodeId members = rests[0].members;
    free(rests);
    free(order);
    if (!may_close || count.least)
        return members;
    return grammar_either(
        b, members,
        grammar_marked(b, text_of(b->notation == NOTATION_KEYWORDS ? ")" : "}"), MARK_CLOSE, DONE));
}

static NodeId object_rule(Compiler *c, const Shape *shape, Count count)
{
    Properties properties = shape_properties(&c->d, shape);
    NodeId members = c->d.b->status ? NEVER : members_rule(c, shape, &properties, count);
    properties_free(&properties);
    return grammar_open_object(c->d.b, members);
}

/* ---- Numbers ---- */

static NodeId numbers_between(Document *d, const Shape *shape, unsigned types, Bound low,
                              Bound high)
{
    double divisors[MAX_TERMS];
    Multiples multiples = {low, high, divisors, 0, types & TYPE_INTEGER, types & TYPE_FRACTION};
    for (size_t i = 0; i < shape->count; i++)
        if (shape->terms[i]->divisor)
            divisors[multiples.n_divisors++] = json_object_get_double(shape->terms[i]->divisor);
    if (multiples.n_divisors || !(types & TYPE_INTEGER))
        return grammar_multiples(d->b, &multiples);
    return (types & TYPE_FRACTION ? grammar_number : grammar_integer)(d->b, low, high, DONE);
}

/* The least number above `floor` that the shape must avoid, or infinity. */
static long double next_unfit(Document *d, const Shape *shape, long double floor)
{
    long double least = INFINITY;
    for (size_t i = 0; i < shape->count; i++) {
        Listing listing = term_listing(shape->terms[i]->unfit);
        for (size_t n = 0; n < listing.count && grammar_spend(d->b, 1); n++) {
            json_object *value = listing_value(listing, n);
            if (type_of_value(value) & TYPE_NUMBER && number_value(value) > floor)
                least = fminl(least, number_value(value));
        }
    }
    return least;
}

static NodeId number_rule(Document *d, const Shape *shape, unsigned types, Limits limits)
{
    NodeId any = NEVER;
    for (long double gap = -INFINITY; gap < INFINITY && !d->b->status;) {
        Limits part = no_limits;
        part.low = (Bound){gap, true};
        gap = next_unfit(d, shape, gap);
        part.high = (Bound){gap, true};
        limits_narrow(&part, &limits);
        any = grammar_either(d->b, any, numbers_between(d, shape, types, part.low, part.high));
    }
    return any;
}

/* ---- Values ---- */

/* Gets the listed value at `index`, and says whether the shape allows it. */
static bool allowed_value(Document *d, const Shape *shape, size_t index, json_object **value)
{
    *value = listing_value(shape_listing(shape), index);
    return listed_value_fits(d, shape, *value);
}

static NodeId listed_rule(Compiler *c, const Shape *shape, unsigned types)
{
    NodeId any = NEVER;
    json_object *value;
    for (size_t i = 0, count = shape_listing(shape).count; i < count; i++)
        if (allowed_value(&c->d, shape, i, &value) && type_of_value(value) & types)
            any = grammar_either(c->d.b, any, grammar_constant(c->d.b, value, DONE));
    return any;
}

/* What is left of the types other than strings and numbers, beside the values to avoid. */
typedef struct Spared {
    unsigned types;
    bool booleans[2];
} Spared;

static Spared spared_of(Document *d, const Shape *shape, unsigned types)
{
    Spared spared = {types, {types & TYPE_BOOLEAN, types & TYPE_BOOLEAN}};
    for (size_t i = 0; i < shape->count; i++) {
        Listing listing = term_listing(shape->terms[i]->unfit);
        for (size_t n = 0; n < listing.count && grammar_spend(d->b, 1); n++) {
            json_object *value = listing_value(listing, n);
            spared.types &= ~type_of_value(value);
            if (type_of_value(value) == TYPE_BOOLEAN)
                spared.booleans[json_object_get_boolean(value)] = false;
        }
    }
    return spared;
}

static NodeId typed_rule(Compiler *c, const Shape *shape, unsigned types)
{
    GrammarBuilder *b = c->d.b;
    Limits limits = shape_limits(shape);
    Spared spared = spared_of(&c->d, shape, types);
    NodeId any = spared.types & TYPE_NULL ? grammar_word(b, "null", DONE) : NEVER;
    if (spared.booleans[true])
        any = grammar_either(b, any, grammar_word(b, "true", DONE));
    if (spared.booleans[false])
        any = grammar_either(b, any, grammar_word(b, "false", DONE));
    if (types & TYPE_NUMBER)
        any = grammar_either(b, any, number_rule(&c->d, shape, types, limits));
    if (types & TYPE_STRING) {
        NodeId contents = string_contents(&c->d, shape, string_spelling(b), grammar_quote(b, DONE));
        any = grammar_either(b, any, grammar_quote(b, contents));
    }
    if (types & TYPE_STRING && b->notation == NOTATION_PYTHON) {
        NodeId contents = string_contents(&c->d, shape, SPELL_PYTHON, grammar_text(b, "'", DONE));
        any = grammar_either(b, any, grammar_text(b, "'", contents));
    }
    if (spared.types & TYPE_ARRAY)
        any = grammar_either(b, any, array_rule(c, shape, limits.n_items));
    if (spared.types & TYPE_OBJECT)
        any = grammar_either(b, any, object_rule(c, shape, limits.n_properties));
    return any;
}

/* A rule for the JSON values of `types` that fit a shape whose choices are all made. */
static NodeId compile_shape(Compiler *c, const Shape *shape, unsigned types)
{
    types &= shape_limits(shape).types;
    uint32_t index;
    if (!find_rule(c, shape, types | (c->d.b->notation == NOTATION_KEYWORDS ? AS_KEYWORDS : 0),
                   &index))
        return NEVER;
    if (!c->rules.values[index].number) {
        NodeId rule =
            shape_listing(shape).term ? listed_rule(c, shape, types) : typed_rule(c, shape, types);
        c->rules.values[index].number = rule; /* Only now, as the array may have moved. */
    }
    return c->rules.values[index].number;
}

typedef struct Union {
    Compiler *c;
    unsigned types;
    NodeId any;
} Union;

static void add_to_union(Document *d, const Shape *shape, void *user)
{
    Union *u = user;
    u->any = grammar_either(d->b, u->any, compile_shape(u->c, shape, u->types));
}

/* The same for all the shapes that some terms expand to. */
static NodeId compile_terms(Compiler *c, const Shape *terms, unsigned types)
{
    Union u = {c, types};
    shape_expand(&c->d, terms, types, add_to_union, &u);
    return u.any;
}

/* Defines the rules that are still only declared, and frees the compiler. */
static void compiler_finish(Compiler *c)
{
    for (size_t i = 0; i < c->rules.keys.count && !c->d.b->status; i++) {
        const uint32_t *key = (const uint32_t *)c->rules.keys.keys[i].bytes;
        if (key[0] != UNEXPANDED)
            continue;
        Shape terms = {.count = c->rules.keys.keys[i].length / sizeof *key - 1};
        for (size_t n = 0; n < terms.count; n++)
            terms.terms[n] = c->d.terms.values[key[1 + n]].pointer;
        NodeId rule = compile_terms(c, &terms, TYPE_ANY);
        grammar_define(c->d.b, c->rules.values[i].number, rule);
    }
    memo_free(&c->rules);
    document_free(&c->d);
}

enum { MAX_SCHEMA_SIZE = 4 << 20 };

static NodeId compile(GrammarBuilder *b, json_object *schema, const char *name, unsigned types)
{
    Compiler c = {{b, schema, name}};
    Shape root = {0};
    shape_add(&c.d, &root, document_term(&c.d, schema, false));
    NodeId rule = compile_terms(&c, &root, types);
    if (b->notation == NOTATION_KEYWORDS) /* The values are only declared so far. */
        b->notation = NOTATION_PYTHON;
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
    grammar_begin(&b, "the schema", err);
    NodeId root = grammar_gap(&b, schema_values(&b, schema));
    json_object_put(schema);
    return grammar_finish(&b, root, out);
}

/* Arguments as one tag for each property, in which a string is raw text. */

typedef struct TagCompiler {
    Compiler c;
    const ParameterTags *tags;
    NodeId any; /* The runs of tags so far. */
    Interner names, typed_names;
} TagCompiler;

/* The values of one property. */
typedef struct Values {
    TagCompiler *w;
    NodeId json, text;
    unsigned some, whole; /* The types of which it allows some values, and all. */
    /* Raw text that begins so could be read as a value that the schema does not allow. */
    char misleading[32];
} Values;

static void add_json(Document *d, const Shape *shape, void *user)
{
    Values *v = user;
    Limits limits = shape_limits(shape);
    Listing listing = shape_listing(shape);
    NodeId rule = compile_shape(&v->w->c, shape, TYPE_ANY & ~TYPE_STRING);
    v->json = grammar_either(d->b, v->json, rule);
    json_object *value;
    for (size_t i = 0; i < listing.count; i++)
        if (allowed_value(d, shape, i, &value))
            v->some |= type_of_value(value);
    v->whole |= v->some & TYPE_NULL;
    if (!listing.term) {
        v->some |= limits.types;
        unsigned whole = spared_of(d, shape, limits.types).types;
        if ((whole & TYPE_NUMBER) != (limits.types & TYPE_NUMBER) || !(whole & TYPE_INTEGER))
            limits.described |= TYPE_NUMBER;
        v->whole |= whole & (TYPE_NULL | TYPE_BOOLEAN | (TYPE_NUMBER & ~limits.described));
    }
}

static void find_misleading(Values *v)
{
    static const struct {
        unsigned types;
        const char *first_bytes;
    } starts[] = {
        {TYPE_BOOLEAN, "tfTF"},
        {TYPE_NUMBER, "-0123456789"},
        {TYPE_ARRAY, "["},
        {TYPE_OBJECT, "{"},
    };
    char *end = v->misleading;
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (v->some & ~v->whole & starts[i].types)
            end += sprintf(end, "%s", starts[i].first_bytes);
    if (end > v->misleading)
        sprintf(end, " \t\r\n");
}

static NodeId free_text(GrammarBuilder *b, Count length, const char *misleading)
{
    CodeRange ranges[sizeof((Values *)0)->misleading];
    CharacterSet first = {ranges, strlen(misleading), .is_negated = true};
    for (size_t i = 0; i < first.count; i++)
        ranges[i] = (CodeRange){misleading[i], misleading[i]};
    NodeId rest =
        length.most ? grammar_characters(b, count_after(length, 1), SPELL_RAW, DONE) : NEVER;
    return grammar_either(b, grammar_character(b, first, SPELL_RAW, rest),
                          length.least ? NEVER : DONE);
}

static NodeId listed_text(Document *d, const Shape *shape, const char *misleading)
{
    NodeId any = NEVER;
    json_object *value;
    for (size_t i = 0, count = shape_listing(shape).count; i < count; i++) {
        if (!allowed_value(d, shape, i, &value) || type_of_value(value) != TYPE_STRING)
            continue;
        Text text = json_text(value);
        if (!text.length || !strchr(misleading, text.bytes[0]))
            any = grammar_either(d->b, any, grammar_spelled(d->b, text, SPELL_RAW, DONE));
    }
    return any;
}

static void add_text(Document *d, const Shape *shape, void *user)
{
    Values *v = user;
    Limits limits = shape_limits(shape);
    NodeId rule = NEVER;
    if (!(limits.types & TYPE_STRING))
        return;
    if (shape_listing(shape).term)
        rule = listed_text(d, shape, v->misleading);
    else if (strings_are_free(shape))
        rule = free_text(d->b, limits.length, v->misleading);
    else if (!v->misleading[0] || !strings_have_pattern(shape)) /* No format is also JSON. */
        rule = string_contents(d, shape, SPELL_RAW, DONE);
    v->text = grammar_either(d->b, v->text, rule);
}

/* Templates that print values without their type print these as Python does. */
static NodeId python_words(GrammarBuilder *b, const Values *v)
{
    NodeId any = v->whole & TYPE_NULL ? grammar_text(b, "None", DONE) : NEVER;
    if (!(v->whole & TYPE_BOOLEAN))
        return any;
    any = grammar_either(b, any, grammar_text(b, "True", DONE));
    return grammar_either(b, any, grammar_text(b, "False", DONE));
}

/* In a format that does not mark types, the parser gets a value's type from its name alone. So each
 * name may have only one. */
static void check_one_typing(TagCompiler *w, Text name, unsigned types)
{
    Document *d = &w->c.d;
    struct {
        uint32_t name, types;
    } typed = {.types = types};
    uint32_t number;
    if (!intern(&w->names, name.bytes, name.length, &typed.name) ||
        !intern(&w->typed_names, &typed, sizeof typed, &number))
        grammar_fail_memory(d->b);
    else if (w->typed_names.count > w->names.count)
        document_fail(d, d->root, GANDER_ERROR_UNSUPPORTED,
                      "the branches of \"anyOf\" or \"oneOf\" give \"%.*s\" different types, which "
                      "this model's format cannot tell apart; rename one",
                      TEXT_SHOWN(name));
}

static NodeId parameter(TagCompiler *w, const Shape *object, Text name, NodeId next)
{
    GrammarBuilder *b = w->c.d.b;
    const ParameterTags *tags = w->tags;
    Shape terms = shape_of_member(&w->c.d, object, (Key){name.bytes});
    Values v = {w};
    shape_expand(&w->c.d, &terms, TYPE_ANY, add_json, &v);
    if (!tags->before_json) {
        if (v.some)
            check_one_typing(w, name, v.some);
        find_misleading(&v);
        v.json = grammar_either(b, v.json, python_words(b, &v));
    }
    shape_expand(&w->c.d, &terms, TYPE_ANY, add_text, &v);
    if (name.bytes[strcspn(name.bytes, "<>\"\n")]) /* It would end the tag. */
        return NEVER;
    next = grammar_markup(b, tags->close, next);
    NodeId text = grammar_markup(b, tags->before_text, grammar_call(b, v.text, next));
    NodeId json = grammar_markup(b, tags->before_json ? tags->before_json : tags->before_text,
                                 grammar_call(b, v.json, next));
    return grammar_markup(b, tags->open,
                          grammar_spelled(b, name, SPELL_RAW, grammar_either(b, text, json)));
}

static void add_object(Document *d, const Shape *shape, void *user)
{
    TagCompiler *w = user;
    Listing listing = shape_listing(shape);
    if (listing.term)
        document_fail(d, listing.term->schema, GANDER_ERROR_UNSUPPORTED,
                      "\"enum\" and \"const\" are not supported for whole arguments in this "
                      "model's format; list the properties");
    if (!(spared_of(d, shape, shape_limits(shape).types).types & TYPE_OBJECT))
        return;
    Properties properties = shape_properties(d, shape);
    Count count = shape_limits(shape).n_properties;
    if (count.most >= properties.names.count)
        count.most = UNBOUNDED;
    uint32_t top = most_counted(count, properties.names.count);
    NodeId *rests = mem_alloc(top + 1, sizeof *rests); /* By the number of tags so far. */
    if (!rests)
        grammar_fail_memory(d->b);
    for (uint32_t n = count.least; rests && n <= top; n++)
        rests[n] = DONE;
    for (size_t i = properties.names.count; rests && i-- > 0 && grammar_spend(d->b, top);) {
        NodeId tag = parameter(w, shape, properties.names.keys[i], DONE);
        for (uint32_t n = 0; n <= top; n++) {
            NodeId next = n < count.most ? rests[min_size(n + 1, top)] : NEVER;
            rests[n] = grammar_either(d->b, grammar_call(d->b, tag, next),
                                      properties.is_required[i] ? NEVER : rests[n]);
        }
    }
    w->any = grammar_either(d->b, w->any, rests ? rests[0] : NEVER);
    properties_free(&properties);
    free(rests);
}

NodeId schema_parameters(GrammarBuilder *b, json_object *schema, const char *name,
                         const ParameterTags *tags)
{
    TagCompiler w = {{{b, schema, name}}, tags};
    Shape root = {0};
    shape_add(&w.c.d, &root, document_term(&w.c.d, schema, false));
    shape_expand(&w.c.d, &root, TYPE_OBJECT, add_object, &w);
    compiler_finish(&w.c);
    interner_free(&w.names);
    interner_free(&w.typed_names);
    return w.any;
}
