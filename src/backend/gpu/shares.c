#include "backend/gpu/shares.h"

#include "plan/passes.h"

typedef struct Sharing {
    const Team *team;
    const Plan *whole;
    Shares *shares;
    Member **runners;  /* Of each op. */
    size_t *order;     /* In which the ops run. */
    uint32_t *readers; /* Of each value: a bit for each member. */
    uint32_t *holders; /* The same, for those that have it so far. */
    bool out_of_memory;
} Sharing;

static uint32_t bit_of(const Sharing *s, size_t op)
{
    return 1u << (s->runners[op] - s->team->members);
}

static bool is_ready(const Sharing *s, const Op *op)
{
    FOR_EACH_INPUT (x, op)
        if (!s->holders[*x])
            return false;
    return true;
}

/* A member does all that it can before the next takes a turn. Nothing passes a tap. */
static void order_ops(Sharing *s)
{
    const Plan *plan = s->whole;
    for (size_t i = 0; i < plan->n_ops; i++)
        s->order[i] = i;
    for (size_t done = 0; done < plan->n_ops;) {
        const Member *member = s->runners[s->order[done]];
        for (size_t i = done; i < plan->n_ops; i++) {
            size_t index = s->order[i];
            const Op *op = &plan->ops[index];
            bool goes = s->runners[index] == member && is_ready(s, op);
            if (op->kind == OP_TAP && (!goes || i > done))
                break;
            if (!goes)
                continue;
            memmove(s->order + done + 1, s->order + done, (i - done) * sizeof *s->order);
            s->order[done++] = index;
            FOR_EACH_RESULT (x, op)
                s->holders[*x] = bit_of(s, index);
            FOR_EACH_INPUT (x, op)
                s->readers[*x] |= bit_of(s, index);
        }
    }
}

static void append(Sharing *s, Plan *plan, const Op *op)
{
    s->out_of_memory |= !RESERVE(plan->ops, plan->op_capacity, plan->n_ops + 1);
    if (!s->out_of_memory)
        plan->ops[plan->n_ops++] = *op;
}

/* Values of one row set share a tap, if it is the plan's last op and has room. */
static void cross(Sharing *s, Plan *plan, size_t turn_start, Value x, bool leaves)
{
    Op *tap = plan->n_ops > turn_start ? &plan->ops[plan->n_ops - 1] : NULL;
    RowSet rows = plan->values[x].rows;
    if (!tap || tap->kind != OP_TAP || tap->tap.probe != CROSSING || tap->rows != rows ||
        tap->out[MAX_OPERANDS - 1] || (tap->tap.values[0] != NO_VALUE) != leaves) {
        append(s, plan, &(Op){OP_TAP, .tap = {.probe = CROSSING}, .rows = rows});
        if (s->out_of_memory)
            return;
        tap = &plan->ops[plan->n_ops - 1];
    }
    size_t i = 0;
    while (tap->out[i])
        i++;
    tap->tap.values[i] = leaves ? x : NO_VALUE;
    tap->out[i] = leaves ? plan_add_value(plan, plan_width(plan, x)) : x;
    plan->values[tap->out[i]].rows = rows;
    s->out_of_memory |= plan->out_of_memory;
    s->shares->parcels[x].crosses = true;
}

static void add_turn(Sharing *s, size_t first, size_t end)
{
    Shares *shares = s->shares;
    size_t member = (size_t)(s->runners[s->order[first]] - s->team->members);
    uint32_t bit = bit_of(s, s->order[first]);
    Plan *plan = &shares->plans[member];
    size_t start = plan->n_ops;
    for (size_t i = first; i < end; i++) {
        const Op *op = &s->whole->ops[s->order[i]];
        FOR_EACH_INPUT (x, op) {
            if (!(s->holders[*x] & bit))
                cross(s, plan, start, *x, false);
            s->holders[*x] |= bit;
        }
    }
    for (size_t i = first; i < end; i++)
        append(s, plan, &s->whole->ops[s->order[i]]);
    for (size_t i = first; i < end; i++) {
        const Op *op = &s->whole->ops[s->order[i]];
        FOR_EACH_RESULT (x, op) {
            if (s->readers[*x] & ~bit)
                cross(s, plan, start, *x, true);
            plan->logits = *x == s->whole->logits ? *x : plan->logits;
        }
    }
    if (end < s->whole->n_ops && !s->out_of_memory && plan->ops[plan->n_ops - 1].kind != OP_TAP)
        append(s, plan, &(Op){OP_TAP, .tap = {.probe = CROSSING}}); /* A turn needs an end. */
    s->out_of_memory |= !RESERVE(shares->turns, shares->turn_capacity, shares->n_turns + 1);
    if (!s->out_of_memory)
        shares->turns[shares->n_turns++] = (Turn){member, start, plan->n_ops};
}

static bool begin_plan(Plan *plan, const Plan *whole)
{
    *plan = *whole;
    plan->ops = NULL;
    plan->n_ops = plan->op_capacity = 0;
    plan->logits = NO_VALUE;
    plan->values = mem_alloc(plan->value_capacity = whole->n_values, sizeof *plan->values);
    /* A member may get no ops, and the passes expect an array all the same. */
    return plan->values && RESERVE(plan->ops, plan->op_capacity, 1) &&
           memcpy(plan->values, whole->values, whole->n_values * sizeof *plan->values);
}

static gander_status share(Sharing *s, gander_error *err)
{
    size_t n_ops = s->whole->n_ops;
    TRY(assign_ops(s->team, s->whole, s->runners, err));
    for (size_t i = 0; i < s->team->n_members; i++)
        if (!begin_plan(&s->shares->plans[i], s->whole))
            return FAIL_MEMORY(err);
    order_ops(s);
    for (size_t first = 0, end = 0; first < n_ops && !s->out_of_memory; first = end) {
        while (end < n_ops && s->runners[s->order[end]] == s->runners[s->order[first]])
            end++;
        add_turn(s, first, end);
    }
    if (s->out_of_memory)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < s->team->n_members; i++)
        TRY(plan_restage(&s->shares->plans[i], err));
    return GANDER_OK;
}

gander_status share_plan(const Team *team, const Plan *whole, Shares *shares, gander_error *err)
{
    Sharing s = {team,
                 whole,
                 shares,
                 (Member **)mem_alloc(whole->n_ops, sizeof(Member *)),
                 mem_alloc(whole->n_ops, sizeof *s.order),
                 mem_alloc(whole->n_values, sizeof *s.readers),
                 mem_alloc(whole->n_values, sizeof *s.holders)};
    shares->parcels = mem_alloc(whole->n_values, sizeof *shares->parcels);
    shares->n_parcels = shares->parcels ? whole->n_values : 0;
    gander_status status = s.runners && s.order && s.readers && s.holders && shares->parcels
                               ? share(&s, err)
                               : FAIL_MEMORY(err);
    free((void *)s.runners);
    free(s.order);
    free(s.readers);
    free(s.holders);
    return status;
}

void shares_free(Shares *shares)
{
    for (size_t i = 0; i < COUNT_OF(shares->plans); i++) {
        free(shares->plans[i].ops);
        free(shares->plans[i].values);
    }
    for (size_t i = 0; i < shares->n_parcels; i++)
        free(shares->parcels[i].rows);
    free(shares->parcels);
    free(shares->turns);
}
