#include "budget.h"

#include "base/machine.h"

enum {
    SMALL_CHARGE = 64 << 10, /* It is never refused. The queue's length bounds their sum. */
    LEAST_ROOM = 32 << 20,
};

static const double DOWNLOAD_PATIENCE = 3, POLLING_SECONDS = 0.25;

static uint64_t most_charged(const Budget *b)
{
    return b->total / 2 > LEAST_ROOM ? b->total / 2 : LEAST_ROOM;
}

static bool has_room(const Budget *b, uint64_t charge, uint64_t bytes, ChargeKind kind)
{
    uint64_t others = b->charged - charge, room = most_charged(b) / (kind == CHARGE_INPUT ? 2 : 1);
    bool is_nearly_alone = kind != CHARGE_REPLY && others <= room / 8;
    return bytes <= charge || bytes <= SMALL_CHARGE || others + bytes <= room || is_nearly_alone;
}

bool budget_charge(Budget *b, uint64_t *charge, uint64_t bytes, ChargeKind kind,
                   const atomic_bool *has_left)
{
    double start = seconds_now();
    mutex_lock(&b->lock);
    while (!has_room(b, *charge, bytes, kind) && !atomic_load(has_left) &&
           (kind == CHARGE_INPUT ||
            (kind == CHARGE_DOWNLOAD && seconds_now() < start + DOWNLOAD_PATIENCE)))
        condition_wait_until(&b->has_shrunk, &b->lock, seconds_now() + POLLING_SECONDS);
    bool is_taken = has_room(b, *charge, bytes, kind);
    if (bytes < *charge)
        condition_broadcast(&b->has_shrunk);
    if (is_taken) {
        b->charged += bytes - *charge;
        *charge = bytes;
    }
    mutex_unlock(&b->lock);
    return is_taken;
}

void budget_count_bodies(Budget *b, int64_t change)
{
    mutex_lock(&b->lock);
    b->bodies += (uint64_t)change;
    mutex_unlock(&b->lock);
}

void budget_set_total(Budget *b, uint64_t total)
{
    mutex_lock(&b->lock);
    b->total = total;
    mutex_unlock(&b->lock);
}

/* A scheduler leaves an eighth of its own budget unused, so small charges take nothing from it. */
BudgetUse budget_use(Budget *b)
{
    mutex_lock(&b->lock);
    BudgetUse use = {b->total, b->charged, b->bodies, most_charged(b), most_charged(b) / 4};
    mutex_unlock(&b->lock);
    uint64_t all = use.charged + use.bodies,
             taken = all > use.total / 16 ? all - use.total / 16 : 0;
    use.for_schedulers = use.total - (taken < use.total / 2 ? taken : use.total / 2);
    return use;
}
