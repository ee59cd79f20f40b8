/* A chat through the API, on the model that is named: failures must leave it as it was. */
#include "gander/gander.h"
#include "harness.h"
#include "scarce_memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REPLY_TOKENS = 2 };

static gander_model *model;
static gander_runner *runner;
static gander_template *chat_template;

static gander_status say(gander_chat *chat, const char *text)
{
    gander_sampling greedy = {sizeof greedy};
    gander_generate_options generate = {sizeof generate, REPLY_TOKENS, &greedy, .ignore_eos = true};
    gander_reply_options options = {sizeof options, .generate = &generate};
    return gander_chat_say(chat, text, strlen(text), &options, NULL);
}

static void read_reply(gander_chat *chat, int32_t *tokens)
{
    for (size_t i = 0; i < REPLY_TOKENS; i++) {
        const gander_chat_piece *piece;
        OK(gander_chat_next(chat, &piece, &err));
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
    OK(gander_chat_create(runner, chat_template, &options, &chat, &err));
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
    OK(gander_chat_create(runner, chat_template, NULL, &chat, &err));
    assert_int_equal(say(chat, "a"), GANDER_OK);
    int32_t replies[2][4][REPLY_TOKENS];
    for (size_t i = 0; i < 8; i++) {
        OK(gander_chat_retry(chat, &options, &err));
        read_reply(chat, replies[i / 4][i % 4]);
    }
    assert_memory_not_equal(replies[0], replies[1], sizeof replies[0]);
    gander_chat_free(chat);
}

static const gander_message *call_a_tool(gander_chat *chat)
{
    gander_generate_options brief = {sizeof brief, .max_tokens = 200};
    gander_reply_options options = {sizeof options, .generate = &brief, .tool_choice = "honk"};
    const gander_message *reply;
    OK(gander_chat_say(chat, "a", 1, &options, &err));
    OK(gander_chat_finish(chat, NULL, NULL, &reply, &err));
    assert_int_equal(reply->n_calls, 1);
    assert_string_equal(reply->calls[0].name, "honk");
    assert_int_equal(strspn(reply->calls[0].arguments, "{ \n}"), strlen(reply->calls[0].arguments));
    assert_int_equal(reply->calls[0].arguments[0], '{');
    return reply;
}

static size_t prompt_after_result(gander_chat *chat)
{
    OK(gander_chat_give_result(chat, "loud", 4, NULL, &err));
    assert_int_equal(gander_chat_give_result(chat, "", 0, NULL, NULL), GANDER_ERROR_NOT_FOUND);
    return gander_chat_describe(chat)->prompt_tokens;
}

static void a_call_gets_its_result_after_an_undo_or_a_load(void **unused)
{
    (void)unused;
    gander_chat_options options = {sizeof options,
                                   .tools = "[{\"function\": {\"name\": \"honk\"}}]"};
    gander_chat *chat;
    OK(gander_chat_create(runner, chat_template, &options, &chat, &err));
    const gander_message *reply = call_a_tool(chat);
    size_t asked = gander_chat_describe(chat)->prompt_tokens;
    char path[] = "chat-XXXXXX";
    assert_int_equal(close(mkstemp(path)), 0);
    OK(gander_chat_save(chat, path, &err));
    size_t answered = prompt_after_result(chat);
    assert_true(answered > asked + strlen("honk{}loud"));
    assert_string_equal(reply->calls[0].name, "honk"); /* It outlasts the next reply's start. */
    assert_true(gander_chat_undo(chat));
    assert_int_equal(prompt_after_result(chat), answered);
    OK(gander_chat_load(chat, path, &err));
    assert_int_equal(prompt_after_result(chat), answered);
    unlink(path);
    gander_chat_free(chat);
    options.tools = "{}";
    assert_int_equal(gander_chat_create(runner, NULL, &options, &chat, NULL),
                     GANDER_ERROR_ARGUMENT);
}

static bool stop_at_once(void *n_pieces, const gander_chat_piece *piece)
{
    (void)piece;
    ++*(size_t *)n_pieces;
    return false;
}

static void a_listener_can_stop_a_reply(void **unused)
{
    (void)unused;
    gander_chat *chat;
    const gander_message *reply;
    size_t n_pieces = 0;
    OK(gander_chat_create(runner, chat_template, NULL, &chat, &err));
    assert_int_equal(say(chat, "a"), GANDER_OK);
    OK(gander_chat_finish(chat, stop_at_once, &n_pieces, &reply, &err));
    assert_true(n_pieces == 1 && reply->finish == GANDER_FINISH_NONE);
    assert_int_equal(reply->answer[reply->answer_length], '\0');
    gander_chat_free(chat);
}

static void a_fork_fills_a_request_after_its_turn_is_gone(void **unused)
{
    (void)unused;
    const char *json = "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}], "
                       "\"response_format\": {\"type\": \"json_object\"}}";
    gander_turn_options options = {sizeof options, json, strlen(json), .cache_salt = "salt"};
    gander_assistant *assistant;
    gander_turn *turn, *fork;
    OK(gander_assistant_create(chat_template, &assistant, &err));
    OK(gander_turn_create(assistant, &options, &turn, &err));
    OK(gander_turn_fork(turn, &fork, &err));
    gander_turn_prompt prompt = *gander_turn_describe(turn);
    gander_turn_free(turn);
    gander_generate_options generate = {sizeof generate, 7, .stops = (const char *[]){"x"}, 1};
    gander_request request = {sizeof request, .generate = &generate};
    OK(gander_turn_fill_request(fork, &request, &err));
    assert_true(request.tokens == prompt.tokens && request.n_tokens == prompt.n_tokens);
    assert_true(prompt.grammar && request.generate->grammar == prompt.grammar);
    assert_true(request.generate->max_tokens == 7 &&
                request.generate->n_stops == 1 + prompt.n_stops);
    assert_string_equal(request.cache_salt, "salt");
    gander_turn_free(fork);
    gander_assistant_free(assistant);
}

int main(int argc, char **argv)
{
    gander_error err = {0};
    gander_model_options options = {sizeof options, .threads = 1};
    if (argc != 2 || gander_model_load(argv[1], &options, &model, &err))
        return fprintf(stderr, "usage: check_chat MODEL; %s\n", err.message), 2;
    gander_template_options source = {sizeof source, gander_model_tokenizer(model, NULL),
                                      .text = "{{ messages | join(attribute='content') }}>"};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_allocation_changes_nothing),
        cmocka_unit_test(a_cancelled_prompt_changes_nothing),
        cmocka_unit_test(a_retry_with_no_seed_draws_afresh),
        cmocka_unit_test(a_call_gets_its_result_after_an_undo_or_a_load),
        cmocka_unit_test(a_listener_can_stop_a_reply),
        cmocka_unit_test(a_fork_fills_a_request_after_its_turn_is_gone),
    };
    bool failed = gander_runner_create(model, &runner, &err) ||
                  gander_template_create(&source, &chat_template, &err) ||
                  cmocka_run_group_tests(tests, NULL, NULL);
    gander_template_free(chat_template);
    gander_runner_free(runner);
    gander_model_free(model);
    return failed;
}
