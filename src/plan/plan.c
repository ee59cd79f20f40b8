#include "plan/plan.h"

#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Counts the Values with which an op's struct begins, given the last of them. */
#define UP_TO(last) ((offsetof(Op, last) - offsetof(Op, inputs)) / sizeof(Value) + 1)

const OpTraits *op_traits(const Op *op)
{
    static const OpTraits traits[] = {
        [OP_EMBED] = {"embed", 0, .row_wise = true},
        [OP_LOOKUP] = {"lookup", 0, .row_wise = true},
        [OP_RMS_NORM] = {"rms_norm", UP_TO(norm.x), .row_wise = true},
        [OP_LAYER_NORM] = {"layer_norm", UP_TO(norm.x), .row_wise = true},
        [OP_MATMUL] = {"matmul", UP_TO(matmul.residual), .multiplies = true},
        [OP_BIAS] = {"bias", UP_TO(by_vector.x), .row_wise = true},
        [OP_SCALE] = {"scale", UP_TO(by_vector.x), .row_wise = true},
        [OP_GATHER] = {"gather", UP_TO(by_vector.x), .row_wise = true},
        [OP_TIMES] = {"times", UP_TO(times.x), .row_wise = true},
        [OP_SCALE_HEADS] = {"scale_heads", UP_TO(scale_heads.factors), .row_wise = true},
        [OP_SLICE] = {"slice", UP_TO(slice.x), .row_wise = true},
        [OP_SUM_HEADS] = {"sum_heads", UP_TO(sum.x), .row_wise = true},
        [OP_SUM_PARTS] = {"sum_parts", UP_TO(sum.x), .row_wise = true},
        [OP_ACTIVATE] = {"activate", UP_TO(activate.x), .row_wise = true},
        [OP_ADD] = {"add", UP_TO(binary.b), .row_wise = true},
        [OP_MULTIPLY] = {"multiply", UP_TO(binary.b), .row_wise = true},
        [OP_LERP] = {"lerp", UP_TO(lerp.fraction), .row_wise = true},
        [OP_TILE_HEADS] = {"tile_heads", UP_TO(tile_heads.x), .row_wise = true},
        [OP_ANGLES] = {"angles", 0, .row_wise = true},
        [OP_ROPE] = {"rope", UP_TO(rope.angles), .row_wise = true},
        [OP_CACHE_WRITE] = {"cache_write", UP_TO(cache_write.values), .row_wise = true,
                            .state = STATE_CACHE},
        [OP_CHOOSE_BLOCKS] = {"choose_blocks", UP_TO(choose_blocks.cache_write),
                              .reads_other_rows = true},
        [OP_ATTENTION] = {"attention", UP_TO(attention.chosen_blocks), .reads_other_rows = true},
        [OP_LATENT_ATTENTION] = {"latent_attention", UP_TO(attention.rotated_queries),
                                 .reads_other_rows = true},
        [OP_SHIFT_MIX] = {"shift_mix", UP_TO(shift_mix.x), .row_wise = true,
                          .reads_other_rows = true, .state = STATE_WINDOW},
        [OP_CONVOLVE] = {"convolve", UP_TO(convolve.x), .reads_other_rows = true,
                         .state = STATE_WINDOW},
        [OP_RWKV7_KEYS] = {"rwkv7_keys", UP_TO(rwkv7_keys.rate), .row_wise = true},
        [OP_WKV_BONUS] = {"wkv_bonus", UP_TO(wkv_bonus.v), .row_wise = true},
        [OP_RECURRENCE] = {"recurrence", UP_TO(recurrence.erase_key), .reads_other_rows = true,
                           .state = STATE_MATRIX},
        [OP_ROUTE] = {"route", UP_TO(route.logits), .row_wise = true},
        [OP_EXPERTS] = {"experts", UP_TO(matmul.chosen), .multiplies = true},
        [OP_COMBINE] = {"combine", UP_TO(combine.shares), .row_wise = true},
        [OP_SELECT] = {"select", UP_TO(select.x), .row_wise = true, .reads_other_rows = true},
        [OP_TAP] = {"tap", MAX_OPERANDS},
    };
    return &traits[op->kind];
}

Activation op_activation(const Op *op)
{
    return op_traits(op)->multiplies ? op->matmul.activation
           : op->kind == OP_ACTIVATE ? op->activate.activation
           : op->kind == OP_CONVOLVE ? op->convolve.activation
                                     : ACT_NONE;
}

void plan_begin(Plan *p, const bool *hooked)
{
    *p = (Plan){.hooked = hooked, .layer = NO_LAYER, .stack = "blocks"};
    plan_add_value(p, 0); /* NO_VALUE */
}

void plan_keep_only_points(Plan *p)
{
    p->n_ops = p->n_caches = p->n_cache_groups = p->n_probes = p->cache_group = 0;
    p->n_values = min_size(p->n_values, 1); /* NO_VALUE stays. */
    p->layer = NO_LAYER;
    p->in_encoder = false;
}

