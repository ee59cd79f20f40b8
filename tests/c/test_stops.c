#include "generate/stops.h"
#include "harness.h"

#include <stdio.h>
#include <string.h>

/* Streams pieces, and compares what each releases, joined by '|', with `want`. '!' is a stop. */
static void assert_stream(const char *const texts[2], const char *const *pieces, const char *want)
{
    Arena arena = {0};
    Stops stops;
    assert_int_equal(stops_init(&stops, texts, texts[1] ? 2 : 1, 8, &arena, NULL), GANDER_OK);
    char got[128] = "";
    for (bool stopped = false; *pieces && !stopped; pieces++) {
        size_t length, used = strlen(got);
        for (const char *byte = *pieces; *byte; byte++)
            stops_add(&stops, *byte, 0);
        stopped = stops_release(&stops, !pieces[1], &length);
        assert_int_equal(strlen(stops.released), length);
        snprintf(got + used, sizeof got - used, "%s%c", stops.released, stopped ? '!' : '|');
    }
    assert_string_equal(got, want);
    arena_free(&arena);
}

#define STOPS(...) ((const char *const[2]){__VA_ARGS__})
#define PIECES(...) ((const char *const[]){__VA_ARGS__, NULL})

static void stops_are_found_across_and_inside_pieces(void **state)
{
    (void)state;
    assert_stream(STOPS("\n\nUser:"), PIECES("Hi.\n", "\nUs", "er: x", "y"), "Hi.||!");
    assert_stream(STOPS("b"), PIECES("abc", "d"), "a!");
    assert_stream(STOPS("aab"), PIECES("a", "a", "a", "b"), "||a|!");
    assert_stream(STOPS("cd", "bcde"), PIECES("abcde"), "a!");
    assert_stream(STOPS("abcd", "bc"), PIECES("ab", "c", "x"), "|a!");
}

static void a_false_start_is_given_back(void **state)
{
    (void)state;
    assert_stream(STOPS("END"), PIECES("xEN", "d", "E", "N"), "x|ENd||EN|");
    assert_stream(STOPS("\xc3\xa9"), PIECES("\xc3\xa8", "\xc3\xa9"), "\xc3\xa8|!");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stops_are_found_across_and_inside_pieces),
        cmocka_unit_test(a_false_start_is_given_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
