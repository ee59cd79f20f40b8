/* The thread pool, and how many threads it should have. */
#include "base/file.h"
#include "base/machine.h"
#include "base/pool.h"
#include "base/slabs.h"
#include "harness.h"

#include <ftw.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#if GANDER_HWLOC
#include <hwloc.h>
#endif

enum { THREADS = 5, MOST_TASKS = 40 };

typedef struct Tally {
    int runs[MOST_TASKS];
    atomic_int busy[THREADS], overlaps;
} Tally;

static void count_task(void *context, size_t task, size_t thread)
{
    Tally *tally = context;
    tally->overlaps += atomic_fetch_add(&tally->busy[thread], 1);
    tally->runs[task]++;
    if (task % 7 == 0)
        sched_yield();
    tally->busy[thread]--;
}

static void every_task_runs_once(void **state)
{
    (void)state;
    Pool *pool;
    assert_int_equal(pool_create(THREADS, &pool, NULL), GANDER_OK);
    for (size_t burst = 0; burst < 2000; burst++) {
        Tally tally = {0};
        size_t n_tasks = burst % MOST_TASKS;
        if (burst % 200 == 0)
            usleep(5000); /* Long enough for the workers to fall asleep. */
        pool_run(pool, n_tasks, count_task, &tally);
        for (size_t i = 0; i < MOST_TASKS; i++)
            assert_int_equal(tally.runs[i], i < n_tasks);
        assert_int_equal(tally.overlaps, 0);
    }
    pool_free(pool);
}

static void affinity_limits_the_threads(void **state)
{
    (void)state;
    cpu_set_t before, one;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    assert_in_range(usable_cores(), 1, CPU_COUNT(&before));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(usable_cores(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof before, &before), 0);
}

static void put(const char *root, const char *name, const char *text)
{
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    OutputFile file;
    assert_int_equal(output_open(&file, path, NULL), GANDER_OK);
    assert_int_equal(output_close(&file, output_write(&file, text, strlen(text), NULL), NULL), 0);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void the_tightest_quota_counts(void **state)
{
    (void)state;
    char root[] = "/tmp/gander-test-XXXXXX", membership[64];
    assert_non_null(mkdtemp(root));
    snprintf(membership, sizeof membership, "%s/membership", root);
    assert_int_equal(cgroup_cores(membership, root), SIZE_MAX);

    put(root, "membership", "0::/pod/box\n");
    put(root, "pod/box/cpu.max", "max 100000\n");
    assert_int_equal(cgroup_cores(membership, root), SIZE_MAX);
    put(root, "pod/cpu.max", "650000 100000\n");
    assert_int_equal(cgroup_cores(membership, root), 7);
    put(root, "cpu.max", "400000 100000\n");
    assert_int_equal(cgroup_cores(membership, root), 4);
    put(root, "pod/box/memory.max", "max\n");
    assert_int_equal(cgroup_memory(membership, root), SIZE_MAX);
    put(root, "pod/memory.max", "8589934592\n");
    /* Without the group's usage, what this process holds is taken off. */
    assert_in_range(cgroup_memory(membership, root), 4294967296, 8589934592 - 1);
    put(root, "pod/memory.current", "5000\n");
    put(root, "pod/memory.stat",
        "anon 1\ninactive_file 700\nactive_file 200\nslab_reclaimable 30\n");
    assert_int_equal(cgroup_memory(membership, root), 8589934592 - 4070);
    put(root, "pod/box/memory.max", "3000\n");
    put(root, "pod/box/memory.current", "1000\n");
    assert_int_equal(cgroup_memory(membership, root), 2000);

    /* Version 1, in a container that sees its own group as the root. */
    put(root, "membership", "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n");
    put(root, "cpu,cpuacct/cpu.cfs_quota_us", "150000\n");
    put(root, "cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    assert_int_equal(cgroup_cores(membership, root), 2);
    put(root, "memory/memory.limit_in_bytes", "9223372036854771712\n");
    assert_int_equal(cgroup_memory(membership, root), SIZE_MAX);
    put(root, "memory/memory.limit_in_bytes", "9000\n");
    put(root, "memory/memory.usage_in_bytes", "8000\n");
    put(root, "memory/memory.stat",
        "active_file 1\ntotal_inactive_file 700\ntotal_active_file 200\n");
    assert_int_equal(cgroup_memory(membership, root), 1900);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH), 0);
}

