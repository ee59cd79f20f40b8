#include "models/blocks/streams.h"

#include "models/loading/settings.h"

#include <stdio.h>

Reading streams_read(Plan *p, const StreamMixer *w, const char *name, Value streams)
{
    char read[48], write[48], out[48];
    snprintf(read, sizeof read, "%s.hook_stream_read", name);
    snprintf(write, sizeof write, "%s.hook_stream_write", name);
    snprintf(out, sizeof out, "%s.hook_out", name);

    float mean = 1 / (float)w->count;
    Value normed = op_rms_norm(p, streams, w->norm, w->count, w->epsilon);
    Value low = op_activate(p, ACT_SILU, op_times(p, op_matmul(p, w->down, normed), mean));
    Value gates = op_activate(p, ACT_SIGMOID, op_matmul(p, w->up, low));
    Value gated = op_multiply(p, tap_parts(p, read, gates, w->count, 0), normed);
    Reading reading = {tap(p, out, op_times(p, op_sum_parts(p, gated, w->count), mean))};
    if (w->inject) {
        Value logits = op_times(p, op_matmul(p, w->inject, normed), mean);
        reading.shares = tap(p, write, op_times(p, op_activate(p, ACT_SIGMOID, logits), 2));
    }
    return reading;
}

Value streams_write(Plan *p, Value streams, Reading reading, Value result)
{
    Value copies = op_repeat(p, result, plan_width(p, reading.shares));
    return op_add(p, streams, op_scale_heads(p, copies, reading.shares));
}

/* With fewer than 8 bits in these matrices, a model writes fluently but ignores its prompt. */
/* clang-format off */
#define SELF StreamMixer
#define READS(hf, gguf) \
    VECTOR(norm.gain, all, {hf ".hc_norm.weight", gguf "_norm.weight"}, \
           WEIGHT_GAIN | WEIGHT_CENTERED), \
    MATRIX(down, ROLE_SENSITIVE, rank, all, \
           {hf ".input_mix_weight_down.weight", gguf "_down.weight"}), \
    MATRIX(up, ROLE_SENSITIVE, all, rank, {hf ".input_mix_weight_up.weight", gguf "_up.weight"})
#define READS_AND_WRITES(hf, gguf) \
    READS(hf, gguf), \
    MATRIX(inject, ROLE_SENSITIVE, count, all, \
           {hf ".block_inject_weight.weight", gguf "_inject.weight"})
#define MERGED(gguf) {{NULL, gguf "_down_inject.weight"}, PARTS(FIELD(down), FIELD(inject))}

static const WeightSpec attention_rows[] = {READS_AND_WRITES("attn_hyper_connection", "hc_attn")};
static const WeightSpec ffn_rows[] = {READS_AND_WRITES("mlp_hyper_connection", "hc_ffn")};
static const WeightSpec final_rows[] = {READS("model.hyper_connection_mixer", "output_hc")};
static const WeightSpec draft_rows[] = {READS("hyper_connection_mixer", "nextn.hc_head")};
static const Fusion attention_fusions[] = {MERGED("hc_attn")}, ffn_fusions[] = {MERGED("hc_ffn")};
/* clang-format on */

const WeightTable attention_mixer_weights = {TABLE(attention_rows), TABLE(attention_fusions)};
const WeightTable feed_forward_mixer_weights = {TABLE(ffn_rows), TABLE(ffn_fusions)};
const WeightTable final_mixer_weights = {TABLE(final_rows)};
const WeightTable draft_mixer_weights = {TABLE(draft_rows)};

gander_status streams_configure(Network *n, StreamMixer *w, gander_error *err)
{
    TRY(setting_count(n, "hyper_connection.count", "hc_count", &w->count, err));
    TRY(setting_count(n, "hyper_connection.low_rank", "hc_lowrank", &w->rank, err));
    if (w->count < 2 || w->count > MAX_STREAMS)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting %s is %zu; gander runs %s only with 2 to %d residual streams",
                    is_gguf(n) ? "hyper_connection.count" : "hc_count", w->count,
                    n->architecture->name, MAX_STREAMS);
    n->streams = w->count;
    w->all = w->count * n->width;
    w->epsilon = n->epsilon;
    return GANDER_OK;
}
