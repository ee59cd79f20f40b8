/* Templates through the API: limits, the clock, and failed allocations. */
#include "gander/template.h"
#include "harness.h"
#include "scarce_memory.h"

#include <stdio.h>
#include <string.h>

static gander_error err;

/* NULL after a failure. */
static char *render(gander_template_options options, const char *json)
{
    enum { NOON_IN_JULY_2001 = 994939200 };
    gander_variables variables = {sizeof variables, json, strlen(json), .time = NOON_IN_JULY_2001};
    gander_template *chat_template;
    char *text = NULL;
    size_t length;
    options.size = sizeof options;
    if (gander_template_create(&options, &chat_template, &err) == GANDER_OK)
        gander_template_render(chat_template, &variables, &text, &length, &err);
    gander_template_free(chat_template);
    return text;
}

static void assert_renders(gander_template_options options, const char *expected)
{
    char *text = render(options, "{}");
    assert_non_null(text);
    assert_string_equal(text, expected);
    gander_free(text);
}

static void assert_refuses(gander_template_options options, const char *words)
{
    assert_null(render(options, "{}"));
    assert_non_null(strstr(err.message, words));
}

static void limits_can_be_set(void **unused)
{
    (void)unused;
    const char *text = "{% for i in range(5) %}{{ [[i]][0][0] }}{% endfor %}";
    assert_renders((gander_template_options){.text = text, .max_output = 5}, "01234");
    assert_refuses((gander_template_options){.text = text, .max_output = 4}, "4 bytes");
    assert_refuses((gander_template_options){.text = text, .max_steps = 20}, "20 steps");
    assert_refuses((gander_template_options){.text = text, .max_depth = 4}, "4 deep");
    assert_refuses((gander_template_options){0}, "a template comes from");
}

static void the_time_can_be_set(void **unused)
{
    (void)unused;
    assert_renders((gander_template_options){.text = "{{ strftime_now('%B %Y') }}"}, "July 2001");
}

static void each_failed_allocation_is_an_error_and_no_more(void **unused)
{
    (void)unused;
    /* The arena takes memory in blocks, so the padding moves which request is the one to fail. */
    gander_template_options options = {
        .text = "{% set pad = [0] * pad %}{% macro m(x) %}{{ x | tojson(indent=1) | from_json }}"
                "{% endmacro %}{% set ns = namespace(t='') %}{% for i in range(30) if i %}"
                "{% set ns.t = ns.t ~ m(v) ~ '%3s{}'.format(i) % v.a.upper().split() | sort %}"
                "{{ (v | dictsort | map('first') | join | indent | e)[::-1] }}{{ '1' | int }}"
                "{% endfor %}{{ ns.t }}"};
    for (int pad = 0; pad < 300; pad += 20) {
        char json[64];
        snprintf(json, sizeof json, "{\"pad\": %d, \"v\": {\"a\": \"y x\"}}", pad);
        char *expected = render(options, json);
        assert_non_null(expected);
        for (long n = 1, came_about = true; came_about; n++) {
            allocations_until_failure = n;
            char *text = render(options, json);
            came_about = allocations_until_failure == 0;
            allocations_until_failure = 0;
            if (text)
                assert_string_equal(text, expected);
            else
                assert_true(came_about && err.status == GANDER_ERROR_MEMORY);
            gander_free(text);
        }
        gander_free(expected);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(limits_can_be_set),
        cmocka_unit_test(the_time_can_be_set),
        cmocka_unit_test(each_failed_allocation_is_an_error_and_no_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
