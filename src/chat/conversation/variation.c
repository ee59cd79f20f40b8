#include "chat/conversation/variation.h"

#include "base/json_write.h"
#include "text/unicode.h"

#include <stdio.h>

/* Marker bytes that pass through the template, to be found in its output. UTF-8 has no such bytes,
 * so no request can hold them. END shows where the variation is to be cut off. */
#define END "\xfd"
#define OWN_BEGIN "\xfe" /* Text between these two is gander's, and may spell a special token. */
#define OWN_END "\xff"
#define PROSE_BEGIN \
    "\xfb" /* Text between these two belongs before the call whose name it begins. */
#define PROSE_END "\xfc"

typedef struct VariationWriter {
    const Variation *variation;
    const TemplateTraits *traits;
    const CallSyntax *syntax;
    TextBuffer json, content;
    /* For Kimi, which numbers calls: the latest message that has some, and how many came before. */
    const Message *caller;
    size_t n_earlier_calls;
    size_t n_results; /* That have followed it. */
} VariationWriter;

static const Message *message_at(const Variation *v, size_t index)
{
    if (index < v->n_messages)
        return &v->conversation->messages[index];
    return index - v->n_messages < v->n_more ? &v->more[index - v->n_messages] : NULL;
}

static bool ends_in(const Variation *v, size_t index, bool is_tool)
{
    return v->end && v->end->index == index && v->end->is_tool == is_tool;
}

static void write_tools(const Variation *v, TextBuffer *out, const char *separator)
{
    ToolList tools = v->conversation->tools;
    for (size_t i = 0; i < tools.count; i++) {
        append_string(out, i ? separator : "");
        text_buffer_append(out, tools.items[i].json);
        if (ends_in(v, i, true)) {
            append_string(out, separator);
            append_string(out, "{\"type\": \"function\", \"function\": {\"name\": \"" END "\"}}");
        }
    }
}

/* The add_ functions append to `content`, the text of the message that is being written. */

static void add_own(VariationWriter *w, const char *syntax)
{
    append_string(&w->content, OWN_BEGIN);
    append_string(&w->content, syntax);
    append_string(&w->content, OWN_END);
}

static void append_call_number(const VariationWriter *w, size_t index, TextBuffer *out)
{
    char number[24];
    snprintf(number, sizeof number, ":%zu", w->n_earlier_calls + index);
    append_string(out, number);
}

static void add_calls(VariationWriter *w, const ToolCall *calls, size_t count)
{
    add_own(w, w->syntax->opening);
    for (size_t i = 0; i < count; i++) {
        add_own(w, i ? w->syntax->between : "");
        add_own(w, w->syntax->before_name);
        text_buffer_append(&w->content, calls[i].name);
        if (w->traits->format == CALLS_KIMI)
            append_call_number(w, i, &w->content);
        add_own(w, w->syntax->after_name);
        text_buffer_append(&w->content, calls[i].arguments);
        add_own(w, w->syntax->after_arguments);
    }
    add_own(w, w->syntax->closing);
}

/* The arguments that a tool requires, with no values. */
static void write_blank_arguments(const CallSyntax *syntax, const Tool *tool, TextBuffer *out)
{
    json_object *keys = json_member_of_type(tool->parameters, "required", json_type_array);
    append_string(out, syntax->parameter ? "" : "{");
    for (size_t i = 0; keys && i < json_object_array_length(keys); i++) {
        Text key = json_text(json_object_array_get_idx(keys, i));
        if (syntax->parameter) {
            const char *hole = strstr(syntax->parameter, "KEY");
            text_buffer_add(out, syntax->parameter, (size_t)(hole - syntax->parameter));
            text_buffer_append(out, key);
            append_string(out, hole + strlen("KEY"));
        } else {
            append_string(out, i ? ", " : "");
            json_write_key(out, key);
        }
    }
    append_string(out, syntax->parameter ? "" : "}");
}

/* Small models copy whatever an example holds. So the examples have the tools' own names and keys,
 * and no values: a blind copy is not JSON, and so cannot run a tool with made-up arguments. */
