/* /v1/responses. Each part of the reply is an item of the output. */
#include "generation.h"
#include "history.h"
#include "http/routes.h"
#include "translate.h"

#include <string.h>

#define ID_PREFIX "resp_"

static const struct {
    const char *id_prefix, *delta_event, *done_event, *key;
} kinds[] = {
    [PART_THOUGHT] = {"rs", "reasoning_text.delta", "reasoning_text.done", "text"},
    [PART_ANSWER] = {"msg", "output_text.delta", "output_text.done", "text"},
    [PART_CALL] = {"fc", "function_call_arguments.delta", "function_call_arguments.done",
                   "arguments"},
};

static size_t index_of(const Generation *generation, const Part *part)
{
    return (size_t)(part - generation->choices->parts);
}

static void write_item_id(Generation *generation, const Part *part)
{
    text_buffer_printf(&generation->out, "\"%s_%s_%zu\"", kinds[part->kind].id_prefix,
                       generation->id.text + strlen(ID_PREFIX), index_of(generation, part));
}

static void write_content(Generation *generation, const Part *part)
{
    json_printf(&generation->out,
                part->kind == PART_THOUGHT ? "{'type':'reasoning_text','text':%.*s}"
                                           : "{'type':'output_text','text':%.*s,'annotations':[]}",
                SPAN(text_buffer_view(&part->text)));
}

static void write_item(Generation *generation, const Part *part, bool is_done)
{
    TextBuffer *out = &generation->out;
    json_printf(out, "{'id':");
    write_item_id(generation, part);
    json_printf(out, ",'status':%s,",
                !is_done       ? "in_progress"
                : part->is_cut ? "incomplete"
                               : "completed");
    if (part->kind == PART_CALL) {
        json_printf(out, "'type':'function_call','call_id':%s,'name':%s,'arguments':%.*s}",
                    part->call_id, part->name, SPAN(text_buffer_view(&part->text)));
        return;
    }
    json_printf(out, part->kind == PART_THOUGHT
                         ? "'type':'reasoning','summary':[],'content':["
                         : "'type':'message','role':'assistant','content':[");
    if (is_done)
        write_content(generation, part);
    json_printf(out, "]}");
}

/* Up to and with the bracket of "output". */
static void open_response(Generation *generation, const char *status)
{
    json_printf(
        &generation->out, "{'id':%s,'object':'response','created_at':%zu,'model':%s,'status':%s",
        generation->id.text, generation->created, generation->server->options.model_name, status);
    text_buffer_join(&generation->out, &generation->kept);
    json_printf(&generation->out, ",'output':[");
}

static void write_whole(Generation *generation)
{
    const Choice *c = generation->choices;
    open_response(generation, choice_is_cut(c) ? "incomplete" : "completed");
    for (size_t i = 0; i < c->n_parts; i++) {
        json_separate(&generation->out);
        write_item(generation, &c->parts[i], true);
    }
    gander_usage u = generation_usage(generation);
    json_printf(&generation->out, "],'error':null,'incomplete_details':");
    json_printf(&generation->out, choice_is_cut(c) ? "{'reason':'max_output_tokens'}" : "null");
    json_printf(&generation->out,
                ",'usage':{'input_tokens':%zu,'output_tokens':%zu,'total_tokens':%zu,"
                "'input_tokens_details':{'cached_tokens':%zu,'cache_write_tokens':0},"
                "'output_tokens_details':{'reasoning_tokens':%zu}}",
                u.prompt_tokens, u.reply_tokens, u.prompt_tokens + u.reply_tokens, u.reused_tokens,
                generation_thought_tokens(generation));
    generation_write_report(generation);
    json_printf(&generation->out, "}");
}

static void open_event(Generation *generation, const char *type)
{
    text_buffer_printf(
        &generation->out,
        "event: response.%s\ndata: {\"type\":\"response.%s\",\"sequence_number\":%zu,", type, type,
        generation->n_events++);
}

static void write_item_event(Generation *generation, const Part *part, const char *type,
                             bool is_done)
{
    open_event(generation, type);
    json_printf(&generation->out, "'output_index':%zu,'item':", index_of(generation, part));
    write_item(generation, part, is_done);
    json_printf(&generation->out, "}\n\n");
}

