/* Images in steps, states and requests. tests/python/families/test_vision.py checks the numbers,
 * and these that every path to them gives the same bits. */
#include "runtime/state.h"
#include "scarce_memory.h"
#include "schedule/scheduler.h"
#include "serving.h"
#include "tiny_model.h"

#include <pthread.h>

enum { SIDE = 8, MOST_IMAGES = 3 }; /* The side of a token, in pixels. */

static const char *const families[] = {"qwen35", "qwen4exp"};

static Served serve_seeing(const char *architecture, gander_model_options options)
{
    Served s = {0};
    char path[32];
    snprintf(path, sizeof path, "%s-folder", architecture);
    gander_dummy_options dummy = {sizeof dummy, .config = TINY_VISION_CONFIG, .threads = 1};
    OK(gander_dummy(architecture, path, &dummy, &err));
    options = reproducible(options);
    options.image_min_pixels = SIDE * SIDE;
    options.chunk = options.chunk ? options.chunk : 32;
    OK(gander_model_load(path, &options, &s.model, &err));
    OK(gander_runner_create(s.model, &s.runner, &err));
    restart(&s, (gander_scheduler_options){0});
    return s;
}

static gander_image *noise(const Served *s, size_t rows, size_t columns, uint32_t seed)
{
    size_t size = rows * columns * SIDE * SIDE * 3;
    uint8_t *pixels = malloc(size);
    for (size_t i = 0; i < size; i++)
        pixels[i] = (uint8_t)next_random(&seed);
    gander_image *image;
    OK(gander_image_from_pixels(s->model, pixels, columns * SIDE, rows * SIDE, 3, &image, &err));
    free(pixels);
    return image;
}

typedef struct Prompt {
    Tokens tokens;
    const gander_image *images[MOST_IMAGES];
    size_t n_images;
} Prompt;

static Prompt text(size_t count, uint32_t seed)
{
    return (Prompt){some_tokens(count, seed)};
}

/* `prompt`, then the image, and then some more text. */
static Prompt showing(const Served *s, Prompt prompt, const gander_image *image, size_t n_more)
{
    for (size_t i = 0; i < gander_image_describe(image)->n_tokens; i++)
        prompt.tokens.ids[prompt.tokens.count++] = gander_model_describe(s->model)->image_token;
    prompt.images[prompt.n_images++] = image;
    prompt.tokens = with_more(prompt.tokens, n_more, 9);
    return prompt;
}

static gander_input input_of(gander_state *state, const Prompt *prompt)
{
    return (gander_input){sizeof(gander_input),     state,
                          prompt->tokens.ids,       prompt->tokens.count,
                          .images = prompt->images, prompt->n_images};
}

static gander_state *state_of(const Served *s, const Prompt *prompt)
{
    gander_state *state;
    OK(gander_state_create(s->model, &state, &err));
    gander_input input = input_of(state, prompt);
    OK(gander_step(s->runner, &input, 1, &err));
    return state;
}

/* Asserts that `answer` has the bits of a reply that had no batch, no cache and no drafts. */
static void check_seen(const Served *s, const Prompt *prompt,
                       const gander_generate_options *options, const Answer *answer)
{
    gander_state *state = state_of(s, prompt);
    gander_generator *generator;
    OK(gander_generator_create(s->runner, state, options, &generator, &err));
    Answer alone = {0};
    for (const gander_piece *piece; !alone.finish; add_piece(&alone, piece))
        OK(gander_generate(generator, &piece, &err));
    gander_generator_free(generator);
    gander_state_free(state);
    assert_int_equal(answer->status, GANDER_OK);
    assert_memory_equal(answer->tokens, alone.tokens, sizeof alone.tokens);
    assert_memory_equal(answer->logprobs, alone.logprobs, sizeof alone.logprobs);
}

static uint64_t submit(const Served *s, const Prompt *prompt,
                       const gander_generate_options *options, const char *salt, Answer *answer)
{
    gander_request request = request_for(&prompt->tokens, options, answer);
    request.images = prompt->images;
    request.n_images = prompt->n_images;
    request.cache_salt = salt;
    uint64_t id;
    OK(gander_scheduler_submit(s->scheduler, &request, &id, &err));
    return id;
}

