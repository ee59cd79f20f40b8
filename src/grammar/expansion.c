#include "grammar/expansion.h"

#include <math.h>

enum {
    MAX_PROOF_DEPTH = 3, /* How far into objects to look for what tells two schemas apart. */
    /* For one choice of branches: how many shapes the ways to avoid its rivals may make, and how
     * many ways are tried. */
    MAX_WAYS = 24,
    MAX_TRIES = 512,
};

/* A depth-first search through the choices. The shape's terms are also its list of work. */
typedef struct Expansion {
    Document *d;
    Shape shape;
    unsigned types; /* Those that matter. */
    size_t depth;   /* How many objects lie around, in a search that another has started. */
    /* A proof that nothing fits may leave demands out, so it follows only what adds terms. */
    bool is_proof;
    ShapeVisitor *visit; /* Without one, the search ends at the first shape that may have values. */
    void *user;
    bool has_fixed_types;
    size_t n_shapes, n_tries; /* Since the types were fixed. */
} Expansion;

/* Work that is put off until all else is known of the value. */
typedef struct Goal {
    const Term *rival;           /* Avoid this; or, of `owner`... */
    json_object *rivals;         /* ...these from `index` on, except for `chosen`; or... */
    struct lh_entry *dependency; /* ...meet this and those that follow. */
    const Term *owner;
    size_t index, chosen;
    const struct Goal *next;
} Goal;

enum { STEP_ALL_OF, STEP_ANY_OF, STEP_ONE_OF, STEP_CONDITION, STEP_GOALS, N_STEPS };

/* This and the other functions of the search return false if it was ended. They may leave terms in
 * the shape, so a caller with another choice to try resets the count. */
static bool expand(Expansion *e, size_t step, const Goal *goals);

/* ---- Proofs ---- */

/* Whether a search reaches a shape that may have values. If a proof does not, nothing fits. */
static bool search(Document *d, const Shape *start, bool is_proof, size_t depth)
{
    enum { UNKNOWN, FAILS, REACHES };
    uint32_t key[1 + MAX_TERMS] = {(uint32_t)(2 * depth + is_proof)}, index;
    for (size_t i = 0; i < start->count; i++)
        key[1 + i] = start->terms[i]->number;
    if (!memo_find(d->b, &d->verdicts, key, (1 + start->count) * sizeof *key, &index))
        return false;
    if (d->verdicts.values[index].number == UNKNOWN) {
        Expansion e = {d, *start, TYPE_ANY, depth, is_proof};
        bool reaches = !expand(&e, 0, NULL);
        d->verdicts.values[index].number = reaches ? REACHES : FAILS;
    }
    return d->verdicts.values[index].number == REACHES;
}

static bool is_impossible_property(const Expansion *e, const char *name)
{
    Shape property = shape_of_property(e->d, &e->shape, (Key){name});
    return !shape_declared_limits(&property).types ||
           (property.count > 1 && e->depth < MAX_PROOF_DEPTH &&
            !search(e->d, &property, true, e->depth + 1));
}

static bool requires_impossible(const Expansion *e)
{
    for (size_t i = e->shape.count; i-- > 0;) {
        const Term *term = e->shape.terms[i];
        if (term->needs_name && is_impossible_property(e, term->name))
            return true;
        for (size_t n = 0; n < json_count(term->required) && !e->d->b->status; n++)
            if (is_impossible_property(e, json_name_at(term->required, n)))
                return true;
    }
    return false;
}

/* True only where it is certain. */
static bool allows_nothing(const Expansion *e)
{
    Limits limits = shape_declared_limits(&e->shape);
    unsigned types = limits.types & e->types;
    Listing listing = shape_listing(&e->shape);
    grammar_spend(e->d->b, e->shape.count / 4);
    for (size_t i = 0; types && i < listing.count && grammar_spend(e->d->b, 1); i++) {
        json_object *value = listing_value(listing, i);
        if (type_of_value(value) & types && listed_value_fits(e->d, &e->shape, value))
            return false;
    }
    if (listing.term)
        return true;
    if (limits.low.value > limits.high.value ||
        (limits.low.value == limits.high.value &&
         (limits.low.is_exclusive || limits.high.is_exclusive)))
        types &= ~(unsigned)TYPE_NUMBER;
    if (limits.length.least > limits.length.most)
        types &= ~(unsigned)TYPE_STRING;
    if (limits.n_items.least > limits.n_items.most)
        types &= ~(unsigned)TYPE_ARRAY;
    if (limits.n_properties.least > limits.n_properties.most)
        types &= ~(unsigned)TYPE_OBJECT;
    return !types || (types == TYPE_OBJECT && requires_impossible(e));
}

