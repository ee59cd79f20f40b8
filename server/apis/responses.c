/* /v1/responses. Each part of the reply is an item of the output. */
#include "http/routes.h"
#include "openai.h"
#include "stored.h"

#include <string.h>

static const struct {
    const char *id_prefix, *delta_event, *done_event, *key;
} kinds[] = {
    [PART_THOUGHT] = {"rs", "reasoning_text.delta", "reasoning_text.done", "text"},
    [PART_ANSWER] = {"msg", "output_text.delta", "output_text.done", "text"},
    [PART_CALL] = {"fc", "function_call_arguments.delta", "function_call_arguments.done",
                   "arguments"},
};

static size_t index_of(const Generation *g, const Part *part)
{
    return (size_t)(part - g->choices->parts);
}

static void write_item_id(Generation *g, const Part *part)
{
    gander_tool_kind tool = openai_tool_of(g->choices, part).kind;
    const char *prefix = tool == GANDER_TOOL_CUSTOM   ? "ctc"
                         : tool == GANDER_TOOL_SEARCH ? "tsc"
                                                      : kinds[part->kind].id_prefix;
    text_buffer_printf(&g->out, "\"%s_%s_%zu\"", prefix, g->id.text + strlen(RESPONSE_PREFIX),
                       index_of(g, part));
}

static void write_content(Generation *g, const Part *part)
{
    json_printf(&g->out,
                part->kind == PART_THOUGHT ? "{'type':'reasoning_text','text':%.*s}"
                                           : "{'type':'output_text','text':%.*s,'annotations':[]}",
                SPAN(text_buffer_view(&part->text)));
}

static void write_call(Generation *g, const Part *part)
{
    TextBuffer *out = &g->out;
    gander_tool_identity tool = openai_tool_of(g->choices, part);
    Text arguments = text_buffer_view(&part->text);
    json_printf(out, "'call_id':%s,", part->call_id);
    if (tool.space)
        json_printf(out, "'namespace':%s,", tool.space);
    if (tool.kind == GANDER_TOOL_SEARCH) {
        json_printf(out, "'type':'tool_search_call','execution':'client','arguments':");
        text_buffer_append(out, is_json_object(arguments) ? arguments : text_of("{}"));
    } else if (tool.kind == GANDER_TOOL_CUSTOM) {
        json_printf(out, "'type':'custom_tool_call','name':%s,'input':", tool.name);
        openai_write_custom_input(out, part);
    } else {
        json_printf(out, "'type':'function_call','name':%s,'arguments':%.*s", tool.name,
                    SPAN(arguments));
    }
}

static void write_item(Generation *g, const Part *part, bool is_done)
{
    TextBuffer *out = &g->out;
    json_printf(out, "{'id':");
    write_item_id(g, part);
    json_printf(out, ",'status':%s,",
                !is_done       ? "in_progress"
                : part->is_cut ? "incomplete"
                               : "completed");
    if (part->kind == PART_CALL) {
        write_call(g, part);
        json_printf(out, "}");
        return;
    }
    json_printf(out, part->kind == PART_THOUGHT
                         ? "'type':'reasoning','summary':[],'content':["
                         : "'type':'message','role':'assistant','content':[");
    if (is_done)
        write_content(g, part);
    json_printf(out, "]}");
}

/* Writes a response as far as the opening bracket of "output". */
static void open_response(Generation *g, const char *status)
{
    json_printf(&g->out, "{'id':%s,'object':'response','created_at':%zu,'model':%s,'status':%s",
                g->id.text, g->created, g->model->name, status);
    text_buffer_join(&g->out, &g->kept);
    json_printf(&g->out, ",'output':[");
}