static void add_description(VariationWriter *w)
{
    enum { MAX_EXAMPLES = 8 };
    ToolList tools = w->variation->conversation->tools;
    append_string(&w->content, w->content.length ? "\n\n" : "");
    append_string(&w->content, "You can call these functions:\n");
    write_tools(w->variation, &w->content, "\n");
    append_string(&w->content, "\n\nTo call one, reply in exactly this form, with the values that "
                               "the user's request needs:\n");
    for (size_t i = 0; i < min_size(tools.count, MAX_EXAMPLES); i++) {
        TextBuffer blanks = {0};
        write_blank_arguments(w->syntax, &tools.items[i], &blanks);
        add_calls(
            w, &(ToolCall){.name = tools.items[i].name, .arguments = text_buffer_view(&blanks)}, 1);
        append_string(&w->content, "\n");
        w->content.failed |= blanks.failed;
        text_buffer_free(&blanks);
    }
    append_string(&w->content, "If none is needed, just answer.");
}

static void add_content(VariationWriter *w, size_t index)
{
    Text content = message_at(w->variation, index)->content;
    bool ends = ends_in(w->variation, index, false);
    text_buffer_append(&w->content,
                       ends ? text_slice(content, 0, w->variation->end->offset) : content);
    append_string(&w->content, ends ? END " " : ""); /* The space shows if the template trims. */
}

/* Adds a run of results, and returns the index after it. */
static size_t add_results(VariationWriter *w, size_t index)
{
    for (const Message *m; (m = message_at(w->variation, index)) && m->role == ROLE_TOOL; index++) {
        append_string(&w->content, w->content.length ? "\n" : "");
        add_own(w, w->syntax->before_result);
        add_content(w, index);
        add_own(w, w->syntax->after_result);
    }
    /* This format serves models that never learnt to use tools. Unless told, they call again. */
    if (w->traits->format == CALLS_TAGGED_LIST)
        append_string(&w->content, "\nIf this is enough, tell me the answer in your own words.");
    return index;
}

static void write_member(VariationWriter *w, const char *key, Text text)
{
    if (text.bytes)
        json_write_member(&w->json, key, text);
}

/* Which of the latest calls a result answers. If no id says so, it is the one at `guess`. */
static size_t answered_call(const Message *caller, const Message *result, size_t guess)
{
    guess = min_size(guess, caller->n_calls - 1);
    for (size_t n = 0; result->call_id.bytes && n < caller->n_calls; n++) {
        size_t index = (guess + n) % caller->n_calls;
        if (text_equals(caller->calls[index].id, result->call_id))
            return index;
    }
    return guess;
}

/* Kimi's templates print a call's id where the model writes functions.NAME:NUMBER. */
static void write_kimi_id(VariationWriter *w, const char *key, size_t index)
{
    TextBuffer id = {0};
    append_string(&id, KIMI_PREFIX);
    text_buffer_append(&id, w->caller->calls[index].name);
    append_call_number(w, index, &id);
    write_member(w, key, text_buffer_view(&id));
    w->json.failed |= id.failed;
    text_buffer_free(&id);
}

static void write_name_with_prose(VariationWriter *w, Text name, Text prose)
{
    TextBuffer both = {0};
    append_string(&both, PROSE_BEGIN);
    text_buffer_append(&both, prose);
    append_string(&both, PROSE_END);
    text_buffer_append(&both, name);
    write_member(w, "name", text_buffer_view(&both));
    w->json.failed |= both.failed;
    text_buffer_free(&both);
}

/* The first call's name carries any `prose`, for move_prose(). */
static void write_calls(VariationWriter *w, const Message *m, Text prose)
{
    append_string(&w->json, "\"tool_calls\": [");
    for (const ToolCall *call = m->calls; call != END_OF(m->calls, m->n_calls); call++) {
        append_string(&w->json, "{");
        if (w->traits->format == CALLS_KIMI)
            write_kimi_id(w, "id", (size_t)(call - m->calls));
        else
            write_member(w, "id", call->id);
        append_string(&w->json, "\"type\": \"function\", \"function\": {");
        if (prose.length && call == m->calls)
            write_name_with_prose(w, call->name, prose);
        else
            write_member(w, "name", call->name);
        append_string(&w->json, "\"arguments\": ");
        if (w->traits->wants_string_arguments)
            json_write_string(&w->json, call->arguments);
        else
            text_buffer_append(&w->json, call->arguments);
        append_string(&w->json, "}}, ");
    }
    json_write_end(&w->json, ']');
}

