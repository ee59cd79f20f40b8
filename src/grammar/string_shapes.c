#include "grammar/string_shapes.h"

#include "grammar/json_syntax.h"
#include "grammar/regex.h"

#define YEAR "[1-9]\\d{3}"
#define FOURTH "(0[48]|[2468][048]|[13579][26])" /* The multiples of 4 from 04 to 96. */
#define LEAP_YEAR "([1-9]\\d" FOURTH "|([2468][048]|[13579][26])00)"
#define DATE                                                                               \
    "(" YEAR                                                                               \
    "-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)" \
    "|" LEAP_YEAR "-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define HOURS "T(\\d{1,9}H(\\d{1,9}M(\\d{1,9}S)?)?|\\d{1,9}M(\\d{1,9}S)?|\\d{1,9}S)"
#define DAYS "(\\d{1,9}Y(\\d{1,9}M(\\d{1,9}D)?)?|\\d{1,9}M(\\d{1,9}D)?|\\d{1,9}D)"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[0-9a-fA-F]"
#define LABEL "[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,10})?"
#define HOST "(" LABEL "\\.){1,4}[a-zA-Z]{2,12}"
#define URI_PART "([\\w.~!$&'()*+,;=:@/?-]|%" HEX HEX ")"
#define URI                                                                     \
    "[a-z][a-z0-9]{0,15}://(" HOST "|localhost)(:[1-9]\\d{0,3})?([/?]" URI_PART \
    "{0,500})?(#" URI_PART "{0,100})?"

#define EMAIL "^[\\w+-]{1,30}(\\.[\\w+-]{1,16}){0,2}@" HOST "$"

/* Zod gives every email this pattern, which looks ahead. It matches all that EMAIL does. */
static const char zod_email[] = "^(?!\\.)(?!.*\\.\\.)([A-Za-z0-9_'+\\-\\.]*)[A-Za-z0-9_+-]@"
                                "([A-Za-z0-9][A-Za-z0-9\\-]*\\.)+[A-Za-z]{2,}$";

/* The formats of the standard. Each pattern matches a part of its format; NULL is a refusal. */
static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|\\d{1,9}W)$"},
    {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
    {"email", EMAIL},
    {"hostname", "^" HOST "$"},
    {"ipv4", "^" OCTET "(\\." OCTET "){3}$"},
    {"ipv6", "^" HEX "{1,4}(:" HEX "{1,4}){7}$"},
    {"uri", "^" URI "$"},
    {"uri-reference", "^(" URI "|(/[\\w.~-]{1,60}){1,16})$"},
    {"idn-email"},
    {"idn-hostname"},
    {"iri"},
    {"iri-reference"},
    {"uri-template"},
    {"json-pointer"},
    {"relative-json-pointer"},
    {"regex"},
};

/* Any other format, such as "password", only annotates: it gives -1. */
static int format_of(const Term *term)
{
    for (size_t i = 0; term->format && i < COUNT_OF(formats); i++)
        if (text_equals(json_text(term->format), text_of(formats[i].name)))
            return (int)i;
    return -1;
}

bool strings_have_pattern(const Shape *shape)
{
    for (size_t i = 0; i < shape->count; i++)
        if (shape->terms[i]->pattern)
            return true;
    return false;
}

bool strings_are_free(const Shape *shape)
{
    for (size_t i = 0; i < shape->count; i++)
        if (format_of(shape->terms[i]) >= 0)
            return false;
    return !strings_have_pattern(shape);
}

NodeId string_contents(Document *d, const Shape *shape, Spelling spelling, NodeId next)
{
    /* Beside a pattern, a format is taken to name what the pattern says. */
    bool by_pattern = strings_have_pattern(shape);
    const char *keyword = by_pattern ? "pattern" : "format";
    const Term *chosen = NULL;
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        if (by_pattern ? !term->pattern : format_of(term) < 0)
            continue;
        if (chosen && !json_object_equal(json_member(chosen->schema, keyword),
                                         json_member(term->schema, keyword)))
            return document_fail(d, term->schema, GANDER_ERROR_UNSUPPORTED,
                                 "a second \"%s\" for one string is not supported; remove one",
                                 keyword);
        chosen = term;
    }
    Count length = shape_limits(shape).length;
    if (!chosen)
        return grammar_characters(d->b, length, spelling, next);
    const char *own = by_pattern ? "" : formats[format_of(chosen)].pattern, *lacking;
    if (!own)
        return document_fail(d, chosen->schema, GANDER_ERROR_UNSUPPORTED,
                             "the \"format\" %s is not supported; remove it",
                             formats[format_of(chosen)].name);
    Text pattern = by_pattern ? json_text(chosen->pattern) : text_of(own);
    if (text_equals(pattern, text_of(zod_email)))
        pattern = text_of(EMAIL);
    TextTest test = {regex_parse(d->b, pattern, REGEX_SEARCH, &d->arena, &lacking)};
    NodeId start = test.regex ? regex_texts(d->b, &test, 1, length, spelling, next) : NEVER;
    if (lacking)
        return document_fail(d, chosen->schema, GANDER_ERROR_UNSUPPORTED,
                             "a \"%s\" with %s is not supported; simplify or remove it", keyword,
                             lacking);
    return start;
}
