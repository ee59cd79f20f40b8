#include "chat/turns/reply_grammar.h"

#include "grammar/gbnf.h"
#include "grammar/json_syntax.h"
#include "grammar/regex.h"
#include "grammar/schema.h"
#include "text/unicode.h"

/* NULL where arguments are JSON. */
static const ParameterTags *parameter_tags(CallFormat format)
{
    static const ParameterTags qwen = {"<parameter=", ">\n", NULL, "\n</parameter>\n"};
    static const ParameterTags dsml = {DSML_OPEN "parameter name=\"", "\" string=\"true\">",
                                       "\" string=\"false\">", DSML_CLOSE "parameter>\n"};
    static const ParameterTags glm = {"<arg_key>", "</arg_key><arg_value>", NULL, "</arg_value>"};
    static const ParameterTags glm_lines = {"<arg_key>", "</arg_key>\n<arg_value>", NULL,
                                            "</arg_value>\n"};
    static const ParameterTags *const tags[N_CALL_FORMATS] = {
        [CALLS_PARAMETERS] = &qwen,
        [CALLS_DSML] = &dsml,
        [CALLS_ARG_TAGS] = &glm,
        [CALLS_ARG_LINES] = &glm_lines,
    };
    return tags[format];
}

/* The schemas of a tool that takes anything, and of one that has no parameters. */
static gander_status parse_defaults(json_object **out, gander_error *err)
{
    static const char text[] = "{\"any\": {\"type\": \"object\"}, \"empty\": "
                               "{\"type\": \"object\", \"additionalProperties\": false}}";
    return json_parse(text, strlen(text), "a schema", out, err);
}

static void begin(GrammarBuilder *b, const ReplyRules *rules, gander_error *err)
{
    const char *subject = rules->gbnf.bytes    ? "the grammar"
                          : rules->regex.bytes ? "the regex"
                                               : "the schema";
    grammar_begin(b, subject, err);
    const ParameterTags *tags = rules->tools.count ? parameter_tags(rules->format) : NULL;
    if (tags)
        b->grammar.fence = text_trim_end(text_trim_start(text_of(tags->close)));
    if (rules->tools.count && rules->format == CALLS_GEMMA)
        b->grammar.fence = text_of(GEMMA_QUOTE);
}

/* Arguments that are written as one object. */
static NodeId object_arguments(GrammarBuilder *b, Notation notation, json_object *schema,
                               const char *name)
{
    b->notation = notation;
    NodeId rule = schema_arguments(b, schema, name);
    b->notation = NOTATION_JSON;
    return rule;
}

static json_object *schema_of(const Tool *tool, json_object *defaults)
{
    return tool->parameters ? tool->parameters : json_member(defaults, "empty");
}

static NodeId arguments_of(GrammarBuilder *b, CallFormat format, const Tool *tool,
                           json_object *defaults)
{
    const ParameterTags *tags = parameter_tags(format);
    json_object *schema = schema_of(tool, defaults);
    return tags ? schema_parameters(b, schema, tool->name.bytes, tags)
                : object_arguments(b, call_notation(format), schema, tool->name.bytes);
}

static NodeId any_arguments(GrammarBuilder *b, CallFormat format, json_object *defaults)
{
    const ParameterTags *tags = parameter_tags(format);
    if (!tags)
        return object_arguments(b, call_notation(format), json_member(defaults, "any"), NULL);
    NodeId value =
        grammar_characters(b, ANY_COUNT, SPELL_RAW, grammar_markup(b, tags->close, DONE));
    NodeId rest = grammar_markup(b, tags->before_text, value);
    if (tags->before_json)
        rest = grammar_either(b, rest, grammar_markup(b, tags->before_json, value));
    NodeId parameter = grammar_markup(b, tags->open, grammar_regex(b, "^[^<>\"\n]+$", rest));
    return grammar_repeat(b, parameter, ANY_COUNT, DONE);
}

/* Takes back what was built for a tool whose schema is refused. */
static void take_back(GrammarBuilder *b, const GrammarBuilder *before, size_t *n_wasted)
{
    enum { MAX_WASTED_STEPS = 1 << 25 }; /* Beyond these, a refused tool's steps count too. */
    size_t n_steps = b->n_steps;
    *n_wasted += n_steps - before->n_steps;
    grammar_rewind(b, before);
    if (*n_wasted > MAX_WASTED_STEPS)
        b->n_steps = n_steps;
}

/* A call from its name on. */
static NodeId named_call(GrammarBuilder *b, CallFormat format, const Tool *tool, NodeId arguments)
{
    const CallSyntax *syntax = call_syntax(format);
    NodeId rest = grammar_call(b, arguments, grammar_markup(b, syntax->after_arguments, DONE));
    rest = grammar_markup(b, syntax->after_name, rest);
    if (format == CALLS_KIMI)
        rest = grammar_regex(b, "^:[0-9]{1,6}$", rest);
    return grammar_text(b, tool->name.bytes, rest);
}

/* A tool whose schema is refused is left out, since the reply need not call it. The refusal stands
 * only if the reply has no other way. */