static Answer ask_about(const Served *s, Prompt prompt, const char *salt)
{
    Answer answer = {0};
    gander_generate_options options = drawing(12, NULL);
    submit(s, &prompt, &options, salt, &answer);
    drain(s);
    check_seen(s, &prompt, &options, &answer);
    return answer;
}

static void feed(const Served *s, gander_state *state, const Prompt *prompt, size_t end)
{
    size_t first = gander_state_position(state);
    gander_input input = {sizeof input, state, prompt->tokens.ids + first, end - first};
    int32_t image_token = gander_model_describe(s->model)->image_token;
    for (size_t i = 0; i < input.n_tokens; i++)
        input.n_images |= input.tokens[i] == image_token;
    input.images = prompt->images;
    OK(gander_step(s->runner, &input, 1, &err));
}

static gander_state *through_a_file(const Served *s, gander_state *state)
{
    gander_state *loaded;
    OK(gander_state_save(state, "saved.state", &err));
    gander_state_free(state);
    OK(gander_state_create(s->model, &loaded, &err));
    OK(gander_state_load(loaded, "saved.state", &err));
    return loaded;
}

/* The second context shifts within the image, and again after it. */
static void a_state_can_be_forked_rewound_and_saved_anywhere(void **unused)
{
    (void)unused;
    for (size_t i = 0; i < 2 * COUNT_OF(families); i++) {
        gander_model_options options = {.context = i % 2 ? 20 : 0, .context_shift = true};
        Served s = serve_seeing(families[i / 2], options);
        gander_image *image = noise(&s, 3, 7, 1);
        Prompt prompt = showing(&s, text(6, 1), image, 19);
        gander_state *whole = state_of(&s, &prompt);
        for (size_t cut = 1; cut < prompt.tokens.count; cut += 2) {
            gander_state *state, *fork;
            OK(gander_state_create(s.model, &state, &err));
            feed(&s, state, &prompt, cut);
            if (!options.context) {
                OK(gander_state_mark(state, 64, &err));
                feed(&s, state, &prompt, prompt.tokens.count);
                OK(gander_state_rewind(state, cut, &err));
            }
            assert_int_equal(gander_state_image(state, 0) != NULL, cut > 6);
            OK(gander_state_fork(state, &fork, &err));
            gander_state_free(state);
            state = through_a_file(&s, fork);
            feed(&s, state, &prompt, prompt.tokens.count);
            check_same_logits(&s, state, whole);
            gander_state_free(state);
        }
        gander_state_free(whole);
        gander_image_free(image);
        stop_serving(&s);
    }
}

static void a_rewound_state_forgets_its_image(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    gander_image *image = noise(&s, 3, 4, 1);
    Prompt seen = showing(&s, text(6, 1), image, 2), plain = text(30, 1);
    gander_state *state, *whole = state_of(&s, &plain);
    OK(gander_state_create(s.model, &state, &err));
    OK(gander_state_mark(state, 64, &err));
    feed(&s, state, &seen, seen.tokens.count);
    OK(gander_state_rewind(state, 6, &err));
    feed(&s, state, &plain, plain.tokens.count);
    assert_null(gander_state_image(state, 0));
    check_same_logits(&s, state, whole);
    assert_memory_equal(state_keys(state), plain.tokens.ids, 30 * sizeof(int32_t));
    gander_state_free(state);
    gander_state_free(whole);
    gander_image_free(image);
    stop_serving(&s);
}

static void refuses(const Served *s, gander_state *state, const Prompt *prompt, const char *words)
{
    gander_error why;
    size_t position = gander_state_position(state);
    gander_input input = input_of(state, prompt);
    assert_int_equal(gander_step(s->runner, &input, 1, &why), GANDER_ERROR_ARGUMENT);
    assert_non_null(strstr(why.message, words));
    assert_int_equal(gander_state_position(state), position);
}