/* Whether it is certain that no value of the shape, whose choices are made, also fits `rival`. */
static bool excludes(const Expansion *e, const Term *rival)
{
    Expansion proof = {e->d, e->shape, e->types, e->depth, .is_proof = true};
    return shape_add(e->d, &proof.shape, rival) && expand(&proof, e->shape.count * N_STEPS, NULL);
}

/* ---- The ways not to fit a rival ---- */

/* The alternatives for one rival. Each is tried from the same shape, and followed by `rest`. */
typedef struct Ways {
    Expansion *e;
    const Term *rival;
    const Goal *rest;
    size_t count, n_shapes; /* The expansion's, at the start. */
    unsigned types;
    bool goes_on;
} Ways;

static bool wants_more(const Ways *w)
{
    const Expansion *e = w->e;
    return w->goes_on && e->n_tries < MAX_TRIES && !e->d->b->status &&
           (e->n_shapes == w->n_shapes || e->n_shapes < MAX_WAYS);
}

static bool add_once(Expansion *e, const Term *term)
{
    for (size_t i = 0; i < e->shape.count; i++)
        if (e->shape.terms[i] == term)
            return true;
    return shape_add(e->d, &e->shape, term);
}

static bool add_demand(Expansion *e, Demand demand)
{
    return add_once(e, document_derive(e->d, demand));
}

/* A value that is of `types`, fits `term` if there is one, and meets the goals. */
static void try_way(Ways *w, unsigned types, const Term *term, const Goal *goals)
{
    Expansion *e = w->e;
    if (!(types & w->types) || !wants_more(w))
        return;
    e->n_tries++;
    if (w->types & ~types)
        add_demand(e, (Demand){DEMAND_TYPES, types});
    if (add_once(e, term) && (e->shape.count == w->count || !allows_nothing(e)))
        w->goes_on = expand(e, w->count * N_STEPS, goals);
    e->shape.count = w->count;
}

static void try_demand(Ways *w, unsigned types, Demand demand)
{
    if (types & w->types && wants_more(w))
        try_way(w, types, document_derive(w->e->d, demand), w->rest);
}

static void try_counts(Ways *w, unsigned type, Count count)
{
    if (count.least)
        try_demand(w, type, (Demand){DEMAND_BELOW, type, w->rival});
    if (count.most != UNBOUNDED)
        try_demand(w, type, (Demand){DEMAND_ABOVE, type, w->rival});
}

static bool has_pattern(const Shape *shape, json_object *pattern)
{
    for (size_t i = 0; i < shape->count; i++)
        if (shape->terms[i]->pattern &&
            text_equals(json_text(shape->terms[i]->pattern), json_text(pattern)))
            return true;
    return false;
}

static void try_limits(Ways *w)
{
    const Term *rival = w->rival;
    const Limits *limits = &rival->limits;
    try_way(w, TYPE_ANY & ~limits->types, NULL, w->rest);
    if (rival->lists_values)
        try_demand(w, limits->types, (Demand){DEMAND_UNFIT, .rival = rival});
    if (isfinite(limits->low.value))
        try_demand(w, TYPE_NUMBER, (Demand){DEMAND_BELOW, TYPE_NUMBER, rival});
    if (isfinite(limits->high.value))
        try_demand(w, TYPE_NUMBER, (Demand){DEMAND_ABOVE, TYPE_NUMBER, rival});
    try_counts(w, TYPE_STRING, limits->length);
    try_counts(w, TYPE_ARRAY, limits->n_items);
    try_counts(w, TYPE_OBJECT, limits->n_properties);
    if (rival->pattern && w->types & TYPE_STRING && !has_pattern(&w->e->shape, rival->pattern) &&
        document_regex(w->e->d, rival, json_text(rival->pattern), true))
        try_demand(w, TYPE_STRING, (Demand){DEMAND_UNMATCHED, .rival = rival});
}

/* Whether some value of a property or an item can be written that does not fit `rival`. */
static bool can_avoid(const Expansion *e, Shape inner, const Term *rival)
{
    return rival && (rival->constrains || rival->combines) && e->depth < MAX_PROOF_DEPTH &&
           shape_add(e->d, &inner, document_derive(e->d, (Demand){DEMAND_AVOID, .rival = rival})) &&
           search(e->d, &inner, false, e->depth + 1);
}

