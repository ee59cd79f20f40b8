/* The parser keeps no state while a call grows: it is run again on the longer text. It writes the
 * arguments as it reads, and stops writing once it has looked at the end of a text that may go on.
 * So each run's arguments begin with those of the run before. */
#include "chat/tools/call_parser.h"

#include "chat/tools/literal.h"
#include "chat/tools/parameter.h"
#include "text/unicode.h"

enum { LONGEST_WORD = 1024, MAX_KEYS = 256 };

#define FENCE "```"

/* The tags of a format that puts each argument between tags of its own. */
typedef struct Tags {
    const char *key_opening, *value_closing;
    const char *call_opening, *call_closing;
    const char *group_opening, *group_closing; /* Around one call or more; or NULL. */
} Tags;

static const Tags qwen_tags = {
    "<parameter=", "</parameter>", "<function=", "</function>", TOOL_CALL, TOOL_CALL_END};
static const Tags dsml_tags = {DSML_OPEN "parameter name=\"", DSML_CLOSE "parameter>",
                               DSML_OPEN "invoke name=\"",    DSML_CLOSE "invoke>",
                               DSML_OPEN "function_calls>",   DSML_CLOSE "function_calls>"};
static const Tags glm_tags = {"<arg_key>", "</arg_value>", TOOL_CALL, TOOL_CALL_END};

typedef struct CallParser {
    TextCursor *c;
    const CallRules *rules;
    const CallContext *context;
    TextBuffer *out; /* The arguments go here, from `start` on, without their last brace. */
    size_t start;
    Text name;
    const Tool *tool; /* NULL if none has that name. */
    bool
        is_unmarked; /* The call lacks its opening tag, so it must show otherwise that it is one. */
    bool is_hidden;  /* It is not to be shown until it is whole. */
    bool is_begun;   /* It looks like a call, so after a failure the search goes on at the fault. */
    bool in_list, list_goes_on;

    const Tags *tags;
    Text *keys; /* The first MAX_KEYS of those that have come between tags. */
    size_t n_keys;
    /* The latest closing tag that was searched for, and whether it ends a value. */
    const char *next_closing;
    bool next_closing_ends;
} CallParser;

ToolCall call_list_get(const CallList *calls, size_t index)
{
    const ParsedCall *call = &calls->items[index];
    const char *arguments = text_buffer_view(&calls->text).bytes + call->start;
    return (ToolCall){.name = {arguments + call->arguments_length, call->name_length},
                      .arguments = {arguments, call->arguments_length}};
}

void call_list_truncate(CallList *calls, size_t count)
{
    calls->count = min_size(count, calls->count);
    const ParsedCall *last = calls->count ? &calls->items[calls->count - 1] : &(ParsedCall){0};
    if (!calls->text.failed)
        calls->text.length = last->start + last->arguments_length + last->name_length;
}

/* ---- What all formats share ---- */

static bool waits(const CallParser *p)
{
    return p->c->met_end && p->context->end == TEXT_OPEN;
}

/* Whether a grammar shaped the call. */
static bool is_exact(const CallParser *p)
{
    return p->rules->is_constrained || (p->tool && p->tool->is_strict && !p->is_unmarked);
}

static void put(CallParser *p, const char *text)
{
    if (!waits(p))
        append_string(p->out, text);
}

static void put_key(CallParser *p, Text key)
{
    put(p, p->out->length > p->start ? ", " : "{");
    if (!waits(p))
        json_write_key(p->out, key);
}

static LiteralReader literal_reader(const CallParser *p, TextBuffer *out)
{
    return (LiteralReader){p->c, out, p->context->end == TEXT_OPEN,
                           .notation = call_notation(p->rules->format)};
}

/* Moves the cursor back after it has looked ahead. It remembers whether it met the end. */
static bool back_to(TextCursor *c, Text rest, bool result)
{
    c->rest = rest;
    return result;
}

/* Takes white space only if the tag follows it. */
static bool take_next(TextCursor *c, const char *tag)
{
    Text start = c->rest;
    return tag && (take_after_space(c, tag) || back_to(c, start, false));
}

static bool comes_next(TextCursor *c, const char *tag)
{
    Text start = c->rest;
    return back_to(c, start, take_next(c, tag));
}

