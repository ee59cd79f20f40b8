/* Finding hook points by name, alias or selection. */
#include "base/text.h"
#include "hooks/hooks.h"

#include <stdio.h>
#include <string.h>

enum { LONGEST_COMPARED = 96 };

size_t indices_below(gander_indices indices, size_t limit)
{
    if (!indices.count)
        return limit;
    size_t low = 0, high = indices.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (indices.items[middle] < limit)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

size_t point_cell(const gander_point *point, size_t keys)
{
    size_t cell = point->over_keys ? keys : 1;
    for (size_t i = point->has_heads; i < point->token.rank - point->over_keys; i++)
        cell *= point->token.shape[i];
    return cell;
}

gander_tensor point_tensor(const gander_point *point, size_t n_tokens, size_t heads, size_t keys)
{
    gander_tensor tensor = point->token;
    memcpy(tensor.shape + 1, point->token.shape, tensor.rank++ * sizeof *tensor.shape);
    if (point->over_keys)
        tensor.shape[tensor.rank - 1] = keys;
    if (point->has_heads)
        tensor.shape[!point->heads_first] = heads;
    tensor.shape[point->heads_first] = n_tokens;
    return tensor;
}

static const char *name_at(const gander_point *point, size_t i)
{
    return i ? point->aliases[i - 1] : point->token.name;
}

static const char *matching_name(const char *pattern, const gander_point *point)
{
    /* A draft head is no part of the model's own pass, so only a pattern that asks for it finds it.
     */
    if (caseless_starts_with(point->token.name, "draft.") &&
        !caseless_starts_with(pattern, "draft."))
        return NULL;
    for (size_t i = 0; i <= point->n_aliases; i++)
        if (pattern_matches(pattern, name_at(point, i)))
            return name_at(point, i);
    return NULL;
}

/* The edit distance, except that a `*` of the pattern stands for any text at no cost. */
static size_t distance(const char *pattern, const char *name)
{
    size_t length = min_size(strlen(name), LONGEST_COMPARED), row[LONGEST_COMPARED + 1];
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; pattern[i] && i < LONGEST_COMPARED; i++) {
        size_t cost = pattern[i] != '*', diagonal = row[0];
        row[0] += cost;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (pattern[i] != name[j - 1]);
            diagonal = row[j];
            row[j] = min_size(replaced, min_size(row[j], row[j - 1]) + cost);
        }
    }
    return row[length];
}

static size_t count_layers(const Plan *plan)
{
    size_t layers = 0;
    for (size_t i = 0; i < plan->n_points; i++)
        if (plan->points[i].layer != NO_LAYER)
            layers = max_size(layers, plan->points[i].layer + 1);
    return layers;
}

/* The last word, such as "z" of "blocks.3.attn.hook_z". */
static const char *leaf_of(const char *name)
{
    const char *dot = strrchr(name, '.'), *leaf = dot ? dot + 1 : name;
    const char *hook = strstr(leaf, "hook_");
    return hook ? hook + strlen("hook_") : leaf;
}

/* People leave out or mistake a path more often than its last word. So that counts first, then the
 * layer, and then the rest. */
static size_t suggestion_rank(const char *given, const char *name, bool same_layer)
{
    size_t rank = 2 * distance(leaf_of(given), leaf_of(name)) + !same_layer;
    return rank * (LONGEST_COMPARED + 1) + distance(given, name);
}

static gander_status fail_unknown(const Plan *plan, const char *name, gander_error *err)
{
    static const char prefix[] = "blocks.";
    bool in_block = strncmp(name, prefix, strlen(prefix)) == 0;
    size_t layer = in_block ? strtoull(name + strlen(prefix), NULL, 10) : NO_LAYER;
    size_t layers = count_layers(plan), least = SIZE_MAX;
    if (in_block && layer >= layers)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "no hook point \"%s\": this model has blocks 0 to %zu", name, layers - 1);
    const char *nearest = "";
    for (const gander_point *point = plan->points; point != END_OF(plan->points, plan->n_points);
         point++) {
        for (size_t i = 0; i <= point->n_aliases; i++) {
            size_t apart = suggestion_rank(name, name_at(point, i), point->layer == layer);
            nearest = apart < least ? name_at(point, i) : nearest;
            least = min_size(least, apart);
        }
    }
    return FAIL(err, GANDER_ERROR_NOT_FOUND,
                "no hook point \"%s\": the nearest is \"%s\", and `gander info --hooks` lists all",
                name, nearest);
}

gander_status find_point(const Plan *plan, const char *name, size_t *index, gander_error *err)
{
    for (*index = 0; name && *index < plan->n_points; ++*index)
        for (size_t i = 0; i <= plan->points[*index].n_aliases; i++)
            if (strcmp(name, name_at(&plan->points[*index], i)) == 0)
                return GANDER_OK;
    return fail_unknown(plan, name ? name : "", err);
}