static void tokens_and_images_must_agree(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    gander_image *image = noise(&s, 2, 3, 1), *other = noise(&s, 2, 3, 2);
    gander_state *state;
    OK(gander_state_create(s.model, &state, &err));
    Prompt prompt = showing(&s, text(2, 1), image, 2), wrong = prompt;
    wrong.tokens.ids[5] = 'a';
    refuses(&s, state, &wrong, "image 1 takes 6 image tokens, but has 3");
    wrong = prompt;
    wrong.images[wrong.n_images++] = other;
    refuses(&s, state, &wrong, "image 2 takes 6 image tokens, but has 0");
    wrong = showing(&s, prompt, other, 0);
    wrong.n_images = 1;
    refuses(&s, state, &wrong, "left after image 1");

    wrong = prompt;
    wrong.tokens.count = 5;
    gander_error why;
    gander_request request = {sizeof request, wrong.tokens.ids, 5, .images = wrong.images, 1};
    assert_int_equal(gander_scheduler_submit(s.scheduler, &request, NULL, &why),
                     GANDER_ERROR_ARGUMENT);
    assert_non_null(strstr(why.message, "ends within image 1"));

    feed(&s, state, &prompt, 5);
    wrong = text(1, 1);
    refuses(&s, state, &wrong, "ends within an image");
    wrong = showing(&s, (Prompt){0}, other, 0);
    wrong.tokens.count = 3;
    refuses(&s, state, &wrong, "ends within an image");
    gander_state_free(state);
    gander_image_free(image);
    gander_image_free(other);
    stop_serving(&s);
}

/* How much of the mapped file whose path ends in `name` is in this process's memory. */
static long resident_kilobytes(const char *name)
{
    FILE *maps = fopen("/proc/self/smaps", "r");
    assert_non_null(maps);
    long kilobytes = -1;
    bool has_found = false;
    for (char line[1024]; kilobytes < 0 && fgets(line, sizeof line, maps);) {
        has_found |= strstr(line, name) != NULL;
        if (has_found && strncmp(line, "Rss:", 4) == 0)
            kilobytes = strtol(line + 4, NULL, 10);
    }
    fclose(maps);
    return kilobytes;
}

static void the_tower_loads_with_the_first_image(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    ask(&s, some_tokens(9, 1));
    assert_null(s.model->tower->loaded);
    assert_int_equal(resident_kilobytes("model.safetensors"), 0);
    gander_image_free(noise(&s, 1, 1, 1));
    assert_non_null(s.model->tower->loaded);
    assert_int_equal(resident_kilobytes("model.safetensors"), 0);
    stop_serving(&s);
}

static void the_tower_is_not_loaded_with_other_settings(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    FILE *file = fopen("qwen35-folder/preprocessor_config.json", "w");
    assert_non_null(file);
    fputs("{\"image_mean\": [0, 0, 0]}", file);
    fclose(file);
    const gander_model *tower;
    assert_int_equal(gander_model_tower(s.model, &tower, NULL), GANDER_ERROR_IO);
    stop_serving(&s);
}

static void the_cache_knows_images_by_their_pixels(void **unused)
{
    (void)unused;
    for (size_t i = 0; i < 2 * COUNT_OF(families); i++) {
        Served s = serve_seeing(families[i / 2], (gander_model_options){.draft_tokens = 3});
        restart(&s, (gander_scheduler_options){.match_text = i % 2});
        gander_image *image = noise(&s, 5, 9, 1), *again = noise(&s, 5, 9, 1);
        gander_image *other = noise(&s, 5, 9, 2);
        Prompt first = showing(&s, text(20, 1), image, 5);
        Answer answer = ask_about(&s, first, NULL);
        assert_int_equal(answer.usage.encoded_images, 1);
        assert_true(answer.usage.drafted_tokens > 0);

        Prompt second = first;
        second.tokens = with_more(with_answer(first.tokens, &answer), 7, 2);
        second.images[0] = again;
        gander_usage usage = ask_about(&s, second, NULL).usage;
        assert_int_equal(usage.encoded_images, 0);
        assert_int_equal(usage.reused_tokens, first.tokens.count + answer.count - 1);

        usage = ask_about(&s, showing(&s, text(20, 1), other, 5), NULL).usage;
        assert_int_equal(usage.encoded_images, 1);
        assert_int_equal(usage.matched_tokens, 20);

        Prompt both = showing(&s, showing(&s, text(3, 2), other, 0), again, 0);
        usage = ask_about(&s, both, NULL).usage;
        assert_int_equal(usage.encoded_images, 0);
        assert_int_equal(usage.reused_tokens, 0);
        assert_int_equal(ask_about(&s, both, "another user").usage.encoded_images, 2);
        gander_image_free(image);
        gander_image_free(again);
        gander_image_free(other);
        stop_serving(&s);
    }
}