static bool is_at_end(TextCursor *c)
{
    Text start = c->rest;
    skip_space(c);
    return back_to(c, start, next_byte(c) < 0);
}

static bool writer_has_ended(CallParser *p)
{
    return is_at_end(p->c) && p->context->end == TEXT_ENDED;
}

/* A tag after arguments that are whole. The reply may have been cut off within it. */
static bool take_closing(TextCursor *c, const char *tag)
{
    if (!tag || take_next(c, tag))
        return tag != NULL;
    Text start = c->rest;
    skip_space(c);
    if (!text_starts_with(text_of(tag), c->rest))
        return back_to(c, start, false);
    take_bytes(c, c->rest.length);
    return false;
}

/* A name or key, up to one of `ends` or the end of the line. */
static Text take_word(TextCursor *c, const char *ends)
{
    Text start = c->rest;
    while (next_byte(c) >= ' ' && !next_is_one_of(c, ends) &&
           (start.length - c->rest.length <= LONGEST_WORD || (next_byte(c) & 0xc0) == 0x80))
        take_bytes(c, 1);
    return taken_since(c, start);
}

/* A name or key, without white space or quotes around it. */
static Text trimmed(Text text)
{
    text = text_trim_end(text_trim_start(text));
    bool is_quoted = text.length > strlen("''") && strchr("\"'", text.bytes[0]) &&
                     text.bytes[0] == text.bytes[text.length - 1];
    return is_quoted ? text_slice(text, 1, text.length - 1) : text;
}

/* The one tool that is called NAMESPACE__`name`; or NULL. */
static const Tool *find_in_namespaces(ToolList tools, Text name)
{
    const Tool *found = NULL;
    size_t n_found = 0, length = strlen("__") + name.length;
    for (size_t i = 0; name.length && i < tools.count; i++) {
        Text full = tools.items[i].name;
        if (full.length > length && text_equals(text_from(full, full.length - name.length), name) &&
            text_starts_with(text_from(full, full.length - length), text_of("__"))) {
            found = &tools.items[i];
            n_found++;
        }
    }
    return n_found == 1 ? found : NULL;
}

/* A model may leave out a tool's namespace. The tool's schema must still give its values' types. */
static bool set_name(CallParser *p, Text name)
{
    if (waits(p) || p->name.length)
        return false;
    p->tool = find_tool(p->rules->tools, name);
    p->name = p->tool ? name : trimmed(name);
    p->tool = find_tool(p->rules->tools, p->name);
    if (!p->tool && !p->is_unmarked && (p->tool = find_in_namespaces(p->rules->tools, p->name)))
        p->name = p->tool->name;
    return is_function_name(p->name);
}

/* Whether a line that has no tag begins with a tool's name. */
static bool begins_with_name(CallParser *p)
{
    const ToolList *tools = &p->rules->tools;
    for (size_t i = 0; p->context->starts_line && i < tools->count; i++) {
        if (text_starts_with(p->c->rest, tools->items[i].name))
            return true;
        p->c->met_end |= text_starts_with(tools->items[i].name, p->c->rest);
    }
    return false;
}

/* ---- Arguments in JSON ---- */

static bool take_quoted_arguments(CallParser *p)
{
    Text start = p->c->rest;
    json_type type;
    if (!take_literal(literal_reader(p, NULL)) || waits(p))
        return false;
    Text quoted = taken_since(p->c, start);
    if (quoted.length == strlen("''")) {
        put(p, "{}");
        return true;
    }
    if (write_literal(p->out, quoted, true, &type) && type == json_type_object)
        return true;
    p->out->length = p->start;
    return false;
}

/* An object, a string that holds one, or nothing. */
static bool take_arguments(CallParser *p)
{
    TextCursor *c = p->c;
    skip_space(c);
    if (take_text(c, "null") || take_text(c, "None"))
        return true;
    LiteralReader reader = literal_reader(p, p->out);
    reader.is_object = true;
    bool found = next_is_one_of(c, "{") ? take_literal(reader)
                                        : next_is_one_of(c, "\"'") && take_quoted_arguments(p);
    if (found && !waits(p) && !p->out->failed)
        p->out->length--; /* No client may find the arguments whole before the call is. */
    return found;
}

static bool take_quoted_word(TextCursor *c, Text *word)
{
    skip_space(c);
    const char *quote = next_byte(c) == '\'' ? "'" : "\"";
    if (!take_text(c, quote))
        return false;
    *word = take_word(c, quote);
    return take_text(c, quote);
}