void plan_keep_pass(Plan *p, size_t pass)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < p->n_ops; i++)
        if (p->ops[i].pass == pass)
            p->ops[n_kept++] = p->ops[i];
    p->n_ops = n_kept;
}

void plan_free(Plan *p)
{
    free(p->ops);
    free(p->values);
    free(p->slot_tensors);
    free(p->caches);
    free(p->points);
    free(p->probes);
    arena_free(&p->names);
    *p = (Plan){0};
}

Value plan_add_value(Plan *p, size_t width)
{
    p->out_of_memory = p->out_of_memory || !RESERVE(p->values, p->value_capacity, p->n_values + 1);
    if (p->out_of_memory)
        return NO_VALUE;
    p->values[p->n_values] = (ValueInfo){.width = width};
    return (Value)p->n_values++;
}

void plan_add_op(Plan *p, const Op *op)
{
    p->out_of_memory = p->out_of_memory || !RESERVE(p->ops, p->op_capacity, p->n_ops + 1);
    if (p->out_of_memory)
        return;
    p->ops[p->n_ops] = *op;
    p->ops[p->n_ops].layer = p->layer;
    p->ops[p->n_ops].pass = p->pass;
    p->ops[p->n_ops++].journal = p->journal_floats;
    FOR_EACH_INPUT (x, op)
        p->journal_floats += op_writes_slot(op) ? plan_width(p, *x) : 0;
}

const char *plan_name(Plan *p, const char *format, ...)
{
    char name[96];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    const char *kept = arena_string(&p->names, name, strlen(name));
    p->out_of_memory |= !kept;
    return kept;
}

static void print_attention(TextBuffer *out, const Cache *cache, const AttentionOp *op)
{
    if (cache->window)
        text_buffer_printf(out, " window %zu", cache->window);
    if (op->chosen_blocks)
        text_buffer_printf(out, " blocks of %zu", op->block_size);
    text_buffer_printf(out, "%s%s%s", cache->group == SOURCE_GROUP ? " source" : "",
                       op->unmasked ? " unmasked" : "", op->position_bias ? " position_bias" : "");
}

static void print_op(TextBuffer *out, const Plan *p, const Op *op)
{
    static const char *const activations[ACT_COUNT] = {
        NULL,           "sigmoid",  "tanh", "silu", "relu_squared", "rwkv7_decay",
        "negative_exp", "softplus", "relu", "gelu", "signed_sqrt",  "gelu_erf",
    };
    static const char *const rule_bits[] = {"decay_per_head", "erase_key", "erase_delta",
                                            "reads_first", "write_rate"};
    const OpTraits *traits = op_traits(op);
    text_buffer_printf(out, "%4zu %-6s", op->stage, op->rows == ROWS_ALL ? "all" : "wanted");
    FOR_EACH_RESULT (x, op)
        text_buffer_printf(out, " v%u[%zu]", *x, plan_width(p, *x));
    text_buffer_printf(out, " = %s", traits->name);
    FOR_EACH_INPUT (x, op)
        text_buffer_printf(out, " %sv%u",
                           traits->multiplies && x == &op->matmul.residual ? "+" : "", *x);
    if (traits->multiplies)
        text_buffer_printf(out, " %s%s", type_info(op->matmul.matrix->type)->name,
                           op->matmul.bias ? " bias" : "");
    if (op_activation(op))
        text_buffer_printf(out, " %s", activations[op_activation(op)]);
    for (size_t i = 0; op->kind == OP_RECURRENCE && i < COUNT_OF(rule_bits); i++)
        if (op->recurrence.rule >> i & 1)
            text_buffer_printf(out, " %s", rule_bits[i]);
    if (op->kind == OP_TIMES)
        text_buffer_printf(out, " %g", op->times.factor);
    if (op->kind == OP_SLICE)
        text_buffer_printf(out, " %zu:%zu", op->slice.first, op->slice.first + op->slice.count);
    if (op->kind == OP_CONVOLVE && op->convolve.dilation > 1)
        text_buffer_printf(out, " dilation %zu", op->convolve.dilation);
    if (op->kind == OP_ATTENTION)
        print_attention(out, &p->caches[op->attention.cache], &op->attention);
    if (op->kind == OP_TAP && port_name(p, op))
        text_buffer_printf(out, " %s", port_name(p, op));
    else if (op->kind == OP_TAP)
        text_buffer_printf(out, " %s", p->points[p->probes[op->tap.probe].points[0]].token.name);
    append_string(out, "\n");
}

char *plan_print(const Plan *p)
{
    TextBuffer out = {0};
    for (size_t i = 0; i < p->n_ops; i++)
        print_op(&out, p, &p->ops[i]);
    return text_buffer_release(&out);
}
