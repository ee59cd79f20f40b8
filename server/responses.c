/* /v1/responses. Each part of the reply is an item of the output. */
#include "history.h"
#include "job.h"
#include "routes.h"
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

static size_t index_of(const Job *job, const Part *part)
{
    return (size_t)(part - job->choices->parts);
}

static void write_item_id(Job *job, const Part *part)
{
    text_buffer_printf(&job->out, "\"%s_%s_%zu\"", kinds[part->kind].id_prefix,
                       job->id.text + strlen(ID_PREFIX), index_of(job, part));
}

static void write_content(Job *job, const Part *part)
{
    json_printf(&job->out,
                part->kind == PART_THOUGHT ? "{'type':'reasoning_text','text':%.*s}"
                                           : "{'type':'output_text','text':%.*s,'annotations':[]}",
                SPAN(text_buffer_view(&part->text)));
}

static void write_item(Job *job, const Part *part, bool is_done)
{
    TextBuffer *out = &job->out;
    json_printf(out, "{'id':");
    write_item_id(job, part);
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
        write_content(job, part);
    json_printf(out, "]}");
}

/* Up to and with the bracket of "output". */
static void open_response(Job *job, const char *status)
{
    json_printf(&job->out, "{'id':%s,'object':'response','created_at':%zu,'model':%s,'status':%s",
                job->id.text, job->created, job->server->options.model_name, status);
    text_buffer_join(&job->out, &job->kept);
    json_printf(&job->out, ",'output':[");
}

static void write_whole(Job *job)
{
    const Choice *c = job->choices;
    open_response(job, choice_is_cut(c) ? "incomplete" : "completed");
    for (size_t i = 0; i < c->n_parts; i++) {
        json_separate(&job->out);
        write_item(job, &c->parts[i], true);
    }
    gander_usage u = job_usage(job);
    json_printf(&job->out, "],'error':null,'incomplete_details':");
    json_printf(&job->out, choice_is_cut(c) ? "{'reason':'max_output_tokens'}" : "null");
    json_printf(&job->out,
                ",'usage':{'input_tokens':%zu,'output_tokens':%zu,'total_tokens':%zu,"
                "'input_tokens_details':{'cached_tokens':%zu,'cache_write_tokens':0},"
                "'output_tokens_details':{'reasoning_tokens':%zu}}",
                u.prompt_tokens, u.reply_tokens, u.prompt_tokens + u.reply_tokens, u.reused_tokens,
                job_thought_tokens(job));
    job_write_report(job);
    json_printf(&job->out, "}");
}

static void open_event(Job *job, const char *type)
{
    text_buffer_printf(
        &job->out, "event: response.%s\ndata: {\"type\":\"response.%s\",\"sequence_number\":%zu,",
        type, type, job->n_events++);
}

static void write_item_event(Job *job, const Part *part, const char *type, bool is_done)
{
    open_event(job, type);
    json_printf(&job->out, "'output_index':%zu,'item':", index_of(job, part));
    write_item(job, part, is_done);
    json_printf(&job->out, "}\n\n");
}

static void open_part_event(Job *job, const Part *part, const char *type)
{
    open_event(job, type);
    json_printf(&job->out, "'output_index':%zu,'item_id':", index_of(job, part));
    write_item_id(job, part);
    json_printf(&job->out, part->kind == PART_CALL ? "," : ",'content_index':0,");
}

static void write_content_event(Job *job, const Part *part, const char *type)
{
    if (part->kind == PART_CALL)
        return;
    open_part_event(job, part, type);
    json_printf(&job->out, "'part':");
    write_content(job, part);
    json_printf(&job->out, "}\n\n");
}

static void write_text_event(Job *job, const Part *part, const char *type, const char *key,
                             Text text)
{
    open_part_event(job, part, type);
    if (part->kind == PART_ANSWER)
        json_printf(&job->out, "'logprobs':[],");
    json_printf(&job->out, "%s:%.*s}\n\n", key, SPAN(text));
}

static void begin(Job *job)
{
    static const char *const types[] = {"created", "in_progress"};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        open_event(job, types[i]);
        json_printf(&job->out, "'response':");
        open_response(job, "in_progress");
        json_printf(&job->out, "]}}\n\n");
    }
}

static void open_part(Choice *c, const Part *part)
{
    write_item_event(c->job, part, "output_item.added", false);
    write_content_event(c->job, part, "content_part.added");
}

static void extend_part(Choice *c, const Part *part, Text more)
{
    write_text_event(c->job, part, kinds[part->kind].delta_event, "delta", more);
}

static void close_part(Choice *c, const Part *part)
{
    write_text_event(c->job, part, kinds[part->kind].done_event, kinds[part->kind].key,
                     text_buffer_view(&part->text));
    write_content_event(c->job, part, "content_part.done");
    write_item_event(c->job, part, "output_item.done", true);
}

static void end(Job *job)
{
    open_event(job, choice_is_cut(job->choices) ? "incomplete" : "completed");
    json_printf(&job->out, "'response':");
    write_whole(job);
    json_printf(&job->out, "}\n\n");
}

static void fail(Job *job)
{
    open_event(job, "failed");
    json_printf(&job->out, "'response':");
    open_response(job, "failed");
    json_printf(&job->out, "],'error':{'code':'server_error','message':%s}}}\n\n",
                job->problem.message);
}

static const Dialect dialect = {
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
static void keep_request(Job *job, json_object *body)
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
        copy_member(&job->kept, body, repeated[i].key);
        if (!field(body, repeated[i].key) && repeated[i].fallback)
            text_buffer_printf(&job->kept, ",\"%s\":%s", repeated[i].key, repeated[i].fallback);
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
    Job *job = job_create(x, &dialect, &s, 1);
    if (job) {
        keep_request(job, x->json);
        job_add_chat(job, &s, text_buffer_view(&chat));
        job_launch(job);
    }
    text_buffer_free(&chat);
    settings_free(&s);
}