/* It stores the response before the client has it, so that the next request can refer to it. */
static void write_whole(Generation *g)
{
    const Choice *c = g->choices;
    size_t start = g->out.length;
    TextBuffer items = {0};
    open_response(g, choice_is_cut(c) ? "incomplete" : "completed");
    for (size_t i = 0; i < c->n_parts; i++) {
        json_separate(&g->out);
        size_t item_start = g->out.length;
        write_item(g, &c->parts[i], true);
        if (g->stores) {
            text_buffer_append(&items, text_from(text_buffer_view(&g->out), item_start));
            text_buffer_append_byte(&items, '\0');
        }
    }
    gander_usage u = generation_usage(g);
    json_printf(&g->out, "],'error':null,'incomplete_details':");
    json_printf(&g->out, choice_is_cut(c) ? "{'reason':'max_output_tokens'}" : "null");
    json_printf(&g->out,
                ",'usage':{'input_tokens':%zu,'output_tokens':%zu,'total_tokens':%zu,"
                "'input_tokens_details':{'cached_tokens':%zu,'cache_write_tokens':0},"
                "'output_tokens_details':{'reasoning_tokens':%zu}}",
                u.prompt_tokens, u.reply_tokens, u.prompt_tokens + u.reply_tokens, u.reused_tokens,
                generation_thought_tokens(g));
    generation_write_report(g);
    json_printf(&g->out, "}");
    if (g->stores && !g->out.failed && !items.failed)
        stored_add(g->exchange, g->id, text_from(text_buffer_view(&g->out), start),
                   text_buffer_view(&items));
    text_buffer_free(&items);
}

static void open_event(Generation *g, const char *type)
{
    text_buffer_printf(
        &g->out, "event: response.%s\ndata: {\"type\":\"response.%s\",\"sequence_number\":%zu,",
        type, type, g->n_events++);
}

static void write_item_event(Generation *g, const Part *part, const char *type, bool is_done)
{
    open_event(g, type);
    json_printf(&g->out, "'output_index':%zu,'item':", index_of(g, part));
    write_item(g, part, is_done);
    json_printf(&g->out, "}\n\n");
}

static void open_part_event(Generation *g, const Part *part, const char *type)
{
    open_event(g, type);
    json_printf(&g->out, "'output_index':%zu,'item_id':", index_of(g, part));
    write_item_id(g, part);
    json_printf(&g->out, part->kind == PART_CALL ? "," : ",'content_index':0,");
}

static void write_content_event(Generation *g, const Part *part, const char *type)
{
    if (part->kind == PART_CALL)
        return;
    open_part_event(g, part, type);
    json_printf(&g->out, "'part':");
    write_content(g, part);
    json_printf(&g->out, "}\n\n");
}

static void write_text_event(Generation *g, const Part *part, const char *type, const char *key,
                             Text text)
{
    open_part_event(g, part, type);
    if (part->kind == PART_ANSWER)
        json_printf(&g->out, "'logprobs':[],");
    json_printf(&g->out, "%s:%.*s}\n\n", key, SPAN(text));
}

static void begin(Generation *g)
{
    static const char *const types[] = {"created", "in_progress"};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        open_event(g, types[i]);
        json_printf(&g->out, "'response':");
        open_response(g, "in_progress");
        json_printf(&g->out, "]}}\n\n");
    }
}

static void open_part(Choice *c, const Part *part)
{
    write_item_event(c->generation, part, "output_item.added", false);
    write_content_event(c->generation, part, "content_part.added");
}

static void extend_part(Choice *c, const Part *part, Text more)
{
    if (openai_tool_of(c, part).kind == GANDER_TOOL_FUNCTION)
        write_text_event(c->generation, part, kinds[part->kind].delta_event, "delta", more);
}

/* A custom tool's input is known only once the arguments that hold it are whole. */
static void write_input_event(Generation *g, const Part *part, const char *type, const char *key)
{
    open_part_event(g, part, type);
    json_printf(&g->out, "%s:", key);
    openai_write_custom_input(&g->out, part);
    json_printf(&g->out, "}\n\n");
}

