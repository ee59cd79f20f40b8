/* What the cache's folder writes, shares and deletes, and how it copes with a bad disk. ask() also
 * checks that a reply has the bits of a cold one. */
#include "base/file.h"
#include "base/thread.h"
#include "serving.h"

#include <errno.h>
#include <ftw.h>
#include <glob.h>

/* This program's disk finishes a file only when a test lets it. */
static struct {
    Mutex lock;
    Condition changed;
    size_t n_allowed, n_waiting;
    int error;
} disk = {MUTEX_INITIALIZER, CONDITION_INITIALIZER, SIZE_MAX};

int fsync(int fd)
{
    (void)fd;
    mutex_lock(&disk.lock);
    disk.n_waiting++;
    condition_broadcast(&disk.changed);
    while (!disk.n_allowed)
        condition_wait(&disk.changed, &disk.lock);
    disk.n_waiting--;
    disk.n_allowed--;
    int error = disk.error;
    mutex_unlock(&disk.lock);
    errno = error;
    return error ? -1 : 0;
}

static void set_disk(size_t n_allowed, int error)
{
    mutex_lock(&disk.lock);
    disk.n_allowed = n_allowed;
    disk.error = error;
    condition_broadcast(&disk.changed);
    mutex_unlock(&disk.lock);
}

static void wait_until_disk_is_stuck(void)
{
    mutex_lock(&disk.lock);
    while (disk.n_allowed || !disk.n_waiting)
        condition_wait(&disk.changed, &disk.lock);
    mutex_unlock(&disk.lock);
}

static char folder[16];

static void reopen(Served *s, uint64_t folder_bytes)
{
    restart(s, (gander_scheduler_options){.cache_folder = folder, .folder_bytes = folder_bytes});
}

static gander_scheduler_stats stats_once_written(const Served *s)
{
    while (stats_of(s).unwritten_files)
        thread_yield();
    return stats_of(s);
}

static glob_t find_files(const char *suffix)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "%s/*/*%s", folder, suffix);
    glob_t files = {0};
    glob(pattern, 0, NULL, &files);
    return files;
}

static uint64_t bytes_on_disk(void)
{
    glob_t files = find_files("");
    uint64_t bytes = 0;
    for (size_t i = 0; i < files.gl_pathc; i++)
        bytes += file_info(files.gl_pathv[i]).stamp.size;
    globfree(&files);
    return bytes;
}

static void prefill(const Served *s, Tokens prompt, const char *salt)
{
    gander_request request = {sizeof request, prompt.ids, prompt.count, .prompt_only = true,
                              .cache_salt = salt};
    OK(gander_scheduler_submit(s->scheduler, &request, NULL, &err));
    drain(s);
}

static size_t reused_after(const Served *s, Tokens prompt)
{
    return ask(s, with_more(prompt, 1, 9)).usage.reused_tokens;
}

static void a_turn_writes_only_its_own_rows(void **served)
{
    Served *s = *served;
    const gander_model_info *info = gander_model_describe(s->model);
    Tokens talk = some_tokens(300, 1), turns[6];
    prefill(s, talk, NULL);
    for (uint32_t i = 0; i < COUNT_OF(turns); i++) {
        stats_once_written(s);
        uint64_t before = bytes_on_disk();
        prefill(s, talk = turns[i] = with_more(talk, i % 2 ? 7 : 30, i), NULL);
        stats_once_written(s);
        assert_in_range(bytes_on_disk() - before, 1,
                        info->state_bytes + info->window_bytes + 40 * info->cache_bytes_per_token +
                            16384);
        if (i == 2)
            reopen(s, 0);
    }
    for (size_t i = 0; i < COUNT_OF(turns); i++) {
        reopen(s, 0);
        assert_int_equal(reused_after(s, turns[i]), turns[i].count);
    }
}

static void a_branch_shares_rows_only_within_its_salt(void **served)
{
    Served *s = *served;
    Tokens shared = some_tokens(200, 1), branch = with_more(shared, 20, 2);
    uint64_t shared_bytes = shared.count * gander_model_describe(s->model)->cache_bytes_per_token;
    uint64_t others = gander_model_describe(s->model)->state_bytes * 2, sizes[3];
    const Tokens prompts[] = {with_more(shared, 50, 1), branch, branch};
    for (size_t i = 0; i < 3; i++) {
        prefill(s, prompts[i], i == 2 ? "another user" : NULL);
        stats_once_written(s);
        sizes[i] = bytes_on_disk();
    }
    assert_in_range(sizes[1] - sizes[0], 1, shared_bytes + others);
    assert_true(sizes[2] - sizes[1] > shared_bytes);
    reopen(s, 0);
    assert_int_equal(reused_after(s, branch), branch.count);
}

