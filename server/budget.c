#include "budget.h"

#include "base/machine.h"
#include "base/memory.h"

enum {
    SMALL_CHARGE = 64 << 10, /* It is never refused. The queue's length bounds their sum. */
    LEAST_ROOM = 32 << 20,
    LEAST_LARGEST_INPUT = 100 << 20, /* Any budget takes a body of 8 MiB. */
};

static const double POLLING_SECONDS = 0.25;

static uint64_t most_charged(const Budget *b)
{
    return b->total / 2 > LEAST_ROOM ? b->total / 2 : LEAST_ROOM;
}

static bool has_room(const Budget *b, const Charges *own, ChargeKind kind, uint64_t bytes)
{
    if (bytes <= own->bytes[kind] || bytes <= SMALL_CHARGE)
        return true;
    uint64_t room = most_charged(b), same = b->charged.bytes[kind] - own->bytes[kind];
    uint64_t rest = charges_sum(&b->charged) - charges_sum(own) - same;
    if (kind == CHARGE_REPLY)
        return same + bytes + min_size(rest, room / 2) <= room;
    uint64_t share = room / (kind == CHARGE_INPUT ? 2 : 4);
    bool is_nearly_alone = same <= room / 16;
    return is_nearly_alone || (same + bytes <= share && same + bytes + rest <= room);
}

bool budget_charge(Budget *b, Charges *own, ChargeKind kind, uint64_t bytes, double seconds,
                   const atomic_bool *has_left)
{
    double deadline = seconds_now() + seconds;
    mutex_lock(&b->lock);
    while (!has_room(b, own, kind, bytes) && !atomic_load(has_left) && seconds_now() < deadline)
        condition_wait_until(&b->has_shrunk, &b->lock, seconds_now() + POLLING_SECONDS);
    bool is_taken = has_room(b, own, kind, bytes);
    if (bytes < own->bytes[kind])
        condition_broadcast(&b->has_shrunk);
    if (is_taken) {
        b->charged.bytes[kind] += bytes - own->bytes[kind];
        own->bytes[kind] = bytes;
    }
    mutex_unlock(&b->lock);
    return is_taken;
}

/* Any state that the server can hold can also be downloaded. */
uint64_t budget_largest_charge(Budget *b, ChargeKind kind)
{
    mutex_lock(&b->lock);
    uint64_t largest = kind == CHARGE_INPUT   ? max_size(b->total, LEAST_LARGEST_INPUT)
                       : kind == CHARGE_REPLY ? most_charged(b)
                                              : UINT64_MAX;
    mutex_unlock(&b->lock);
    return largest;
}

void budget_count_bodies(Budget *b, int64_t change)
{
    mutex_lock(&b->lock);
    b->bodies += (uint64_t)change;
    mutex_unlock(&b->lock);
}

void budget_set_images(Budget *b, uint64_t bytes)
{
    mutex_lock(&b->lock);
    b->images = bytes;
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
    BudgetUse use = {b->total, charges_sum(&b->charged), b->bodies, b->images, most_charged(b) / 4};
    mutex_unlock(&b->lock);
    uint64_t all = use.charged + use.bodies + use.images,
             taken = all > use.total / 16 ? all - use.total / 16 : 0;
    use.for_schedulers = use.total - (taken < use.total / 2 ? taken : use.total / 2);
    return use;
}
