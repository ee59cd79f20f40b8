#include "job.h"

#include <event2/http.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Tokens of prompts in one job, each counted again for every alternative that it is to list. */
enum { MAX_ENTRIES = 1 << 24 };

static void job_free(Job *job)
{
    for (size_t i = 0; i < job->n_added; i++)
        choice_free(&job->choices[i]);
    gander_grammar_free(job->grammar);
    buffer_free(&job->out);
    buffer_free(&job->kept);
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
                   .context_keep = c->context_keep,
                   .n_tokens = choice_length(c) - c->n_skipped};
    if (c->finish == GANDER_FINISH_CONTEXT) /* The last token has no room. */
        trail.n_tokens--;
    store_remember(&job->server->store, &trail, choice_tokens(c) + c->n_skipped);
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

static void receive(void *user, const gander_event *event)
{
    Choice *c = user;
    Job *job = c->job;
    c->usage = *event->usage;
    if (event->error)
        refuse_for(&job->problem, event->error);
    bool is_live = job->streams && job->exchange && !job->problem.kind;
    if (is_live && !job->has_begun && job->dialect->begin)
        job->dialect->begin(job);
    job->has_begun = true;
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

/* Clients know a full context by these words, and then shorten the conversation. */
static void refuse_for_context(Exchange *x, size_t n_tokens)
{
    size_t context = x->server->info->context, most = n_tokens > context ? context : context - 1;
    if (x->api == API_ANTHROPIC)
        refuse(&x->problem, PROBLEM_CONTEXT, NULL, "prompt is too long: %zu tokens > %zu maximum",
               n_tokens, most);
    else
        refuse(&x->problem, PROBLEM_CONTEXT, NULL,
               "the request (%zu tokens and a reply) exceeds the available context size (%zu "
               "tokens); shorten it",
               n_tokens, context);
}

bool start_begins(const Settings *s, const int32_t *tokens, size_t n_tokens)
{
    size_t held = s->start ? gander_state_position(s->start->state) : 0;
    return !held || (held <= n_tokens && memcmp(gander_state_tokens(s->start->state), tokens,
                                                held * sizeof *tokens) == 0);
}

static void submit(Choice *c, const Settings *s, const gander_turn_prompt *prompt,
                   const Buffer *stops)
{
    Job *job = c->job;
    gander_sampling sampling = s->sampling;
    sampling.seed += c->index % job->n;
    gander_generate_options generate = s->generate;
    generate.sampling = &sampling;
    generate.stops = (const char *const *)stops->bytes;
    generate.n_stops = stops->length / sizeof *generate.stops;
    generate.grammar = prompt->grammar;
    gander_request request = {
        .size = sizeof request,
        .tokens = c->n_skipped ? prompt->tokens + c->n_skipped : prompt->tokens,
        .n_tokens = prompt->n_tokens - c->n_skipped,
        .generate = &generate,
        .start = s->start ? s->start->state : NULL,
        .branches = prompt->branches,
        .n_branches = s->start ? 0 : prompt->n_branches,
        .context_keep = prompt->context_keep,
        .prompt_only = !generate.max_tokens,
        .prompt_logprobs = s->prompt_logprobs,
        .keep_state = job->keeps_state,
    };
    c->ticket = (Ticket){receive, c, job->streams};
    gander_error err;
    gander_status status = engine_submit(job->server->engine, request, &c->ticket, &err);
    if (status == GANDER_ERROR_CONTEXT)
        refuse_for_context(job->exchange, job->start_position + request.n_tokens);
    else if (status)
        refuse_for(&job->exchange->problem, &err);
    c->is_running = status == GANDER_OK;
    job->n_running += c->is_running;
}

static void add_choice(Job *job, const Settings *s, const gander_turn_prompt *prompt,
                       gander_turn *turn)
{
    Problem *p = &job->exchange->problem;
    Choice *c = &job->choices[job->n_added];
    *c = (Choice){job, job->n_added++, .turn = turn, .n_prompt = prompt->n_tokens,
                  .context_keep = prompt->context_keep};
    if (!s->follows_start && start_begins(s, prompt->tokens, prompt->n_tokens))
        c->n_skipped = job->start_position;
    job->n_entries += prompt->n_tokens * (s->prompt_logprobs ? 1 + job->n_top : 1);
    if (job->n_entries > MAX_ENTRIES) {
        refuse(p, PROBLEM_TOO_LARGE, NULL,
               "the prompts come to more than %d tokens and alternatives; send fewer at once",
               MAX_ENTRIES);
        return;
    }
    buffer_append(&c->tokens, prompt->tokens, prompt->n_tokens * sizeof *prompt->tokens);
    for (size_t i = 0; s->prompt_logprobs && i < c->n_skipped; i++)
        choice_score(c, &(gander_piece){prompt->tokens[i], NAN});
    Buffer stops = {0};
    buffer_join(&stops, &s->stops);
    buffer_append(&stops, prompt->stops, prompt->n_stops * sizeof *prompt->stops);
    if (c->tokens.failed || stops.failed)
        refuse_for_memory(p);
    else
        submit(c, s, prompt, &stops);
    buffer_free(&stops);
}

void job_add_prompt(Job *job, const Settings *s, const gander_turn_prompt *prompt)
{
    for (size_t i = 0; i < job->n && !job->exchange->problem.kind; i++)
        add_choice(job, s, prompt, NULL);
}

gander_turn *turn_create(Exchange *x, const gander_turn_options *options)
{
    gander_turn *turn = NULL;
    gander_error err;
    if (!x->server->assistant)
        refuse(&x->problem, PROBLEM_INVALID, NULL, "%s", x->server->options.why_no_chat);
    if (!x->problem.kind && gander_turn_create(x->server->assistant, options, &turn, &err))
        refuse_for(&x->problem, &err);
    return turn;
}

void job_add_chat(Job *job, const Settings *s, Text chat)
{
    gander_turn_options options = {sizeof options, chat.bytes, chat.length, s->thinking};
    for (size_t i = 0; i < job->n; i++) {
        gander_turn *turn = turn_create(job->exchange, &options);
        if (turn)
            add_choice(job, s, gander_turn_describe(turn), turn);
    }
}

static void keep_alive(void *user)
{
    Job *job = user;
    if (!job->streams)
        return;
    buffer_printf(&job->out, "%s", job->dialect->ping);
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
