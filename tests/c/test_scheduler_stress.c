/* Random traffic, while another thread meddles. A first argument gives the number of rounds. */
#include "schedule/scheduler.h"
#include "serving.h"

#include <ftw.h>

enum { CROWD = 12, CONTEXT = 96, LONGEST_REPLY = 16, MOST_PAGES = 4096 };

static unsigned long n_rounds = 4;

typedef struct Caller {
    Tokens prompt;
    gander_sampling sampling;
    gander_generate_options options;
    gander_request request;
    size_t branch, n_scored;
    Answer answer;
} Caller;

typedef struct Traffic {
    Served served;
    uint32_t seed;
    size_t longest;        /* Of a prompt. */
    Tokens history[CROWD]; /* Prompts and their replies, for later prompts to share. */
    Caller clients[CROWD];
    _Atomic uint64_t victim; /* The id that the other thread is to cancel. */
    atomic_bool is_over;
} Traffic;

static size_t below(Traffic *t, size_t limit)
{
    return next_random(&t->seed) % limit;
}

static bool one_in(Traffic *t, size_t count)
{
    return below(t, count) == 0;
}

static void *meddle(void *traffic)
{
    Traffic *t = traffic;
    for (uint32_t seed = 0; !atomic_load(&t->is_over); usleep(200)) {
        uint64_t victim = atomic_exchange(&t->victim, 0);
        stats_of(&t->served);
        if (!victim)
            continue;
        gander_scheduler_pause(t->served.scheduler, victim - 1, true);
        usleep(next_random(&seed) % 4000);
        gander_scheduler_pause(t->served.scheduler, victim - 1, false);
        gander_scheduler_cancel(t->served.scheduler, victim);
        Tokens tokens = some_tokens(40, seed % 4);
        gander_request idle = {sizeof idle, tokens.ids, tokens.count, .when_idle = true};
        gander_scheduler_submit(t->served.scheduler, &idle, NULL, NULL);
    }
    return NULL;
}

static bool listen_to(void *user, const gander_event *event)
{
    Caller *c = user;
    if (event->kind != GANDER_EVENT_PROMPT_TOKEN)
        return collect(&c->answer, event);
    assert_int_equal(event->piece->token, c->prompt.ids[c->n_scored++]);
    return true;
}

static Tokens random_prompt(Traffic *t)
{
    Tokens prompt = t->history[below(t, CROWD)];
    prompt.count -= one_in(t, 2) ? below(t, min_size(prompt.count, one_in(t, 3) ? 99 : 6) + 1) : 0;
    if (!prompt.count || !one_in(t, 3))
        prompt = with_more(prompt, 1 + below(t, 30), (uint32_t)below(t, 3));
    prompt.count = min_size(prompt.count, t->longest);
    return prompt;
}

/* Replies are mostly one letter, so that drafts and stop strings both hit and miss. */
static void invent_client(Traffic *t, Caller *c)
{
    static const gander_logit_bias biases[] = {{'a', 104}, {'b', 100}};
    static const char *const stops[] = {"aaaab", "bab"};
    *c = (Caller){random_prompt(t)};
    c->sampling = (gander_sampling){sizeof c->sampling, one_in(t, 4) ? 40 : 2, .seed = t->seed,
                                    .biases = biases, .n_biases = COUNT_OF(biases)};
    c->options = drawing(1 + below(t, LONGEST_REPLY), &c->sampling);
    c->options.stops = stops;
    c->options.n_stops = t->served.model->tokenizer ? below(t, COUNT_OF(stops) + 1) : 0;
    c->answer.leaves_after = one_in(t, 8) ? 1 + below(t, LONGEST_REPLY) : 0;
    c->branch = below(t, c->prompt.count + 2);
    gander_request *r = &c->request;
    *r = (gander_request){sizeof *r, c->prompt.ids, c->prompt.count, &c->options, listen_to, c};
    r->branches = &c->branch;
    r->n_branches = below(t, 2);
    r->context_keep = one_in(t, 3) ? 9 : 0;
    r->prompt_only = one_in(t, 8);
    r->prompt_logprobs = one_in(t, 10);
    r->keep_state = one_in(t, 3);
    r->cache_salt = one_in(t, 4) ? "another user" : NULL;
}