/* Keys come from the start of a hash, so these two images have the same ones. */
static void images_whose_keys_agree_still_share_no_state(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    gander_image *image = noise(&s, 2, 2, 1), *other = noise(&s, 2, 2, 2);
    memcpy((void *)gander_image_describe(other)->hash, gander_image_describe(image)->hash, 16);
    Prompt prompt = showing(&s, text(4, 1), image, 4);
    ask_about(&s, prompt, NULL);
    prompt.images[0] = other;
    gander_usage usage = ask_about(&s, prompt, NULL).usage;
    assert_int_equal(usage.matched_tokens, prompt.tokens.count);
    assert_int_equal(usage.reused_tokens, 0);
    gander_image_free(image);
    gander_image_free(other);
    stop_serving(&s);
}

static void a_cache_folder_knows_them_too(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    gander_scheduler_options options = {.cache_folder = "cache"};
    gander_image *image = noise(&s, 12, 25, 1), *other = noise(&s, 12, 25, 2);
    const Prompt prompts[] = {showing(&s, text(4, 1), image, 4), showing(&s, text(4, 1), other, 4)};
    for (size_t i = 0; i < 4; i++) {
        restart(&s, options);
        gander_usage usage = ask_about(&s, prompts[i % 2], NULL).usage;
        assert_int_equal(usage.encoded_images, i < 2);
        assert_int_equal(usage.reused_tokens, i < 2 ? 0 : usage.prompt_tokens);
    }
    gander_image_free(image);
    gander_image_free(other);
    stop_serving(&s);
}

static void replies_go_on_while_an_image_is_encoded(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){.draft = "none"});
    gander_image *image = noise(&s, 20, 20, 1);
    Prompt plain = text(4, 1), seen = showing(&s, (Prompt){0}, image, 4);
    gander_generate_options options = drawing(MOST_REPLY, NULL);
    Answer reply = {0}, cancelled = {0}, first = {0}, second = {0};
    submit(&s, &plain, &options, NULL, &reply);
    uint64_t id = submit(&s, &seen, &options, NULL, &cancelled);
    gander_scheduler_step(s.scheduler);
    assert_int_equal(reply.count, 1);
    assert_int_equal(stats_of(&s).encoded_images, 0);
    gander_scheduler_step(s.scheduler);
    assert_int_equal(reply.count, 2);
    gander_scheduler_cancel(s.scheduler, id);
    gander_scheduler_step(s.scheduler);
    assert_int_equal(cancelled.status, GANDER_ERROR_CANCELLED);

    /* Two requests that bring one image at once share its encoding. */
    Prompt later = showing(&s, text(1, 5), image, 4);
    submit(&s, &seen, &options, NULL, &first);
    submit(&s, &later, &options, NULL, &second);
    drain(&s);
    assert_int_equal(stats_of(&s).encoded_images, 1);
    check_seen(&s, &plain, &options, &reply);
    check_seen(&s, &seen, &options, &first);
    check_seen(&s, &later, &options, &second);
    gander_image_free(image);
    stop_serving(&s);
}

static void a_preempted_request_encodes_its_image_again(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){.draft = "none"});
    restart(&s, (gander_scheduler_options){.no_cache = true});
    gander_image *image = noise(&s, 3, 3, 1);
    Prompt plain = text(4, 1), seen = showing(&s, text(2, 2), image, 2);
    /* The reply has the image token, which is then a token like any other. */
    gander_logit_bias bias = {gander_model_describe(s.model)->image_token, 6};
    gander_sampling sampling = {sizeof sampling, .temperature = 1, .biases = &bias, .n_biases = 1};
    gander_generate_options options = drawing(40, &sampling);
    Answer older = {0}, newer = {0};
    submit(&s, &plain, &options, NULL, &older);
    submit(&s, &seen, &options, NULL, &newer);
    while (newer.count < 8)
        gander_scheduler_step(s.scheduler);
    gander_scheduler_set_memory(s.scheduler, 0);
    drain(&s);
    size_t n_image_tokens = 0;
    for (size_t i = 0; i < 7; i++)
        n_image_tokens += newer.tokens[i] == bias.token;
    assert_true(n_image_tokens > 0);
    assert_int_equal(stats_of(&s).preemptions, 1);
    assert_int_equal(newer.usage.encoded_images, 2);
    check_seen(&s, &seen, &options, &newer);
    gander_image_free(image);
    stop_serving(&s);
}

