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

/* `no_parameters` is the schema for a tool that has none. A tool whose schema is refused is left
 * out, since the reply need not call it. The refusal stands only if the reply has no other way. */
static NodeId one_call(GrammarBuilder *b, const ReplyRules *rules, json_object *no_parameters,
                       bool may_answer)
{
    enum { MAX_WASTED_STEPS = 1 << 25 }; /* Beyond these, a refused tool's steps count too. */
    const CallSyntax *syntax = call_syntax(rules->format);
    const ParameterTags *tags = parameter_tags(rules->format);
    NodeId end = grammar_markup(b, syntax->after_arguments, DONE), any = NEVER;
    size_t n_wasted = 0;
    for (size_t i = 0; i < rules->tools.count && !b->status; i++) {
        const Tool *tool = &rules->tools.items[i];
        json_object *schema = tool->parameters ? tool->parameters : no_parameters;
        const char *name = tool->name.bytes;
        GrammarBuilder before = *b;
        NodeId arguments =
            tags ? schema_parameters(b, schema, name, tags) : schema_arguments(b, schema, name);
        NodeId rest = grammar_markup(b, syntax->after_name, grammar_call(b, arguments, end));
        NodeId with_tool = grammar_either(b, any, grammar_text(b, name, rest));
        bool is_needed = !any && !may_answer && i + 1 == rules->tools.count;
        if (!b->status || b->status == GANDER_ERROR_MEMORY || is_needed) {
            any = with_tool;
            continue;
        }
        size_t n_steps = b->n_steps;
        n_wasted += n_steps - before.n_steps;
        grammar_rewind(b, &before);
        if (n_wasted > MAX_WASTED_STEPS)
            b->n_steps = n_steps;
    }
    return grammar_markup(b, syntax->before_name, any);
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
static NodeId thought(GrammarBuilder *b, NodeId next)
{
    Text tag = text_of("</think>");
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
    static const char defaults_text[] = "{\"any\": {\"type\": \"object\"}, \"empty\": "
                                        "{\"type\": \"object\", \"additionalProperties\": false}}";
    json_object *defaults;
    TRY(json_parse(defaults_text, strlen(defaults_text), "a schema", &defaults, err));
    GrammarBuilder b;
    const char *subject = rules->gbnf.bytes    ? "the grammar"
                          : rules->regex.bytes ? "the regex"
                                               : "the schema";
    grammar_begin(&b, subject, err);
    const ParameterTags *tags = rules->tools.count ? parameter_tags(rules->format) : NULL;
    if (tags)
        b.grammar.fence = text_trim_end(text_trim_start(text_of(tags->close)));
    NodeId text = rules->gbnf.bytes    ? gbnf_root(&b, rules->gbnf)
                  : rules->regex.bytes ? regex_whole(&b, rules->regex, DONE)
                                       : NEVER;
    NodeId root = NEVER;
    if (rules->may_be_json)
        root = schema_values(&b, rules->schema ? rules->schema : json_member(defaults, "any"));
    if (rules->tools.count) {
        NodeId call = one_call(&b, rules, json_member(defaults, "empty"), root || text);
        root = grammar_either(&b, root, calls(&b, rules, call));
    }
    json_object_put(defaults);
    /* White space may come before a text only where it will not become part of the answer. */
    NodeId spaced = little_space(&b, grammar_either(&b, root, text));
    bool skips_space = rules->skips_space || rules->prompt->ends_in_tag;
    root = skips_space || !text ? spaced : grammar_either(&b, little_space(&b, root), text);
    if (rules->prompt->opens_thought) {
        root = thought(&b, spaced);
    } else if (rules->may_think && !rules->prompt->ends_in_tag) {
        NodeId opening = grammar_markup(&b, "<think>", thought(&b, spaced));
        root = grammar_either(&b, root, little_space(&b, opening));
    }
    return grammar_finish(&b, rules->prompt->ends_in_tag ? grammar_text(&b, ">", root) : root, out);
}
