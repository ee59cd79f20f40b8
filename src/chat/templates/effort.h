/* How hard a model is to think. Templates read the level's name from "reasoning_effort". */
#ifndef CHAT_TEMPLATES_EFFORT_H
#define CHAT_TEMPLATES_EFFORT_H

#include <stdlib.h>

typedef enum Effort {
    EFFORT_UNSET,
    EFFORT_NONE,
    EFFORT_MINIMAL,
    EFFORT_LOW,
    EFFORT_MEDIUM,
    EFFORT_HIGH,
    EFFORT_XHIGH,
    EFFORT_MAX,
} Effort;

#define EFFORT_NAMES "none", "minimal", "low", "medium", "high", "xhigh", "max"

typedef unsigned EffortSet; /* Level n is bit n. */

static inline const char *effort_name(Effort effort)
{
    static const char *const names[] = {"", EFFORT_NAMES};
    return names[effort];
}

/* Of two levels that are equally near, it takes the higher. "none" is never taken for a level that
 * thinks. It returns EFFORT_UNSET if there is no level to take. */
static inline Effort effort_nearest(EffortSet known, Effort wanted)
{
    Effort nearest = EFFORT_UNSET, lowest = wanted > EFFORT_MINIMAL ? EFFORT_MINIMAL : EFFORT_NONE;
    for (Effort level = lowest; wanted && level <= EFFORT_MAX; level++)
        if (known & 1U << level &&
            (!nearest || abs((int)level - (int)wanted) <= abs((int)nearest - (int)wanted)))
            nearest = level;
    return nearest;
}

#endif
