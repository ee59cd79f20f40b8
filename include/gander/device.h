/* What this machine can run a model on. */
#ifndef GANDER_DEVICE_H
#define GANDER_DEVICE_H

#include "gander/base.h"

/* Each of these lists ends where its function returns NULL. */
GANDER_API const char *gander_device_name(size_t index);
GANDER_API const char *gander_device_description(size_t index);
GANDER_API const char *gander_cpu_isa(size_t index); /* Those that this CPU has, best first. */

/* The cores that this process may use: one thread for each, within its affinity and cgroup. */
GANDER_API size_t gander_default_threads(void);

/* The bytes that the system can still give this process without swapping, within its cgroup. */
GANDER_API size_t gander_usable_memory(void);

#endif
