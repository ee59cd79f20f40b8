/* A sliding window holds only its own pages, and an indexer's cache only a key for each block.
 * Neither changes a bit of any result. */
#include "runtime/state.h"
#include "serving.h"
#include "tiny_model.h"

enum { WINDOW = 100, PROMPT = 300 };

#define SIZES                                                                                \
    "\"vocab_size\": 272, \"hidden_size\": 32, \"intermediate_size\": 32, \"head_dim\": 16," \
    "\"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"num_hidden_layers\": 3,"      \
    "\"max_position_embeddings\": 4096"

typedef struct Kind {
    const char *architecture, *settings;
} Kind;

static const Kind all_slide = {"llama", "\"model_type\": \"mistral\", \"sliding_window\": 100"};
static const Kind none_slide = {"qwen3", "\"use_sliding_window\": false"};
static const Kind some_slide = {
    "qwen3", "\"use_sliding_window\": true, \"sliding_window\": 100, \"max_window_layers\": 1"};
static const Kind hybrid = {"lfm3", "\"sliding_window\": 100, \"layer_types\": [\"conv\","
                                    "\"sliding_attention\", \"full_attention\"]"};

#define DELTA_NET                                                                                 \
    "\"full_attention_interval\": 2, \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 1," \
    "\"linear_key_head_dim\": 16, \"linear_value_head_dim\": 16"

static const Kind qwen35 = {"qwen35", DELTA_NET};
static const Kind indexed = {"qwen4", DELTA_NET ", \"hc_lowrank\": 8, \"indexer_n_heads\": 2,"
                                                "\"indexer_head_dim\": 16, \"indexer_budget\": 32,"
                                                "\"mtp_num_hidden_layers\": 1"};

static Served serve(const Kind *kind, gander_model_options options)
{
    FILE *config = fopen("config.json", "w");
    assert_non_null(config);
    fprintf(config, "{" SIZES ", %s}", kind->settings);
    assert_int_equal(fclose(config), 0);
    gander_dummy_options dummy = {sizeof dummy, .config = "config.json", .threads = 1};
    OK(gander_dummy(kind->architecture, "model.gguf", &dummy, &err));
    Served s = {0};
    options = reproducible(options);
    OK(gander_model_load("model.gguf", &options, &s.model, &err));
    unlink("model.gguf");
    OK(gander_runner_create(s.model, &s.runner, &err));
    restart(&s, (gander_scheduler_options){0});
    return s;
}

static void feed(const Served *s, gander_state *state, const int32_t *tokens, size_t n_tokens)
{
    OK(gander_step(s->runner, &(gander_input){sizeof(gander_input), state, tokens, n_tokens}, 1,
                   &err));
}

/* The pages of windowed layers that the state holds, spares among them. */
static size_t window_pages(const gander_state *state)
{
    const Plan *plan = &state->model->plan;
    const Cache *cache = plan->caches;
    while (!cache->window)
        cache++;
    size_t count = state->n_spares;
    for (size_t i = cache->group; i < state->n_pages; i += plan->n_cache_groups)
        count += state->pages[i] != NULL;
    return count;
}

typedef struct Peak {
    const gander_state *state;
    size_t pages;
} Peak;

static bool note_peak(void *user, const gander_activation *activation)
{
    (void)activation;
    Peak *peak = user;
    peak->pages = max_size(peak->pages, window_pages(peak->state));
    return true;
}

static size_t file_size(const gander_state *state)
{
    void *bytes;
    size_t size;
    OK(gander_state_save_buffer(state, &bytes, &size, &err));
    gander_free(bytes);
    return size;
}

static void ten_windows_take_the_memory_of_one(void **kind)
{
    enum { SHORT = 6 * PAGE_TOKENS, LONG = 17 * PAGE_TOKENS };
    Served s = serve(*kind, (gander_model_options){.chunk = 32});
    const gander_model_info *info = &s.model->info;
    assert_int_equal(info->window, WINDOW);
    assert_int_equal(info->window_bytes / WINDOW + info->cache_bytes_per_token,
                     s.model->page_bytes / PAGE_TOKENS);
    Tokens text = some_tokens(LONG, 1);
    size_t peaks[2], bytes[2], files[2];
    for (size_t i = 0; i < 2; i++) {
        gander_state *state;
        OK(gander_state_create(s.model, &state, &err));
        Peak peak = {state};
        OK(gander_hook_add(s.runner, "hook_embed", note_peak, &peak, &err));
        feed(&s, state, text.ids, i ? LONG : SHORT);
        gander_hooks_clear(s.runner);
        assert_int_equal(window_pages(state), 2);
        peaks[i] = peak.pages;
        bytes[i] = state_count_pages(state, 0);
        files[i] = file_size(state);
        gander_state_free(state);
    }
    assert_int_equal(peaks[0], 4);
    assert_int_equal(peaks[1], 4);
    assert_int_equal(bytes[1] - bytes[0], (LONG - SHORT) * info->cache_bytes_per_token);
    size_t full_row = info->cache_bytes_per_token ? 32 * sizeof(uint16_t) : 0; /* One layer's. */
    size_t growth = (LONG - SHORT) * (full_row + sizeof(int32_t));
    assert_in_range(files[1] - files[0], growth, growth + 32); /* The header has more digits. */
    stop_serving(&s);
}