static void try_items(Ways *w)
{
    Expansion *e = w->e;
    const Term *rival = w->rival;
    for (uint32_t i = 0; i <= json_count(rival->first_items) && wants_more(w); i++) {
        const Term *item = term_within(e->d, rival, term_item(rival, i));
        if (can_avoid(e, shape_of_item(e->d, &e->shape, i), item))
            try_demand(w, TYPE_ARRAY, (Demand){DEMAND_ITEM, i, item});
    }
    if (rival->contained && rival->n_contained.least)
        try_demand(w, TYPE_ARRAY,
                   (Demand){DEMAND_ITEM, UNBOUNDED, term_within(e->d, rival, rival->contained)});
}

/* Gives the object a property with a value that the rival does not allow. */
static void try_property(Ways *w, const char *name)
{
    Expansion *e = w->e;
    Shape theirs = {0};
    shape_add_property(e->d, &theirs, w->rival, (Key){name});
    for (size_t i = 0; i < theirs.count && wants_more(w); i++) {
        const Term *term = theirs.terms[i];
        Shape ours = shape_of_property(e->d, &e->shape, (Key){name}), both = ours;
        shape_add(e->d, &both, term);
        if (e->depth < MAX_PROOF_DEPTH && !search(e->d, &both, true, e->depth + 1))
            try_demand(w, TYPE_OBJECT, (Demand){DEMAND_PRESENT, .name = name});
        else if (can_avoid(e, ours, term))
            try_demand(w, TYPE_OBJECT, (Demand){DEMAND_PRESENT, .rival = term, .name = name});
    }
}

static bool lists_properties(const Shape *shape)
{
    for (size_t i = 0; i < shape->count; i++)
        if (shape->terms[i]->properties)
            return true;
    return false;
}

static void try_properties(Ways *w)
{
    Expansion *e = w->e;
    const Term *rival = w->rival;
    for (size_t i = 0; i < json_count(rival->required) && wants_more(w); i++)
        try_demand(w, TYPE_OBJECT,
                   (Demand){DEMAND_ABSENT, .name = json_name_at(rival->required, i)});
    Properties properties = shape_properties(e->d, &e->shape);
    for (size_t i = 0; i < properties.names.count && wants_more(w); i++)
        try_property(w, properties.names.keys[i].bytes);
    properties_free(&properties);
    /* An object that lists its properties gets one of the rival's only as a last resort. */
    if (!lists_properties(&e->shape) || e->n_shapes == w->n_shapes)
        for (struct lh_entry *p = json_first(rival->properties); p && wants_more(w); p = p->next)
            try_property(w, lh_entry_k(p));
}

static void try_avoiding(Ways *w, const Term *fitted, json_object *schema, const Goal *rest)
{
    const Term *rival = term_within(w->e->d, w->rival, schema);
    if (rival)
        try_way(w, TYPE_ANY, fitted, &(Goal){rival, .next = rest});
}

static void try_combined(Ways *w)
{
    Document *d = w->e->d;
    const Term *rival = w->rival;
    try_avoiding(w, NULL, rival->target, w->rest);
    for (size_t i = 0; i < json_count(rival->all_of) && wants_more(w); i++)
        try_avoiding(w, NULL, json_object_array_get_idx(rival->all_of, i), w->rest);
    json_object *const choices[] = {rival->any_of, rival->one_of};
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (choices[i])
            try_way(w, TYPE_ANY, NULL,
                    &(Goal){NULL, choices[i], .owner = rival, .chosen = SIZE_MAX, .next = w->rest});
    if (rival->negated)
        try_way(w, TYPE_ANY, term_against(d, rival, rival->negated), w->rest);
    if (rival->condition) {
        Goal unmet = {term_within(d, rival, rival->condition), .next = w->rest};
        try_avoiding(w, term_against(d, rival, rival->condition), rival->then, w->rest);
        try_avoiding(w, NULL, rival->otherwise, &unmet);
    }
}

static bool mentions(const Expansion *e, const char *name)
{
    for (size_t i = 0; i < e->shape.count; i++) {
        const Term *term = e->shape.terms[i];
        if (json_member(term->properties, name) ||
            (term->needs_name && strcmp(term->name, name) == 0))
            return true;
        for (size_t n = 0; n < json_count(term->required) && grammar_spend(e->d->b, 1); n++)
            if (strcmp(json_name_at(term->required, n), name) == 0)
                return true;
    }
    return false;
}

/* Whether an object lists its properties without this one, and so loses little by its ban. */
static bool is_foreign(const Expansion *e, const char *name)
{
    return grammar_spend(e->d->b, 1) && lists_properties(&e->shape) && !mentions(e, name);
}

