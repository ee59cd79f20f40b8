#include "intake.h"

#include "base/memory.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <stdlib.h>
#include <string.h>

enum { SMALL_REQUEST = 128 << 10, POLLING_MICROSECONDS = 20000 };

/* A request that has partly arrived. */
typedef struct Arrival {
    struct bufferevent *connection; /* With a reference, since libevent tells nobody of its end. */
    uint64_t bytes;
    bool is_held_back;
} Arrival;

/* A buffer's callback has room for one pointer, and that is its connection. */
static struct {
    Budget *budget;
    struct event *timer;
    Arrival *arrivals; /* The oldest first. */
    size_t count, capacity;
} intake;

static uint64_t counted_bytes(const Arrival *a)
{
    return a->bytes > SMALL_REQUEST ? a->bytes - SMALL_REQUEST : 0;
}

static Arrival *find_arrival(const struct bufferevent *connection)
{
    for (size_t i = intake.count; i-- > 0;)
        if (intake.arrivals[i].connection == connection)
            return &intake.arrivals[i];
    return NULL;
}

static uint64_t remove_arrival(Arrival *a)
{
    uint64_t bytes = counted_bytes(a);
    bufferevent_decref(a->connection);
    intake.count--;
    memmove(a, a + 1, (size_t)(intake.arrivals + intake.count - a) * sizeof *a);
    return bytes;
}

/* Partial bodies may fill the room and then wait for each other. So while no whole one is there,
 * the oldest goes on regardless. */
static bool may_read(const Arrival *a)
{
    BudgetUse use = budget_use(intake.budget);
    if (!counted_bytes(a) || use.bodies < use.most_bodies)
        return true;
    uint64_t partial = 0;
    for (const Arrival *other = intake.arrivals; other < intake.arrivals + intake.count; other++) {
        if (other < a && counted_bytes(other))
            return false;
        partial += counted_bytes(other);
    }
    return use.bodies == partial;
}

static bool is_closed(struct bufferevent *connection)
{
    bufferevent_event_cb on_event;
    bufferevent_getcb(connection, NULL, NULL, &on_event, NULL);
    return !on_event;
}

static void look_again(evutil_socket_t fd, short what, void *user)
{
    (void)fd, (void)what, (void)user;
    for (size_t i = intake.count; i-- > 0;) {
        Arrival *a = &intake.arrivals[i];
        if (is_closed(a->connection)) {
            budget_count_bodies(intake.budget, -(int64_t)remove_arrival(a));
        } else if (a->is_held_back && may_read(a)) {
            a->is_held_back = false;
            bufferevent_enable(a->connection, EV_READ);
        }
    }
    if (!intake.count)
        event_del(intake.timer);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change,
                     void *connection)
{
    (void)input;
    Arrival *a = change->n_added ? find_arrival(connection) : NULL;
    if (!a && change->n_added && RESERVE(intake.arrivals, intake.capacity, intake.count + 1)) {
        if (!intake.count)
            event_add(intake.timer, &(struct timeval){.tv_usec = POLLING_MICROSECONDS});
        a = &intake.arrivals[intake.count++];
        *a = (Arrival){connection};
        bufferevent_incref(connection);
    }
    if (!a)
        return;
    uint64_t before = counted_bytes(a);
    a->bytes += change->n_added;
    budget_count_bodies(intake.budget, (int64_t)(counted_bytes(a) - before));
    a->is_held_back = !may_read(a);
    if (a->is_held_back)
        bufferevent_disable(connection, EV_READ);
}

bool intake_open(struct event_base *base, Budget *budget)
{
    intake.budget = budget;
    intake.timer = event_new(base, -1, EV_PERSIST, look_again, NULL);
    return intake.timer;
}

void intake_close(void)
{
    while (intake.count)
        remove_arrival(&intake.arrivals[intake.count - 1]);
    free(intake.arrivals);
    if (intake.timer)
        event_free(intake.timer);
    memset(&intake, 0, sizeof intake);
}

void intake_watch(struct bufferevent *connection)
{
    evbuffer_add_cb(bufferevent_get_input(connection), on_input, connection);
}

uint64_t intake_finish(struct bufferevent *connection)
{
    Arrival *a = find_arrival(connection);
    return a ? remove_arrival(a) : 0;
}