static bool has_nested_object(const CallParser *p)
{
    Text arguments = text_from(text_buffer_view(p->out), p->start);
    return arguments.length && memchr(arguments.bytes + 1, '{', arguments.length - 1);
}

/* {"name": ..., "arguments": ...}, in either order. Any other member but these few may be an
 * argument that has lost its place, or show that the object is something else. */
static bool take_call_object(CallParser *p, const char *closing)
{
    static const char *const harmless[] = {"id", "type", "index", NULL};
    TextCursor *c = p->c;
    bool has_arguments = false, has_others = false;
    if (!take_after_space(c, "{"))
        return false;
    do {
        Text key, name;
        if (p->name.length && comes_next(c, "}"))
            break;
        if (!take_quoted_word(c, &key) || !take_after_space(c, ":"))
            return false;
        if (text_is(key, "name") && !has_others) {
            if (!take_quoted_word(c, &name) || !set_name(p, name))
                return false;
            has_others = p->is_unmarked && !p->tool;
        } else if ((text_is(key, "arguments") || text_is(key, "parameters")) && !has_others) {
            p->is_begun = true;
            if (has_arguments || !take_arguments(p))
                return false;
            has_arguments = true;
        } else {
            has_others |= !text_is_among(key, harmless);
            if ((has_others && (has_arguments || !p->is_begun)) ||
                !take_literal(literal_reader(p, NULL)))
                return false;
        }
    } while (take_after_space(c, ","));
    /* If a brace is missing, it is the last one, unless an object in the arguments may lack it. */
    bool is_closed =
        take_text(c, "}") || (has_arguments && comes_next(c, closing) && !has_nested_object(p));
    return is_closed && p->name.length && !has_others && (has_arguments || !p->is_unmarked);
}

static bool take_fence(TextCursor *c)
{
    return take_next(c, FENCE "json") || take_next(c, FENCE);
}

static bool take_closing_fence(TextCursor *c)
{
    return !comes_next(c, FENCE "json") && take_closing(c, FENCE);
}

/* Where a closing tag is missing, what follows must not look like more of the JSON. */
static bool json_has_ended(TextCursor *c)
{
    Text start = c->rest;
    take_run(c, " \t\r");
    bool ends_line = next_byte(c) == '\n';
    skip_space(c);
    return back_to(c, start,
                   next_byte(c) < 0 || next_is_one_of(c, "<{`*") ||
                       (ends_line && !next_is_one_of(c, ",:]}\"'")));
}

/* Takes the comma before a list's next call, or else the list's end. */
static bool list_goes_on(CallParser *p)
{
    p->list_goes_on = p->in_list && take_next(p->c, ",") && !comes_next(p->c, "]");
    if (p->in_list && !p->list_goes_on)
        take_next(p->c, "]");
    return p->list_goes_on;
}

/* An object that is a call, perhaps in a list or a fence, and then `closing`, which may be NULL. */
static bool take_json_call(CallParser *p, const char *closing)
{
    TextCursor *c = p->c;
    bool is_fenced = p->rules->format == CALLS_MARKDOWN || p->rules->format == CALLS_FENCED_JSON;
    if (!p->in_list) {
        is_fenced |= take_fence(c);
        p->in_list = take_next(c, "[");
    }
    if (!take_call_object(p, closing))
        return false;
    bool stands_alone = p->context->starts_line || !p->is_hidden;
    if (list_goes_on(p))
        return stands_alone;
    Text end = c->rest;
    if (take_next(c, "}") && !comes_next(c, closing)) /* One brace too many. */
        c->rest = end;
    bool ends_fence = is_fenced && take_closing_fence(c);
    if (take_closing(c, closing))
        return true;
    if (!p->is_hidden)
        return ends_fence || json_has_ended(c);
    /* With neither tag, it is a call only if it is all that is left of the reply. */
    return stands_alone &&
           (writer_has_ended(p) || comes_next(c, "{\"name\"") || comes_next(c, FENCE "json"));
}

/* An object where the format wants a tag first. */
static bool take_unmarked_json_call(CallParser *p, const char *closing)
{
    p->is_hidden = true;
    return next_is_one_of(p->c, "{[") && take_json_call(p, closing);
}

