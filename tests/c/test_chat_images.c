/* Images that a program gives to a turn or a chat. */
#include "gander/gander.h"
#include "harness.h"
#include "scarce_memory.h"
#include "tiny_model.h"

#include <string.h>

enum { SIDE = 16, IMAGE_TOKENS = 4 };

static gander_model *model;
static gander_runner *runner;
static gander_image *image;

static int load(void **state)
{
    assert_int_equal(enter_scratch_folder(state), 0);
    gander_dummy_options dummy = {sizeof dummy, .config = TINY_VISION_CONFIG, .threads = 1};
    gander_model_options options = {sizeof options, "cpu", .threads = 1, .image_min_pixels = 1};
    OK(gander_dummy("qwen35", "model", &dummy, &err));
    OK(gander_model_load("model", &options, &model, &err));
    OK(gander_runner_create(model, &runner, &err));
    OK(gander_image_from_pixels(model, (uint8_t[SIDE * SIDE]){7}, SIDE, SIDE, 1, &image, &err));
    return 0;
}

static int unload(void **state)
{
    gander_image_free(image);
    gander_runner_free(runner);
    gander_model_free(model);
    return remove_scratch_folder(state);
}

static gander_status show(gander_chat *chat, const gander_image *shown, gander_error *err)
{
    gander_generate_options generate = {sizeof generate, 1};
    gander_reply_options options = {sizeof options, .generate = &generate, .images = &shown, 1};
    return gander_chat_say(chat, "a", 1, &options, err);
}

static void each_given_image_needs_a_part(void **unused)
{
    (void)unused;
    const char *json =
        "{\"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"image\"}]}]}";
    gander_template_options source = {sizeof source, gander_model_tokenizer(model, NULL)};
    gander_template *chat_template;
    gander_assistant *assistant;
    gander_turn *turn;
    gander_error why;
    OK(gander_template_create(&source, &chat_template, &err));
    OK(gander_assistant_create(chat_template, &assistant, &err));
    gander_turn_options options = {sizeof options,
                                   json,
                                   strlen(json),
                                   .model = model,
                                   .images = (const gander_image *[]){image, image},
                                   2};
    assert_int_equal(gander_turn_create(assistant, &options, &turn, &why), GANDER_ERROR_ARGUMENT);
    assert_non_null(strstr(why.message, "image 2 has no place"));
    options.n_images = 1;
    OK(gander_turn_create(assistant, &options, &turn, &err));
    const gander_turn_prompt *prompt = gander_turn_describe(turn);
    size_t count = 0;
    for (size_t i = 0; i < prompt->n_tokens; i++)
        count += prompt->tokens[i] == gander_model_describe(model)->image_token;
    assert_true(count == IMAGE_TOKENS && prompt->n_images == 1 && prompt->images[0] == image);
    gander_turn_free(turn);
    options.model = NULL;
    assert_int_equal(gander_turn_create(assistant, &options, &turn, &why), GANDER_ERROR_ARGUMENT);
    gander_assistant_free(assistant);
    gander_template_free(chat_template);
}

static void a_failed_message_leaves_no_image_behind(void **unused)
{
    (void)unused;
    size_t expected = 0;
    bool came_about = true;
    for (long n = 0; n < 2 || came_about; n++) {
        gander_chat *chat;
        OK(gander_chat_create(runner, NULL, NULL, &chat, &err));
        assert_int_equal(show(chat, NULL, NULL), GANDER_ERROR_ARGUMENT);
        allocations_until_failure = n;
        gander_status status = show(chat, image, NULL);
        came_about = allocations_until_failure == 0;
        allocations_until_failure = 0;
        if (status != GANDER_OK) {
            assert_int_equal(status, GANDER_ERROR_MEMORY);
            OK(show(chat, image, &err));
        }
        expected = n ? expected : gander_chat_describe(chat)->prompt_tokens;
        assert_int_equal(gander_chat_describe(chat)->prompt_tokens, expected);
        gander_chat_free(chat);
    }
}

static void a_malformed_saved_image_is_refused(void **unused)
{
    (void)unused;
    gander_chat *chat;
    gander_state *state;
    gander_error why;
    OK(gander_chat_create(runner, NULL, NULL, &chat, &err));
    OK(show(chat, image, &err));
    OK(gander_chat_save(chat, "chat.state", &err));
    OK(gander_state_create(model, &state, &err));
    OK(gander_state_load(state, "chat.state", &err));
    char *note = strdup(gander_state_note(state));
    strstr(note, "\"width\": 16")[strlen("\"width\": ")] = '9';
    OK(gander_state_set_note(state, note, &err));
    OK(gander_state_save(state, "chat.state", &err));
    assert_int_equal(gander_chat_load(chat, "chat.state", &why), GANDER_ERROR_FORMAT);
    assert_non_null(strstr(why.message, "image 1 of its conversation"));
    assert_true(gander_chat_undo(chat));
    free(note);
    gander_state_free(state);
    gander_chat_free(chat);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_given_image_needs_a_part),
        cmocka_unit_test(a_failed_message_leaves_no_image_behind),
        cmocka_unit_test(a_malformed_saved_image_is_refused),
    };
    return cmocka_run_group_tests(tests, load, unload);
}
