/* Cutting a plan into one for each member of a team. Values pass between them through taps. */
#ifndef BACKEND_GPU_SHARES_H
#define BACKEND_GPU_SHARES_H

#include "backend/gpu/members.h"

#define CROSSING SIZE_MAX /* The slot of such a tap. One with no inputs brings values in. */

/* Some consecutive ops of one member's plan. */
typedef struct Turn {
    size_t member; /* Within the team. */
    size_t first_op, end_op;
} Turn;

/* A value on its way between members. */
typedef struct Parcel {
    bool crosses;
    float *rows;
    size_t capacity;
} Parcel;

typedef struct Shares {
    Plan plans[MAX_LISTED + 1]; /* They own only their ops and values. */
    Turn *turns;
    size_t n_turns, turn_capacity;
    Parcel *parcels; /* For each value of the whole plan. */
    size_t n_parcels;
} Shares;

/* `shares` is zeroed, and is passed to shares_free() even after a failure. */
gander_status share_plan(const Team *team, const Plan *whole, Shares *shares, gander_error *err);
void shares_free(Shares *shares);

#endif
