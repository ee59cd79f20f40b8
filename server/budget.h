/* The one budget of --memory. Requests are charged for their text, their growing replies and their
 * unsent output, and the loaded models' schedulers divide the rest. */
#ifndef SERVER_BUDGET_H
#define SERVER_BUDGET_H

#include "base/thread.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Budget {
    Mutex lock;
    Condition has_shrunk;
    uint64_t total, charged;
    uint64_t bodies; /* Of requests that are not yet parsed. See http/intake.h. */
} Budget;

typedef enum ChargeKind {
    /* It waits for room, and leaves half for the others, so that running replies can finish. One
     * that is larger than the room is taken alone. */
    CHARGE_INPUT,
    CHARGE_DOWNLOAD, /* It waits only briefly, since another's client may have stalled. */
    CHARGE_REPLY,    /* It does not wait, and never exceeds the room. */
} ChargeKind;

/* Changes *charge to `bytes`. Returns false if there is no room, or once *has_left is set. Making
 * a charge smaller always works. */
bool budget_charge(Budget *budget, uint64_t *charge, uint64_t bytes, ChargeKind kind,
                   const atomic_bool *has_left);

void budget_count_bodies(Budget *budget, int64_t change);
void budget_set_total(Budget *budget, uint64_t total);

typedef struct BudgetUse {
    uint64_t total, charged, bodies;
    uint64_t most_charged, most_bodies, for_schedulers;
} BudgetUse;

BudgetUse budget_use(Budget *budget);

#endif