/* DeepSeek V3.1 writes the name, a separator and the arguments. V3 writes "function", the
 * separator and the name, and fences the arguments. */
static bool take_deepseek_call(CallParser *p)
{
    TextCursor *c = p->c;
    Text start = c->rest;
    if (p->is_unmarked && !begins_with_name(p) &&
        !back_to(c, start, take_text(c, "function" DEEPSEEK_SEPARATOR)))
        return false;
    skip_space(c);
    Text name = take_word(c, p->is_unmarked ? " <" : "<{");
    bool has_separator = take_text(c, DEEPSEEK_SEPARATOR);
    if (has_separator && text_is(name, "function") && !next_is_one_of(c, "{"))
        name = take_word(c, "<{`");
    if (!set_name(p, name) ||
        (p->is_unmarked ? !has_separator || !p->tool : !has_separator && !p->tool))
        return false;
    p->is_begun = true;
    take_fence(c);
    if (!comes_next(c, DEEPSEEK_CALL_END) && !comes_next(c, FENCE) && !take_arguments(p))
        return false;
    bool is_closed = take_closing_fence(c);
    is_closed |= take_closing(c, DEEPSEEK_CALL_END);
    is_closed |= take_closing(c, DEEPSEEK_CALLS_END);
    return is_closed || json_has_ended(c);
}

/* Kimi writes the call's id, functions.NAME:NUMBER, and then a marker and the arguments. */
static bool take_kimi_call(CallParser *p)
{
    TextCursor *c = p->c;
    if (!take_after_space(c, KIMI_PREFIX) && p->is_unmarked)
        return false;
    Text name = text_trim_end(take_word(c, p->is_unmarked ? " <" : "<"));
    size_t end = name.length;
    while (end && strchr("0123456789", name.bytes[end - 1]))
        end--;
    if (end && end < name.length && name.bytes[end - 1] == ':')
        name.length = end - 1;
    if (!take_next(c, KIMI_ARGUMENTS) || !set_name(p, name) || (p->is_unmarked && !p->tool))
        return false;
    p->is_begun = true;
    if (!comes_next(c, KIMI_CALL_END) && !take_arguments(p))
        return false;
    bool is_closed = take_closing(c, KIMI_CALL_END);
    is_closed |= take_closing(c, KIMI_CALLS_END);
    return is_closed || json_has_ended(c);
}

/* Gemma 4 writes call:NAME, and then an object in its own notation. */
static bool take_gemma_call(CallParser *p)
{
    TextCursor *c = p->c;
    if (!take_after_space(c, GEMMA_PREFIX) ||
        !set_name(p, take_word(c, p->is_unmarked ? " <{" : "<{")) || !next_is_one_of(c, "{") ||
        (p->is_unmarked && !p->tool))
        return false;
    p->is_begun = true;
    return take_arguments(p) && (take_closing(c, GEMMA_END) || json_has_ended(c));
}

/* LFM2 writes a list of calls in Python: [name(key=value, ...), ...]. */
static bool take_pythonic_call(CallParser *p)
{
    TextCursor *c = p->c;
    p->in_list = p->in_list || take_next(c, "[");
    if (comes_next(c, "{"))
        return take_json_call(p, PYTHONIC_END);
    skip_space(c);
    if (!set_name(p, take_word(c, p->is_unmarked ? " (" : "(")) || !take_text(c, "(") ||
        (p->is_unmarked && !p->tool))
        return false;
    p->is_begun = true;
    while (!take_after_space(c, ")")) {
        Text key = take_word(c, " =,()\"'");
        if ((key.length == 0 && !is_exact(p)) || !take_after_space(c, "="))
            return false;
        put_key(p, key);
        if (!take_literal(literal_reader(p, p->out)) || !(take_next(c, ",") || comes_next(c, ")")))
            return false;
    }
    bool stands_alone = p->context->starts_line || !p->is_hidden;
    if (list_goes_on(p))
        return stands_alone;
    return take_closing(c, PYTHONIC_END) || !p->is_hidden || (stands_alone && writer_has_ended(p));
}

/* ---- Arguments between tags ----
 *
 * A value is raw text, so a tag in it may be markup or may be part of the value. What follows the
 * tag decides. */

typedef struct Header {
    Text key;
    Text is_string; /* DSML says "true" or "false". */
} Header;

