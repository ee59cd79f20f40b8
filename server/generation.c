#include "generation.h"

#include "base/machine.h"
#include "images.h"

#include <event2/http.h>
#include <math.h>
#include <stdio.h>
#include <time.h>

/* One reply, as it grows from pieces. */

enum { TOKEN_BYTES = 12, TEXT_COPIES = 4, SCORE_JSON_BYTES = 80 }; /* For the budget. */

size_t choice_length(const Choice *c)
{
    return c->tokens.length / sizeof(int32_t);
}

const int32_t *choice_tokens(const Choice *c)
{
    static const int32_t none[1];
    return c->tokens.bytes ? (const int32_t *)c->tokens.bytes : none;
}

/* A stream cannot take back a broken call. So a reply that has one never asks for its calls to be
 * run, even if its other calls are whole. */
bool choice_is_cut(const Choice *c)
{
    return (c->finish != GANDER_FINISH_EOS && c->finish != GANDER_FINISH_STOP) ||
           (c->n_broken_calls && c->n_calls);
}

const gander_candidate *choice_scores(const Choice *c, size_t position)
{
    size_t first = c->generation->has_prompt_logprobs ? 0 : c->n_prompt;
    return (const gander_candidate *)c->scores.bytes +
           (position - first) * (1 + c->generation->n_top);
}

static void choice_score(Choice *c, const gander_piece *piece)
{
    gander_candidate row[1 + GANDER_MAX_TOP] = {{piece->token, piece->logprob}};
    for (size_t i = 0; i < c->generation->n_top; i++)
        row[1 + i] = i < piece->n_top ? piece->top[i] : (gander_candidate){-1};
    text_buffer_add(&c->scores, row, (1 + c->generation->n_top) * sizeof *row);
    c->generation->n_bytes += (1 + c->generation->n_top) *
                              (sizeof *row + (c->generation->streams ? 0 : SCORE_JSON_BYTES));
    if (c->scores.failed)
        refuse_for_memory(&c->generation->problem);
}

static bool is_streamed(const Choice *c)
{
    return c->generation->streams && !c->generation->is_abandoned &&
           !has_problem(&c->generation->problem);
}

static void part_free(Part *part)
{
    text_buffer_free(&part->text);
    free(part->name);
    free(part->call_id);
}

static void close_part(Choice *c)
{
    if (c->n_parts && is_streamed(c) && c->generation->writer->close_part)
        c->generation->writer->close_part(c, &c->parts[c->n_parts - 1]);
}

static void open_part(Choice *c, PartKind kind, const gander_delta *delta)
{
    close_part(c);
    if (!RESERVE(c->parts, c->parts_capacity, c->n_parts + 1)) {
        refuse_for_memory(&c->generation->problem);
        return;
    }
    Part *part = &c->parts[c->n_parts++];
    *part = (Part){kind};
    if (kind == PART_CALL) {
        part->call = c->n_calls++ + (c->generation->streams ? c->n_broken_calls : 0);
        if (!(part->name = strdup(delta->text)) || !(part->call_id = strdup(delta->call_id)))
            refuse_for_memory(&c->generation->problem);
    }
    if (is_streamed(c) && c->generation->writer->open_part)
        c->generation->writer->open_part(c, part);
}

/* A whole reply leaves the call out. A stream has begun it, and leaves its arguments unclosed. */
static void drop_broken_call(Choice *c)
{
    Part *part = &c->parts[c->n_parts - 1];
    c->n_calls--;
    c->n_broken_calls++;
    part->is_cut = true;
    if (!c->generation->streams) {
        part_free(part);
        c->n_parts--;
    }
}

