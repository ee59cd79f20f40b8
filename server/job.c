#include "job.h"

#include <event2/http.h>
#include <stdlib.h>
#include <time.h>

static void job_free(Job *job)
{
    for (size_t i = 0; i < job->n_added; i++)
        choice_free(&job->choices[i]);
    gander_grammar_free(job->grammar);
    text_buffer_free(&job->out);
    text_buffer_free(&job->kept);
    server_release(job->server);
    free(job->choices);
    free(job);
}

Job *job_create(Exchange *x, const Dialect *dialect, const Settings *s, size_t n_prompts)
{
    const gander_scheduler_options *limits = &x->server->options.scheduler;
    size_t n_choices = n_prompts * s->n, most = limits->max_running + limits->max_waiting;
    if (n_choices > most)
        refuse(&x->problem, PROBLEM_INVALID, NULL,
               "%zu choices are more than the %zu that the queue holds; ask for fewer at once",
               n_choices, most);
    Job *job = x->problem.kind ? NULL : malloc(sizeof *job);
    Choice *choices = job ? calloc(n_choices, sizeof *choices) : NULL;
    if (!choices) {
        free(job);
        refuse_for_memory(&x->problem);
        exchange_refuse(x, &x->problem);
        return NULL;
    }
    *job = (Job){
        .server = x->server,
        .tenant = x->tenant,
        .salt = s->salt,
        .exchange = x,
        .dialect = dialect,
        .id = id_create(dialect->id_prefix),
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
    return job;
}

/* The job goes on without an exchange until each of its choices has ended. */
static void abandon(void *user)
{
    Job *job = user;
    job->exchange = NULL;
    for (size_t i = 0; i < job->n_added; i++)
        if (job->choices[i].is_running)
            gander_scheduler_cancel(job->server->scheduler, job->choices[i].ticket.id);
}

static void report_problem(Job *job)
{
    Exchange *x = job->exchange;
    abandon(job);
    if (!x->is_streaming) {
        exchange_refuse(x, &job->problem);
        return;
    }
    job->dialect->fail(job);
    exchange_stream(x, &job->out);
    exchange_end_stream(x);
}

static void answer(Job *job)
{
    Exchange *x = job->exchange;
    (job->streams ? job->dialect->end : job->dialect->whole)(job);
    if (job->out.failed)
        refuse_for_memory(&job->problem);
    if (job->problem.kind) {
        report_problem(job);
    } else if (job->streams) {
        exchange_stream(x, &job->out);
        exchange_end_stream(x);
    } else {
        exchange_send(x, HTTP_OK, job->dialect->content_type, &job->out);
    }
}

static void remember(const Choice *c)
{
    const Job *job = c->job;
    Trail trail = {.id = job->id,
                   .choice = c->index,
                   .start = job->start,
                   .salt = job->salt,
                   .context_keep = c->context_keep,
                   .n_tokens = choice_length(c) - c->n_skipped};
    if (c->finish == GANDER_FINISH_CONTEXT) /* The last token has no room. */
        trail.n_tokens--;
    store_remember(&job->tenant->store, &trail, choice_tokens(c) + c->n_skipped);
}

static void end_choice(Choice *c, const gander_event *event)
{
    Job *job = c->job;
    c->is_running = false;
    c->state = event->state;
    job->n_running--;
    if (!c->finish)
        choice_read(c, NULL);
    bool has_begun = c->usage.read_tokens > 0 || !event->error;
    if (!has_begun || job->keeps_state || c->tokens.failed)
        return;
    remember(c);
    metrics_count_reply(&job->server->metrics, &c->usage);
    /* A failure here costs the next turn only time. */
    if (c->turn && !*job->start.text && !job->server->is_draining)
        gander_turn_prepare_next(c->turn, job->server->scheduler, NULL);
}

void job_receive(void *user, const gander_event *event)
{
    Choice *c = user;
    Job *job = c->job;
    c->usage = *event->usage;
    if (event->error)
        refuse_for(&job->problem, event->error);
    bool is_live = job->streams && job->exchange && !job->problem.kind;
    /* Until the stream begins, a prompt that fails can still get an error's status. */
    if (event->kind != GANDER_EVENT_PROGRESS && !job->has_begun) {
        job->has_begun = true;
        if (is_live && job->dialect->begin)
            job->dialect->begin(job);
    }
    if (event->kind == GANDER_EVENT_PROMPT_TOKEN)
        choice_score(c, event->piece);
    else if (event->kind == GANDER_EVENT_TOKEN)
        choice_read(c, event->piece);
    else if (event->kind == GANDER_EVENT_END)
        end_choice(c, event);
    if (is_live && !c->is_running && job->dialect->end_choice && !job->problem.kind)
        job->dialect->end_choice(c);

    if (job->exchange && job->problem.kind)
        report_problem(job);
    else if (job->exchange && !job->n_running)
        answer(job);
    else if (is_live && job->out.length)
        exchange_stream(job->exchange, &job->out);
    if (!job->n_running)
        job_free(job);
}

static void keep_alive(void *user)
{
    Job *job = user;
    if (!job->streams)
        return;
    text_buffer_printf(&job->out, "%s", job->dialect->ping);
    exchange_stream(job->exchange, &job->out);
}

void job_launch(Job *job)
{
    if (job->kept.failed)
        refuse_for_memory(&job->exchange->problem);
    job->problem = job->exchange->problem;
    if (job->problem.kind)
        report_problem(job);
    else
        exchange_watch(job->exchange, (Watcher){keep_alive, abandon, job});
    if (!job->n_running)
        job_free(job);
}