/* For a rival that the shape does not exclude already. */
static bool avoid(Expansion *e, const Term *rival, const Goal *rest)
{
    Ways w = {e, rival, rest, e->shape.count, e->n_shapes, shape_limits(&e->shape).types, true};
    for (size_t i = 0; i < e->shape.count; i++)
        if (rival->schema && e->shape.terms[i]->schema == rival->schema)
            return true;
    if (shape_listing(&e->shape).term) {
        try_demand(&w, TYPE_ANY, (Demand){DEMAND_UNFIT, .rival = rival});
        return w.goes_on;
    }
    for (size_t i = 0; w.types == TYPE_OBJECT && i < json_count(rival->required); i++) {
        const char *name = json_name_at(rival->required, i);
        if (is_foreign(e, name)) {
            try_demand(&w, TYPE_OBJECT, (Demand){DEMAND_ABSENT, .name = name});
            return w.goes_on;
        }
    }
    try_limits(&w);
    if (w.types & rival->limits.described & TYPE_ARRAY)
        try_items(&w);
    if (w.types & rival->limits.described & TYPE_OBJECT)
        try_properties(&w);
    try_combined(&w);
    return w.goes_on;
}

/* ---- Goals ---- */

static bool avoid_each(Expansion *e, Goal goal)
{
    size_t step = e->shape.count * N_STEPS;
    /* Pydantic needs the tag of a tagged union, even where the tag has a default. */
    const char *tag = goal.owner->is_lenient ? NULL : goal.owner->tag;
    if (tag && mentions(e, tag))
        add_demand(e, (Demand){DEMAND_PRESENT, .name = tag});
    while (goal.index < json_count(goal.rivals) && !e->d->b->status) {
        size_t i = goal.index++;
        const Term *rival = document_term(e->d, json_object_array_get_idx(goal.rivals, i), true);
        if (rival && i != goal.chosen && !excludes(e, rival))
            return avoid(e, rival, &goal);
    }
    return expand(e, step, goal.next);
}

/* An object either lacks the property, or has it and what depends on it. */
static bool depend(Expansion *e, Goal goal)
{
    size_t count = e->shape.count;
    const char *name = lh_entry_k(goal.dependency);
    json_object *needed = lh_entry_v(goal.dependency);
    goal.dependency = goal.dependency->next;
    const Goal *rest = goal.dependency ? &goal : goal.next;
    bool may_have = !is_foreign(e, name);
    add_demand(e, (Demand){DEMAND_ABSENT, .name = name});
    if (!allows_nothing(e) && !expand(e, count * N_STEPS, rest))
        return false;
    e->shape.count = count;
    add_demand(e, (Demand){DEMAND_PRESENT, .name = name});
    if (!json_object_is_type(needed, json_type_array))
        shape_add(e->d, &e->shape, term_within(e->d, goal.owner, needed));
    else
        for (size_t i = 0; i < json_count(needed) && !e->d->b->status; i++)
            add_demand(e, (Demand){DEMAND_PRESENT, .name = json_name_at(needed, i)});
    return !may_have || allows_nothing(e) || expand(e, count * N_STEPS, rest);
}

static bool pursue(Expansion *e, const Goal *goal)
{
    if (goal->dependency)
        return depend(e, *goal);
    if (goal->rivals)
        return avoid_each(e, *goal);
    if (!goal->rival)
        return false;
    return excludes(e, goal->rival) ? expand(e, e->shape.count * N_STEPS, goal->next)
                                    : avoid(e, goal->rival, goal->next);
}

/* Terms that goals add must not change which types the keywords imply, since the rivals that were
 * excluded before them rely on those. */
static bool start_goals(Expansion *e, const Goal *goals)
{
    unsigned types = shape_limits(&e->shape).types & e->types;
    if (types != shape_declared_limits(&e->shape).types)
        add_demand(e, (Demand){DEMAND_TYPES, types});
    e->has_fixed_types = true;
    e->n_shapes = e->n_tries = 0;
    bool goes_on = pursue(e, goals);
    e->has_fixed_types = false;
    return goes_on;
}

/* ---- Choices ---- */

static void add_part(Expansion *e, size_t parent, json_object *schema)
{
    size_t at = e->shape.count;
    shape_add(e->d, &e->shape, term_within(e->d, e->shape.terms[parent], schema));
    if (e->shape.count > at)
        e->shape.parents[at] = (uint8_t)(parent + 1);
}