static void take_delta(Choice *c, const gander_delta *delta)
{
    if (delta->kind == GANDER_DELTA_CALL_BROKEN) {
        if (!has_problem(&c->generation->problem))
            drop_broken_call(c);
        return;
    }
    PartKind kind = delta->kind == GANDER_DELTA_THOUGHT  ? PART_THOUGHT
                    : delta->kind == GANDER_DELTA_ANSWER ? PART_ANSWER
                                                         : PART_CALL;
    if (delta->kind == GANDER_DELTA_CALL || !c->n_parts || c->parts[c->n_parts - 1].kind != kind)
        open_part(c, kind, delta);
    if (delta->kind == GANDER_DELTA_CALL || has_problem(&c->generation->problem))
        return;
    Part *part = &c->parts[c->n_parts - 1];
    text_buffer_add(&part->text, delta->text, delta->length);
    if (part->text.failed)
        refuse_for_memory(&c->generation->problem);
    if (kind == PART_THOUGHT)
        c->thought_tokens = choice_length(c) - c->n_prompt;
    if (is_streamed(c))
        c->generation->writer->extend_part(c, part, (Text){delta->text, delta->length});
}

/* `piece` is NULL if the reply was cut off. */
static void choice_read(Choice *c, const gander_piece *piece)
{
    if (piece) {
        text_buffer_add(&c->tokens, &piece->token, sizeof piece->token);
        c->generation->n_bytes += TOKEN_BYTES + TEXT_COPIES * piece->length;
        if (c->tokens.failed)
            refuse_for_memory(&c->generation->problem);
        if (c->generation->has_logprobs)
            choice_score(c, piece);
        c->finish = piece->finish;
        c->stop = piece->stop;
    }
    gander_error err;
    if (c->turn && gander_turn_read(c->turn, piece, &err))
        refuse_for(&c->generation->problem, &err);
    for (const gander_delta *delta; c->turn && (delta = gander_turn_next(c->turn));)
        take_delta(c, delta);
    if (!c->turn && piece)
        take_delta(c, &(gander_delta){GANDER_DELTA_ANSWER, piece->text, piece->length});
    if (c->n_parts && (!piece || piece->finish)) {
        c->parts[c->n_parts - 1].is_cut = choice_is_cut(c);
        close_part(c);
    }
}

static void choice_free(Choice *c)
{
    for (size_t i = 0; i < c->n_parts; i++)
        part_free(&c->parts[i]);
    free(c->parts);
    text_buffer_free(&c->tokens);
    text_buffer_free(&c->scores);
    text_buffer_free(&c->echo);
    gander_turn_free(c->turn);
    gander_state_free(c->state);
}

/* The life of a generation. */

static void generation_free(Generation *g)
{
    for (size_t i = 0; i < g->n_added; i++)
        choice_free(&g->choices[i]);
    gander_grammar_free(g->grammar);
    text_buffer_free(&g->out);
    text_buffer_free(&g->kept);
    free(g->choices);
    free(g);
}