/* Content that has images is a list of parts, as transformers gives it to a template. */
static void write_content(VariationWriter *w)
{
    Text rest = text_buffer_view(&w->content);
    if (!memchr(rest.bytes, IMAGE_MARK[0], rest.length)) {
        write_member(w, "content", rest);
        return;
    }
    append_string(&w->json, "\"content\": [");
    while (rest.length) {
        const char *mark = memchr(rest.bytes, IMAGE_MARK[0], rest.length);
        Text text = text_slice(rest, 0, mark ? (size_t)(mark - rest.bytes) : rest.length);
        if (text.length) {
            append_string(&w->json, "{\"type\": \"text\", \"text\": ");
            json_write_string(&w->json, text);
            append_string(&w->json, "}, ");
        }
        append_string(&w->json, mark ? "{\"type\": \"image\"}, " : "");
        rest = text_from(rest, text.length + (mark != NULL));
    }
    json_write_end(&w->json, ']');
    append_string(&w->json, ", ");
}

/* Writes `m` as JSON, with the writer's `content` in place of its own. */
static void write_message(VariationWriter *w, const Message *m)
{
    static const char *const roles[] = {ROLE_NAMES};
    append_string(&w->json, "{");
    write_member(w, "role", text_of(roles[m->role]));
    if (m->n_calls && w->content.length == 0 && w->traits->wants_null_content)
        append_string(&w->json, "\"content\": null, ");
    else
        write_content(w);
    w->content.length = 0;
    write_member(w, "reasoning_content", m->thought);
    write_member(w, "name", m->name);
    if (w->traits->format == CALLS_KIMI && m->role == ROLE_TOOL && w->caller)
        write_kimi_id(w, "tool_call_id", answered_call(w->caller, m, w->n_results++));
    else
        write_member(w, "tool_call_id", m->call_id);
    if (m->n_calls)
        write_calls(w, m, (Text){0});
    json_write_end(&w->json, '}');
    append_string(&w->json, ", ");
}

/* Gemma 4's results lie inside the model's turn, and all its templates take them as part of the
 * message that has the calls. They would print that message's prose after the results, and end the
 * turn there. So the prose travels with the first call instead. Returns the index after the
 * results. */
static size_t write_gemma_calls(VariationWriter *w, size_t index)
{
    const Message *m = message_at(w->variation, index), *result;
    append_string(&w->json, "{\"role\": \"assistant\", \"content\": \"\", ");
    write_member(w, "reasoning_content", m->thought);
    add_content(w, index++);
    write_calls(w, m, text_trim_end(text_trim_start(text_buffer_view(&w->content))));
    append_string(&w->json, ", \"tool_responses\": [");
    for (size_t n = 0; w->traits->folds_results && (result = message_at(w->variation, index)) &&
                       result->role == ROLE_TOOL;
         n++) {
        w->content.length = 0;
        add_content(w, index++);
        append_string(&w->json, "{");
        write_member(w, "name", m->calls[answered_call(m, result, n)].name);
        write_member(w, "response", text_buffer_view(&w->content));
        json_write_end(&w->json, '}');
        append_string(&w->json, ", ");
    }
    w->content.length = 0;
    json_write_end(&w->json, ']');
    append_string(&w->json, "}, ");
    return index;
}

static bool prints_calls_of(const VariationWriter *w, const Message *m)
{
    return w->traits->prints_calls &&
           (w->traits->prints_calls_after_prose || m->content.length == 0 || w->syntax->parameter);
}

static void write_messages(VariationWriter *w)
{
    const Variation *v = w->variation;
    size_t index = 0;
    if (v->conversation->tools.count && !w->traits->prints_tools) {
        if (message_at(v, 0)->role == ROLE_SYSTEM)
            add_content(w, index++);
        add_description(w);
        write_message(w, &(Message){ROLE_SYSTEM});
    }
    while (message_at(v, index)) {
        Message m = *message_at(v, index);
        if (m.n_calls) {
            w->n_earlier_calls += w->caller ? w->caller->n_calls : 0;
            w->caller = message_at(v, index);
            w->n_results = 0;
        }
        if (m.n_calls && w->traits->format == CALLS_GEMMA) {
            index = write_gemma_calls(w, index);
            continue;
        }
        /* Gemma's templates would drop a result that follows no call. */
        if (m.role == ROLE_TOOL && (!w->traits->prints_results || w->traits->folds_results)) {
            index = add_results(w, index);
            m = (Message){ROLE_USER};
        } else {
            add_content(w, index++);
        }
        if (m.n_calls && !prints_calls_of(w, &m)) {
            append_string(&w->content, w->content.length ? "\n" : "");
            add_calls(w, m.calls, m.n_calls);
            m.n_calls = 0;
        }
        write_message(w, &m);
    }
}

