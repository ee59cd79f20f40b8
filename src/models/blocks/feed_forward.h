/* Gated feed-forwards: one for all tokens, or a few of many experts for each. */
#ifndef MODELS_BLOCKS_FEED_FORWARD_H
#define MODELS_BLOCKS_FEED_FORWARD_H

#include "models/architecture.h"

typedef struct Dense {
    size_t width, hidden;
    Presence bias;
    Linear gate, up, down;
    bool uses_gelu; /* In place of SiLU. */
} Dense;

typedef struct Experts {
    size_t width, hidden, count; /* The count is 0 in a model without experts. */
    Routing routing;
    Presence biased, has_shared, gates_shared;
    const Weight *router, *router_bias, *gate, *up, *down;
    Dense shared;
    const Weight *shared_gate;
    const Weight *scales; /* A factor for each expert's share, or NULL. */
    bool uses_gelu;
} Experts;

/* For the models whose layers have one or the other. */
typedef struct FeedForward {
    bool is_dense;
    Dense dense;
    Experts experts;
} FeedForward;

extern const WeightTable dense_weights, experts_weights;

Value dense(Plan *p, const Dense *w, Value x);
Value feed_forward(Plan *p, const FeedForward *w, Value x);

/* The experts that the router chooses from `to_route`, without any shared one. */
Value routed_experts(Plan *p, const Experts *w, Value to_route, Value x);

gander_status feed_forward_bind(Network *n, FeedForward *w, bool is_dense, size_t layer,
                                gander_error *err);

/* For experts that have a table of their own. */
gander_status experts_bind(Network *n, const WeightTable *table, Experts *w, size_t layer,
                           gander_error *err);

/* For experts that are bound otherwise: records how many of them a token passes through. */
void experts_note_use(Network *n, const Experts *w);

/* Reads a routing by sigmoids, but not the number that it chooses. The caller has set the default
 * of r->normalize. With no `groups_key`, there is one group. */
gander_status routing_configure_sigmoid(Network *n, Routing *r, const char *groups_key,
                                        const char *normalize_key, gander_error *err);

/* Reads the sizes. The caller has filled in all of w->routing but the number that it chooses. */
gander_status experts_configure(Network *n, Experts *w, const char *count_key, gander_error *err);

/* Adds the routing to the fingerprint, if there are experts. It follows the token mixer's hash. */
void experts_hash(Network *n, const Experts *w);

/* Qwen3's routing, which is by a softmax, and its rule for which layers stay dense. */
gander_status experts_configure_qwen(Network *n, Experts *w, gander_error *err);
gander_status feed_forward_bind_qwen(Network *n, FeedForward *w, size_t layer, gander_error *err);

/* GGUF has no key for dense layers that lie among those with experts, so their tensors tell. */
bool layer_has_dense_weights(const Network *n, size_t layer);

#endif
