/* A chat through the API, on the model that is named: failures must leave it as it was. */
#include "gander/gander.h"
#include "harness.h"
#include "scarce_memory.h"

#include <stdio.h>
#include <string.h>

enum { REPLY_TOKENS = 2 };

static gander_error err;
static gander_model *model;
static gander_runner *runner;
static gander_template *chat_template;

static gander_status say(gander_chat *chat, const char *text)
{
    gander_sampling greedy = {sizeof greedy};
    gander_generate_options generate = {sizeof generate, REPLY_TOKENS, &greedy, .ignore_eos = true};
    gander_reply_options options = {sizeof options, .generate = &generate};
    return gander_chat_say(chat, text, strlen(text), &options, &err);
}

static void read_reply(gander_chat *chat, int32_t *tokens)
{
    for (size_t i = 0; i < REPLY_TOKENS; i++) {
        const gander_chat_piece *piece;
        assert_int_equal(gander_chat_next(chat, &piece, &err), GANDER_OK);
        tokens[i] = piece->token;
    }
}

static bool goes_on(void *reports_left, const char *task, uint64_t done, uint64_t total)
{
    (void)task, (void)done, (void)total;
    return --*(long *)reports_left != 0;
}

/* Makes the nth allocation or report of the second turn fail, and then tries that turn again.
 * Returns whether the failure came about. */
static bool talk_failing(long *countdown, long n, gander_status expected, int32_t *tokens)
{
    long reports_left = 0;
    gander_chat_options options = {sizeof options, "s", {goes_on, &reports_left}};
    gander_chat *chat;
    assert_int_equal(gander_chat_create(runner, chat_template, &options, &chat, &err), GANDER_OK);
    assert_int_equal(say(chat, "a"), GANDER_OK);
    read_reply(chat, tokens);
    countdown = countdown ? countdown : &reports_left;
    *countdown = n;
    gander_status status = say(chat, "b");
    bool came_about = *countdown == 0;
    *countdown = 0;
    if (status != GANDER_OK) {
        assert_int_equal(status, expected);
        assert_int_equal(say(chat, "b"), GANDER_OK);
    }
    read_reply(chat, tokens);
    tokens[REPLY_TOKENS] = (int32_t)gander_chat_describe(chat)->prompt_tokens;
    gander_chat_free(chat);
    return came_about;
}

static void check_each_failure(long *countdown, gander_status status)
{
    int32_t expected[REPLY_TOKENS + 1], tokens[REPLY_TOKENS + 1];
    talk_failing(countdown, 0, GANDER_OK, expected);
    long n = 1;
    for (; talk_failing(countdown, n, status, tokens); n++)
        assert_memory_equal(tokens, expected, sizeof tokens);
    assert_true(n > 2);
}

static void a_failed_allocation_changes_nothing(void **unused)
{
    (void)unused;
    check_each_failure(&allocations_until_failure, GANDER_ERROR_MEMORY);
}

static void a_cancelled_prompt_changes_nothing(void **unused)
{
    (void)unused;
    check_each_failure(NULL, GANDER_ERROR_CANCELLED);
}

static void a_retry_with_no_seed_draws_afresh(void **unused)
{
    (void)unused;
    gander_sampling hot = {sizeof hot};
    gander_model_sampling(model, &hot);
    hot.temperature = 100;
    hot.top_p = 1;
    hot.top_k = 0;
    gander_generate_options generate = {sizeof generate, .sampling = &hot, .ignore_eos = true};
    gander_reply_options options = {sizeof options, .generate = &generate};
    gander_chat *chat;
    assert_int_equal(gander_chat_create(runner, chat_template, NULL, &chat, &err), GANDER_OK);
    assert_int_equal(say(chat, "a"), GANDER_OK);
    int32_t replies[2][4][REPLY_TOKENS];
    for (size_t i = 0; i < 8; i++) {
        assert_int_equal(gander_chat_retry(chat, &options, &err), GANDER_OK);
        read_reply(chat, replies[i / 4][i % 4]);
    }
    assert_memory_not_equal(replies[0], replies[1], sizeof replies[0]);
    gander_chat_free(chat);
}

int main(int argc, char **argv)
{
    gander_model_options options = {sizeof options, .threads = 1};
    if (argc != 2 || gander_model_load(argv[1], &options, &model, &err))
        return fprintf(stderr, "usage: check_chat MODEL; %s\n", err.message), 2;
    gander_template_options source = {sizeof source, gander_model_tokenizer(model, NULL),
                                      .text = "{{ messages | join(attribute='content') }}>"};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_allocation_changes_nothing),
        cmocka_unit_test(a_cancelled_prompt_changes_nothing),
        cmocka_unit_test(a_retry_with_no_seed_draws_afresh),
    };
    bool failed = gander_runner_create(model, &runner, &err) ||
                  gander_template_create(&source, &chat_template, &err) ||
                  cmocka_run_group_tests(tests, NULL, NULL);
    gander_template_free(chat_template);
    gander_runner_free(runner);
    gander_model_free(model);
    return failed;
}
