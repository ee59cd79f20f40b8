/* /v1/messages and its count_tokens: Anthropic's API. */
#include "generation.h"
#include "http/routes.h"
#include "translate.h"

#include <string.h>

static void open_event(Generation *generation, const char *type)
{
    text_buffer_printf(&generation->out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

static void open_block_event(Choice *c, const char *type)
{
    open_event(c->generation, type);
    json_printf(&c->generation->out, ",'index':%zu", c->n_parts - 1);
}

/* Unlike OpenAI's, these input tokens are without the cached ones. */
static void write_usage(Generation *generation)
{
    gander_usage u = generation_usage(generation);
    json_printf(&generation->out,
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

/* A call that was cut off has no arguments that are an object. */
static void write_input(TextBuffer *out, Text arguments)
{
    json_object *input = parse_object(&(Problem){0}, arguments);
    if (input)
        text_buffer_add(out, arguments.bytes, arguments.length);
    else
        json_printf(out, "{}");
    json_object_put(input);
}

/* Clients hand a thought's signature back, and nothing checks it, but some drop one without. */
static void write_block(Generation *generation, const Part *part)
{
    Text text = text_buffer_view(&part->text);
    if (part->kind == PART_THOUGHT) {
        json_printf(&generation->out, "{'type':'thinking','thinking':%.*s,'signature':%s",
                    SPAN(text), generation->streams ? "" : generation->id.text);
    } else if (part->kind == PART_ANSWER) {
        json_printf(&generation->out, "{'type':'text','text':%.*s", SPAN(text));
    } else {
        json_printf(&generation->out,
                    "{'type':'tool_use','id':%s,'name':%s,'input':", part->call_id, part->name);
        write_input(&generation->out, text);
    }
    json_printf(&generation->out, "}");
}

static void open_message(Generation *generation)
{
    json_printf(&generation->out, "{'id':%s,'type':'message','role':'assistant','model':%s,",
                generation->id.text, generation->server->options.model_name);
    write_usage(generation);
    json_printf(&generation->out, ",'content':[");
}

static void write_whole(Generation *generation)
{
    const Choice *c = generation->choices;
    open_message(generation);
    for (size_t i = 0; i < c->n_parts; i++) {
        json_separate(&generation->out);
        write_block(generation, &c->parts[i]);
    }
    json_printf(&generation->out, "],");
    write_stop(c);
    generation_write_report(generation);
    json_printf(&generation->out, "}");
}

static void begin(Generation *generation)
{
    open_event(generation, "message_start");
    json_printf(&generation->out, ",'message':");
    open_message(generation);
    json_printf(&generation->out, "],'stop_reason':null,'stop_sequence':null}}\n\n");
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

static void end(Generation *generation)
{
    open_event(generation, "message_delta");
    json_printf(&generation->out, ",'delta':{");
    write_stop(generation->choices);
    json_printf(&generation->out, "},");
    write_usage(generation);
    generation_write_report(generation);
    json_printf(&generation->out, "}\n\n");
    open_event(generation, "message_stop");
    json_printf(&generation->out, "}\n\n");
}

static void fail(Generation *generation)
{
    json_printf(&generation->out, "event: error\ndata: ");
    problem_write(&generation->problem, API_ANTHROPIC, &generation->out);
    json_printf(&generation->out, "\n\n");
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

/* A client that does not ask for a thought expects the first block to be the answer. */
static gander_thinking read_thinking(Exchange *x)
{
    json_object *thinking = field_of_type(&x->problem, x->json, "thinking", json_type_object);
    if (!thinking)
        return x->server->options.thinking ? x->server->options.thinking : GANDER_THINKING_OFF;
    Text type = field_required_text(&x->problem, thinking, "type");
    if (!text_is_among(type,
                       (const char *[]){"enabled", "adaptive", "between_tools", "disabled", NULL}))
        refuse(&x->problem, PROBLEM_INVALID, "thinking",
               "the type of \"thinking\" must be enabled, adaptive, between_tools or disabled");
    return text_is(type, "disabled") ? GANDER_THINKING_OFF : GANDER_THINKING_ON;
}

void serve_messages(Exchange *x)
{
    Settings s = settings_read(x, "stop_sequences");
    settings_read_limit(x, &s, "max_tokens", 0);
    s.thinking = read_thinking(x);
    TextBuffer chat = translate_messages(&x->problem, x->json);
    Generation *generation = generation_create(x, &writer, &s, 1);
    if (generation) {
        for (size_t i = 0; i < s.generate.n_stops; i++)
            text_buffer_add(&generation->kept, s.generate.stops[i],
                            strlen(s.generate.stops[i]) + 1);
        generation_add_chat(generation, &s, text_buffer_view(&chat));
        generation_launch(generation);
    }
    text_buffer_free(&chat);
    settings_free(&s);
}

void serve_count_tokens(Exchange *x)
{
    TextBuffer chat = translate_messages(&x->problem, x->json), out = {0};
    gander_turn_options options = {sizeof options, chat.bytes, chat.length, read_thinking(x), true};
    gander_turn *turn = turn_create(x, &options);
    if (turn)
        json_printf(&out, "{'input_tokens':%zu}", gander_turn_describe(turn)->n_tokens);
    gander_turn_free(turn);
    text_buffer_free(&chat);
    exchange_answer(x, &out);
}