static void close_part(Choice *c, const Part *part)
{
    gander_tool_kind tool = openai_tool_of(c, part).kind;
    if (tool == GANDER_TOOL_CUSTOM) {
        write_input_event(c->generation, part, "custom_tool_call_input.delta", "delta");
        write_input_event(c->generation, part, "custom_tool_call_input.done", "input");
    } else if (tool == GANDER_TOOL_FUNCTION) {
        write_text_event(c->generation, part, kinds[part->kind].done_event, kinds[part->kind].key,
                         text_buffer_view(&part->text));
    }
    write_content_event(c->generation, part, "content_part.done");
    write_item_event(c->generation, part, "output_item.done", true);
}

static void end(Generation *g)
{
    open_event(g, choice_is_cut(g->choices) ? "incomplete" : "completed");
    json_printf(&g->out, "'response':");
    write_whole(g);
    json_printf(&g->out, "}\n\n");
}

static void fail(Generation *g)
{
    open_event(g, "failed");
    json_printf(&g->out, "'response':");
    open_response(g, "failed");
    json_printf(&g->out, "],'error':{'code':'server_error','message':%s}}}\n\n",
                g->problem.error.message);
}

static const ApiWriter writer = {
    .id_prefix = RESPONSE_PREFIX,
    .content_type = JSON_TYPE,
    .ping = COMMENT_PING,
    .whole = write_whole,
    .begin = begin,
    .open_part = open_part,
    .extend_part = extend_part,
    .close_part = close_part,
    .end = end,
    .fail = fail,
};

/* A response repeats these fields of its request. */
static void keep_request(Generation *g, json_object *body)
{
    static const struct {
        const char *key, *fallback;
    } repeated[] = {
        {"tools", "[]"},
        {"tool_choice", "\"auto\""},
        {"parallel_tool_calls", "true"},
        {"store", "true"},
        {"truncation", "\"disabled\""},
        {"previous_response_id"},
        {"instructions"},
        {"max_output_tokens"},
        {"metadata"},
        {"reasoning"},
        {"temperature"},
        {"text"},
        {"top_p"},
    };
    for (size_t i = 0; i < COUNT_OF(repeated); i++) {
        json_object *value = json_member(body, repeated[i].key);
        if (value)
            json_printf(&g->kept, ",%s:%p", repeated[i].key, (void *)value);
        else if (repeated[i].fallback)
            text_buffer_printf(&g->kept, ",\"%s\":%s", repeated[i].key, repeated[i].fallback);
    }
}

/* The other things that a client can have included belong to hosted tools, or are encrypted copies
 * of a thought, which the response has as plain text. */
static void check_include(Exchange *x)
{
    Field list = field_optional(x->json, "include", json_type_array);
    for (size_t i = 0; i < field_count(list); i++)
        if (text_is(json_text(json_object_array_get_idx(list.value, i)),
                    "message.output_text.logprobs"))
            field_refuse(list, GANDER_ERROR_UNSUPPORTED,
                         "cannot have log-probabilities; use /v1/chat/completions for those");
}

void serve_responses(Exchange *x)
{
    Settings s = settings_read(x, ON_RESPONSES);
    check_include(x);
    stored_expand_input(x);
    Generation *g = generation_create(x, &writer, &s, 1);
    if (g) {
        g->stores = field_flag(x->json, "store", true);
        keep_request(g, x->json.value);
        generation_add_chat(g, &s, GANDER_API_RESPONSES);
        generation_run(g);
    }
    settings_free(&s);
}

void serve_input_tokens(Exchange *x)
{
    TextBuffer out = {0};
    fields_check(x, ON_RESPONSES);
    stored_expand_input(x);
    gander_turn_options options = {.api = GANDER_API_RESPONSES,
                                   .thinking = settings_default_thinking(x, ON_RESPONSES),
                                   .count_only = true};
    gander_turn *turn = turn_create(x, options);
    if (turn)
        json_printf(&out, "{'object':'response.input_tokens','input_tokens':%zu}",
                    gander_turn_describe(turn)->n_tokens);
    gander_turn_free(turn);
    exchange_answer(x, &out);
}