#if GANDER_HWLOC
typedef struct Kind {
    const char *cpus, *key, *value;
} Kind;

/* Counts on a made-up processor of `n_cores`, each with two threads. */
static size_t cores_used_of(size_t n_cores, Kind first, Kind second)
{
    char shape[32], path[] = "/tmp/gander-test-XXXXXX";
    snprintf(shape, sizeof shape, "core:%zu pu:2", n_cores);
    hwloc_topology_t topology;
    assert_int_equal(hwloc_topology_init(&topology) ||
                         hwloc_topology_set_synthetic(topology, shape) ||
                         hwloc_topology_load(topology),
                     0);
    Kind kinds[] = {first, second};
    for (size_t i = 0; i < 2; i++) {
        hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
        struct hwloc_info_s info = {(char *)kinds[i].key, (char *)kinds[i].value};
        assert_int_equal(hwloc_bitmap_list_sscanf(cpus, kinds[i].cpus), 0);
        assert_int_equal(hwloc_cpukinds_register(topology, cpus, -1, 1, &info, 0), 0);
        hwloc_bitmap_free(cpus);
    }
    assert_int_equal(close(mkstemp(path)) || hwloc_topology_export_xml(topology, path, 0), 0);
    hwloc_topology_destroy(topology);
    setenv("HWLOC_XMLFILE", path, 1);
    size_t count = cores_worth_using(n_cores);
    unsetenv("HWLOC_XMLFILE");
    unlink(path);
    return count;
}

static void efficiency_cores_are_left_out(void **unused)
{
    (void)unused;
    assert_int_equal(cores_used_of(14, (Kind){"0-11", "CoreType", "IntelCore"},
                                   (Kind){"12-27", "CoreType", "IntelAtom"}),
                     6);
    assert_int_equal(cores_used_of(10, (Kind){"0-3", "CoreType", "IntelCore"},
                                   (Kind){"4-19", "CoreType", "IntelAtom"}),
                     10);
    assert_int_equal(cores_used_of(8, (Kind){"0-7", "LinuxCapacity", "414"},
                                   (Kind){"8-15", "LinuxCapacity", "1024"}),
                     4);
    assert_int_equal(cores_used_of(8, (Kind){"0-7", "LinuxCapacity", "900"},
                                   (Kind){"8-15", "LinuxCapacity", "1024"}),
                     8);
}
#endif

static void slabs_reuse_their_blocks_and_end_with_the_last(void **unused)
{
    (void)unused;
    enum { COUNT = 12 };
    const size_t sizes[] = {(3 << 20) + 1, 17 << 20, 100}; /* Six to a slab, one, and very many. */
    uint8_t *blocks[COUNT + 16];
    Slab *slabs[COUNT_OF(blocks)];
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        size_t size = sizes[i < COUNT ? i % 3 : i % 2 * 2];
        assert_non_null(blocks[i] = slab_take(size, &slabs[i]));
        assert_int_equal((uintptr_t)blocks[i] % CACHE_LINE, 0);
        assert_int_equal(blocks[i][0] | blocks[i][size - 1], 0);
        memset(blocks[i], (int)i + 1, size);
    }
    /* Both slabs of the first size are now full, so only this block can be taken again. */
    uint8_t *freed = blocks[3];
    slab_give_back(slabs[3], freed);
    assert_ptr_equal(blocks[3] = slab_take(sizes[0], &slabs[3]), freed);
    assert_int_equal(freed[0] | freed[sizes[0] - 1], 0);
    memset(freed, 3 + 1, sizes[0]);
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        assert_int_equal(blocks[i][0], i + 1);
        assert_int_equal(blocks[i][sizes[i < COUNT ? i % 3 : i % 2 * 2] - 1], i + 1);
        slab_give_back(slabs[i], blocks[i]);
    }
    assert_int_not_equal(msync(blocks[0], 1, MS_ASYNC), 0); /* It is no longer mapped. */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(affinity_limits_the_threads),
        cmocka_unit_test(the_tightest_quota_counts),
        cmocka_unit_test(slabs_reuse_their_blocks_and_end_with_the_last),
#if GANDER_HWLOC
        cmocka_unit_test(efficiency_cores_are_left_out),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
