/* What the processor and the system offer this process. */
#ifndef BASE_MACHINE_H
#define BASE_MACHINE_H

#include "base/error.h"

/* The first three exist only on x86-64, and the other two only on AArch64. */
bool cpu_has_avx2(void);   /* With FMA and F16C. */
bool cpu_has_avx512(void); /* F, BW, DQ, VL and VNNI. */
bool cpu_has_amx(void);    /* For int8 and BF16, with AVX-512 and its BF16 conversions. */
bool cpu_has_avxvnni(void);
bool cpu_has_dotprod(void);
bool cpu_has_i8mm(void);

/* Asks Linux to let this process use AMX's registers. Once it has agreed, it always does, and it
 * refuses any thread a signal stack that is too small for them. */
bool ask_for_amx(void);

/* The efficiency cores in the affinity mask. It is 0 in a build without hwloc. */
size_t efficiency_cores(void);

/* How many of so many physical cores to use. Every stage waits for its slowest thread, so
 * efficiency cores are left out, unless few others remain. Linux then puts the threads on the fast
 * ones. */
size_t cores_worth_using(size_t n_cores);

/* The physical cores in the affinity mask that are worth using, within the cgroup's quota. */
size_t usable_cores(void);

/* The tightest CPU quota, in cores rounded up, on the way from each cgroup listed in the file
 * `membership` up to `root`; SIZE_MAX for none. Knows cgroups v1 and v2. */
size_t cgroup_cores(const char *membership, const char *root);

/* The same for memory: the fewest bytes that any of those groups has left of its limit. */
size_t cgroup_memory(const char *membership, const char *root);

/* The bytes that the system can still give without swapping or passing a cgroup's limit. */
size_t usable_memory(void);

/* A count that grows whenever this process makes the system read from a disk. */
uint64_t disk_reads(void);

/* The folder of the program or shared library that this code is in. */
bool own_folder(char *path, size_t size);

/* The user's home folder, or NULL. The result may point into `room`. */
const char *home_folder(char *room, size_t size);

/* As getenv(), but NULL in a program that has more privileges than its user. */
const char *trusted_variable(const char *name);

/* Loads a shared library, and finds its function `name`, or else NULL. The library is never
 * unloaded, since GPU drivers leave threads and exit handlers behind. */
typedef void Function(void);
gander_status library_load(const char *path, const char *name, Function **out, gander_error *err);

/* Gives this thread the "C" locale. Returns the previous one, or NULL when out of memory. */
void *locale_enter_c(void);
void locale_leave_c(void *previous);

bool random_bytes(void *bytes, size_t size); /* Up to 256, which nobody can predict. */

double seconds_now(void); /* Monotonic. */

/* Sleeps, and reports `task` often enough that a cancellation takes effect at once. */
gander_status progress_wait(double seconds, const gander_progress *progress, const char *task,
                            gander_error *err);

/* Flushes denormals to zero on this thread, and returns the mode to restore. A decaying state
 * reaches denormals, which are slow. Every thread must do the same, or results would depend on
 * which thread ran a task. */
uint64_t denormals_flush(void);
void denormals_restore(uint64_t mode);

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

#endif