static void a_bad_segment_costs_only_the_snapshots_that_need_it(void **served)
{
    Served *s = *served;
    for (uint32_t kind = 0; kind < 3; kind++) {
        Tokens talk = some_tokens(40, kind), other = some_tokens(40, 7);
        prefill(s, talk, NULL);
        stats_once_written(s);
        glob_t first = find_files(".kv");
        assert_int_equal(first.gl_pathc, 1);
        prefill(s, talk = with_more(talk, 40, 1), NULL);
        prefill(s, other, NULL);
        reopen(s, 0);
        FILE *file = fopen(first.gl_pathv[0], "r+");
        assert_int_equal(fseek(file, -99, SEEK_END), 0);
        fputs("oops", file);
        fclose(file);
        if (kind > 0)
            assert_int_equal(remove(first.gl_pathv[0]), 0);
        if (kind > 1)
            reopen(s, 0);
        globfree(&first);
        assert_int_equal(reused_after(s, talk), 0);
        assert_int_equal(reused_after(s, other), other.count);
        reopen(s, 0);
        assert_int_equal(reused_after(s, talk), talk.count + 1);
        reopen(s, 1);
        reopen(s, 0);
        assert_int_equal(bytes_on_disk(), 0);
    }
}

static void the_size_limit_holds_and_keeps_the_latest(void **served)
{
    Served *s = *served;
    prefill(s, some_tokens(100, 0), NULL);
    uint64_t limit = stats_once_written(s).folder_used * 7 / 2;
    reopen(s, limit);
    for (uint32_t i = 1; i < 10; i++) {
        prefill(s, some_tokens(100, i), NULL);
        assert_in_range(stats_once_written(s).files, 2, 3);
        assert_in_range(bytes_on_disk(), 1, limit);
    }
    reopen(s, limit);
    assert_int_equal(reused_after(s, some_tokens(100, 9)), 100);
}

static void a_stuck_disk_stalls_nothing_and_then_gets_the_newest_first(void **served)
{
    Served *s = *served;
    prefill(s, some_tokens(9, 0), NULL);
    reopen(s, 4 * stats_once_written(s).folder_used);
    set_disk(0, 0);
    for (uint32_t i = 1; i < 9; i++) {
        prefill(s, some_tokens(9, i), NULL);
        wait_until_disk_is_stuck();
    }
    assert_int_equal(stats_of(s).unwritten_files, 8);
    set_disk(2, 0);
    wait_until_disk_is_stuck();
    /* A second scheduler finds what a crash would have left. */
    Served heir = {s->model, s->runner};
    reopen(&heir, 0);
    assert_int_equal(stats_of(&heir).files, 3);
    assert_int_equal(reused_after(&heir, some_tokens(9, 0)), 9);
    assert_int_equal(reused_after(&heir, some_tokens(9, 8)), 9);

    /* Without any room, a request still finishes while the writer holds a state. */
    Tokens prompt = some_tokens(9, 20);
    gander_generate_options options = drawing(9, NULL);
    Answer answer = {0};
    gander_request request = request_for(&prompt, &options, &answer);
    gander_scheduler_set_memory(s->scheduler, 1);
    OK(gander_scheduler_submit(s->scheduler, &request, NULL, &err));
    while (!answer.n_ends)
        gander_scheduler_step(s->scheduler);
    check_answer(s, &prompt, &options, &answer);
    set_disk(SIZE_MAX, 0);
    gander_scheduler_free(heir.scheduler);
}

static void a_full_disk_is_reported_and_leaves_nothing_behind(void **served)
{
    Served *s = *served;
    Tokens prompt = some_tokens(40, 1);
    set_disk(SIZE_MAX, ENOSPC);
    prefill(s, prompt, NULL);
    gander_scheduler_stats stats = stats_once_written(s);
    assert_int_equal(stats.failed_writes, 1);
    assert_non_null(strstr(stats.write_error.message, "space"));
    assert_int_equal(stats.files + stats.folder_used + bytes_on_disk(), 0);
    set_disk(SIZE_MAX, 0);
    assert_int_equal(reused_after(s, prompt), prompt.count);
    reopen(s, 0);
    assert_int_equal(reused_after(s, prompt), prompt.count + 1);
}

static int make_folder(void **served)
{
    snprintf(folder, sizeof folder, "cache-XXXXXX");
    assert_non_null(mkdtemp(folder));
    reopen(*served, 0);
    return 0;
}

static int remove_path(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static int remove_folder(void **served)
{
    set_disk(SIZE_MAX, 0);
    restart(*served, (gander_scheduler_options){0});
    return nftw(folder, remove_path, 4, FTW_DEPTH);
}

int main(void)
{
    int failed = 0;
    static const char *const families[] = {"llama", "qwen35", NULL};
    for (const char *const *family = families; *family; family++) {
        Served s = serve_dummy(*family, (gander_model_options){.context = MOST_TOKENS});
#define TEST(name) cmocka_unit_test_prestate_setup_teardown(name, make_folder, remove_folder, &s)
        const struct CMUnitTest tests[] = {
            TEST(a_turn_writes_only_its_own_rows),
            TEST(a_branch_shares_rows_only_within_its_salt),
            TEST(a_bad_segment_costs_only_the_snapshots_that_need_it),
            TEST(the_size_limit_holds_and_keeps_the_latest),
            TEST(a_stuck_disk_stalls_nothing_and_then_gets_the_newest_first),
            TEST(a_full_disk_is_reported_and_leaves_nothing_behind),
        };
        failed += cmocka_run_group_tests_name(*family, tests, NULL, NULL);
        stop_serving(&s);
    }
    return failed;
}
