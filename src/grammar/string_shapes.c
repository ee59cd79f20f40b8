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
#define EMAIL "[\\w+-]{1,30}(\\.[\\w+-]{1,16}){0,2}@" HOST
#define REFERENCE "(" URI "|(/[\\w.~-]{1,60}){1,16})"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(n) "(" GROUP "(:" GROUP "){0," #n "})?"
#define IPV6 "(" GROUP "(:" GROUP "){7}|" GROUPS(3) "::" GROUPS(2) ")"
#define UUID(version) HEX "{8}-" HEX "{4}-" version HEX "{3}-[89abAB]" HEX "{3}-" HEX "{12}"
#define POINTER "(/([^~/]|~[01])*)*"
#define INTERFACE4 IPV4 "/(3[0-2]|[12]?\\d)"
#define INTERFACE6 IPV6 "/(12[0-8]|1[01]\\d|[1-9]?\\d)"
/* The bits of a network's address that its prefix leaves over are zero. */
#define NETWORK4                                                                                   \
    "(" IPV4 "/32|(" OCTET "\\.){3}0/(2[4-9]|3[01])|(" OCTET "\\.){2}0\\.0/(1[6-9]|2[0-3])|" OCTET \
    "\\.0\\.0\\.0/([89]|1[0-5])|0\\.0\\.0\\.0/0)"
#define NETWORK6 "(" IPV6 "/128|" GROUPS(3) "::/64|" GROUPS(2) "::/48|" GROUPS(1) "::/32|::/0)"
#define BASE64(digit) "(" digit "{4})*(" digit "[AQgw]==|" digit "{2}[AEIMQUYcgkosw048]=)?"

/* Counts multiply the states of an automaton, so these do without. */
#define PLAIN_HOST "([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\\.)+[a-zA-Z]{2,}"
#define PLAIN_URI "[a-z][a-z0-9]*://(" PLAIN_HOST "|localhost)(:[1-9]\\d{0,3})?([/?]" URI_PART "*)?"
#define PLAIN_EMAIL "[\\w+-]+(\\.[\\w+-]+)*@" PLAIN_HOST
#define PLAIN_REFERENCE "(" PLAIN_URI "|(/?[\\w.~-]+)+)"

#define WHOLE(pattern) "^" pattern "$"

