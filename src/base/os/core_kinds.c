/* Processors that mix fast cores with efficient ones. */
#include "base/machine.h"

#if GANDER_HWLOC
#include <hwloc.h>
#include <stdlib.h>
#include <string.h>

/* On the scale of Linux's capacities, which Arm has. Intel only names its kinds. */
enum { FULL_CAPACITY = 1024 };

static long capacity_of(hwloc_topology_t topology, int kind, hwloc_bitmap_t cpus)
{
    unsigned n_infos = 0;
    struct hwloc_info_s *infos;
    long capacity = FULL_CAPACITY;
    hwloc_cpukinds_get_info(topology, (unsigned)kind, cpus, NULL, &n_infos, &infos, 0);
    for (unsigned i = 0; i < n_infos; i++) {
        if (strcmp(infos[i].name, "CoreType") == 0 && strcmp(infos[i].value, "IntelAtom") == 0)
            return 0;
        if (strcmp(infos[i].name, "LinuxCapacity") == 0)
            capacity = strtol(infos[i].value, NULL, 10);
    }
    return capacity;
}

/* Kinds also tell apart cores that differ only a little, such as by their highest frequency. */
static size_t count_efficiency_cores(hwloc_topology_t topology, hwloc_bitmap_t cpus)
{
    size_t count = 0;
    for (int kind = 0; kind < hwloc_cpukinds_get_nr(topology, 0); kind++)
        if (capacity_of(topology, kind, cpus) < FULL_CAPACITY * 6 / 10)
            count += (size_t)hwloc_get_nbobjs_inside_cpuset_by_type(topology, cpus, HWLOC_OBJ_CORE);
    return count;
}

size_t efficiency_cores(void)
{
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) != 0)
        return 0;
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc(), allowed = hwloc_bitmap_alloc();
    bool is_known = cpus && allowed && hwloc_topology_load(topology) == 0 &&
                    hwloc_get_cpubind(topology, allowed, HWLOC_CPUBIND_THREAD) == 0 &&
                    hwloc_topology_restrict(topology, allowed, 0) == 0;
    size_t count = is_known ? count_efficiency_cores(topology, cpus) : 0;
    hwloc_bitmap_free(cpus);
    hwloc_bitmap_free(allowed);
    hwloc_topology_destroy(topology);
    return count;
}
#else
size_t efficiency_cores(void)
{
    return 0;
}
#endif