Generation *generation_create(Exchange *x, const ApiWriter *writer, const Settings *s,
                              size_t n_prompts)
{
    const gander_scheduler_options *limits = &x->server->options.scheduler;
    size_t n_choices = n_prompts * s->n, most = limits->max_running + limits->max_waiting;
    if (n_choices > most)
        refuse(&x->problem, PROBLEM_INVALID,
               "%zu choices are more than the %zu that the queue holds; ask for fewer at once",
               n_choices, most);
    Generation *g = has_problem(&x->problem) ? NULL : malloc(sizeof *g);
    Choice *choices = g ? calloc(n_choices, sizeof *choices) : NULL;
    if (!choices) {
        free(g);
        refuse_for_memory(&x->problem);
        exchange_refuse(x, &x->problem);
        return NULL;
    }
    *g = (Generation){
        .exchange = x,
        .model = x->model,
        .salt = s->salt,
        .mailbox = {&x->bell, s->streams, MUTEX_INITIALIZER},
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
    return g;
}

/* The generation goes on, unheard, until each of its choices has ended. */
static void abandon(Generation *g)
{
    g->is_abandoned = true;
    for (size_t i = 0; i < g->n_added; i++)
        if (g->choices[i].is_running)
            gander_scheduler_cancel(g->model->scheduler, g->choices[i].ticket.id);
}

static void report_problem(Generation *g)
{
    Exchange *x = g->exchange;
    abandon(g);
    if (!x->is_streaming) {
        exchange_refuse(x, &g->problem);
        return;
    }
    x->problem = g->problem; /* For the log. */
    g->writer->fail(g);
    exchange_stream(x, &g->out);
    exchange_end_stream(x);
}

static void answer(Generation *g)
{
    Exchange *x = g->exchange;
    (g->streams ? g->writer->end : g->writer->whole)(g);
    if (g->out.failed)
        refuse_for_memory(&g->problem);
    if (has_problem(&g->problem)) {
        report_problem(g);
    } else if (g->streams) {
        exchange_stream(x, &g->out);
        exchange_end_stream(x);
    } else {
        exchange_send(x, HTTP_OK, g->writer->content_type, &g->out);
    }
}

/* Keeps the reply's tokens and images, so that a client can later ask /v1/states for its state. */
static void record_reply(const Choice *c)
{
    const Generation *g = c->generation;
    bool has_source = g->model->info->has_encoder && !g->start_position;
    ReplyRecord record = {.id = g->id,
                          .choice = c->index,
                          .model = g->model,
                          .start = g->start,
                          .salt = g->salt,
                          .source_length = has_source ? c->n_prompt : 0,
                          .context_keep = c->context_keep,
                          .n_tokens = choice_length(c) - c->n_skipped};
    if (c->turn) {
        const gander_turn_prompt *prompt = gander_turn_describe(c->turn);
        for (size_t i = c->n_skipped_images; i < prompt->n_images; i++)
            record.images[record.n_images++] = prompt->images[i];
    }
    if (c->finish == GANDER_FINISH_CONTEXT) /* The last token has no room. */
        record.n_tokens--;
    store_remember(&g->exchange->tenant->store, &record, choice_tokens(c) + c->n_skipped);
}

static void end_choice(Choice *c, const gander_event *event)
{
    Generation *g = c->generation;
    c->is_running = false;
    c->state = event->state;
    g->n_running--;
    if (!c->finish)
        choice_read(c, NULL);
    bool has_begun = c->usage.read_tokens > 0 || !event->error;
    if (!has_begun || g->keeps_state || c->tokens.failed)
        return;
    record_reply(c);
    metrics_count_reply(&g->exchange->server->metrics, &c->usage);
    /* If this fails, the next turn only takes longer. */
    if (c->turn && !*g->start.text && !atomic_load(&g->exchange->server->is_draining))
        gander_turn_prepare_next(c->turn, g->model->scheduler, NULL);
}

/* Takes each of the scheduler's events for a Choice. */
static void receive(void *user, const gander_event *event)
{
    Choice *c = user;
    Generation *g = c->generation;
    c->usage = *event->usage;
    if (event->error)
        refuse_for(&g->problem, event->error);
    bool was_streamed = is_streamed(c);
    /* Until the stream begins, a prompt that fails can still get an error's status. */
    if (event->kind != GANDER_EVENT_PROGRESS && !g->has_begun) {
        g->has_begun = true;
        if (was_streamed && g->writer->begin)
            g->writer->begin(g);
    }
    if (event->kind == GANDER_EVENT_PROMPT_TOKEN)
        choice_score(c, event->piece);
    else if (event->kind == GANDER_EVENT_TOKEN)
        choice_read(c, event->piece);
    else if (event->kind == GANDER_EVENT_END)
        end_choice(c, event);
    if (was_streamed && !c->is_running && g->writer->end_choice && !has_problem(&g->problem))
        g->writer->end_choice(c);
    /* A stream that has begun keeps its status, however soon a failure follows. */
    if (is_streamed(c) && g->out.length && !g->exchange->is_streaming)
        exchange_stream(g->exchange, &g->out);
}

/* A slow reader holds its own reply back, and no other. */
static void pace(Generation *g)
{
    size_t backlog = g->streams ? exchange_backlog(g->exchange) : 0;
    exchange_charge(g->exchange, CHARGE_REPLY, g->n_bytes + backlog, &g->problem);
    if (g->is_paused == (backlog >= FULL_BACKLOG))
        return;
    g->is_paused = !g->is_paused;
    for (const Choice *c = g->choices; c < g->choices + g->n_added; c++)
        if (c->is_running)
            gander_scheduler_pause(g->model->scheduler, c->ticket.id, g->is_paused);
}

static void describe_for_log(const Generation *g)
{
    gander_usage u = generation_usage(g);
    const gander_turn *turn = g->n_added ? g->choices->turn : NULL;
    size_t n_images = turn ? gander_turn_describe(turn)->n_images : 0;
    char images[64] = "";
    if (n_images)
        snprintf(images, sizeof images, " images=%zu encoded=%zu", n_images, u.encoded_images);
    snprintf(g->exchange->logged_details, sizeof g->exchange->logged_details,
             " prompt=%zu reused=%zu reply=%zu%s", u.prompt_tokens, u.reused_tokens, u.reply_tokens,
             images);
}

/* Waking this thread, the event loop and then a client takes a core from the model. So after a
 * stream has sent a token, further ones gather for a while. More streams gather for longer, so that
 * together they write about a thousand times a second. */
static double gathering_seconds(const Server *server)
{
    enum { LEAST_MS = 40, MOST_MS = 500 };
    return (double)min_size(max_size(server->n_flowing, LEAST_MS), MOST_MS) / 1000;
}

static void set_flowing(Generation *g, bool is_flowing)
{
    if (is_flowing != g->is_flowing)
        g->exchange->server->n_flowing += is_flowing ? 1 : (size_t)-1;
    g->is_flowing = is_flowing;
}

void generation_run(Generation *g)
{
    Exchange *x = g->exchange;
    if (g->kept.failed)
        refuse_for_memory(&x->problem);
    g->problem = x->problem;
    double silence = exchange_silence_seconds(x), next_ping = seconds_now() + silence;
    for (bool is_gathering = false; g->n_running;) {
        if (!g->is_abandoned && has_problem(&g->problem))
            report_problem(g);
        bell_wait(&x->bell,
                  is_gathering ? seconds_now() + gathering_seconds(x->server) : next_ping);
        if (!g->is_abandoned && atomic_load(&x->has_left))
            abandon(g);
        is_gathering = mailbox_deliver(&g->mailbox, receive);
        bool is_due = seconds_now() >= next_ping, is_heard = g->streams && !g->is_abandoned;
        if (is_due || (is_heard && g->out.length))
            next_ping = seconds_now() + silence;
        if (is_heard && is_due && !g->out.length && !has_problem(&g->problem))
            append_string(&g->out, g->writer->ping);
        if (is_heard && g->out.length && g->n_running)
            exchange_stream(x, &g->out);
        if (!g->is_abandoned)
            pace(g);
        set_flowing(g, g->streams && g->has_begun && g->n_running && !g->is_paused);
    }
    describe_for_log(g);
    if (!g->is_abandoned)
        (has_problem(&g->problem) ? report_problem : answer)(g);
    generation_free(g);
}

/* From its prompts to requests in the scheduler. */

/* The most prompt tokens in a generation. Each counts again for every alternative that it lists. */
enum { MAX_ENTRIES = 1 << 24 };

/* Clients know a full context by these words, and then shorten the conversation. */
static void refuse_for_context(Exchange *x, size_t n_tokens)
{
    size_t context = x->model->info->context, most = n_tokens > context ? context : context - 1;
    if (x->api == API_ANTHROPIC)
        refuse(&x->problem, PROBLEM_CONTEXT, "prompt is too long: %zu tokens > %zu maximum",
               n_tokens, most);
    else
        refuse(&x->problem, PROBLEM_CONTEXT,
               "the request (%zu tokens and a reply) exceeds the available context size (%zu "
               "tokens); shorten it",
               n_tokens, context);
}

bool start_begins(const Settings *s, const gander_turn_prompt *prompt)
{
    size_t held = s->start ? gander_state_position(s->start->state) : 0;
    return !held || (held <= prompt->n_tokens &&
                     memcmp(gander_state_tokens(s->start->state), prompt->tokens,
                            held * sizeof *prompt->tokens) == 0 &&
                     has_images_of(prompt, s->start->state));
}

static void submit(Choice *c, const Settings *s, const gander_turn_prompt *prompt,
                   const TextBuffer *stops)
{
    Generation *g = c->generation;
    gander_sampling sampling = s->sampling;
    sampling.seed += c->index % g->n;
    gander_generate_options generate = s->generate;
    generate.sampling = &sampling;
    generate.stops = (const char *const *)stops->bytes;
    generate.n_stops = stops->length / sizeof *generate.stops;
    generate.grammar = prompt->grammar;
    generate.format = prompt->format;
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
        .keep_state = g->keeps_state,
        .cache_salt = g->salt.text,
        .source_length = s->source_length,
        .images = END_OF(prompt->images, c->n_skipped_images),
        .n_images = prompt->n_images - c->n_skipped_images,
    };
    c->ticket = (Ticket){&g->mailbox, c};
    gander_error err;
    gander_status status = engine_submit(g->model->engine, request, &c->ticket, &err);
    if (status == GANDER_ERROR_CONTEXT)
        refuse_for_context(g->exchange, g->start_position + request.n_tokens);
    else if (status)
        refuse_for(&g->exchange->problem, &err);
    c->is_running = status == GANDER_OK;
    g->n_running += c->is_running;
}

