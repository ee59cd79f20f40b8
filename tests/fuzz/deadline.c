/* Makes a finding of an input that takes a minute of CPU time. libFuzzer's own limit goes by the
 * clock, so on a busy machine it would blame harmless inputs. The linker puts this around each
 * target. */
#include "fuzz.h"

#include <signal.h>
#include <sys/time.h>

enum { MOST_SECONDS = 60 };

int __real_LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
int __wrap_LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static void give_up(int signal_number)
{
    (void)signal_number;
    abort(); /* libFuzzer then saves the input. */
}

int __wrap_LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    signal(SIGPROF, give_up);
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = MOST_SECONDS}, NULL);
    return __real_LLVMFuzzerTestOneInput(bytes, size);
}
