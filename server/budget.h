/* The one budget of --memory. Requests are charged for their text, their growing replies and their
 * unsent output, and the loaded models' schedulers divide the rest. */
#ifndef SERVER_BUDGET_H
#define SERVER_BUDGET_H

#include "base/thread.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* Each kind has its own share of the room, so that none can shut the others out. */
typedef enum ChargeKind {
    CHARGE_INPUT,    /* Half. One that is larger is taken alone. */
    CHARGE_DOWNLOAD, /* A quarter. One that is larger is taken alone. */
    CHARGE_REPLY,    /* What those leave, and at least half. */
    N_CHARGE_KINDS,
} ChargeKind;

typedef struct Charges {
    uint64_t bytes[N_CHARGE_KINDS];
} Charges;

static inline uint64_t charges_sum(const Charges *c)
{
    return c->bytes[CHARGE_INPUT] + c->bytes[CHARGE_DOWNLOAD] + c->bytes[CHARGE_REPLY];
}

typedef struct Budget {
    Mutex lock;
    Condition has_shrunk;
    uint64_t total;
    Charges charged;
    uint64_t bodies; /* Of requests that are not yet parsed. See http/intake.h. */
    uint64_t images; /* See decoded_images.h. */
} Budget;

/* Changes one of a request's `own` charges to `bytes`. Returns false if there is no room within
 * `seconds`, or once *has_left is set. Making a charge smaller always works. */
bool budget_charge(Budget *budget, Charges *own, ChargeKind kind, uint64_t bytes, double seconds,
                   const atomic_bool *has_left);

uint64_t budget_largest_charge(Budget *budget, ChargeKind kind); /* Even alone. */

void budget_count_bodies(Budget *budget, int64_t change);
void budget_set_images(Budget *budget, uint64_t bytes);
void budget_set_total(Budget *budget, uint64_t total);

typedef struct BudgetUse {
    uint64_t total, charged, bodies, images;
    uint64_t most_bodies, for_schedulers;
} BudgetUse;

BudgetUse budget_use(Budget *budget);

#endif