/* The tags that come before a value. After a failure the cursor has not moved. */
static bool take_header(CallParser *p, Header *h)
{
    TextCursor *c = p->c;
    Text start = c->rest;
    bool is_opened = take_after_space(c, p->tags->key_opening), found = false;
    *h = (Header){0};
    if (p->tags == &glm_tags) {
        h->key = take_word(c, is_opened ? "<" : " <");
        found = take_text(c, "</arg_key>");
        found = take_next(c, "<arg_value>") ? found || is_opened : found && is_opened;
    } else if (is_opened && p->tags == &dsml_tags) {
        h->key = take_word(c, "\"");
        found = take_text(c, "\"");
        if (take_next(c, "string=\"")) {
            h->is_string = take_word(c, "\"");
            found = found && take_text(c, "\"");
        }
        found = found && take_after_space(c, ">");
    } else if (is_opened) {
        h->key = take_word(c, ">");
        found = take_text(c, ">");
    }
    if (is_exact(p) && is_opened && found)
        return true;
    h->key = trimmed(h->key);
    return (found && h->key.length) || back_to(c, start, false);
}

static bool header_comes_next(CallParser *p, Header *h)
{
    Text start = p->c->rest;
    return back_to(p->c, start, take_header(p, h));
}

static json_object *schema_of(const CallParser *p)
{
    return p->tool ? p->tool->parameters : NULL;
}

static bool has_key(const CallParser *p, Text key)
{
    for (size_t i = 0; i < p->n_keys; i++)
        if (text_equals(p->keys[i], key))
            return true;
    return false;
}

/* Whether the tool has this parameter, and the call has not yet given it. */
static bool expects(CallParser *p, Text key)
{
    return key.length && !has_key(p, key) && parameter_is_listed(schema_of(p), key, p->out);
}

static bool take_tagged_name(CallParser *p, Text *name)
{
    if (p->tags == &glm_tags) {
        skip_space(p->c);
        *name = take_word(p->c, "<");
        return true;
    }
    *name = take_word(p->c, p->tags == &qwen_tags ? ">" : "\"");
    return take_text(p->c, p->tags == &qwen_tags ? ">" : "\">");
}

static bool closing_comes_next(CallParser *p)
{
    return comes_next(p->c, p->tags->call_closing) || comes_next(p->c, p->tags->group_closing);
}

/* Whether another call begins next. If so, `has_arguments` says whether one of those follows. */
static bool call_comes_next(CallParser *p, bool *has_arguments)
{
    TextCursor *c = p->c;
    Text start = c->rest, name;
    Header h;
    take_next(c, p->tags->group_opening);
    bool found = take_next(c, p->tags->call_opening) && take_tagged_name(p, &name) && name.length;
    *has_arguments = found && header_comes_next(p, &h);
    return back_to(c, start, *has_arguments || (found && closing_comes_next(p)));
}

/* Moves the cursor to the next "<", with which every tag begins. */
static bool skip_to_tag(TextCursor *c)
{
    const char *found = memchr(c->rest.bytes, '<', c->rest.length);
    take_bytes(c, found ? (size_t)(found - c->rest.bytes) : c->rest.length);
    return found != NULL;
}

/* Moves the cursor past `tag`, or else to the end. */
static bool take_through(TextCursor *c, const char *tag)
{
    const char *found = text_search(c->rest, text_of(tag));
    take_bytes(c, found ? (size_t)(found - c->rest.bytes) : c->rest.length);
    return take_text(c, tag);
}

/* Whether a value is closed, with markup after it, before another call begins. */
static bool has_later_closing(CallParser *p)
{
    TextCursor *c = p->c;
    Text start = c->rest;
    Header h;
    for (bool unused; skip_to_tag(c) && !call_comes_next(p, &unused);)
        if (!take_text(c, p->tags->value_closing))
            take_bytes(c, 1);
        else if (closing_comes_next(p) || header_comes_next(p, &h))
            return back_to(c, start, true);
    next_byte(c);
    return back_to(c, start, false);
}

/* Whether the closing tag that has just been taken ends its value. If the value `holds_header`, the
 * tag may belong to that one. */