static gander_state *cold_state(const Served *s, const Caller *c, const Tokens *tokens)
{
    gander_state *state;
    OK(gander_state_create(s->model, &state, &err));
    gander_state_keep(state, c->request.context_keep);
    gander_input input = {sizeof input, state, tokens->ids, tokens->count};
    OK(gander_step(s->runner, &input, 1, &err));
    return state;
}

/* As far as it went, the reply has the bits of the plain generator's. */
static void check_reply(const Served *s, const Caller *c)
{
    gander_state *state = cold_state(s, c, &c->prompt);
    gander_generator *generator;
    OK(gander_generator_create(s->runner, state, &c->options, &generator, &err));
    Answer alone = {0};
    for (const gander_piece *piece; alone.count < c->answer.count; add_piece(&alone, piece))
        OK(gander_generate(generator, &piece, &err));
    gander_generator_free(generator);
    gander_state_free(state);
    assert_int_equal(c->answer.finish, alone.finish);
    assert_memory_equal(c->answer.tokens, alone.tokens, sizeof alone.tokens);
    assert_memory_equal(c->answer.logprobs, alone.logprobs, sizeof alone.logprobs);
}

static void check_kept_state(const Served *s, const Caller *c)
{
    Tokens all = with_answer(c->prompt, &c->answer);
    all.count -= c->answer.finish && all.count > CONTEXT && s->model->page_bytes &&
                 !s->model->context_shift; /* The last token did not fit. */
    assert_int_equal(gander_state_position(c->answer.state), all.count);
    gander_state *state = cold_state(s, c, &all);
    check_same_logits(s, c->answer.state, state);
    gander_state_free(state);
}

static void check_client(const Served *s, const Caller *c)
{
    const Answer *answer = &c->answer;
    assert_int_equal(answer->n_ends, 1);
    if (answer->status != GANDER_ERROR_CANCELLED) {
        assert_int_equal(answer->status, GANDER_OK);
        assert_int_equal(answer->finish == GANDER_FINISH_NONE, c->request.prompt_only);
        assert_int_equal(c->n_scored, c->request.prompt_logprobs ? c->prompt.count : 0);
    }
    assert_int_equal(answer->usage.reply_tokens, answer->count);
    assert_in_range(answer->usage.matched_tokens, answer->usage.reused_tokens, c->prompt.count);
    assert_int_equal(answer->state != NULL,
                     c->request.keep_state && answer->usage.read_tokens == c->prompt.count);
    if (answer->count)
        check_reply(s, c);
    if (answer->state)
        check_kept_state(s, c);
}

/* Adds the pages that `seen` lacks, and returns their bytes. */
static size_t new_page_bytes(const gander_state *state, const uint8_t **seen, size_t *n_seen)
{
    size_t before = *n_seen;
    for (size_t i = 0; i < state->n_pages; i++) {
        assert_in_range(*n_seen, 0, MOST_PAGES - 1);
        seen[*n_seen] = state->pages[i];
        size_t first = 0;
        while (seen[first] != state->pages[i])
            first++;
        *n_seen += first == *n_seen;
    }
    return (*n_seen - before) * state->model->page_bytes;
}

static void recount(const PrefixCache *cache)
{
    PrefixCache sum = {0};
    const uint8_t *pages[MOST_PAGES];
    size_t n_pages = 0;
    for (const Node *node = cache->tree.roots; node; node = tree_next(NULL, node, true)) {
        const Entry *entry = node->entry;
        sum.tree.bytes += sizeof *node + node->length * sizeof *node->tokens;
        assert_true(entry || node->child);
        if (!entry)
            continue;
        assert_ptr_equal(cache->entries[entry->index], entry);
        sum.n_entries++;
        assert_true(!entry->file || entry->file->entry == entry);
        sum.n_ghosts += !entry->state && !entry->file;
        if (!entry->state)
            continue;
        assert_int_equal(entry->state->position, node->depth);
        sum.n_states++;
        sum.state_bytes +=
            state_own_bytes(entry->state) + new_page_bytes(entry->state, pages, &n_pages);
    }
    assert_int_equal(cache->tree.bytes, sum.tree.bytes);
    assert_int_equal(cache->n_entries, sum.n_entries);
    assert_int_equal(cache->n_states, sum.n_states);
    assert_int_equal(cache->n_ghosts, sum.n_ghosts);
    assert_int_equal(cache->state_bytes, sum.state_bytes);
}

