/* From what a user asks for to hook points. */
#ifndef HOOKS_NAMES_H
#define HOOKS_NAMES_H

#include "gander/hooks.h"
#include "plan/plan.h"

/* Gives the points TransformerLens's other names for them. */
gander_status add_aliases(Plan *plan, gander_error *err);

gander_status find_point(const Plan *plan, const char *name, size_t *index, gander_error *err);

/* Copies a caller's selection, but not its lists, and fails unless it chooses something. */
gander_status selection_read(const Plan *plan, const gander_selection *given, gander_selection *out,
                             gander_error *err);

/* What a selection takes of one point. */
typedef struct Match {
    const char *name; /* By which it chooses the point, or NULL if it does not. */
    size_t n_heads;   /* That it shows. */
    size_t group;     /* The selection's head h is the point's head h / group. */
} Match;

Match selection_match(const Plan *plan, const gander_selection *selection,
                      const gander_point *point);

/* How many chosen indices are below `limit`. */
size_t indices_below(gander_indices indices, size_t limit);

static inline bool indices_have(gander_indices indices, size_t index)
{
    size_t at = indices_below(indices, index);
    return !indices.count || (at < indices.count && indices.items[at] == index);
}

static inline size_t index_at(gander_indices indices, size_t i)
{
    return indices.count ? indices.items[i] : i;
}

/* A point without heads counts as one head. */
static inline size_t point_heads(const gander_point *point)
{
    return point->has_heads ? point->token.shape[0] : 1;
}

static inline gander_indices heads_at(const gander_point *point, gander_indices heads)
{
    return point->has_heads ? heads : (gander_indices){0};
}

/* The numbers that one head has for one token. */
size_t point_cell(const gander_point *point, size_t keys);

/* The shape of so many tokens, chosen heads and keys of a point. */
gander_tensor point_tensor(const gander_point *point, size_t n_tokens, size_t heads, size_t keys);

#endif