static bool closing_ends_value(CallParser *p, bool holds_header)
{
    Header h;
    bool unused;
    if (is_exact(p))
        return true;
    if (header_comes_next(p, &h))
        return !holds_header || expects(p, h.key);
    if (closing_comes_next(p))
        return !has_later_closing(p);
    return is_at_end(p->c) || call_comes_next(p, &unused);
}

/* Whether the line after a closing tag names an argument that is still to come, as a damaged
 * header would. */
static bool damaged_header_follows(CallParser *p)
{
    TextCursor *c = p->c;
    Text start = c->rest;
    skip_space(c);
    for (int n_words = 0; n_words < 6 && next_byte(c) >= ' '; n_words++) {
        Text word = take_word(c, " <>=\"");
        if (next_is_one_of(c, "<>\"") && json_member(schema_of(p), "properties") &&
            expects(p, word))
            return back_to(c, start, true);
        if (comes_next(c, p->tags->value_closing))
            break;
        take_run(c, " <>=\"");
    }
    return back_to(c, start, false);
}

/* Whether the header that has just been taken begins the next argument, although the value before
 * it was never closed. It does not if its own closing tag turns out to be inside that value. */
static bool header_ends_value(CallParser *p, const Header *h)
{
    TextCursor *c = p->c;
    Text start = c->rest;
    if (!expects(p, h->key))
        return false;
    if (!p->next_closing || p->next_closing <= start.bytes) {
        bool found = take_through(c, p->tags->value_closing);
        p->next_closing = c->rest.bytes;
        p->next_closing_ends = !found || closing_ends_value(p, false);
    }
    return back_to(c, start, p->next_closing_ends);
}

/* Whether the call's closing tags come next, and nothing but another call follows them. */
static bool call_ends_next(CallParser *p)
{
    TextCursor *c = p->c;
    Text start = c->rest;
    bool found = take_next(c, p->tags->call_closing), unused;
    found |= take_next(c, p->tags->group_closing);
    return back_to(c, start, found && (writer_has_ended(p) || call_comes_next(p, &unused)));
}

/* Takes a value and its closing tag, if it has one. While the parser waits, `value` is as much as
 * is certain. A value that `is_framed` has lines of its own, and so has each tag around it. */
static bool take_raw_value(CallParser *p, bool is_framed, Text *value)
{
    TextCursor *c = p->c;
    Text start = c->rest;
    /* A value that holds markup and also lacks its closing tag could end in several places. */
    bool holds_closing = false, holds_header = false, has_arguments;
    bool is_free = !is_exact(p); /* Under a grammar, no tag is ever dropped. */
    for (Header h; !waits(p);) {
        bool is_at_tag = skip_to_tag(c);
        *value = taken_since(c, start);
        if (!is_at_tag) {
            next_byte(c);
            return false;
        }
        Text tag = c->rest;
        bool is_set_off = !is_framed || value->length == 0 || tag.bytes[-1] == '\n';
        if (take_text(c, p->tags->value_closing)) {
            if (closing_ends_value(p, holds_header))
                return true;
            if (!holds_header && damaged_header_follows(p))
                return false;
            holds_closing = true;
        } else if (is_free && take_header(p, &h)) {
            if (is_set_off && header_ends_value(p, &h))
                return back_to(c, tag, !holds_closing);
            holds_header = true;
        } else if (is_free && call_ends_next(p)) {
            return !holds_closing && !holds_header;
        } else if (is_free && call_comes_next(p, &has_arguments) && has_arguments) {
            take_through(c, p->tags->call_closing); /* The value quotes a whole call. */
            holds_closing = true;
        } else {
            take_bytes(c, 1);
        }
    }
    return false;
}

static bool write_tagged_value(CallParser *p, const Header *h, Types types, Text value)
{
    size_t before = p->out->length;
    json_type type;
    put_key(p, h->key);
    if (text_is(h->is_string, "false") && write_literal(p->out, value, false, &type))
        return true;
    ValueState state = write_parameter(p->out, types, value, is_exact(p));
    if (state != VALUE_WRITTEN)
        p->out->length = before;
    return state != VALUE_IN_DOUBT;
}