static NodeId one_call(GrammarBuilder *b, const ReplyRules *rules, json_object *defaults,
                       bool may_answer)
{
    NodeId any = NEVER;
    size_t n_wasted = 0;
    for (size_t i = 0; i < rules->tools.count && !b->status; i++) {
        const Tool *tool = &rules->tools.items[i];
        GrammarBuilder before = *b;
        NodeId arguments = arguments_of(b, rules->format, tool, defaults);
        NodeId with_tool = grammar_either(b, any, named_call(b, rules->format, tool, arguments));
        bool is_needed = !any && !may_answer && i + 1 == rules->tools.count;
        if (!b->status || b->status == GANDER_ERROR_MEMORY || is_needed)
            any = with_tool;
        else
            take_back(b, &before, &n_wasted);
    }
    return grammar_markup(b, call_syntax(rules->format)->before_name, any);
}

/* One of LFM2's calls in Python, which it prefers to JSON. With `only_strict`, a tool that is not
 * strict, or whose schema is refused, takes any arguments. */
static NodeId python_call(GrammarBuilder *b, const ReplyRules *rules, json_object *defaults,
                          bool only_strict)
{
    if (rules->format != CALLS_PYTHONIC)
        return NEVER;
    NodeId any = NEVER, loose = NEVER;
    if (only_strict)
        loose = object_arguments(b, NOTATION_KEYWORDS, json_member(defaults, "any"), NULL);
    size_t n_wasted = 0;
    for (size_t i = 0; i < rules->tools.count && !b->status; i++) {
        const Tool *tool = &rules->tools.items[i];
        GrammarBuilder before = *b;
        NodeId arguments = NEVER;
        if (tool->is_strict || !only_strict)
            arguments =
                object_arguments(b, NOTATION_KEYWORDS, schema_of(tool, defaults), tool->name.bytes);
        if (b->status && b->status != GANDER_ERROR_MEMORY) {
            take_back(b, &before, &n_wasted);
            arguments = NEVER;
        }
        if (!strpbrk(tool->name.bytes, "({"))
            any = grammar_either(b, any,
                                 grammar_text(b, tool->name.bytes, arguments ? arguments : loose));
    }
    return any;
}

static NodeId calls(GrammarBuilder *b, const ReplyRules *rules, NodeId call)
{
    const CallSyntax *syntax = call_syntax(rules->format);
    NodeId rest = grammar_markup(b, syntax->closing, DONE);
    if (!rules->single_call && rules->format != CALLS_BARE_JSON) {
        /* RWKV ends its turn with a blank line. */
        if (rules->format == CALLS_MARKDOWN || rules->format == CALLS_FENCED_JSON)
            rest = grammar_regex(b, "^\n{0,2}$", rest);
        rest = grammar_repeat(b, grammar_markup(b, syntax->between, call), ANY_COUNT, rest);
    }
    return grammar_markup(b, syntax->opening, grammar_call(b, call, rest));
}

/* Any text, up to the first closing tag. There is a node for each length of a possible tag. */
static NodeId thought(GrammarBuilder *b, ThoughtTags tags, NodeId next)
{
    Text tag = text_of(thought_closing(tags));
    NodeId outside = grammar_declare(b), after_bracket = grammar_declare(b);
    NodeId bracket = grammar_markup(b, "<", after_bracket);
    for (size_t i = tag.length; i-- > 0;) {
        CodeRange taken[] = {{'<', '<'}, {tag.bytes[i], tag.bytes[i]}};
        NodeId other = grammar_character(b, (CharacterSet){taken, 2, true}, SPELL_RAW, outside);
        if (tag.bytes[i] != '>') /* The fence does not hold in a thought. */
            other = grammar_either(b, other, grammar_markup(b, ">", outside));
        NodeId on = i ? grammar_marked(b, text_slice(tag, i, i + 1), MARK_MARKUP, next) : NEVER;
        next = grammar_either(b, grammar_either(b, other, bracket), on);
        if (i <= 1)
            grammar_define(b, i ? after_bracket : outside, next);
    }
    return outside;
}

static NodeId little_space(GrammarBuilder *b, NodeId next)
{
    return grammar_regex(b, "^[ \n]{0,3}$", next);
}

