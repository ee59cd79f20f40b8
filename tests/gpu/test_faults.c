/* Limits on memory, on the host and the mock GPU, and losing that GPU. */
#include "pair.h"
#include "scarce_memory.h"

static Dummy hybrid = HYBRID_DUMMY, rwkv7 = RWKV7_DUMMY;

static void test_a_step_that_does_not_fit_changes_nothing(void **unused)
{
    (void)unused;
    setenv("GANDER_GPU", "memory=2400000,separate", true);
    Pair p = open_pair(&hybrid, (gander_model_options){.device = "vulkan"});
    agree(&p, 3, 0);
    gander_error why;
    assert_int_equal(try_feed(&p.gpu, MOST_TOKENS, 0, &why), GANDER_ERROR_MEMORY);
    assert_non_null(strstr(why.message, "vulkan:0 is out of device memory"));
    assert_non_null(strstr(why.message, "--chunk"));
    expect_same_logits(&p);
    agree(&p, 1, 0);
    close_pair(&p);
}

static void test_a_lost_device_fails_everything_that_needs_it(void **unused)
{
    (void)unused;
    setenv("GANDER_GPU", "lose-after=2", true);
    Side s = open_side(&hybrid, (gander_model_options){.device = "vulkan"}), other = s;
    OK(gander_state_create(s.model, &other.state, &err));
    feed(&other, 2, 0);
    OK(gander_model_check_devices(s.model, &err));
    gander_error why;
    assert_int_equal(try_feed(&s, 2, 0, &why), GANDER_ERROR_DEVICE);
    assert_non_null(strstr(why.message, "vulkan:0 was lost: the mock was unplugged"));
    assert_int_equal(try_feed(&s, 1, 0, &why), GANDER_ERROR_STATE);
    assert_int_equal(try_feed(&other, 1, 0, &why), GANDER_ERROR_DEVICE);
    assert_int_equal(gander_model_check_devices(s.model, &why), GANDER_ERROR_DEVICE);
    gander_state *fork;
    assert_int_equal(gander_state_fork(other.state, &fork, &why), GANDER_ERROR_DEVICE);
    assert_null(gander_state_logits(other.state));
    gander_state_free(other.state);
    close_side(&s);
}

/* Prompts of many lengths must neither pile up nor push out what replies use. */
static void test_old_prompts_lists_are_dropped(void **unused)
{
    (void)unused;
    enum { LONGEST = 36 };
    setenv("GANDER_GPU", "", true);
    Side s = open_side(&rwkv7, (gander_model_options){.device = "vulkan"});
    feed(&s, LONGEST, 0);
    feed(&s, 1, 0);
    uint64_t before = counts_of(&s).recordings;
    for (size_t length = LONGEST; length > 1; length--)
        feed(&s, length, 0);
    feed(&s, 2, 0);
    feed(&s, 1, 0);
    assert_int_equal(counts_of(&s).recordings - before, LONGEST - 2);
    feed(&s, LONGEST, 0);
    assert_int_equal(counts_of(&s).recordings - before, LONGEST - 1);
    close_side(&s);
}

/* Each allocation of a step fails in turn, until one goes through untouched. */
static void test_a_step_survives_any_failed_allocation(void **unused)
{
    (void)unused;
    setenv("GANDER_GPU", "", true);
    Pair p = open_pair(&hybrid, (gander_model_options){.device = "vulkan,cpu", .split = "1,1"});
    feed(&p.cpu, 2, 0);
    long n = 1;
    for (gander_error why;; n++) {
        gander_runner_free(p.gpu.runner);
        OK(gander_runner_create(p.gpu.model, &p.gpu.runner, &err));
        allocations_until_failure = n;
        gander_status status = try_feed(&p.gpu, 2, 0, &why);
        bool struck = allocations_until_failure == 0;
        allocations_until_failure = 0;
        assert_true(status == GANDER_OK || (struck && status == GANDER_ERROR_MEMORY));
        if (status != GANDER_OK)
            feed(&p.gpu, 2, 0);
        expect_same_logits(&p);
        gander_state_reset(p.gpu.state);
        if (!struck)
            break;
    }
    assert_true(n > 50);
    close_pair(&p);
}

int main(void)
{
    make_dummy(&hybrid);
    make_dummy(&rwkv7);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_step_that_does_not_fit_changes_nothing),
        cmocka_unit_test(test_a_lost_device_fails_everything_that_needs_it),
        cmocka_unit_test(test_old_prompts_lists_are_dropped),
        cmocka_unit_test(test_a_step_survives_any_failed_allocation),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(hybrid.path);
    unlink(rwkv7.path);
    return failed;
}
