/* TransformerLens gives each part of a model a hook_in and a hook_out, and keeps its older names as
 * aliases. The older ones are the points' own names here. */
#include "hooks/names.h"

#include <string.h>

enum { MOST_ALIASES = 8 };

/* Within a layer, or outside all. It holds where there is also a point named `given`, or if that
 * begins with "!", where there is none. */
typedef struct Alias {
    const char *point, *alias, *given;
} Alias;

#define ATTENTION "attn.hook_z"
#define RECURRENCE "linear_attn.hook_state"
#define DELTA_NET "linear_attn.hook_beta"
#define RWKV "attn.r_proj.hook_out"
#define GATED "mlp.hook_pre_linear"
#define LATENT "attn.hook_kv_latent"

static const Alias aliases[] = {
    {"hook_embed", "embed.hook_out"},
    {"ln_final.hook_out", "unembed.hook_in"},
    {"hook_unembed", "unembed.hook_out"},

    {"hook_resid_pre", "hook_in"},
    {"hook_resid_mid", "ln2.hook_in"},
    {"hook_resid_post", "hook_out"},
    {"ln2.hook_out", "mlp.hook_in"},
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

/* What follows "blocks.L.". */
static const char *local_name(const gander_point *point)
{
    const char *name = point->token.name;
    return point->layer == NO_LAYER ? name : strchr(name + strlen("blocks."), '.') + 1;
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