static bool halve(void *unused, const gander_activation *activation)
{
    (void)unused;
    *(float *)activation->tensor.data /= 2;
    return true;
}

static void an_edited_image_is_another_image(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    gander_image *image = noise(&s, 3, 3, 1), *encoded, *edited;
    const gander_model *tower;
    gander_runner *runner;
    OK(gander_model_tower(s.model, &tower, &err));
    OK(gander_runner_create(tower, &runner, &err));
    OK(gander_image_encode(runner, image, NULL, &encoded, &err));
    OK(gander_hook_add(runner, "visual.blocks.0.hook_mlp_out", halve, NULL, &err));
    OK(gander_image_encode(runner, image, NULL, &edited, &err));
    gander_runner_free(runner);

    Answer plain = ask_about(&s, showing(&s, text(2, 1), image, 2), NULL);
    Answer same = ask_about(&s, showing(&s, text(2, 1), encoded, 2), NULL);
    Answer changed = ask_about(&s, showing(&s, text(2, 1), edited, 2), NULL);
    assert_int_equal(same.usage.reused_tokens, same.usage.prompt_tokens);
    assert_int_equal(changed.usage.matched_tokens, 2);
    assert_int_equal(changed.usage.encoded_images, 0);
    assert_memory_not_equal(changed.logprobs, plain.logprobs, sizeof plain.logprobs);
    gander_image_free(image);
    gander_image_free(encoded);
    gander_image_free(edited);
    stop_serving(&s);
}

static bool stop(void *unused, const gander_activation *activation)
{
    (void)unused, (void)activation;
    return false;
}

static void a_hook_can_stop_the_tower(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    gander_image *image = noise(&s, 3, 3, 1), *encoded;
    gander_runner *runner;
    OK(gander_runner_create(s.model->tower->loaded, &runner, &err));
    OK(gander_hook_add(runner, "visual.blocks.1.attn.hook_z", stop, NULL, &err));
    assert_int_equal(gander_image_encode(runner, image, NULL, &encoded, NULL),
                     GANDER_ERROR_CANCELLED);
    assert_null(encoded);
    gander_hooks_clear(runner);
    OK(gander_image_encode(runner, image, NULL, &encoded, &err));
    gander_runner_free(runner);
    gander_image_free(encoded);
    gander_image_free(image);
    stop_serving(&s);
}

static void the_tower_refuses_what_needs_tokens(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    const gander_model *tower;
    gander_runner *runner;
    OK(gander_model_tower(s.model, &tower, &err));
    OK(gander_runner_create(tower, &runner, &err));
    gander_state *state;
    gander_scheduler *scheduler;
    gander_chat *chat;
    gander_embedding *embedding;
    gander_embedding_options one_token = {sizeof one_token, .tokens = (int32_t[]){0}, 1};
    float row[16] = {0};
    assert_int_equal(gander_scheduler_create(runner, NULL, &scheduler, NULL),
                     GANDER_ERROR_ARGUMENT);
    assert_int_equal(gander_state_create(tower, &state, NULL), GANDER_ERROR_ARGUMENT);
    assert_int_equal(gander_model_tower(tower, &(const gander_model *){0}, NULL),
                     GANDER_ERROR_ARGUMENT);
    assert_int_equal(gander_chat_create(runner, NULL, NULL, &chat, NULL), GANDER_ERROR_ARGUMENT);
    assert_int_equal(gander_embedding_create(tower, &one_token, &embedding, NULL),
                     GANDER_ERROR_UNSUPPORTED);
    assert_int_equal(gander_unembed(runner, row, 1, row, NULL), GANDER_ERROR_UNSUPPORTED);
    assert_int_equal(gander_model_describe(tower)->image_token, -1);

    char *plan;
    OK(gander_model_plan(tower, &plan, &err));
    assert_non_null(strstr(plan, "gelu_erf"));
    gander_free(plan);
    gander_sampling sampling = {sizeof sampling};
    gander_model_sampling(tower, &sampling);
    OK(gander_profile_start(runner, &err));
    OK(gander_profile_stop(runner, NULL, NULL, &err));
    gander_runner_free(runner);
    stop_serving(&s);
}

