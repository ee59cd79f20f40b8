/* An export that is cancelled, or runs out of memory, leaves nothing behind. */
#include "harness.h"
#include "scarce_memory.h"

#include "gander/export.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>

static const char config[] =
    "{\"num_hidden_layers\": 1, \"hidden_size\": 32, \"num_attention_heads\": 2, "
    "\"vocab_size\": 259}";

static size_t entries_in(const char *path)
{
    DIR *folder = opendir(path);
    assert_non_null(folder);
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static void remove_folder(const char *path)
{
    DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        unlinkat(dirfd(folder), entry->d_name, 0);
    if (folder)
        closedir(folder);
    rmdir(path);
}

typedef gander_status Export(gander_progress progress);

static gander_status dummy(const char *path, gander_progress progress)
{
    gander_dummy_options options = {sizeof options, .config = "sizes.json", .threads = 1,
                                    .progress = progress};
    return gander_dummy("llama", path, &options, NULL);
}

static gander_status dummy_folder(gander_progress progress)
{
    return dummy("out", progress);
}

static gander_status dummy_file(gander_progress progress)
{
    return dummy("out.gguf", progress);
}

static gander_status convert(gander_progress progress)
{
    gander_convert_options options = {sizeof options, "q8_0", .threads = 1, .progress = progress};
    return gander_convert("./in.gguf", "out.gguf", &options, NULL);
}

static Export *const exports[] = {dummy_folder, dummy_file, convert};
enum { N_EXPORTS = sizeof exports / sizeof *exports, N_INPUTS = 2 };

static void check_outcome(gander_status status)
{
    assert_int_equal(entries_in("."), N_INPUTS + (status == GANDER_OK));
    remove_folder("out");
    unlink("out.gguf");
}

static bool before_half(void *user, const char *task, uint64_t done, uint64_t total)
{
    (void)user, (void)task;
    return done < total / 2;
}

static void test_cancelling(void **state)
{
    (void)state;
    for (size_t i = 0; i < N_EXPORTS; i++) {
        gander_status status = exports[i]((gander_progress){before_half});
        assert_int_equal(status, GANDER_ERROR_CANCELLED);
        check_outcome(status);
    }
}

/* Converting GGUF reads no JSON, whose parser does not survive every failure. */
static void test_each_allocation_failing(void **state)
{
    (void)state;
    size_t n_failures = 0;
    for (long left = 0, nth = 1; left == 0; nth++) {
        allocations_until_failure = nth;
        gander_status status = convert((gander_progress){0});
        left = allocations_until_failure;
        allocations_until_failure = 0;
        n_failures += status != GANDER_OK;
        assert_true(left == 0 || status == GANDER_OK);
        check_outcome(status);
    }
    assert_true(n_failures > 10);
}

static int make_inputs(void **state)
{
    (void)state;
    FILE *file = fopen("sizes.json", "w");
    if (!file)
        return -1;
    fputs(config, file);
    return fclose(file) || dummy("in.gguf", (gander_progress){0});
}

int main(void)
{
    char folder[] = "/tmp/gander-export-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder) != 0)
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_cancelling),
        cmocka_unit_test(test_each_allocation_failing),
    };
    int failed = cmocka_run_group_tests(tests, make_inputs, NULL);
    remove_folder(folder);
    return failed;
}
