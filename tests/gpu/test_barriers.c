/* Which launches must wait, given what each reads and writes. */
#include "harness.h"

#include "backend/gpu/lower.h"

enum { LAUNCHES = 4 };

#define READS(launch, start, end)               \
    {                                           \
        launch, SPACE_MEMORY, start, end, false \
    }
#define WRITES(launch, start, end)             \
    {                                          \
        launch, SPACE_MEMORY, start, end, true \
    }

/* `want` has a | before each launch that waits, and a . before the others. */
#define EXPECT(want, ...) \
    expect(want, (Access[]){__VA_ARGS__}, sizeof((Access[]){__VA_ARGS__}) / sizeof(Access))

static void expect(const char *want, const Access *accesses, size_t count)
{
    GpuLaunch launches[LAUNCHES] = {0};
    char got[LAUNCHES + 1] = "";
    place_barriers(launches, accesses, count);
    for (size_t i = 0; i <= accesses[count - 1].launch; i++)
        got[i] = launches[i].barrier ? '|' : '.';
    assert_string_equal(got, want);
}

static void test_each_hazard_needs_a_barrier(void **unused)
{
    (void)unused;
    EXPECT(".|", WRITES(0, 0, 8), READS(1, 0, 8));
    EXPECT(".|", READS(0, 0, 8), WRITES(1, 0, 8));
    EXPECT(".|", WRITES(0, 0, 8), WRITES(1, 0, 8));
    EXPECT("..", READS(0, 0, 8), READS(1, 0, 8));
}

static void test_ranges_must_overlap(void **unused)
{
    (void)unused;
    EXPECT("..", WRITES(0, 0, 8), WRITES(1, 8, 16));
    EXPECT("..", WRITES(0, 8, 16), WRITES(1, 0, 8));
    EXPECT(".|", WRITES(0, 0, 9), READS(1, 8, 16));
    EXPECT(".|", WRITES(0, 4, 5), READS(1, 0, 16));
    EXPECT("..", WRITES(0, 4, 4), READS(1, 0, 16));
    EXPECT("..", WRITES(0, 0, 16), READS(1, 4, 4));
}

static void test_spaces_are_apart(void **unused)
{
    (void)unused;
    EXPECT("...", WRITES(0, 0, 8), {1, SPACE_SLOT, 0, 8, true}, {2, SPACE_CACHE, 0, 1, true});
    EXPECT(".|", {0, SPACE_SLOT, 0, 8, true}, {1, SPACE_SLOT, 0, 8, true});
}

static void test_a_launch_may_update_in_place(void **unused)
{
    (void)unused;
    EXPECT("..", READS(0, 8, 9), READS(1, 0, 8), WRITES(1, 0, 8));
}

static void test_a_barrier_orders_all_before_it_and_nothing_after(void **unused)
{
    (void)unused;
    EXPECT("..|", WRITES(0, 0, 8), WRITES(1, 8, 16), READS(2, 0, 8));
    EXPECT("..|.", WRITES(0, 0, 8), WRITES(1, 8, 16), READS(2, 0, 8), READS(3, 8, 16));
    EXPECT(".||", WRITES(0, 0, 8), WRITES(1, 8, 16), READS(1, 0, 8), READS(2, 8, 16));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_hazard_needs_a_barrier),
        cmocka_unit_test(test_ranges_must_overlap),
        cmocka_unit_test(test_spaces_are_apart),
        cmocka_unit_test(test_a_launch_may_update_in_place),
        cmocka_unit_test(test_a_barrier_orders_all_before_it_and_nothing_after),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