/* A file has the logits and every row, so this compares all that two states hold. */
static void check_same_file(const gander_state *a, const gander_state *b)
{
    void *bytes[2];
    size_t sizes[2];
    OK(gander_state_save_buffer(a, &bytes[0], &sizes[0], &err));
    OK(gander_state_save_buffer(b, &bytes[1], &sizes[1], &err));
    assert_int_equal(sizes[0], sizes[1]);
    assert_true(memcmp(bytes[0], bytes[1], sizes[0]) == 0);
    gander_free(bytes[0]);
    gander_free(bytes[1]);
}

static void pass_through_a_file(gander_state *state)
{
    OK(gander_state_save(state, "saved.state", &err));
    OK(gander_state_load(state, "saved.state", &err));
}

/* Each piece begins with a mark, a fork or a file, and some first go astray. */
static void check_pieces(const Kind *kind, gander_model_options options)
{
    enum { LENGTH = 900 };
    static const size_t lengths[] = {1, 63, 7, 210, 1, 2, 130, 17, 64, 33, 300};
    Served s = serve(kind, options);
    Tokens text = some_tokens(LENGTH, 1), astray = some_tokens(250, 2);
    gander_state *whole = state_after(&s, text.ids, LENGTH), *state, *fork;
    OK(gander_state_create(s.model, &state, &err));
    OK(gander_state_fork(state, &fork, &err));
    for (size_t i = 0; state->position < LENGTH; i++) {
        size_t at = state->position, n = min_size(lengths[i % COUNT_OF(lengths)], LENGTH - at);
        if (i % 3 == 0) {
            OK(gander_state_mark(state, n, &err));
        } else if (i % 3 == 1) {
            gander_state_free(fork);
            OK(gander_state_fork(state, &fork, &err));
        } else {
            pass_through_a_file(state);
        }
        feed(&s, state, text.ids + at, n);
        if (i % 3 == 0 && at + n < LENGTH) {
            feed(&s, state, astray.ids, min_size(astray.count, state_room(state)));
            OK(gander_state_rewind(state, at + n, &err));
        }
    }
    check_same_file(state, whole);
    feed(&s, fork, text.ids + fork->position, LENGTH - fork->position);
    check_same_file(fork, whole);
    gander_state_free(fork);
    gander_state_free(state);
    gander_state_free(whole);
    stop_serving(&s);
}

static void pieces_have_the_bits_of_the_whole(void **kind)
{
    check_pieces(*kind, (gander_model_options){.chunk = 48});
    check_pieces(*kind, (gander_model_options){.context = 333, .context_shift = true, .chunk = 70});
    check_pieces(*kind, (gander_model_options){.context = 130, .context_shift = true});
}

static void a_rewind_needs_a_mark_to_go_far(void **unused)
{
    (void)unused;
    Served s = serve(&all_slide, (gander_model_options){0});
    Tokens text = some_tokens(3 * PROMPT, 1);
    gander_state *state = state_after(&s, text.ids, WINDOW);
    OK(gander_state_rewind(state, 1, &err));
    feed(&s, state, text.ids + 1, PROMPT - 1);
    gander_error why;
    assert_int_equal(gander_state_rewind(state, PROMPT - 17, &why), GANDER_ERROR_STATE);
    assert_non_null(strstr(why.message, "sliding window goes back only to token 284"));
    OK(gander_state_rewind(state, PROMPT - 16, &err));

    OK(gander_state_mark(state, 4, &err));
    feed(&s, state, text.ids + PROMPT - 16, 2 * PROMPT);
    assert_int_equal(window_pages(state), 3 + 2); /* The mark's, and the window's. */
    assert_int_equal(gander_state_rewind(state, PROMPT, NULL), GANDER_ERROR_STATE);
    gander_state_unmark(state);
    assert_int_equal(window_pages(state), 2);
    gander_state_free(state);
    stop_serving(&s);
}

