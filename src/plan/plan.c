#include "plan/plan.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const OpTraits *op_traits(OpKind kind)
{
    static const OpTraits traits[] = {
        [OP_EMBED] = {"embed", .row_wise = true},
        [OP_RMS_NORM] = {"rms_norm", .row_wise = true},
        [OP_LAYER_NORM] = {"layer_norm", .row_wise = true},
        [OP_SHIFT_MIX] = {"shift_mix", .row_wise = true, .reads_other_rows = true,
                          .has_effect = true, .writes_slot = true},
        [OP_MATMUL] = {"matmul"},
        [OP_BIAS] = {"bias", .row_wise = true},
        [OP_SCALE] = {"scale", .row_wise = true},
        [OP_ACTIVATE] = {"activate", .row_wise = true},
        [OP_ADD] = {"add", .row_wise = true},
        [OP_MULTIPLY] = {"multiply", .row_wise = true},
        [OP_LERP] = {"lerp", .row_wise = true},
        [OP_TILE_HEADS] = {"tile_heads", .row_wise = true},
        [OP_ANGLES] = {"angles", .row_wise = true},
        [OP_ROPE] = {"rope", .row_wise = true},
        [OP_CACHE_WRITE] = {"cache_write", .row_wise = true, .has_effect = true},
        [OP_ATTENTION] = {"attention", .reads_other_rows = true},
        [OP_RWKV7_KEYS] = {"rwkv7_keys", .row_wise = true},
        [OP_WKV7] = {"wkv7", .reads_other_rows = true, .has_effect = true, .writes_slot = true},
        [OP_WKV_BONUS] = {"wkv_bonus", .row_wise = true},
        [OP_LATENT_ATTENTION] = {"latent_attention", .reads_other_rows = true},
        [OP_CONVOLVE] = {"convolve", .reads_other_rows = true, .has_effect = true,
                         .writes_slot = true},
        [OP_WKV6] = {"wkv6", .reads_other_rows = true, .has_effect = true, .writes_slot = true},
        [OP_DELTA_RULE] = {"delta_rule", .reads_other_rows = true, .has_effect = true,
                           .writes_slot = true},
        [OP_ROUTE] = {"route", .row_wise = true},
        [OP_EXPERTS] = {"experts"},
        [OP_COMBINE] = {"combine", .row_wise = true},
        [OP_SELECT] = {"select", .row_wise = true, .reads_other_rows = true},
        [OP_TAP] = {"tap", .has_effect = true},
    };
    return &traits[kind];
}

void plan_begin(Plan *p, const bool *hooked)
{
    *p = (Plan){.hooked = hooked, .layer = NO_LAYER};
    plan_add_value(p, 0); /* NO_VALUE */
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
    p->ops[p->n_ops++].journal = p->journal_floats;
    for (size_t i = 0; op_traits(op->kind)->writes_slot && i < MAX_OPERANDS; i++)
        p->journal_floats += plan_width(p, op->in[i]);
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

static void print_op(FILE *out, const Plan *p, const Op *op)
{
    static const char *const activations[ACT_COUNT] = {
        NULL, "sigmoid", "tanh", "silu", "relu_squared", "rwkv7_decay", "negative_exp", "softplus",
    };
    fprintf(out, "%4zu %-6s", op->stage, op->rows == ROWS_ALL ? "all" : "wanted");
    for (size_t i = 0; i < MAX_OPERANDS && op->out[i]; i++)
        fprintf(out, " v%u[%zu]", op->out[i], plan_width(p, op->out[i]));
    fprintf(out, " = %s", op_traits(op->kind)->name);
    for (size_t i = 0; i < MAX_OPERANDS && op->in[i]; i++)
        fprintf(out, " %sv%u", op->kind == OP_MATMUL && i ? "+" : "", op->in[i]);
    if (op->kind == OP_MATMUL || op->kind == OP_EXPERTS)
        fprintf(out, " %s%s", type_info(op->weight[0]->type)->name, op->weight[1] ? " bias" : "");
    if (op->activation)
        fprintf(out, " %s", activations[op->activation]);
    if (op->kind == OP_TAP)
        fprintf(out, " %s", p->points[p->probes[op->slot].points[0]].token.name);
    fputc('\n', out);
}

char *plan_print(const Plan *p)
{
    char *text = NULL;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return NULL;
    for (size_t i = 0; i < p->n_ops; i++)
        print_op(out, p, &p->ops[i]);
    bool failed = ferror(out);
    if (fclose(out) != 0 || failed) {
        free(text);
        return NULL;
    }
    return text;
}