/* The most heads of any point that `pattern` matches in a layer. */
static size_t most_heads(const Plan *plan, const char *pattern, size_t layer)
{
    size_t heads = 1;
    for (const gander_point *point = plan->points; point < plan->points + plan->n_points; point++)
        if (point->layer == layer && point_heads(point) > heads && matching_name(pattern, point))
            heads = point_heads(point);
    return heads;
}

Match selection_match(const Plan *plan, const gander_selection *selection,
                      const gander_point *point)
{
    const char *name = matching_name(selection->pattern, point);
    if (!name || (selection->skip_on_request && point->on_request) ||
        !indices_have(selection->layers, point->layer))
        return (Match){0};
    gander_indices chosen = heads_at(point, selection->heads);
    size_t heads =
        chosen.count ? most_heads(plan, selection->pattern, point->layer) : point_heads(point);
    size_t n_heads = indices_below(chosen, heads);
    return (Match){n_heads ? name : NULL, n_heads, heads / point_heads(point)};
}

static gander_status check_indices(gander_indices indices, const char *what, size_t limit,
                                   gander_error *err)
{
    if (indices.count && !indices.items)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the chosen %ss have a count but no items", what);
    for (size_t i = 0; i < indices.count; i++) {
        if (indices.items[i] >= limit)
            return FAIL(err, GANDER_ERROR_ARGUMENT, "no %s %zu: choose from 0 to %zu", what,
                        indices.items[i], limit - 1);
        if (i && indices.items[i] <= indices.items[i - 1])
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "%s %zu follows %zu: give each once, in rising order", what,
                        indices.items[i], indices.items[i - 1]);
    }
    return GANDER_OK;
}

gander_status selection_read(const Plan *plan, const gander_selection *given, gander_selection *out,
                             gander_error *err)
{
    TRY(options_read(out, sizeof *out, given, err));
    if (!out->pattern)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook needs a name, or a pattern such as \"*\"");
    const gander_point *end = plan->points + plan->n_points;
    size_t matches = 0, heads = 0;
    for (const gander_point *point = plan->points; point < end; point++) {
        if (!matching_name(out->pattern, point))
            continue;
        matches++;
        heads = max_size(heads, point->has_heads ? point_heads(point) : 0);
    }
    if (!matches)
        return fail_unknown(plan, out->pattern, err);
    if (out->heads.count && !heads) /* An edit meant for one head would reach everything. */
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "\"%s\" matches nothing with heads; leave out heads", out->pattern);
    TRY(check_indices(out->layers, "layer", count_layers(plan), err));
    TRY(check_indices(out->heads, "head", heads, err));
    TRY(check_indices(out->positions, "position", SIZE_MAX, err));
    for (const gander_point *point = plan->points; point < end; point++)
        if (selection_match(plan, out, point).name)
            return GANDER_OK;
    return FAIL(err, GANDER_ERROR_NOT_FOUND,
                "no hook point \"%s\" is among those chosen: choose other layers or heads",
                out->pattern);
}

/* ---- Aliases ----
 *
 * TransformerLens gives each part of a model a hook_in and a hook_out, and keeps its older names as
 * aliases. The older ones are the points' own names here. */

enum { MOST_ALIASES = 8 };

/* Names are without "blocks.L.". With a `given`, the alias applies only in layers that also have a
 * point of that name or, if it begins with "!", in layers that have none. */
typedef struct Alias {
    const char *point, *alias, *given;
} Alias;

#define ATTENTION "attn.hook_z"
#define RECURRENCE "linear_attn.hook_state"
#define DELTA_NET "linear_attn.hook_beta"
#define MAMBA "linear_attn.hook_dt"
#define RWKV "attn.r_proj.hook_out"
#define GATED "mlp.hook_pre_linear"
#define CROSS "cross_attn.hook_z"
#define LATENT "attn.hook_kv_latent"

