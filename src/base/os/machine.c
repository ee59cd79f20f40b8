#include "base/machine.h"

#include "base/memory.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include <sys/resource.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <xmmintrin.h>

bool cpu_has_avx2(void)
{
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

bool cpu_has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}

bool cpu_has_amx(void)
{
    enum { AMX = 1 << 22 | 1 << 24 | 1 << 25 }; /* BF16, tiles and int8. Compilers' names differ. */
    unsigned a, b, c, d;
    return cpu_has_avx512() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & AMX) == AMX &&
           __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVX512BF16);
}

bool ask_for_amx(void)
{
    /* Headers from before Linux 5.16 lack ARCH_REQ_XCOMP_PERM, and such kernels refuse it. */
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}

bool cpu_has_avxvnni(void)
{
    unsigned a, b, c, d;
    return cpu_has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

bool cpu_has_dotprod(void)
{
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

bool cpu_has_i8mm(void)
{
    return cpu_has_dotprod() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM);
}
#endif

/* Gives an empty text for a file that cannot be read. */
static char *read_setting(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);
    if (fd >= 0)
        close(fd);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

static char *read_member(const char *folder, const char *name, char *text, size_t size)
{
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return read_setting(path, text, size);
}

static size_t group_quota(const char *folder)
{
    char text[64], *rest;
    long quota = strtol(read_member(folder, "cpu.max", text, sizeof text), &rest, 10);
    long period = strtol(rest, NULL, 10);
    if (quota <= 0) {
        quota = strtol(read_member(folder, "cpu.cfs_quota_us", text, sizeof text), NULL, 10);
        period = strtol(read_member(folder, "cpu.cfs_period_us", text, sizeof text), NULL, 10);
    }
    return quota > 0 && period > 0 ? divide_up((size_t)quota, (size_t)period) : SIZE_MAX;
}

/* The number after `key`, which begins a line of `text`, or 0 if there is none. */
static size_t number_after(const char *text, const char *key)
{
    const char *at = text;
    while ((at = strstr(at, key)) && at != text && at[-1] != '\n')
        at++;
    return at ? strtoull(at + strlen(key), NULL, 10) : 0;
}

static size_t read_size(const char *folder, const char *name, const char *name_in_v1)
{
    char text[64];
    size_t size = strtoull(read_member(folder, name, text, sizeof text), NULL, 10);
    return size ? size : strtoull(read_member(folder, name_in_v1, text, sizeof text), NULL, 10);
}

/* What a group uses, less the caches that the system would drop before it killed a process. */
static size_t group_usage(const char *folder)
{
    char text[8192];
    read_member(folder, "memory.stat", text, sizeof text);
    size_t in_v1 =
        number_after(text, "total_active_file ") + number_after(text, "total_inactive_file ");
    size_t caches = in_v1 ? in_v1
                          : number_after(text, "active_file ") +
                                number_after(text, "inactive_file ") +
                                number_after(text, "slab_reclaimable ");
    size_t usage = read_size(folder, "memory.current", "memory.usage_in_bytes");
    return usage - min_size(caches, usage);
}

static size_t own_usage(void)
{
    char text[4096];
    return number_after(read_setting("/proc/self/status", text, sizeof text), "RssAnon:") * 1024;
}

/* Some sandboxes give a limit, but no usage or that of the whole machine. This process's own memory
 * then stands for the group's. */
static size_t group_memory(const char *folder)
{
    size_t limit = read_size(folder, "memory.max", "memory.limit_in_bytes");
    if (limit == 0 || limit > PTRDIFF_MAX / 2) /* Version 1 writes a huge number for no limit. */
        return SIZE_MAX;
    size_t usage = group_usage(folder);
    return limit - min_size(usage && usage <= limit ? usage : own_usage(), limit);
}

static size_t tightest_limit(const char *membership, const char *root,
                             size_t (*limit_of)(const char *folder))
{
    char text[4096], folder[PATH_MAX], *lines;
    size_t limit = SIZE_MAX;
    read_setting(membership, text, sizeof text);
    /* Each line is id:controllers:path, with no controllers in v2. */
    for (char *line = strtok_r(text, "\n", &lines); line; line = strtok_r(NULL, "\n", &lines)) {
        char *controllers = strchr(line, ':');
        char *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path)
            continue;
        *path++ = '\0';
        snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, path);
        for (char *end = folder + strlen(folder); end && end >= folder + strlen(root);
             end = strrchr(folder, '/')) {
            *end = '\0';
            limit = min_size(limit, limit_of(folder));
        }
    }
    return limit;
}

size_t cgroup_cores(const char *membership, const char *root)
{
    return tightest_limit(membership, root, group_quota);
}

size_t cgroup_memory(const char *membership, const char *root)
{
    return tightest_limit(membership, root, group_memory);
}

size_t usable_memory(void)
{
    static const char key[] = "MemAvailable:";
    char text[512];
    const char *line = strstr(read_setting("/proc/meminfo", text, sizeof text), key);
    size_t usable = line ? strtoull(line + strlen(key), NULL, 10) * 1024 : SIZE_MAX;
    return min_size(usable, cgroup_memory("/proc/self/cgroup", "/sys/fs/cgroup"));
}

uint64_t disk_reads(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (uint64_t)(usage.ru_inblock + usage.ru_majflt) : 0;
}

size_t cores_worth_using(size_t n_cores)
{
    enum { FEWEST_FAST_CORES = 4 };
    size_t n_slow = n_cores > FEWEST_FAST_CORES ? efficiency_cores() : 0;
    return n_slow + FEWEST_FAST_CORES <= n_cores ? n_cores - n_slow : n_cores;
}

size_t usable_cores(void)
{
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return 1;
    CPU_ZERO(&cores);
    /* Siblings share their core's vector units, so each core counts once, by its first CPU. */
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        char path[96], text[32];
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/core_cpus_list", cpu);
        long first = *read_setting(path, text, sizeof text) ? strtol(text, NULL, 10) : cpu;
        CPU_SET(first, &cores);
    }
    size_t quota = cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup");
    return max_size(1, min_size(cores_worth_using((size_t)CPU_COUNT(&cores)), quota));
}

uint64_t denormals_flush(void)
{
    uint64_t mode = 0;
#if defined(__x86_64__)
    mode = _mm_getcsr();
    denormals_restore(0x9fc0); /* Results and operands flushed, round to nearest, no traps. */
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    denormals_restore(1u << 24);
#endif
    return mode;
}

void denormals_restore(uint64_t mode)
{
#if defined(__x86_64__)
    _mm_setcsr((unsigned)mode);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
#else
    (void)mode;
#endif
}
