#include "generation.h"

#include <event2/http.h>
#include <stdlib.h>
#include <time.h>

static void generation_free(Generation *generation)
{
    for (size_t i = 0; i < generation->n_added; i++)
        choice_free(&generation->choices[i]);
    gander_grammar_free(generation->grammar);
    text_buffer_free(&generation->out);
    text_buffer_free(&generation->kept);
    server_release(generation->server);
    free(generation->choices);
    free(generation);
}

Generation *generation_create(Exchange *x, const ApiWriter *writer, const Settings *s,
                              size_t n_prompts)
{
    const gander_scheduler_options *limits = &x->server->options.scheduler;
    size_t n_choices = n_prompts * s->n, most = limits->max_running + limits->max_waiting;
    if (n_choices > most)
        refuse(&x->problem, PROBLEM_INVALID, NULL,
               "%zu choices are more than the %zu that the queue holds; ask for fewer at once",
               n_choices, most);
    Generation *generation = x->problem.kind ? NULL : malloc(sizeof *generation);
    Choice *choices = generation ? calloc(n_choices, sizeof *choices) : NULL;
    if (!choices) {
        free(generation);
        refuse_for_memory(&x->problem);
        exchange_refuse(x, &x->problem);
        return NULL;
    }
    *generation = (Generation){
        .server = x->server,
        .tenant = x->tenant,
        .salt = s->salt,
        .exchange = x,
        .writer = writer,
        .id = id_create(writer->id_prefix),
        .start = s->start ? s->start->id : (Id){""},
        .created = (size_t)time(NULL),
        .start_position = s->start ? gander_state_position(s->start->state) : 0,
        .choices = choices,
        .n_choices = n_choices,
        .n = s->n,
        .n_top = s->generate.top_logprobs,
        .streams = s->streams,
        .has_logprobs = s->generate.logprobs,
        .has_prompt_logprobs = s->prompt_logprobs,
    };
    server_hold(x->server);
    return generation;
}

/* The generation goes on without an exchange until each of its choices has ended. */
static void abandon(void *user)
{
    Generation *generation = user;
    generation->exchange = NULL;
    for (size_t i = 0; i < generation->n_added; i++)
        if (generation->choices[i].is_running)
            gander_scheduler_cancel(generation->server->scheduler,
                                    generation->choices[i].ticket.id);
}

static void report_problem(Generation *generation)
{
    Exchange *x = generation->exchange;
    abandon(generation);
    if (!x->is_streaming) {
        exchange_refuse(x, &generation->problem);
        return;
    }
    generation->writer->fail(generation);
    exchange_stream(x, &generation->out);
    exchange_end_stream(x);
}

static void answer(Generation *generation)
{
    Exchange *x = generation->exchange;
    (generation->streams ? generation->writer->end : generation->writer->whole)(generation);
    if (generation->out.failed)
        refuse_for_memory(&generation->problem);
    if (generation->problem.kind) {
        report_problem(generation);
    } else if (generation->streams) {
        exchange_stream(x, &generation->out);
        exchange_end_stream(x);
    } else {
        exchange_send(x, HTTP_OK, generation->writer->content_type, &generation->out);
    }
}

static void remember(const Choice *c)
{
    const Generation *generation = c->generation;
    ReplyRecord record = {.id = generation->id,
                          .choice = c->index,
                          .start = generation->start,
                          .salt = generation->salt,
                          .context_keep = c->context_keep,
                          .n_tokens = choice_length(c) - c->n_skipped};
    if (c->finish == GANDER_FINISH_CONTEXT) /* The last token has no room. */
        record.n_tokens--;
    store_remember(&generation->tenant->store, &record, choice_tokens(c) + c->n_skipped);
}

static void end_choice(Choice *c, const gander_event *event)
{
    Generation *generation = c->generation;
    c->is_running = false;
    c->state = event->state;
    generation->n_running--;
    if (!c->finish)
        choice_read(c, NULL);
    bool has_begun = c->usage.read_tokens > 0 || !event->error;
    if (!has_begun || generation->keeps_state || c->tokens.failed)
        return;
    remember(c);
    metrics_count_reply(&generation->server->metrics, &c->usage);
    /* A failure here costs the next turn only time. */
    if (c->turn && !*generation->start.text && !generation->server->is_draining)
        gander_turn_prepare_next(c->turn, generation->server->scheduler, NULL);
}

void generation_receive(void *user, const gander_event *event)
{
    Choice *c = user;
    Generation *generation = c->generation;
    c->usage = *event->usage;
    if (event->error)
        refuse_for(&generation->problem, event->error);
    bool is_live = generation->streams && generation->exchange && !generation->problem.kind;
    /* Until the stream begins, a prompt that fails can still get an error's status. */
    if (event->kind != GANDER_EVENT_PROGRESS && !generation->has_begun) {
        generation->has_begun = true;
        if (is_live && generation->writer->begin)
            generation->writer->begin(generation);
    }
    if (event->kind == GANDER_EVENT_PROMPT_TOKEN)
        choice_score(c, event->piece);
    else if (event->kind == GANDER_EVENT_TOKEN)
        choice_read(c, event->piece);
    else if (event->kind == GANDER_EVENT_END)
        end_choice(c, event);
    if (is_live && !c->is_running && generation->writer->end_choice && !generation->problem.kind)
        generation->writer->end_choice(c);

    if (generation->exchange && generation->problem.kind)
        report_problem(generation);
    else if (generation->exchange && !generation->n_running)
        answer(generation);
    else if (is_live && generation->out.length)
        exchange_stream(generation->exchange, &generation->out);
    if (!generation->n_running)
        generation_free(generation);
}

static void keep_alive(void *user)
{
    Generation *generation = user;
    if (!generation->streams)
        return;
    text_buffer_printf(&generation->out, "%s", generation->writer->ping);
    exchange_stream(generation->exchange, &generation->out);
}

void generation_launch(Generation *generation)
{
    if (generation->kept.failed)
        refuse_for_memory(&generation->exchange->problem);
    generation->problem = generation->exchange->problem;
    if (generation->problem.kind)
        report_problem(generation);
    else
        exchange_watch(generation->exchange, (Watcher){keep_alive, abandon, generation});
    if (!generation->n_running)
        generation_free(generation);
}