/* Each pattern matches the common forms of its format. */
static const struct {
    const char *name, *pattern;
    const char *plain; /* If there is one, it is used where other demands are to be met too. */
} formats[] = {
    {"date", WHOLE(DATE)},
    {"time", WHOLE(TIME)},
    {"date-time", WHOLE(DATE "T" TIME)},
    {"duration", WHOLE("P(" DAYS "(" HOURS ")?|" HOURS "|\\d{1,9}W)")},
    {"uuid", WHOLE(HEX "{8}(-" HEX "{4}){3}-" HEX "{12}")},
    {"email", WHOLE(EMAIL), WHOLE(PLAIN_EMAIL)},
    {"idn-email", WHOLE(EMAIL), WHOLE(PLAIN_EMAIL)},
    {"hostname", WHOLE(HOST), WHOLE(PLAIN_HOST)},
    {"idn-hostname", WHOLE(HOST), WHOLE(PLAIN_HOST)},
    {"ipv4", WHOLE(IPV4)},
    {"ipv6", WHOLE(IPV6)},
    {"uri", WHOLE(URI), WHOLE(PLAIN_URI)},
    {"iri", WHOLE(URI), WHOLE(PLAIN_URI)},
    {"uri-reference", WHOLE(REFERENCE), WHOLE(PLAIN_REFERENCE)},
    {"iri-reference", WHOLE(REFERENCE), WHOLE(PLAIN_REFERENCE)},
    {"uri-template", WHOLE("([\\w.~:/?#&=-]|\\{[+#./;?&]?\\w+(,\\w+)*\\})*")},
    {"json-pointer", WHOLE(POINTER)},
    {"relative-json-pointer", WHOLE("(0|[1-9]\\d?)(#|" POINTER ")")},
    {"regex", WHOLE("\\^?(([\\w .,:;/@=-]|\\\\[dswDSW.]|\\[\\^?(a-z|A-Z|0-9|\\w)+\\])"
                    "([*+?]|\\{\\d\\d?\\})?\\|?)*\\$?")},
    /* Pydantic's own. */
    {"uuid1", WHOLE(UUID("1"))},
    {"uuid3", WHOLE(UUID("3"))},
    {"uuid4", WHOLE(UUID("4"))},
    {"uuid5", WHOLE(UUID("5"))},
    {"uuid6", WHOLE(UUID("6"))},
    {"uuid7", WHOLE(UUID("7"))},
    {"uuid8", WHOLE(UUID("8"))},
    {"ipvanyaddress", WHOLE("(" IPV4 "|" IPV6 ")")},
    {"ipv4interface", WHOLE(INTERFACE4)},
    {"ipv6interface", WHOLE(INTERFACE6)},
    {"ipvanyinterface", WHOLE("(" INTERFACE4 "|" INTERFACE6 ")")},
    {"ipv4network", WHOLE(NETWORK4)},
    {"ipv6network", WHOLE(NETWORK6)},
    {"ipvanynetwork", WHOLE("(" NETWORK4 "|" NETWORK6 ")")},
    {"base64", WHOLE(BASE64("[A-Za-z0-9+/]"))},
    {"base64url", WHOLE(BASE64("[\\w-]"))},
    {"fraction", WHOLE("-?\\d{1,18}(/[1-9]\\d{0,17}|\\.\\d{1,18})?")},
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
        if (shape->terms[i]->pattern || shape->terms[i]->unmatched || shape->terms[i]->unfit)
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

typedef struct Tests {
    TextTest *items;
    size_t count, capacity;
} Tests;

static void add_test(Document *d, Tests *tests, const Regex *regex, bool is_negated)
{
    if (!RESERVE(tests->items, tests->capacity, tests->count + 1))
        grammar_fail_memory(d->b);
    for (size_t i = 0; i < tests->count; i++)
        if (tests->items[i].regex == regex && tests->items[i].is_negated == is_negated)
            return;
    if (!d->b->status)
        tests->items[tests->count++] = (TextTest){regex, is_negated};
}

/* A tree for the strings of a listing. With a shape, only for those that it allows. */
static const Regex *listed_strings(Document *d, Listing listing, const Shape *shape)
{
    Text *texts = mem_alloc(listing.count, sizeof *texts);
    if (!texts) {
        grammar_fail_memory(d->b);
        return NULL;
    }
    size_t count = 0;
    for (size_t i = 0; i < listing.count && grammar_spend(d->b, 1); i++) {
        json_object *value = listing_value(listing, i);
        if (type_of_value(value) == TYPE_STRING && (!shape || listed_value_fits(d, shape, value)))
            texts[count++] = json_text(value);
    }
    const Regex *regex = regex_of_texts(d->b, texts, count, &d->arena);
    free(texts);
    return regex;
}

/* Schemas often repeat a pattern, and an automaton is costly, so each rule is made once. */
static NodeId passing_rule(Document *d, const Tests *tests, Count length, Spelling spelling)
{
    uintptr_t *key = mem_alloc(3 + tests->count, sizeof *key);
    if (!key)
        return grammar_fail_memory(d->b);
    memcpy(key, (const uintptr_t[]){length.least, length.most, spelling}, 3 * sizeof *key);
    for (size_t i = 0; i < tests->count; i++)
        key[3 + i] = (uintptr_t)tests->items[i].regex + tests->items[i].is_negated;
    uint32_t index;
    size_t n_known = d->strings.keys.count;
    bool is_found = memo_find(d->b, &d->strings, key, (3 + tests->count) * sizeof *key, &index);
    free(key);
    if (is_found && index == n_known)
        d->strings.values[index].number =
            regex_texts(d->b, tests->items, tests->count, length, spelling, DONE);
    return is_found ? d->strings.values[index].number : NEVER;
}

static void add_formats(Document *d, const Shape *shape, Count length, Tests *tests)
{
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        int format = format_of(term);
        if (format < 0)
            continue;
        const Regex *regex = document_regex(d, term, text_of(formats[format].pattern), false);
        bool is_alone = !tests->count || (tests->count == 1 && tests->items[0].regex == regex);
        if (regex && formats[format].plain && !(is_alone && regex_is_direct(regex, length)))
            regex = document_regex(d, term, text_of(formats[format].plain), false);
        add_test(d, tests, regex, false);
    }
}

/* Frees the tests, to which it adds the shape's own. */
static NodeId contents(Document *d, const Shape *shape, Tests tests, Spelling spelling)
{
    bool has_pattern = false;
    for (size_t i = 0; i < shape->count; i++) {
        const Term *term = shape->terms[i];
        has_pattern |= term->pattern != NULL;
        if (term->pattern)
            add_test(d, &tests, document_regex(d, term, json_text(term->pattern), false), false);
        if (term->unmatched)
            add_test(d, &tests, document_regex(d, term, json_text(term->unmatched), true), true);
        if (term->unfit)
            add_test(d, &tests, listed_strings(d, term_listing(term->unfit), NULL), true);
    }
    Count length = shape_limits(shape).length;
    size_t n_without_formats = tests.count;
    add_formats(d, shape, length, &tests);
    NodeId rule = passing_rule(d, &tests, length, spelling);
    if (!rule && has_pattern) { /* The pattern asks for a form that is not a common one. */
        tests.count = n_without_formats;
        rule = passing_rule(d, &tests, length, spelling);
    }
    free(tests.items);
    return rule;
}

NodeId string_contents(Document *d, const Shape *shape, Spelling spelling, NodeId next)
{
    if (strings_are_free(shape))
        return grammar_characters(d->b, shape_limits(shape).length, spelling, next);
    return grammar_call(d->b, contents(d, shape, (Tests){0}, spelling), next);
}

NodeId key_contents(Document *d, const Shape *shape, const TextTest *others, size_t n_others)
{
    Tests tests = {0};
    for (size_t i = 0; i < n_others; i++)
        add_test(d, &tests, others[i].regex, others[i].is_negated);
    Listing listing = shape_listing(shape);
    if (!listing.term)
        return contents(d, shape, tests, key_spelling(d->b));
    add_test(d, &tests, listed_strings(d, listing, shape), false);
    return contents(d, &(Shape){0}, tests, key_spelling(d->b));
}