/* Goes on after a choice, unless that has plainly led nowhere. */
static bool go_on(Expansion *e, size_t step, const Goal *goals)
{
    return (!e->is_proof && allows_nothing(e)) || expand(e, step + 1, goals);
}

static bool choose_branch(Expansion *e, size_t step, json_object *branches, const Goal *goals)
{
    size_t at = step / N_STEPS, count = e->shape.count;
    bool has_rivals = step % N_STEPS == STEP_ONE_OF && !e->is_proof;
    for (size_t i = 0; i < json_count(branches); i++) {
        Goal others = {NULL, branches, .owner = e->shape.terms[at], .chosen = i, .next = goals};
        e->shape.count = count;
        add_part(e, at, json_object_array_get_idx(branches, i));
        if (!go_on(e, step, has_rivals ? &others : goals) || e->d->b->status)
            return false;
    }
    return true;
}

static bool choose_condition(Expansion *e, size_t step, const Goal *goals)
{
    size_t at = step / N_STEPS, count = e->shape.count;
    const Term *term = e->shape.terms[at];
    add_part(e, at, term->condition);
    add_part(e, at, term->then);
    if (!go_on(e, step, goals))
        return false;
    e->shape.count = count;
    add_part(e, at, term->otherwise);
    return go_on(e, step, &(Goal){term_against(e->d, term, term->condition), .next = goals});
}

static bool put_off(Expansion *e, size_t step, const Goal *goals)
{
    const Term *term = e->shape.terms[step / N_STEPS];
    Goal added[1 + N_DEPENDENCY_KEYWORDS];
    const Term *rival = term->avoided ? term->avoided : term_against(e->d, term, term->negated);
    if (rival) {
        added[0] = (Goal){rival, .next = goals};
        goals = &added[0];
    }
    for (size_t i = 0; i < N_DEPENDENCY_KEYWORDS; i++) {
        added[1 + i] = (Goal){NULL, NULL, json_first(term->dependencies[i]), term, .next = goals};
        if (added[1 + i].dependency)
            goals = &added[1 + i];
    }
    return expand(e, step + 1, goals);
}

/* Takes the steps that have one outcome, and returns the first that has not. */
static size_t next_choice(Expansion *e, size_t step)
{
    for (; step / N_STEPS < e->shape.count; step++) {
        size_t at = step / N_STEPS, kind = step % N_STEPS;
        const Term *term = e->shape.terms[at];
        if (kind == STEP_ALL_OF) {
            add_part(e, at, term->target);
            for (size_t i = 0; i < json_count(term->all_of) && !e->d->b->status; i++)
                add_part(e, at, json_object_array_get_idx(term->all_of, i));
        }
        bool has_goals = term->negated || term->avoided;
        for (size_t i = 0; i < N_DEPENDENCY_KEYWORDS; i++)
            has_goals |= term->dependencies[i] != NULL;
        if ((kind == STEP_ANY_OF && term->any_of) || (kind == STEP_ONE_OF && term->one_of) ||
            (kind == STEP_CONDITION && term->condition && !e->is_proof) ||
            (kind == STEP_GOALS && has_goals && !e->is_proof))
            break;
    }
    return step;
}

static bool take_step(Expansion *e, size_t step, const Goal *goals)
{
    if (step / N_STEPS < e->shape.count) {
        const Term *term = e->shape.terms[step / N_STEPS];
        size_t kind = step % N_STEPS;
        if (kind == STEP_GOALS)
            return put_off(e, step, goals);
        if (kind == STEP_CONDITION)
            return choose_condition(e, step, goals);
        return choose_branch(e, step, kind == STEP_ANY_OF ? term->any_of : term->one_of, goals);
    }
    if (goals)
        return e->has_fixed_types ? pursue(e, goals) : start_goals(e, goals);
    if (!e->visit)
        return allows_nothing(e);
    e->n_shapes++;
    e->visit(e->d, &e->shape, e->user);
    return true;
}

static bool expand(Expansion *e, size_t step, const Goal *goals)
{
    static const Term root = {0};
    step = next_choice(e, step);
    const Term *last = e->shape.count ? e->shape.terms[e->shape.count - 1] : &root;
    bool goes_on = document_descend(e->d, last) && take_step(e, step, goals);
    e->d->depth--;
    return goes_on;
}

void shape_expand(Document *d, const Shape *start, unsigned types, ShapeVisitor *visit, void *user)
{
    Expansion e = {d, *start, types, .visit = visit, .user = user};
    expand(&e, 0, NULL);
}