static void write_variables(VariationWriter *w)
{
    /* DeepSeek's templates call the switch "thinking". */
    static const char *const switches[] = {
        [GANDER_THINKING_DEFAULT] = "",
        [GANDER_THINKING_ON] = ", \"enable_thinking\": true, \"thinking\": true",
        [GANDER_THINKING_OFF] = ", \"enable_thinking\": false, \"thinking\": false",
    };
    const Conversation *c = w->variation->conversation;
    Effort effort = effort_nearest(w->traits->efforts, c->effort);
    append_string(&w->json, "{");
    if (effort && !json_member(c->variables, "reasoning_effort"))
        write_member(w, "reasoning_effort", text_of(effort_name(effort)));
    if (c->thinking_turns > 1 && !json_member(c->variables, "preserve_thinking"))
        append_string(&w->json, "\"preserve_thinking\": true, ");
    json_write_members(&w->json, c->variables, NULL);
    append_string(&w->json, "\"messages\": [");
    write_messages(w);
    json_write_end(&w->json, ']');
    if (c->tools.count && w->traits->prints_tools) {
        append_string(&w->json, ", \"tools\": [");
        write_tools(w->variation, &w->json, ", ");
        append_string(&w->json, "]");
    }
    append_string(&w->json, switches[c->thinking]);
    append_string(&w->json, ", \"add_generation_prompt\": true}");
}

/* Moves each marked prose to before `opening`, which its call begins with. */
static void move_prose(Rendering *r, Text opening)
{
    char *text = r->text.bytes, *own = r->own.bytes;
    size_t length = 0;
    bool was_opened = false;
    for (size_t i = 0; i < r->text.length; i++) {
        if (text[i] == PROSE_BEGIN[0]) {
            was_opened =
                length >= opening.length &&
                text_equals((Text){text + length - opening.length, opening.length}, opening);
            length -= was_opened ? opening.length : 0;
        } else if (text[i] == PROSE_END[0] && was_opened) {
            memcpy(text + length, opening.bytes, opening.length);
            memset(own + length, 1, opening.length);
            length += opening.length;
            was_opened = false;
        } else if (text[i] != PROSE_END[0]) {
            own[length] = own[i];
            text[length++] = text[i];
        }
    }
    r->text.length = r->own.length = length;
}

/* Cuts the text at END. If the template trims messages, white space before END goes too, as when
 * transformers continues a message. */
static bool cut_at_end(Rendering *r)
{
    Text text = text_buffer_view(&r->text);
    const char *end = memchr(text.bytes, END[0], text.length);
    if (!end)
        return false;
    Text kept = text_slice(text, 0, (size_t)(end - text.bytes));
    bool trims = !text_starts_with(text_from(text, kept.length), text_of(END " "));
    size_t length = kept.length, least = trims ? text_trim_end(kept).length : length;
    while (length > least && !r->own.bytes[length - 1])
        length--;
    r->text.length = r->own.length = length;
    return true;
}

/* Removes the OWN markers, and records the text between them as the template's own. */
static void claim_own(Rendering *r)
{
    size_t length = 0;
    bool is_own = false;
    for (size_t i = 0; i < r->text.length; i++) {
        char byte = r->text.bytes[i];
        if (byte == OWN_BEGIN[0] || byte == OWN_END[0]) {
            is_own = byte == OWN_BEGIN[0];
            continue;
        }
        r->own.bytes[length] = (char)(is_own || r->own.bytes[i]);
        r->text.bytes[length++] = byte;
    }
    r->text.length = r->own.length = length;
}

gander_status variation_render(const Variation *variation, Rendering *out, gander_error *err)
{
    const gander_template *t = variation->traits->chat_template;
    VariationWriter w = {variation, variation->traits, call_syntax(variation->traits->format)};
    write_variables(&w);
    Variables variables = {.now = variation->conversation->now};
    gander_status status = w.json.failed || w.content.failed ? FAIL_MEMORY(err) : GANDER_OK;
    if (status == GANDER_OK)
        status = json_parse(w.json.bytes, w.json.length, "the messages", &variables.json, err);
    free(w.json.bytes);
    free(w.content.bytes);
    if (status == GANDER_OK)
        status = prompt_render(t, variables, out, err);
    json_object_put(variables.json);
    TRY(status);
    if (variation->traits->format == CALLS_GEMMA)
        move_prose(out, text_of(w.syntax->before_name));
    if (variation->end && !cut_at_end(out))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s leaves out the message that is to be continued",
                    t->name);
    claim_own(out);
    return GANDER_OK;
}
