/* What a query sees: all of a whole input where attention has no mask, and never a NaN that is
 * later, before its window, or in a block that it did not choose. */
#include "rig.h"

#include <math.h>
#include <string.h>

enum { TOKENS = 100, HEADS = 3, SIZE = 40, WIDTH = HEADS * SIZE };
enum { NAN_TOKEN = 41, WINDOW = 30, BLOCK = 4, CHOSEN = 3 };
typedef enum View { ENCODER, CROSS, WINDOWED, SPARSE } View;

/* Only the keys and values have the rig's NaN. All blocks tie, so the first are chosen. */
static Value attention(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value kv = rig_input(rig, SIZE, 0, 1);
    rig->nan_token = 0;
    AttentionOptions options = {HEADS, 0.5f, .unmasked = s.variant == ENCODER, .block_size = BLOCK};
    if (s.variant == ENCODER)
        options.position_bias = rig_vector(rig, (size_t)HEADS * 9, 0, 2);
    if (s.variant == SPARSE) {
        Value ones = rig_input(rig, 2, 1, 0);
        options.chosen_blocks = op_choose_blocks(p, ones, ones, BLOCK, CHOSEN);
    }
    p->cache_group = s.variant == CROSS ? SOURCE_GROUP : 0;
    Cached cached = op_cache(p, kv, kv, 1, s.variant == WINDOWED ? WINDOW : 0);
    return op_attend(p, rig_input(rig, WIDTH, 0, 2), cached, options);
}

static void open_view(Rig *rig, const Check *c, DataType cache_type, size_t threads, View view,
                      size_t nan_token)
{
    rig_open(rig, c->isa, GANDER_PRECISION_FAST, threads, TOKENS);
    rig->device.cache_type = cache_type;
    rig->nan_token = nan_token;
    rig_compile(rig, attention(rig, (Shape){.variant = (int)view}));
}

static void check_whole_input(Check *c, DataType cache_type, View view)
{
    Rig ref, batched, alone;
    const float *want = rig_define(&ref, &(Case){"", attention, {.variant = (int)view}, TOKENS});
    open_view(&batched, c, cache_type, 1, view, 0);
    open_view(&alone, c, cache_type, 3, view, 0);
    const float *got = rig_run(&batched, (size_t[]){TOKENS, TOKENS});
    double error = nmse(got, want, (size_t)SEQUENCES * TOKENS * WIDTH);
    double bound = cache_type == TYPE_F32    ? 1e-12
                   : cache_type == TYPE_Q8_0 ? 5e-4
                   : rounds_to_bf16(c->isa)  ? 1e-4
                                             : 2e-6;
    expect(c, error < bound, "view %d of cache type %d: NMSE %.1e", view, cache_type, error);
    expect(c,
           memcmp((const void *)rig_run(&alone, (size_t[]){TOKENS, 0}), (const void *)got,
                  sizeof *got * TOKENS * WIDTH) == 0,
           "view %d of cache type %d: other bits alone", view, cache_type);
    rig_close(&ref);
    rig_close(&batched);
    rig_close(&alone);
}

static void check_unseen_nan(Check *c, DataType cache_type, View view)
{
    Rig clean, spoilt;
    open_view(&clean, c, cache_type, 1, view, 0);
    open_view(&spoilt, c, cache_type, 1, view, NAN_TOKEN);
    const float *want = rig_run(&clean, (size_t[]){TOKENS, 0});
    const float *got = rig_run(&spoilt, (size_t[]){TOKENS, 0});
    /* The NaN's block is the tail until its last token completes it. */
    size_t end = view == WINDOWED ? NAN_TOKEN + WINDOW : round_up(NAN_TOKEN, BLOCK) - 1, wrong = 0;
    for (size_t t = 0; t < TOKENS; t++, got += WIDTH, want += WIDTH)
        wrong += t >= NAN_TOKEN && t < end
                     ? all_finite(got, WIDTH)
                     : memcmp((const void *)got, (const void *)want, WIDTH * sizeof *got) != 0;
    expect(c, wrong == 0, "view %d of cache type %d: a NaN is wrongly seen or missed by %zu tokens",
           view, cache_type, wrong);
    rig_close(&clean);
    rig_close(&spoilt);
}

void check_views(Check *c)
{
    static const DataType types[] = {TYPE_F32, TYPE_F16, TYPE_Q8_0};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        check_whole_input(c, types[i], ENCODER);
        check_whole_input(c, types[i], CROSS);
        check_unseen_nan(c, types[i], WINDOWED);
        check_unseen_nan(c, types[i], SPARSE);
    }
}