static const Alias aliases[] = {
    {"hook_embed", "embed.hook_out"},
    {"ln_final.hook_out", "unembed.hook_in"},
    {"decoder_final_ln.hook_out", "unembed.hook_in"},
    {"hook_unembed", "unembed.hook_out"},

    {"hook_resid_pre", "hook_in"},
    {"hook_resid_mid", "ln2.hook_in"},
    {"hook_resid_post", "hook_out"},
    {"ln2.hook_out", "mlp.hook_in", "!" CROSS},
    {"ln3.hook_out", "mlp.hook_in"},
    {"hook_resid_mid_cross", "ln3.hook_in"},
    {"ln2.hook_out", "cross_attn.hook_in", CROSS},
    {"hook_cross_attn_out", "cross_attn.hook_out"},
    {"hook_mlp_out", "mlp.hook_out"},

    {"mlp.hook_pre", "mlp.gate.hook_out", GATED},
    {"mlp.hook_pre_linear", "mlp.in.hook_out"},
    {"mlp.hook_post", "mlp.out.hook_in", GATED},
    {"hook_mlp_out", "mlp.out.hook_out", GATED},
    {"mlp.hook_router_logits", "mlp.gate.hook_out"},
    {"mlp.hook_expert_indices", "mlp.gate.hook_expert_indices"},
    {"mlp.shared_expert.hook_pre", "mlp.shared_experts.hook_pre"},
    {"mlp.shared_expert.hook_pre_linear", "mlp.shared_experts.hook_pre_linear"},
    {"mlp.shared_expert.hook_post", "mlp.shared_experts.hook_post"},

    {"ln1.hook_out", "attn.hook_in", ATTENTION},
    {"attn.hook_q", "attn.q.hook_out", "!" LATENT},
    {"attn.hook_k", "attn.k.hook_out", "!" LATENT},
    {"attn.hook_v", "attn.v.hook_out", "!" LATENT},
    {"attn.hook_q_normed", "attn.q_norm.hook_out"},
    {"attn.hook_k_normed", "attn.k_norm.hook_out"},
    {"attn.hook_z", "attn.o.hook_in"},
    {"hook_attn_out", "attn.o.hook_out", ATTENTION},
    {"hook_attn_out", "attn.hook_out"},

    {"ln1.hook_out", "linear_attn.hook_in", RECURRENCE},
    {"hook_attn_out", "linear_attn.hook_out", RECURRENCE},
    {"ln1.hook_out", "linear_attn.hook_linear_attn_in", DELTA_NET},
    {"hook_attn_out", "linear_attn.hook_linear_attn_out", DELTA_NET},
    {"hook_attn_out", "linear_attn.hook_ssm_out", DELTA_NET},
    {"linear_attn.hook_q", "linear_attn.hook_ssm_C", DELTA_NET},
    {"linear_attn.hook_k", "linear_attn.hook_ssm_B", DELTA_NET},
    {"linear_attn.hook_beta", "linear_attn.hook_ssm_write"},
    {"linear_attn.hook_log_decay", "linear_attn.hook_ssm_decay", DELTA_NET},
    {"hook_attn_out", "linear_attn.hook_ssm_out", MAMBA},
    {"linear_attn.hook_q", "linear_attn.hook_ssm_C", MAMBA},
    {"linear_attn.hook_k", "linear_attn.hook_ssm_B", MAMBA},
    {"linear_attn.hook_dt", "linear_attn.hook_ssm_dt"},

    {"ln1.hook_in", "attn_norm.hook_in", RWKV},
    {"ln1.hook_scale", "attn_norm.hook_scale", RWKV},
    {"ln1.hook_normalized", "attn_norm.hook_normalized", RWKV},
    {"ln1.hook_out", "attn_norm.hook_out", RWKV},
    {"ln1.hook_out", "attn.hook_in", RWKV},
    {"hook_attn_out", "attn.o_proj.hook_out", RWKV},
    {"hook_resid_mid", "ffn_norm.hook_in", RWKV},
    {"ln2.hook_out", "ffn_norm.hook_out", RWKV},
    {"ln2.hook_out", "ffn.hook_in", RWKV},
    {"mlp.hook_pre", "ffn.key.hook_out", RWKV},
    {"mlp.hook_pre", "ffn.hook_pre", RWKV},
    {"mlp.hook_post", "ffn.value.hook_in", RWKV},
    {"mlp.hook_post", "ffn.hook_post", RWKV},
    {"hook_mlp_out", "ffn.value.hook_out", "linear_attn.hook_kk"},
    {"hook_mlp_out", "ffn.hook_out", RWKV},
};

/* What follows "blocks.L.", or the like for another stack. */
static const char *local_name(const gander_point *point)
{
    const char *name = point->token.name;
    return point->layer == NO_LAYER ? name : strchr(strchr(name, '.') + 1, '.') + 1;
}

static bool holds(const gander_point *first, const gander_point *end, const char *given)
{
    bool absent = given && *given == '!';
    for (; given && first < end; first++)
        if (strcmp(local_name(first), given + absent) == 0)
            return !absent;
    return !given || absent;
}

/* `first` and `end` bound the points of its layer. */
static void alias_point(Plan *p, gander_point *point, const gander_point *first,
                        const gander_point *end)
{
    const char *found[MOST_ALIASES], *name = local_name(point);
    int prefix = (int)(name - point->token.name);
    size_t count = 0;
    for (const Alias *a = aliases; a < aliases + COUNT_OF(aliases) && count < MOST_ALIASES; a++)
        if (strcmp(a->point, name) == 0 && holds(first, end, a->given))
            found[count++] = plan_name(p, "%.*s%s", prefix, point->token.name, a->alias);
    const char **kept = count ? arena_alloc(&p->names, count, sizeof *kept) : NULL;
    p->out_of_memory |= count && !kept;
    if (!kept)
        return;
    point->aliases = memcpy(kept, found, count * sizeof *kept);
    point->n_aliases = count;
}

gander_status add_aliases(Plan *plan, gander_error *err)
{
    gander_point *end = plan->points, *last = plan->points + plan->n_points;
    for (gander_point *first = end; first < last; first = end) {
        while (end < last && end->layer == first->layer)
            end++;
        for (gander_point *point = first; point < end; point++)
            alias_point(plan, point, first, end);
    }
    return plan->out_of_memory ? FAIL_MEMORY(err) : GANDER_OK;
}
