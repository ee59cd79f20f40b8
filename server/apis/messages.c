/* /v1/messages and its count_tokens: Anthropic's API. */
#include "base/json_text.h"
#include "generation.h"
#include "http/routes.h"

#include <string.h>

static void open_event(Generation *g, const char *type)
{
    text_buffer_printf(&g->out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

static void open_block_event(Choice *c, const char *type)
{
    open_event(c->generation, type);
    json_printf(&c->generation->out, ",'index':%zu", c->n_parts - 1);
}

/* Unlike OpenAI's, these input tokens are without the cached ones. */
static void write_usage(Generation *g)
{
    gander_usage u = generation_usage(g);
    json_printf(&g->out,
                "'usage':{'input_tokens':%zu,'cache_read_input_tokens':%zu,"
                "'cache_creation_input_tokens':0,'output_tokens':%zu}",
                u.prompt_tokens - u.reused_tokens, u.reused_tokens, u.reply_tokens);
}

/* The generation keeps the request's stop strings, each with its NUL. Later ones are the
 * template's. */
static const char *stop_sequence(const Choice *c)
{
    const TextBuffer *stops = &c->generation->kept;
    size_t at = 0;
    for (size_t i = 0; i < c->stop && at < stops->length; i++)
        at += strlen(stops->bytes + at) + 1;
    return c->finish == GANDER_FINISH_STOP && at < stops->length ? stops->bytes + at : NULL;
}

static void write_stop(const Choice *c)
{
    const char *sequence = stop_sequence(c);
    const char *reason = c->finish == GANDER_FINISH_CONTEXT ? "model_context_window_exceeded"
                         : choice_is_cut(c)                 ? "max_tokens"
                         : sequence                         ? "stop_sequence"
                         : c->n_calls                       ? "tool_use"
                                                            : "end_turn";
    json_printf(&c->generation->out, "'stop_reason':%s,'stop_sequence':%s", reason, sequence);
}

/* A block needs an object even while its arguments have not come, or if they were cut off. */
static void write_input(TextBuffer *out, Text arguments)
{
    json_type type;
    bool is_whole = json_text_type(arguments, &type) && type == json_type_object;
    text_buffer_append(out, is_whole ? arguments : text_of("{}"));
}

/* Nothing checks a thought's signature, but some clients drop a thought that has none. */
static void write_block(Generation *g, const Part *part)
{
    Text text = text_buffer_view(&part->text);
    if (part->kind == PART_THOUGHT) {
        json_printf(&g->out, "{'type':'thinking','thinking':%.*s,'signature':%s", SPAN(text),
                    g->streams ? "" : g->id.text);
    } else if (part->kind == PART_ANSWER) {
        json_printf(&g->out, "{'type':'text','text':%.*s", SPAN(text));
    } else {
        json_printf(&g->out, "{'type':'tool_use','id':%s,'name':%s,'input':", part->call_id,
                    part->name);
        write_input(&g->out, text);
    }
    json_printf(&g->out, "}");
}

static void open_message(Generation *g)
{
    json_printf(&g->out, "{'id':%s,'type':'message','role':'assistant','model':%s,", g->id.text,
                g->model->name);
    write_usage(g);
    json_printf(&g->out, ",'content':[");
}

static void write_whole(Generation *g)
{
    const Choice *c = g->choices;
    open_message(g);
    for (size_t i = 0; i < c->n_parts; i++) {
        json_separate(&g->out);
        write_block(g, &c->parts[i]);
    }
    json_printf(&g->out, "],");
    write_stop(c);
    generation_write_report(g);
    json_printf(&g->out, "}");
}

static void begin(Generation *g)
{
    open_event(g, "message_start");
    json_printf(&g->out, ",'message':");
    open_message(g);
    json_printf(&g->out, "],'stop_reason':null,'stop_sequence':null}}\n\n");
}

static void open_part(Choice *c, const Part *part)
{
    open_block_event(c, "content_block_start");
    json_printf(&c->generation->out, ",'content_block':");
    write_block(c->generation, part);
    json_printf(&c->generation->out, "}\n\n");
}

static void write_delta(Choice *c, const char *type, const char *key, Text text)
{
    open_block_event(c, "content_block_delta");
    json_printf(&c->generation->out, ",'delta':{'type':%s,%s:%.*s}}\n\n", type, key, SPAN(text));
}

static void extend_part(Choice *c, const Part *part, Text more)
{
    if (part->kind == PART_THOUGHT)
        write_delta(c, "thinking_delta", "thinking", more);
    else if (part->kind == PART_ANSWER)
        write_delta(c, "text_delta", "text", more);
    else
        write_delta(c, "input_json_delta", "partial_json", more);
}

static void close_part(Choice *c, const Part *part)
{
    if (part->kind == PART_THOUGHT)
        write_delta(c, "signature_delta", "signature", text_of(c->generation->id.text));
    open_block_event(c, "content_block_stop");
    json_printf(&c->generation->out, "}\n\n");
}

static void end(Generation *g)
{
    open_event(g, "message_delta");
    json_printf(&g->out, ",'delta':{");
    write_stop(g->choices);
    json_printf(&g->out, "},");
    write_usage(g);
    generation_write_report(g);
    json_printf(&g->out, "}\n\n");
    open_event(g, "message_stop");
    json_printf(&g->out, "}\n\n");
}

static void fail(Generation *g)
{
    json_printf(&g->out, "event: error\ndata: ");
    problem_write(&g->problem, API_ANTHROPIC, &g->out);
    json_printf(&g->out, "\n\n");
}

static const ApiWriter writer = {
    .id_prefix = "msg_",
    .content_type = JSON_TYPE,
    .ping = "event: ping\ndata: {\"type\":\"ping\"}\n\n",
    .whole = write_whole,
    .begin = begin,
    .open_part = open_part,
    .extend_part = extend_part,
    .close_part = close_part,
    .end = end,
    .fail = fail,
};

void serve_messages(Exchange *x)
{
    Settings s = settings_read(x, ON_MESSAGES);
    Generation *g = generation_create(x, &writer, &s, 1);
    if (g) {
        for (size_t i = 0; i < s.generate.n_stops; i++)
            text_buffer_add(&g->kept, s.generate.stops[i], strlen(s.generate.stops[i]) + 1);
        generation_add_chat(g, &s, GANDER_API_MESSAGES);
        generation_run(g);
    }
    settings_free(&s);
}

void serve_count_tokens(Exchange *x)
{
    TextBuffer out = {0};
    fields_check(x, ON_MESSAGES);
    gander_turn_options options = {.api = GANDER_API_MESSAGES,
                                   .thinking = settings_default_thinking(x, ON_MESSAGES),
                                   .count_only = true};
    gander_turn *turn = turn_create(x, options);
    if (turn)
        json_printf(&out, "{'input_tokens':%zu}", gander_turn_describe(turn)->n_tokens);
    gander_turn_free(turn);
    exchange_answer(x, &out);
}
