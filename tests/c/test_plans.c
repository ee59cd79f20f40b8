/* A model's side plans, which take rows of floats by name and give others back. The arguments are
 * the devices to run them on. */
#include "serving.h"

#include "gander/weights.h"
#include "runtime/runner.h"

#include <math.h>

enum { ROWS = 70, MOST_WIDTH = 256, MOST_VOCABULARY = 320 }; /* More rows than one pass takes. */

static int32_t ids[ROWS];
static size_t width, vocabulary; /* The dummy is smaller under ThreadSanitizer. */
static float hidden[ROWS * MOST_WIDTH], gate[ROWS * MOST_WIDTH], mixed[ROWS * MOST_WIDTH];
static float logits[ROWS * MOST_VOCABULARY];

static Value record_mix(Plan *p, const Network *n)
{
    Value x = op_add(p, op_embed(p, n->embedding), plan_input(p, "hidden", n->width));
    plan_output(p, "mixed", op_multiply(p, x, plan_input(p, "gate", n->width)));
    return NO_VALUE;
}

static Served serve_with_plan(const char *device)
{
    gander_model_options options = {.device = device, .precision = GANDER_PRECISION_EXACT};
    Served s = serve_dummy("llama", options);
    width = s.model->info.width;
    vocabulary = s.model->info.vocabulary;
    assert_true(width <= MOST_WIDTH && vocabulary <= MOST_VOCABULARY);
    OK(network_add_plan(&s.model->network, "mix", record_mix, &err));
    for (size_t row = 0; row < ROWS; row++) {
        ids[row] = (int32_t)(row * 37 % vocabulary);
        for (size_t i = 0; i < width; i++) {
            hidden[row * width + i] = sinf((float)(row * width + i));
            gate[row * width + i] = (float)((row + i) % 5) - 2;
        }
    }
    return s;
}

static void check_device(const char *device)
{
    Served s = serve_with_plan(device);
    const NamedRows rows[] = {
        {"gate", .in = gate}, {"mixed", .out = mixed}, {"hidden", .in = hidden}, {0}};
    memset(mixed, 0, sizeof mixed);
    OK(run_side_plan(s.runner, "mix", ids, rows, ROWS, &err));
    for (size_t row = 0; row < ROWS; row++) {
        float want[MOST_WIDTH];
        OK(gander_weight_read(s.model, "embed.weight", (size_t)ids[row], 1, want, &err));
        for (size_t i = 0; i < width; i++)
            assert_true(mixed[row * width + i] ==
                        (want[i] + hidden[row * width + i]) * gate[row * width + i]);
    }

    /* The runner keeps each plan's program, and a row does not depend on the pass that has it. */
    float last[MOST_VOCABULARY];
    OK(gander_unembed(s.runner, hidden, ROWS, logits, &err));
    OK(run_side_plan(s.runner, "mix", ids, rows, 1, &err));
    OK(gander_unembed(s.runner, hidden + (ROWS - 1) * width, 1, last, &err));
    for (size_t i = 0; i < vocabulary; i++)
        assert_true(last[i] != 0 && fabsf(last[i] - logits[(ROWS - 1) * vocabulary + i]) < 1e-4f);
    stop_serving(&s);
}

static void inputs_and_outputs_go_by_name(void **devices)
{
    for (char **device = *devices; *device; device++)
        check_device(*device);
}

static void a_wrong_name_is_refused(void **devices)
{
    Served s = serve_with_plan(*(char **)*devices);
    const NamedRows no_gate[] = {{"hidden", .in = hidden}, {"mixed", .out = mixed}, {0}};
    gander_error why;
    assert_int_equal(run_side_plan(s.runner, "vision", ids, no_gate, 1, &why),
                     GANDER_ERROR_NOT_FOUND);
    assert_non_null(strstr(why.message, "\"vision\""));
    assert_int_equal(run_side_plan(s.runner, "mix", ids, no_gate, 1, &why), GANDER_ERROR_ARGUMENT);
    assert_non_null(strstr(why.message, "\"gate\""));
    stop_serving(&s);
}

int main(int argc, char **argv)
{
    static char *on_the_host[] = {"ref", "cpu", NULL};
    char **devices = argc > 1 ? argv + 1 : on_the_host;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(inputs_and_outputs_go_by_name, (void *)devices),
        cmocka_unit_test_prestate(a_wrong_name_is_refused, (void *)devices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