static void add_choice(Generation *g, const Settings *s, const gander_turn_prompt *prompt,
                       gander_turn *turn)
{
    Problem *p = &g->exchange->problem;
    Choice *c = &g->choices[g->n_added];
    *c = (Choice){g, g->n_added++, .turn = turn, .n_prompt = prompt->n_tokens,
                  .context_keep = prompt->context_keep};
    if (!s->follows_start && start_begins(s, prompt))
        c->n_skipped = g->start_position;
    while (c->n_skipped && gander_state_image(s->start->state, c->n_skipped_images))
        c->n_skipped_images++;
    if (g->model->info->has_encoder && g->start_position && !s->follows_start &&
        prompt->n_tokens > c->n_skipped) {
        refuse(p, PROBLEM_UNSUPPORTED,
               "an encoder-decoder reads its prompt whole, and this state has one; send an empty "
               "prompt to go on with its reply, or no state");
        return;
    }
    g->n_entries += prompt->n_tokens * (s->prompt_logprobs ? 1 + g->n_top : 1);
    if (g->n_entries > MAX_ENTRIES) {
        refuse(p, PROBLEM_TOO_LARGE,
               "the prompts come to more than %d tokens and alternatives; send fewer at once",
               MAX_ENTRIES);
        return;
    }
    if (prompt->grammar && s->generate.min_tokens) {
        field_refuse(field_member(g->exchange->json, "min_tokens"), GANDER_ERROR_UNSUPPORTED,
                     "cannot lengthen a reply that has a constraint or a forced tool_choice");
        return;
    }
    g->n_bytes += prompt->n_tokens * TOKEN_BYTES;
    if (!exchange_charge(g->exchange, CHARGE_REPLY, g->n_bytes, p))
        return;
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

void generation_add_prompt(Generation *g, const Settings *s, const gander_turn_prompt *prompt)
{
    for (size_t i = 0; i < g->n && !has_problem(&g->exchange->problem); i++)
        add_choice(g, s, prompt, NULL);
}

gander_turn *turn_create(Exchange *x, gander_turn_options options)
{
    options.size = sizeof options;
    options.streams_calls = true; /* Even for a whole reply, which must end as its stream would. */
    options.model = x->model->model;
    options.load_image = load_request_image;
    options.user = &(ImageLoader){x, seconds_now()};
    options.parsed = x->json.value;
    const char *given_system = x->server->options.system;
    options.system = given_system ? given_system : x->model->info->system_prompt;
    if (!options.count_only && !x->server->options.shifts_context)
        options.context = x->model->info->context;
    gander_turn *turn = NULL;
    gander_error err;
    gander_assistant **assistants = x->model->assistants;
    if (!assistants)
        refuse(&x->problem, PROBLEM_INVALID, "%s", x->model->why_no_chat);
    if (assistants && !has_problem(&x->problem) &&
        gander_turn_create(assistants[x->tenant - x->server->tenants], &options, &turn, &err)) {
        hide_tower_path(x->model->model, &err);
        refuse_for(&x->problem, &err);
    }
    return turn;
}

void generation_add_chat(Generation *g, const Settings *s, gander_chat_api api)
{
    gander_turn_options options = {.api = api,
                                   .thinking = s->thinking,
                                   .cache_salt = g->salt.text,
                                   .reply_tokens = s->generate.max_tokens};
    gander_turn *turn = turn_create(g->exchange, options);
    gander_error err;
    for (size_t i = 0; i < g->n && !has_problem(&g->exchange->problem); i++) {
        if (i > 0 && gander_turn_fork(g->choices[0].turn, &turn, &err))
            refuse_for(&g->exchange->problem, &err);
        else
            add_choice(g, s, gander_turn_describe(turn), turn);
    }
}

/* What it cost. */

gander_usage generation_usage(const Generation *g)
{
    gander_usage sum = {0};
    for (const Choice *c = g->choices; c < g->choices + g->n_added; c++) {
        const gander_usage *u = &c->usage;
        if (c->index % g->n == 0) {
            sum.prompt_tokens += c->n_prompt;
            sum.matched_tokens += c->n_skipped + u->matched_tokens;
            sum.reused_tokens += c->n_skipped + u->reused_tokens;
            sum.gap = sum.gap ? sum.gap : u->gap;
        }
        sum.reply_tokens += choice_length(c) - min_size(c->n_prompt, choice_length(c));
        sum.drafted_tokens += u->drafted_tokens;
        sum.accepted_tokens += u->accepted_tokens;
        sum.dropped_tokens += u->dropped_tokens;
        sum.encoded_images += u->encoded_images;
        sum.wait_seconds = fmax(sum.wait_seconds, u->wait_seconds);
        sum.prompt_seconds = fmax(sum.prompt_seconds, u->prompt_seconds);
        sum.reply_seconds = fmax(sum.reply_seconds, u->reply_seconds);
    }
    return sum;
}

size_t generation_thought_tokens(const Generation *g)
{
    size_t sum = 0;
    for (size_t i = 0; i < g->n_choices; i++)
        sum += g->choices[i].thought_tokens;
    return sum;
}

void generation_write_report(Generation *g)
{
    gander_usage u = generation_usage(g);
    json_printf(
        &g->out,
        ",'gander':{'prompt_tokens':%zu,'matched_tokens':%zu,'reused_tokens':%zu,'gap':%s,"
        "'reply_tokens':%zu,'drafted_tokens':%zu,'accepted_tokens':%zu,'dropped_tokens':%zu,"
        "'encoded_images':%zu,'wait_seconds':%g,'prompt_seconds':%g,'reply_seconds':%g}",
        u.prompt_tokens, u.matched_tokens, u.reused_tokens, gander_gap_name(u.gap), u.reply_tokens,
        u.drafted_tokens, u.accepted_tokens, u.dropped_tokens, u.encoded_images, u.wait_seconds,
        u.prompt_seconds, u.reply_seconds);
}