static void open_part_event(Generation *generation, const Part *part, const char *type)
{
    open_event(generation, type);
    json_printf(&generation->out, "'output_index':%zu,'item_id':", index_of(generation, part));
    write_item_id(generation, part);
    json_printf(&generation->out, part->kind == PART_CALL ? "," : ",'content_index':0,");
}

static void write_content_event(Generation *generation, const Part *part, const char *type)
{
    if (part->kind == PART_CALL)
        return;
    open_part_event(generation, part, type);
    json_printf(&generation->out, "'part':");
    write_content(generation, part);
    json_printf(&generation->out, "}\n\n");
}

static void write_text_event(Generation *generation, const Part *part, const char *type,
                             const char *key, Text text)
{
    open_part_event(generation, part, type);
    if (part->kind == PART_ANSWER)
        json_printf(&generation->out, "'logprobs':[],");
    json_printf(&generation->out, "%s:%.*s}\n\n", key, SPAN(text));
}

static void begin(Generation *generation)
{
    static const char *const types[] = {"created", "in_progress"};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        open_event(generation, types[i]);
        json_printf(&generation->out, "'response':");
        open_response(generation, "in_progress");
        json_printf(&generation->out, "]}}\n\n");
    }
}

static void open_part(Choice *c, const Part *part)
{
    write_item_event(c->generation, part, "output_item.added", false);
    write_content_event(c->generation, part, "content_part.added");
}

static void extend_part(Choice *c, const Part *part, Text more)
{
    write_text_event(c->generation, part, kinds[part->kind].delta_event, "delta", more);
}

static void close_part(Choice *c, const Part *part)
{
    write_text_event(c->generation, part, kinds[part->kind].done_event, kinds[part->kind].key,
                     text_buffer_view(&part->text));
    write_content_event(c->generation, part, "content_part.done");
    write_item_event(c->generation, part, "output_item.done", true);
}

static void end(Generation *generation)
{
    open_event(generation, choice_is_cut(generation->choices) ? "incomplete" : "completed");
    json_printf(&generation->out, "'response':");
    write_whole(generation);
    json_printf(&generation->out, "}\n\n");
}

static void fail(Generation *generation)
{
    open_event(generation, "failed");
    json_printf(&generation->out, "'response':");
    open_response(generation, "failed");
    json_printf(&generation->out, "],'error':{'code':'server_error','message':%s}}}\n\n",
                generation->problem.message);
}

static const ApiWriter writer = {
    .id_prefix = ID_PREFIX,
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

/* A response repeats these of its request. */
static void keep_request(Generation *generation, json_object *body)
{
    static const struct {
        const char *key, *fallback;
    } repeated[] = {
        {"tools", "[]"},
        {"tool_choice", "\"auto\""},
        {"parallel_tool_calls", "true"},
        {"instructions"},
        {"max_output_tokens"},
        {"metadata"},
        {"reasoning"},
        {"temperature"},
        {"text"},
        {"top_p"},
    };
    for (size_t i = 0; i < COUNT_OF(repeated); i++) {
        copy_member(&generation->kept, body, repeated[i].key);
        if (!field(body, repeated[i].key) && repeated[i].fallback)
            text_buffer_printf(&generation->kept, ",\"%s\":%s", repeated[i].key,
                               repeated[i].fallback);
    }
}

void serve_responses(Exchange *x)
{
    static const char *const unsupported[] = {
        "previous_response_id", "conversation", "background", "prompt", "top_logprobs", NULL};
    Problem *p = &x->problem;
    refuse_fields(p, x->json, unsupported);
    Settings s = settings_read(x, NULL);
    settings_read_limit(x, &s, "max_output_tokens", 1);
    settings_read_effort(x, &s, field_of_type(p, x->json, "reasoning", json_type_object), "effort");
    TextBuffer chat = translate_responses(p, x->json);
    Generation *generation = generation_create(x, &writer, &s, 1);
    if (generation) {
        keep_request(generation, x->json);
        generation_add_chat(generation, &s, text_buffer_view(&chat));
        generation_launch(generation);
    }
    text_buffer_free(&chat);
    settings_free(&s);
}