static void the_cache_shows_the_windows_rows(void **unused)
{
    (void)unused;
    enum { WIDTH = 16 };
    Served s = serve(&some_slide, (gander_model_options){0});
    Served full = serve(&none_slide, (gander_model_options){0});
    Tokens text = some_tokens(PROMPT, 1);
    gander_state *state = state_after(&s, text.ids, PROMPT), *fork;
    gander_state *unwindowed = state_after(&full, text.ids, PROMPT);
    static float got[WINDOW][WIDTH], want[WINDOW][WIDTH];
    /* The first sliding layer has the same input in both models. */
    OK(gander_state_cache_read(state, "keys.1", 0, WINDOW, *got, &err));
    OK(gander_state_cache_read(unwindowed, "keys.1", PROMPT - WINDOW, WINDOW, *want, &err));
    assert_memory_equal(got, want, sizeof got);
    assert_int_equal(gander_state_cache_read(state, "keys.1", WINDOW, 1, *got, NULL),
                     GANDER_ERROR_ARGUMENT);

    OK(gander_state_fork(state, &fork, &err));
    OK(gander_state_cache_write(fork, "keys.1", 3, 1, want[50], &err));
    OK(gander_state_cache_read(state, "keys.1", 0, WINDOW, *got, &err));
    assert_memory_equal(got, want, sizeof got);
    OK(gander_state_cache_read(fork, "keys.1", 0, WINDOW, *got, &err));
    memcpy(want[3], want[50], sizeof *want);
    assert_memory_equal(got, want, sizeof got);

    gander_error why;
    OK(gander_state_save(unwindowed, "saved.state", &err));
    assert_int_equal(gander_state_load(state, "saved.state", &why), GANDER_ERROR_ARGUMENT);
    assert_non_null(strstr(why.message, "other sliding windows"));
    gander_state_free(fork);
    gander_state_free(state);
    gander_state_free(unwindowed);
    stop_serving(&full);
    stop_serving(&s);
}

static void the_cache_shows_a_key_for_each_block(void **unused)
{
    (void)unused;
    enum { BLOCKS = 150 / 4, WIDTH = 16 };
    Served s = serve(&indexed, (gander_model_options){0});
    Tokens text = some_tokens(150, 1);
    gander_state *state = state_after(&s, text.ids, text.count), *fork;
    gander_tensor tensor;
    assert_int_equal(gander_state_cache_count(state), 3);
    OK(gander_state_cache(state, 0, &tensor, &err));
    assert_string_equal(tensor.name, "block_keys.1");
    assert_int_equal(tensor.shape[0], BLOCKS);

    static float got[BLOCKS][WIDTH], want[BLOCKS][WIDTH];
    OK(gander_state_cache_read(state, tensor.name, 0, BLOCKS, *want, &err));
    OK(gander_state_fork(state, &fork, &err));
    OK(gander_state_cache_write(fork, tensor.name, 15, 2, want[30], &err)); /* In two pages. */
    pass_through_a_file(fork);
    OK(gander_state_cache_read(fork, tensor.name, 0, BLOCKS, *got, &err));
    assert_memory_not_equal(got, want, sizeof got);
    memcpy(want[15], want[30], 2 * sizeof *want);
    assert_memory_equal(got, want, sizeof got);
    gander_state_free(fork);
    gander_state_free(state);
    stop_serving(&s);
}

/* Each turn drops the last reply's first half, as a template drops a thought. The prompt's last
 * tokens open the reply, and change too. Returns the tokens that were prefilled. */
static size_t hold_ten_turns(Served *s, const char *folder)
{
    enum { REPLY = 24, OPENING = 3 };
    Tokens talk = some_tokens(150, 1);
    size_t computed = 0;
    for (uint32_t turn = 0; turn < 10; turn++) {
        if (folder)
            restart(s, (gander_scheduler_options){.cache_folder = folder});
        talk = with_more(talk, 15, turn);
        Tokens prompt = with_more(talk, OPENING, 20);
        Answer answer = ask_with(s, &prompt, drawing(REPLY, NULL), &talk.count);
        computed += prompt.count - answer.usage.reused_tokens;
        talk = with_more(talk, REPLY / 2, 21);
    }
    return computed;
}

static void ten_turns_recompute_no_more_than_on_qwen35(void **kind)
{
    static size_t on_qwen35;
    if (!on_qwen35) {
        Served recurrent = serve(&qwen35, (gander_model_options){0});
        on_qwen35 = hold_ten_turns(&recurrent, NULL);
        stop_serving(&recurrent);
    }
    assert_int_equal(on_qwen35, 150 + 10 * (15 + 3) + 9 * 12); /* No token comes twice. */
    Served s = serve(*kind, (gander_model_options){0});
    assert_int_equal(hold_ten_turns(&s, NULL), on_qwen35);
    assert_int_equal(hold_ten_turns(&s, "turns"), on_qwen35);
    stop_serving(&s);
}

