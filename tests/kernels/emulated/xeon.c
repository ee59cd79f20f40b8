/* Makes any x86 CPU look to the library like a Xeon with AMX, whose kernels are the emulated ones.
 * The linker's --wrap sends the library's calls here. */
#include "xeon.h"

bool linux_denies_amx;
size_t amx_requests;

bool __wrap_cpu_has_avx512(void), __wrap_cpu_has_amx(void), __wrap_ask_for_amx(void);

bool __wrap_cpu_has_avx512(void)
{
    return true;
}

bool __wrap_cpu_has_amx(void)
{
    return true;
}

bool __wrap_ask_for_amx(void)
{
    amx_requests++;
    return !linux_denies_amx && emulated_ask_for_amx();
}