static bool take_tagged_argument(CallParser *p, const Header *h)
{
    if (waits(p) || has_key(p, h->key))
        return false;
    if (p->n_keys < MAX_KEYS)
        p->keys[p->n_keys++] = h->key;
    Types types = parameter_types(schema_of(p), h->key, p->out);
    if (text_is(h->is_string, "true") && (types & TYPE(string)))
        types = TYPE(string);
    bool has_lines = p->tags == &qwen_tags;
    Text value = text_of("");
    bool found = take_raw_value(p, has_lines && take_text(p->c, "\n"), &value);
    /* A line break before the next tag is also the format's if the value was not closed. */
    bool is_closed = !waits(p) && p->c->rest.bytes != END_OF(value.bytes, value.length);
    if ((has_lines || !is_closed) && value.length && value.bytes[value.length - 1] == '\n')
        value.length--;
    if (!waits(p))
        return found && write_tagged_value(p, h, types, value);
    if (!text_is(h->is_string, "false") && parameter_is_string(types, value)) {
        append_string(p->out, p->out->length > p->start ? ", " : "{");
        json_write_key(p->out, h->key);
        json_write_string(p->out, value);
        p->out->length -= !p->out->failed; /* The string goes on, so it has no closing quote. */
    }
    return false;
}

/* A name, and then each argument between tags of its own. */
static bool take_tagged_call(CallParser *p, const Tags *tags)
{
    TextCursor *c = p->c;
    Text name, keys[MAX_KEYS];
    Header h;
    bool unused;
    p->tags = tags;
    if (tags == &glm_tags && p->is_unmarked) {
        if (!begins_with_name(p) || !set_name(p, take_word(c, " <")) ||
            !(comes_next(c, tags->key_opening) || closing_comes_next(p)))
            return false;
    } else if (!take_tagged_name(p, &name) || !set_name(p, name)) {
        return false;
    }
    /* Only the tag ends GLM's name, so it may as well be prose. */
    if (!p->tool &&
        (p->is_unmarked || (tags == &glm_tags && memchr(p->name.bytes, ' ', p->name.length))))
        return false;
    p->is_begun = true;
    p->keys = keys;
    bool is_sound = true;
    while (is_sound && take_header(p, &h))
        is_sound = take_tagged_argument(p, &h);
    p->keys = NULL;
    if (!is_sound)
        return false;
    if (take_next(c, tags->call_closing)) {
        take_closing(c, tags->group_closing);
        return true;
    }
    return take_next(c, tags->group_closing) ||
           ((p->n_keys || (p->tool && !p->is_unmarked)) &&
            (writer_has_ended(p) || call_comes_next(p, &unused)));
}

/* ---- The formats ---- */

/* Takes a format's opening tag. */
static bool opens(CallParser *p, const char *tag)
{
    bool found = take_text(p->c, tag);
    p->is_begun |= found;
    return found;
}

/* Whether a call that lacks its opening tag may begin here. If so, it is taken to be one. */
static bool may_be_unmarked(CallParser *p)
{
    p->is_unmarked = true;
    return !p->rules->is_constrained && !p->context->in_fence;
}

/* Models that know <tool_call> sometimes fill it in the manner of another family. */
static bool take_tool_call(CallParser *p)
{
    TextCursor *c = p->c;
    CallFormat format = p->rules->format;
    bool is_glm = format == CALLS_ARG_TAGS || format == CALLS_ARG_LINES;
    bool is_marked = opens(p, TOOL_CALL);
    if (!is_marked && !may_be_unmarked(p))
        return false;
    if (take_next(c, qwen_tags.call_opening))
        return take_tagged_call(p, &qwen_tags);
    if (is_glm && !comes_next(c, "{"))
        return take_tagged_call(p, &glm_tags);
    return is_marked ? take_json_call(p, TOOL_CALL_END) : take_unmarked_json_call(p, TOOL_CALL_END);
}

static bool take_fenced_call(CallParser *p)
{
    bool is_own = p->rules->format == CALLS_FENCED_JSON;
    if (!is_own && opens(p, MARKDOWN_CALL))
        return take_json_call(p, FENCE);
    bool may_lack_tag = may_be_unmarked(p);
    if (!comes_next(p->c, FENCE))
        return may_lack_tag && take_unmarked_json_call(p, NULL);
    p->is_hidden = !is_own;
    return (is_own ? !p->context->in_fence : may_lack_tag) && take_json_call(p, NULL);
}