static void *make_grey_image(void *model)
{
    gander_image *image;
    gander_image_from_pixels(model, (uint8_t[]){128}, 1, 1, 1, &image, NULL);
    return image;
}

static void threads_may_make_the_first_image_at_once(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    pthread_t threads[4];
    void *images[COUNT_OF(threads)];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, make_grey_image, s.model), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        assert_int_equal(pthread_join(threads[i], &images[i]), 0);
        assert_non_null(images[i]);
        assert_memory_equal(gander_image_describe(images[i])->hash,
                            gander_image_describe(images[0])->hash, GANDER_IMAGE_HASH_BYTES);
    }
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        gander_image_free(images[i]);
    stop_serving(&s);
}

static bool watch(void *unused, const gander_activation *activation)
{
    (void)unused, (void)activation;
    return true;
}

typedef enum Kind { PLAIN, SCORED, HOOKED, LOCKSTEP, FROM_START, IN_PLACE, PAUSED, N_KINDS } Kind;

/* Two requests of one kind, whose prompts both begin with `known`. */
static void ask_two(const Served *s, Kind kind, const Prompt *known, const Prompt prompts[2])
{
    static const gander_selection point = {sizeof point, "blocks.0.hook_resid_post"};
    static const gander_hook_options hook = {sizeof hook, &point, watch};
    gander_generate_options options = drawing(6, NULL);
    Answer answers[2] = {0};
    gander_state *states[2] = {0};
    uint64_t id;
    float logprobs[2][MOST_TOKENS];
    for (size_t i = 0; i < 2; i++) {
        gander_request request = request_for(&prompts[i].tokens, &options, &answers[i]);
        request.images = prompts[i].images;
        request.n_images = prompts[i].n_images;
        request.logprobs = kind == SCORED ? logprobs[i] : NULL;
        request.hooks = &hook;
        request.n_hooks = kind == HOOKED || kind == LOCKSTEP;
        request.lockstep = kind == LOCKSTEP;
        if (kind == FROM_START || kind == IN_PLACE) {
            states[i] = state_of(s, known);
            request.start = kind == FROM_START ? states[i] : NULL;
            request.state = kind == IN_PLACE ? states[i] : NULL;
            request.tokens += known->tokens.count;
            request.n_tokens -= known->tokens.count;
            request.images += known->n_images;
            request.n_images -= known->n_images;
        }
        OK(gander_scheduler_submit(s->scheduler, &request, &id, &err));
    }
    for (size_t step = 0; kind == PAUSED && step < 200; step++) {
        gander_scheduler_pause(s->scheduler, id - step / 14 % 2, step / 7 % 2 == 0);
        gander_scheduler_step(s->scheduler);
    }
    gander_scheduler_pause(s->scheduler, id - 1, false);
    gander_scheduler_pause(s->scheduler, id, false);
    drain(s);
    for (size_t i = 0; i < 2; i++) {
        check_seen(s, &prompts[i], &options, &answers[i]);
        gander_state_free(states[i]);
    }
}

/* The context shifts within the last image. */
static void every_kind_of_request_sees_the_same(void **unused)
{
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        gander_model_options options = {.chunk = 5, .context = 32, .context_shift = true};
        Served s = serve_seeing(families[i], options);
        gander_image *a = noise(&s, 2, 3, 1), *b = noise(&s, 4, 2, 2), *c = noise(&s, 4, 2, 3);
        Prompt known = showing(&s, text(3, 1), a, 2);
        const Prompt prompts[] = {showing(&s, showing(&s, known, b, 9), c, 0),
                                  showing(&s, showing(&s, known, c, 0), c, 12)};
        gander_state *origin = state_of(&s, &known);
        const gander_scheduler_options limits[] = {{0}, {.memory = 1}, {.origin = origin}};
        for (size_t j = 0; j < N_KINDS * COUNT_OF(limits); j++) {
            restart(&s, limits[j / N_KINDS]);
            ask_two(&s, j % N_KINDS, &known, prompts);
        }
        gander_state_free(origin);
        gander_image_free(a);
        gander_image_free(b);
        gander_image_free(c);
        stop_serving(&s);
    }
}