/* The prompt repeats, so n-grams propose drafts, and most of them are wrong. */
static void drafts_change_no_bit(void **kind)
{
    Served s = serve(*kind, (gander_model_options){.draft = "ngram", .draft_tokens = 15});
    Tokens prompt = some_tokens(WINDOW + 60, 1);
    static const gander_logit_bias only_letters[] = {{'a', 30}, {'b', 30}};
    gander_sampling sampling = {sizeof sampling, .temperature = 1, .seed = 7,
                                .biases = only_letters, .n_biases = COUNT_OF(only_letters)};
    Answer answer = ask_with(&s, &prompt, drawing(MOST_REPLY, &sampling), NULL);
    assert_in_range(answer.usage.accepted_tokens, 1, answer.usage.drafted_tokens / 2);
    stop_serving(&s);
}

/* Without a window, every layer's rows go in the folder's segments. Up to the window's length they
 * are right for a model that has one, too. */
static void files_from_within_the_window_open(void **unused)
{
    (void)unused;
    Served before = serve(&none_slide, (gander_model_options){.context = WINDOW});
    restart(&before, (gander_scheduler_options){.cache_folder = "earlier"});
    Tokens first = some_tokens(50, 1), second = with_more(first, 40, 2);
    ask(&before, first);
    ask(&before, second);
    gander_state *state = state_after(&before, second.ids, second.count);
    OK(gander_state_save(state, "saved.state", &err));
    gander_state_free(state);
    stop_serving(&before);

    Served s = serve(&some_slide, (gander_model_options){0});
    restart(&s, (gander_scheduler_options){.cache_folder = "earlier"});
    Tokens longer = with_more(second, PROMPT, 3);
    assert_int_equal(ask(&s, longer).usage.reused_tokens, second.count);
    restart(&s, (gander_scheduler_options){.cache_folder = "earlier"});
    assert_int_equal(ask(&s, with_more(longer, 5, 4)).usage.reused_tokens, longer.count);

    gander_state *whole = state_after(&s, longer.ids, longer.count);
    OK(gander_state_create(s.model, &state, &err));
    OK(gander_state_load(state, "saved.state", &err));
    feed(&s, state, longer.ids + second.count, PROMPT);
    check_same_file(state, whole);
    gander_state_free(state);
    gander_state_free(whole);
    stop_serving(&s);
}

static void turns_within_the_window_share_their_rows(void **unused)
{
    (void)unused;
    Served s = serve(&all_slide, (gander_model_options){0});
    Tokens talk = some_tokens(60, 1);
    uint64_t used[3];
    for (uint32_t turn = 0; turn < COUNT_OF(used); turn++) {
        restart(&s, (gander_scheduler_options){.cache_folder = "within"});
        used[turn] = stats_of(&s).folder_used;
        size_t before = turn ? talk.count : 0;
        talk = with_more(talk, 10, turn);
        assert_int_equal(ask(&s, talk).usage.reused_tokens, before);
    }
    enum { ROW_BYTES = 3 * 32 * 2 };
    assert_in_range(used[2] - used[1], 1, 70 * ROW_BYTES); /* Two whole windows would take more. */
    stop_serving(&s);
}

#define FOR_EACH_KIND(test)                                   \
    cmocka_unit_test_prestate(test, (void *)&all_slide),      \
        cmocka_unit_test_prestate(test, (void *)&some_slide), \
        cmocka_unit_test_prestate(test, (void *)&hybrid)

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOR_EACH_KIND(ten_windows_take_the_memory_of_one),
        FOR_EACH_KIND(pieces_have_the_bits_of_the_whole),
        FOR_EACH_KIND(ten_turns_recompute_no_more_than_on_qwen35),
        FOR_EACH_KIND(drafts_change_no_bit),
        cmocka_unit_test_prestate(pieces_have_the_bits_of_the_whole, (void *)&indexed),
        cmocka_unit_test_prestate(ten_turns_recompute_no_more_than_on_qwen35, (void *)&indexed),
        cmocka_unit_test_prestate(drafts_change_no_bit, (void *)&indexed),
        cmocka_unit_test(the_cache_shows_a_key_for_each_block),
        cmocka_unit_test(a_rewind_needs_a_mark_to_go_far),
        cmocka_unit_test(the_cache_shows_the_windows_rows),
        cmocka_unit_test(files_from_within_the_window_open),
        cmocka_unit_test(turns_within_the_window_share_their_rows),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, remove_scratch_folder);
}