static bool take_any_call(CallParser *p)
{
    TextCursor *c = p->c;
    CallFormat format = p->rules->format;
    if (p->in_list && format == CALLS_PYTHONIC)
        return take_pythonic_call(p);
    if (p->in_list)
        return take_json_call(p, call_closing_tag(format));
    bool is_marked;
    switch (format) {
    case CALLS_TAGGED_JSON:
    case CALLS_TAGGED_LIST:
    case CALLS_PARAMETERS:
    case CALLS_ARG_TAGS:
    case CALLS_ARG_LINES:
        return take_tool_call(p);
    case CALLS_DEEPSEEK_FENCED:
    case CALLS_DEEPSEEK_PLAIN:
        is_marked = opens(p, DEEPSEEK_CALLS_BEGIN);
        p->is_begun = is_marked = take_next(c, DEEPSEEK_CALL_BEGIN) || is_marked;
        return (is_marked || may_be_unmarked(p)) && take_deepseek_call(p);
    case CALLS_DSML:
        opens(p, dsml_tags.group_opening);
        return take_next(c, dsml_tags.call_opening) && take_tagged_call(p, &dsml_tags);
    case CALLS_BARE_JSON: /* Only the name tells a call from an answer in JSON. */
        p->is_unmarked = p->is_begun = next_is_one_of(c, "{");
        return p->is_begun && take_call_object(p, NULL);
    case CALLS_MARKDOWN:
    case CALLS_FENCED_JSON:
        return take_fenced_call(p);
    case CALLS_NEMOTRON_LIST:
        return opens(p, NEMOTRON_BEGIN)
                   ? take_json_call(p, NEMOTRON_END)
                   : may_be_unmarked(p) && take_unmarked_json_call(p, NEMOTRON_END);
    case CALLS_KIMI:
        is_marked = opens(p, KIMI_CALLS_BEGIN);
        p->is_begun = is_marked = take_next(c, KIMI_CALL_BEGIN) || is_marked;
        return (is_marked || may_be_unmarked(p)) && take_kimi_call(p);
    case CALLS_GEMMA:
        return (opens(p, GEMMA_BEGIN) || may_be_unmarked(p)) && take_gemma_call(p);
    case CALLS_PYTHONIC:
        p->is_hidden = !opens(p, PYTHONIC_BEGIN);
        return (!p->is_hidden || (may_be_unmarked(p) && next_is_one_of(c, "["))) &&
               take_pythonic_call(p);
    }
    return false;
}

/* Closes the arguments of a call that is whole, unless they are in doubt. */
static bool close_arguments(CallParser *p)
{
    size_t length = p->out->length;
    append_string(p->out, length > p->start ? "}" : "{}");
    Text arguments = text_from(text_buffer_view(p->out), p->out->failed ? 0 : p->start);
    bool is_sound = !p->out->failed && !has_repeated_key(arguments, &p->out->failed);
    /* A grammar cannot hold a call that lacks its opening tag, or one that ends a thought. */
    if (is_sound && p->tool && p->tool->is_strict && !p->rules->is_constrained)
        is_sound = arguments_may_fit(p->tool->parameters, arguments, &p->out->failed);
    if (!is_sound)
        p->out->length = length;
    return is_sound;
}

bool may_begin_call(char byte, const CallContext *context)
{
    return context->starts_line || context->in_list || (byte && strchr("<{[`*", byte));
}

CallState take_call(TextCursor *c, const CallRules *rules, CallContext *context, CallList *calls)
{
    TextBuffer *out = &calls->text;
    Text start = c->rest;
    CallParser p = {c, rules, context, out, out->length, .in_list = context->in_list};
    bool found = take_any_call(&p) && !waits(&p) && close_arguments(&p);
    CallState state = waits(&p) ? CALL_PARTIAL : found ? CALL_WHOLE : CALL_BROKEN;
    if (state != CALL_PARTIAL)
        context->in_list = found && p.list_goes_on;
    if (state == CALL_BROKEN && !p.is_begun)
        c->rest = start;
    bool is_shown = p.tool && !p.is_hidden && (state == CALL_BROKEN || out->length > p.start);
    if (state == CALL_WHOLE || is_shown) {
        ParsedCall call = {p.start, out->length - p.start, p.name.length, state};
        text_buffer_append(out, p.name);
        out->failed |= !RESERVE(calls->items, calls->capacity, calls->count + 1);
        if (!out->failed)
            calls->items[calls->count++] = call;
    }
    call_list_truncate(calls, calls->count);
    return state;
}