static void an_idle_request_leaves_the_tower_when_it_must_wait(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){0});
    gander_image *image = noise(&s, 20, 20, 1);
    Prompt plain = text(4, 1), seen = showing(&s, (Prompt){0}, image, 4);
    gander_request idle = {sizeof idle,       seen.tokens.ids,       seen.tokens.count,
                           .when_idle = true, .images = seen.images, 1};
    OK(gander_scheduler_submit(s.scheduler, &idle, NULL, &err));
    gander_scheduler_step(s.scheduler);
    assert_non_null(s.scheduler->running.encoding);
    gander_generate_options options = drawing(4, NULL);
    Answer reply = {0};
    submit(&s, &plain, &options, NULL, &reply);
    gander_scheduler_step(s.scheduler);
    assert_null(s.scheduler->running.encoding);
    drain(&s);
    assert_int_equal(ask_about(&s, seen, NULL).usage.encoded_images, 0);
    gander_image_free(image);
    stop_serving(&s);
}

static void a_failed_allocation_ends_at_most_its_request(void **unused)
{
    (void)unused;
    Served s = serve_seeing("qwen35", (gander_model_options){.draft = "none"});
    gander_image *image = noise(&s, 1, 2, 1);
    Prompt prompt = showing(&s, text(2, 1), image, 2);
    gander_generate_options options = drawing(2, NULL);
    for (long nth = 1, left = 0; left == 0; nth++) {
        restart(&s, (gander_scheduler_options){0});
        Answer answer = {0};
        gander_request request = request_for(&prompt.tokens, &options, &answer);
        request.images = prompt.images;
        request.n_images = 1;
        allocations_until_failure = nth;
        gander_status status = gander_scheduler_submit(s.scheduler, &request, NULL, NULL);
        drain(&s);
        left = allocations_until_failure;
        allocations_until_failure = 0;
        if (status || answer.status)
            assert_int_equal(status ? status : answer.status, GANDER_ERROR_MEMORY);
        else
            check_seen(&s, &prompt, &options, &answer);
    }
    gander_image_free(image);
    stop_serving(&s);
}

static void a_smaller_model_drafts_after_an_image(void **unused)
{
    (void)unused;
    gander_dummy_options dummy = {sizeof dummy, .config = TINY_VISION_CONFIG, .threads = 1};
    OK(gander_dummy("qwen3", "smaller.gguf", &dummy, &err));
    Served s =
        serve_seeing("qwen35", (gander_model_options){.draft = "smaller.gguf", .draft_tokens = 3});
    gander_image *image = noise(&s, 3, 4, 1);
    assert_true(ask_about(&s, showing(&s, text(2, 1), image, 2), NULL).usage.drafted_tokens > 0);
    gander_image_free(image);
    stop_serving(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_state_can_be_forked_rewound_and_saved_anywhere),
        cmocka_unit_test(a_rewound_state_forgets_its_image),
        cmocka_unit_test(tokens_and_images_must_agree),
        cmocka_unit_test(the_tower_loads_with_the_first_image),
        cmocka_unit_test(the_tower_is_not_loaded_with_other_settings),
        cmocka_unit_test(the_cache_knows_images_by_their_pixels),
        cmocka_unit_test(images_whose_keys_agree_still_share_no_state),
        cmocka_unit_test(a_cache_folder_knows_them_too),
        cmocka_unit_test(replies_go_on_while_an_image_is_encoded),
        cmocka_unit_test(a_preempted_request_encodes_its_image_again),
        cmocka_unit_test(an_edited_image_is_another_image),
        cmocka_unit_test(a_hook_can_stop_the_tower),
        cmocka_unit_test(the_tower_refuses_what_needs_tokens),
        cmocka_unit_test(threads_may_make_the_first_image_at_once),
        cmocka_unit_test(every_kind_of_request_sees_the_same),
        cmocka_unit_test(an_idle_request_leaves_the_tower_when_it_must_wait),
        cmocka_unit_test(a_failed_allocation_ends_at_most_its_request),
        cmocka_unit_test(a_smaller_model_drafts_after_an_image),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, remove_scratch_folder);
}
