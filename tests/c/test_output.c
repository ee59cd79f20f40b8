/* Files appear whole or not at all, on file systems with and without unnamed files. */
#include "base/file.h"
#include "base/memory.h"
#include "gander/tensor.h"
#include "harness.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char folder[32], path[64];
static bool refuses_unnamed_files;

/* Replaces libc's for this program, to play a file system such as NFS. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */
int open(const char *name, int flags, ...)
{
    if (refuses_unnamed_files && (flags & O_TMPFILE) == O_TMPFILE) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return openat(AT_FDCWD, name, flags, 0600);
}

static int make_folder(void **state)
{
    (void)state;
    snprintf(folder, sizeof folder, "/tmp/gander-test-XXXXXX");
    bool made = mkdtemp(folder);
    snprintf(path, sizeof path, "%s/out", folder);
    refuses_unnamed_files = false;
    return made ? 0 : -1;
}

static int remove_folder(void **state)
{
    (void)state;
    unlink(path);
    return rmdir(folder);
}

static size_t count_files(void)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "%s/*", folder);
    glob_t found;
    size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static OutputFile begin(const char *text)
{
    OutputFile file;
    assert_int_equal(output_open(&file, path, NULL), GANDER_OK);
    assert_int_equal(output_write(&file, text, strlen(text), NULL), GANDER_OK);
    return file;
}

static void write_file(const char *text, gander_status outcome)
{
    OutputFile file = begin(text);
    assert_int_equal(output_close(&file, outcome, NULL), outcome);
}

static void assert_only_file(const char *text)
{
    Mapping file;
    assert_int_equal(count_files(), 1);
    assert_int_equal(file_map(path, &file, NULL), GANDER_OK);
    assert_int_equal(file.size, strlen(text));
    assert_memory_equal(file.data, text, file.size);
    file_unmap(&file);
}

static void only_a_whole_file_is_kept(void **state)
{
    (void)state;
    assert_int_equal(gander_check_writable(path, NULL), GANDER_OK);
    write_file("failed", GANDER_ERROR_IO);
    assert_int_equal(count_files(), 0);
    write_file("first", GANDER_OK);
    write_file("failed", GANDER_ERROR_IO);
    assert_only_file("first");
    assert_int_equal(gander_file_save(path, "second", strlen("second"), NULL), GANDER_OK);
    assert_only_file("second");
}

static void a_temporary_name_does_the_same(void **state)
{
    refuses_unnamed_files = true;
    OutputFile file = begin("half");
    assert_true(count_files() == 1 && !path_exists(path));
    output_close(&file, GANDER_ERROR_IO, NULL);
    only_a_whole_file_is_kept(state);
}

static void a_killed_writer_leaves_nothing(void **state)
{
    (void)state;
    int probe = open(folder, O_TMPFILE | O_WRONLY, 0600);
    if (probe < 0)
        skip();
    close(probe);
    write_file("old", GANDER_OK);
    pid_t writer = fork();
    if (writer == 0) {
        fflush(begin("half").stream);
        raise(SIGKILL);
    }
    int ending;
    assert_int_equal(waitpid(writer, &ending, 0), writer);
    assert_true(WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL);
    assert_only_file("old");
}

static bool cancel_midway(void *user, const char *task, uint64_t done, uint64_t total)
{
    (void)user, (void)task;
    return done == 0 || done == total;
}

static void a_save_can_be_cancelled_within_a_tensor(void **state)
{
    (void)state;
    enum { N_VALUES = 5 << 20 };
    write_file("old", GANDER_OK);
    gander_tensor tensor = {"big", GANDER_F32, 1, {N_VALUES}, mem_alloc(N_VALUES, sizeof(float))};
    gander_progress progress = {cancel_midway};
    assert_int_equal(gander_tensors_save(path, &tensor, 1, &progress, NULL),
                     GANDER_ERROR_CANCELLED);
    assert_only_file("old");
    free(tensor.data);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, make_folder, remove_folder)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(only_a_whole_file_is_kept),
        IN_FOLDER(a_temporary_name_does_the_same),
        IN_FOLDER(a_killed_writer_leaves_nothing),
        IN_FOLDER(a_save_can_be_cancelled_within_a_tensor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
