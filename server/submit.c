/* From a generation's prompts to requests in the scheduler. */
#include "generation.h"

#include <math.h>
#include <string.h>

/* Tokens of prompts in one generation, each counted again for every alternative that it is to list.
 */
enum { MAX_ENTRIES = 1 << 24 };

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
                   const TextBuffer *stops)
{
    Generation *generation = c->generation;
    gander_sampling sampling = s->sampling;
    sampling.seed += c->index % generation->n;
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
        .keep_state = generation->keeps_state,
        .cache_salt = generation->salt.text,
    };
    c->ticket = (Ticket){generation_receive, c, generation->streams};
    gander_error err;
    gander_status status = engine_submit(generation->server->engine, request, &c->ticket, &err);
    if (status == GANDER_ERROR_CONTEXT)
        refuse_for_context(generation->exchange, generation->start_position + request.n_tokens);
    else if (status)
        refuse_for(&generation->exchange->problem, &err);
    c->is_running = status == GANDER_OK;
    generation->n_running += c->is_running;
}

static void add_choice(Generation *generation, const Settings *s, const gander_turn_prompt *prompt,
                       gander_turn *turn)
{
    Problem *p = &generation->exchange->problem;
    Choice *c = &generation->choices[generation->n_added];
    *c = (Choice){generation, generation->n_added++, .turn = turn, .n_prompt = prompt->n_tokens,
                  .context_keep = prompt->context_keep};
    if (!s->follows_start && start_begins(s, prompt->tokens, prompt->n_tokens))
        c->n_skipped = generation->start_position;
    generation->n_entries += prompt->n_tokens * (s->prompt_logprobs ? 1 + generation->n_top : 1);
    if (generation->n_entries > MAX_ENTRIES) {
        refuse(p, PROBLEM_TOO_LARGE, NULL,
               "the prompts come to more than %d tokens and alternatives; send fewer at once",
               MAX_ENTRIES);
        return;
    }
    text_buffer_add(&c->tokens, prompt->tokens, prompt->n_tokens * sizeof *prompt->tokens);
    for (size_t i = 0; s->prompt_logprobs && i < c->n_skipped; i++)
        choice_score(c, &(gander_piece){prompt->tokens[i], NAN});
    TextBuffer stops = {0};
    text_buffer_join(&stops, &s->stops);
    text_buffer_add(&stops, prompt->stops, prompt->n_stops * sizeof *prompt->stops);
    if (c->tokens.failed || stops.failed)
        refuse_for_memory(p);
    else
        submit(c, s, prompt, &stops);
    text_buffer_free(&stops);
}

void generation_add_prompt(Generation *generation, const Settings *s,
                           const gander_turn_prompt *prompt)
{
    for (size_t i = 0; i < generation->n && !generation->exchange->problem.kind; i++)
        add_choice(generation, s, prompt, NULL);
}

gander_turn *turn_create(Exchange *x, const gander_turn_options *options)
{
    gander_turn *turn = NULL;
    gander_error err;
    if (!x->tenant->assistant)
        refuse(&x->problem, PROBLEM_INVALID, NULL, "%s", x->server->options.why_no_chat);
    if (!x->problem.kind && gander_turn_create(x->tenant->assistant, options, &turn, &err))
        refuse_for(&x->problem, &err);
    return turn;
}

void generation_add_chat(Generation *generation, const Settings *s, Text chat)
{
    gander_turn_options options = {sizeof options, chat.bytes, chat.length, s->thinking,
                                   .cache_salt = generation->salt.text};
    gander_turn *turn = turn_create(generation->exchange, &options);
    gander_error err;
    for (size_t i = 0; i < generation->n && !generation->exchange->problem.kind; i++) {
        if (i > 0 && gander_turn_fork(generation->choices[0].turn, &turn, &err))
            refuse_for(&generation->exchange->problem, &err);
        else
            add_choice(generation, s, gander_turn_describe(turn), turn);
    }
}