gander_status reply_grammar(const ReplyRules *rules, gander_grammar **out, gander_error *err)
{
    json_object *defaults;
    TRY(parse_defaults(&defaults, err));
    GrammarBuilder b;
    begin(&b, rules, err);
    NodeId text = rules->gbnf.bytes    ? gbnf_root(&b, rules->gbnf)
                  : rules->regex.bytes ? regex_whole(&b, rules->regex, DONE)
                                       : NEVER;
    NodeId root = NEVER;
    if (rules->may_be_json)
        root = schema_values(&b, rules->schema ? rules->schema : json_member(defaults, "any"));
    if (rules->tools.count) {
        NodeId call = one_call(&b, rules, defaults, root || text);
        call = grammar_either(&b, call, python_call(&b, rules, defaults, false));
        root = grammar_either(&b, root, calls(&b, rules, call));
    }
    json_object_put(defaults);
    /* White space may come before a text only where it will not become part of the answer. */
    NodeId spaced = little_space(&b, grammar_either(&b, root, text));
    bool skips_space = rules->skips_space || rules->prompt->ends_in_tag;
    root = skips_space || !text ? spaced : grammar_either(&b, little_space(&b, root), text);
    if (rules->prompt->opens_thought) {
        root = thought(&b, rules->thought_tags, spaced);
    } else if (rules->may_think && !rules->prompt->ends_in_tag) {
        NodeId opening = grammar_markup(&b, thought_opening(rules->thought_tags),
                                        thought(&b, rules->thought_tags, spaced));
        root = grammar_either(&b, root, little_space(&b, opening));
    }
    return grammar_finish(&b, rules->prompt->ends_in_tag ? grammar_text(&b, ">", root) : root, out);
}

/* ---- Strict tools in a reply that is otherwise free ---- */

static NodeId strict_call(GrammarBuilder *b, const ReplyRules *rules, json_object *defaults)
{
    NodeId any = NEVER, loose = any_arguments(b, rules->format, defaults);
    size_t n_wasted = 0;
    for (size_t i = 0; i < rules->tools.count && !b->status; i++) {
        const Tool *tool = &rules->tools.items[i];
        GrammarBuilder before = *b;
        NodeId arguments = tool->is_strict ? arguments_of(b, rules->format, tool, defaults) : NEVER;
        if (b->status && b->status != GANDER_ERROR_MEMORY) {
            take_back(b, &before, &n_wasted);
            arguments = NEVER;
        }
        any = grammar_either(b, any,
                             named_call(b, rules->format, tool, arguments ? arguments : loose));
    }
    return any;
}

static int by_text(const void *a, const void *b)
{
    return text_compare(*(const Text *)a, *(const Text *)b);
}

/* Text up to the first byte that shows it to be none of the sorted `names` and a quote. They share
 * `depth` bytes. NOLINTNEXTLINE(misc-no-recursion): no deeper than a name is long. */
static NodeId other_name(GrammarBuilder *b, const Text *names, size_t count, size_t depth)
{
    bool is_whole = names[0].length == depth;
    NodeId any = NEVER;
    for (size_t byte = 0, first = is_whole, end = first; byte <= UINT8_MAX; byte++, first = end) {
        while (end < count && (uint8_t)names[end].bytes[depth] == byte)
            end++;
        size_t last = byte;
        if (end == first && byte != '"') {
            last = end < count ? (uint8_t)names[end].bytes[depth] - 1u : UINT8_MAX;
            last = byte < '"' ? min_size(last, '"' - 1) : last;
        }
        NodeId next = end > first ? other_name(b, names + first, end - first, depth + 1)
                      : byte == '"' && is_whole ? NEVER
                                                : DONE;
        any = grammar_either(b, any, grammar_range(b, (uint8_t)byte, (uint8_t)last, next));
        byte = last;
    }
    return any;
}

/* Where only the name tells a call from an answer in JSON, any other name sets the reply free. */
static NodeId no_tool(GrammarBuilder *b, ToolList tools)
{
    Text *names = mem_alloc(tools.count, sizeof *names);
    if (!names)
        return grammar_fail_memory(b);
    for (size_t i = 0; i < tools.count; i++)
        names[i] = tools.items[i].name;
    qsort(names, tools.count, sizeof *names, by_text);
    NodeId other = other_name(b, names, tools.count, 0);
    free(names);
    return other;
}

gander_status strict_call_grammar(const ReplyRules *rules, const char **trigger,
                                  gander_grammar **out, gander_error *err)
{
    const CallSyntax *syntax = call_syntax(rules->format);
    bool has_no_tag = rules->format == CALLS_BARE_JSON || rules->format == CALLS_FENCED_JSON;
    bool has_strict = false;
    *trigger = has_no_tag ? syntax->before_name : syntax->trigger;
    *out = NULL;
    for (size_t i = 0; i < rules->tools.count; i++)
        has_strict |= rules->tools.items[i].is_strict;
    if (!has_strict)
        return GANDER_OK;
    json_object *defaults;
    TRY(parse_defaults(&defaults, err));
    GrammarBuilder b;
    begin(&b, rules, NULL);
    NodeId call = strict_call(&b, rules, defaults);
    if (has_no_tag)
        call = grammar_either(&b, call, no_tool(&b, rules->tools));
    call = grammar_markup(&b, syntax->before_name, call);
    call = grammar_either(&b, call, python_call(&b, rules, defaults, true));
    json_object_put(defaults);
    NodeId rest = grammar_repeat(&b, grammar_range(&b, 0, UINT8_MAX, DONE), ANY_COUNT, DONE);
    NodeId root = grammar_call(&b, *syntax->opening ? calls(&b, rules, call) : call, rest);
    /* Without a grammar, the parser still delivers no call that does not fit its schema. */
    return grammar_finish(&b, root, out) == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
}
