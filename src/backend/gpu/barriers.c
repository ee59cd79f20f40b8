#include "backend/gpu/barriers.h"

static bool conflict(const Access *a, const Access *b)
{
    return a->space == b->space && (a->writes || b->writes) && a->start < a->end &&
           b->start < b->end && a->start < b->end && b->start < a->end;
}

void place_barriers(GpuLaunch *launches, const Access *accesses, size_t n_accesses)
{
    size_t unordered = 0, own = 0; /* The first since the last barrier, and of this launch. */
    for (size_t i = 0; i < n_accesses; i++) {
        if (accesses[i].launch != accesses[own].launch)
            own = i;
        for (size_t earlier = unordered; earlier < own; earlier++) {
            if (conflict(&accesses[earlier], &accesses[i])) {
                launches[accesses[i].launch].barrier = true;
                unordered = own;
                break;
            }
        }
    }
}