static void take_steps(const Served *s, size_t most)
{
    while (most-- && gander_scheduler_step(s->scheduler)) {
        recount(&s->scheduler->running.cache);
        assert_in_range(stats_of(s).folder_used, 0, s->scheduler->options.folder_bytes);
    }
}

static void submit_crowd(Traffic *t)
{
    gander_scheduler *scheduler = t->served.scheduler;
    for (Caller *c = t->clients; c < t->clients + CROWD; c++) {
        uint64_t id;
        invent_client(t, c);
        OK(gander_scheduler_submit(scheduler, &c->request, &id, &err));
        if (one_in(t, 5))
            atomic_store(&t->victim, id);
        if (one_in(t, 4)) {
            Tokens next = random_prompt(t);
            gander_request idle = {sizeof idle, next.ids, next.count, .when_idle = true};
            OK(gander_scheduler_submit(scheduler, &idle, NULL, &err));
        }
        take_steps(&t->served, below(t, one_in(t, 3) ? 20 : 2));
    }
}

static void play_round(Traffic *t)
{
    const Served *s = &t->served;
    uint64_t requests_before = stats_of(s).requests;
    pthread_t meddler;
    atomic_store(&t->is_over, false);
    assert_int_equal(pthread_create(&meddler, NULL, meddle, t), 0);
    submit_crowd(t);
    take_steps(s, SIZE_MAX);
    atomic_store(&t->is_over, true);
    pthread_join(meddler, NULL);
    take_steps(s, SIZE_MAX);
    gander_scheduler_stats stats = stats_of(s);
    assert_int_equal(stats.running + stats.waiting + stats.idle_jobs, 0);
    assert_int_equal(stats.requests - requests_before, CROWD);
    if (stats.snapshots)
        assert_in_range(stats.memory_used, 1, stats.memory);
    for (Caller *c = t->clients; c < t->clients + CROWD; c++) {
        check_client(s, c);
        gander_state_free(c->answer.state);
        t->history[below(t, CROWD)] = with_answer(c->prompt, &c->answer);
    }
}

/* Budgets run from less than one request to plenty. */
static void restart_at_random(Traffic *t, const char *folder)
{
    const gander_model_info *info = &t->served.model->info;
    uint64_t unit = (32 << 10) + info->state_bytes + 16 * info->vocabulary +
                    CONTEXT * info->cache_bytes_per_token;
    gander_scheduler_options options = {.max_running = 1 + below(t, CROWD)};
    options.memory = unit << below(t, 7);
    options.cache_folder = one_in(t, 3) ? NULL : folder;
    options.folder_bytes = unit << below(t, 6);
    restart(&t->served, options);
    recount(&t->served.scheduler->running.cache);
}

static int remove_path(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void stress(const char *architecture, bool shifts)
{
    static Traffic t;
    gander_model_options options = {.chunk = 24, .context = CONTEXT, .context_shift = shifts};
    t = (Traffic){serve_dummy(architecture, options), 1 + shifts, shifts ? 2 * CONTEXT : CONTEXT};
    char folder[] = "cache-XXXXXX";
    assert_non_null(mkdtemp(folder));
    uint64_t reused = 0;
    for (unsigned long round = 0; round < n_rounds; round++) {
        if (round % 2 == 0)
            restart_at_random(&t, folder);
        play_round(&t);
        reused += stats_of(&t.served).reused_tokens;
    }
    assert_true(reused > 0);
    stop_serving(&t.served);
    assert_int_equal(nftw(folder, remove_path, 4, FTW_DEPTH), 0);
}

static void on_a_recurrent_model(void **unused)
{
    (void)unused;
    stress("rwkv7", false);
}

static void on_a_hybrid_model(void **unused)
{
    (void)unused;
    stress("qwen35", false);
    stress("qwen35", true);
}

static void on_an_attention_model(void **unused)
{
    (void)unused;
    stress("llama", false);
    stress("llama", true);
}

int main(int argc, char **argv)
{
    n_rounds = argc > 1 ? strtoul(argv[1], NULL, 10) : n_rounds;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(on_an_attention_model),
        cmocka_unit_test(on_a_hybrid_model),
        cmocka_unit_test(on_a_recurrent_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
