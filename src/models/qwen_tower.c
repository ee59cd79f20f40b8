/* A vision transformer over patches of pixels, in which every patch attends to all the others. A
 * merger then joins each square of patches into the embedding of one token. */
#include "models/qwen_tower.h"

#include "base/json.h"
#include "models/blocks/decoder.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>

typedef struct Layer {
    size_t width, hidden;
    Norm attention_norm, mlp_norm;
    Linear q, k, v, out, up, down;
} Layer;

typedef struct Tower {
    Patching patching;
    size_t width, heads, colours, patch_values, table_rows, joined_width;
    /* A patch is two frames of a video, and an image is both of them. */
    const Weight *first_frame, *second_frame, *patch_bias;
    Norm final_norm;
    Linear merge, project;
    Layer layers[];
} Tower;

/* ---- The forward pass ---- */

static Value norm(Plan *p, const Network *n, const char *name, Norm w, Value x)
{
    normalize(p, w, n->epsilon, x);
    return tap_norm(p, name);
}

static Value embed_patches(Plan *p, const Tower *m)
{
    Value pixels = plan_input(p, PORT_PIXELS, m->patch_values);
    Value x = linear(p, (Linear){m->first_frame, m->patch_bias}, pixels);
    x = tap(p, "visual.hook_embed", op_add(p, x, op_matmul(p, m->second_frame, pixels)));
    return op_add(p, x, tap(p, "visual.hook_pos_embed", plan_input(p, PORT_PLACES, m->width)));
}

static Value add_attention(Plan *p, const Network *n, const Layer *w, Cached cache, Value x)
{
    const Tower *m = n->model;
    size_t size = m->patching.head_size;
    Value angles = plan_input(p, PORT_ANGLES, size);
    Value u = norm(p, n, "ln1", w->attention_norm, x);
    Value q = tap_heads(p, "attn.hook_q", linear(p, w->q, u), m->heads);
    Value k = tap_heads(p, "attn.hook_k", linear(p, w->k, u), m->heads);
    Value v = tap_heads(p, "attn.hook_v", linear(p, w->v, u), m->heads);
    q = tap_heads(p, "attn.hook_rot_q", op_rope(p, q, angles, m->heads), m->heads);
    k = tap_heads(p, "attn.hook_rot_k", op_rope(p, k, angles, m->heads), m->heads);
    op_cache_again(p, cache, k, v);
    plan_output(p, PORT_QUERIES, q);
    plan_output(p, PORT_RESIDUAL, x);

    plan_next_pass(p); /* No patch can attend until all have their keys in the cache. */
    x = plan_input(p, PORT_RESIDUAL, m->width);
    q = plan_input(p, PORT_QUERIES, m->width);
    Value z = op_attend(p, q, cache, (AttentionOptions){m->heads, 1 / sqrtf((float)size)});
    z = tap_heads(p, "attn.hook_z", z, m->heads);
    tap_results(p, "attn.hook_result", w->out.matrix, NULL, z, m->heads, m->heads);
    return add_mixer(p, x, linear(p, w->out, z));
}

static Value add_mlp(Plan *p, const Network *n, const Layer *w, Value x)
{
    Value pre = tap(p, "mlp.hook_pre", linear(p, w->up, norm(p, n, "ln2", w->mlp_norm, x)));
    Value post = tap(p, "mlp.hook_post", op_activate(p, ACT_GELU, pre));
    return add_feed_forward(p, x, linear(p, w->down, post));
}

/* A pass attends to one layer's keys while it writes the next one's, so two caches take turns. */
static Value forward(Plan *p, const Network *n)
{
    const Tower *m = n->model;
    Cached caches[2];
    for (p->layer = 0; p->layer < 2; p->layer++)
        caches[p->layer] = source_cache(p, m->heads, m->patching.head_size, m->patching.head_size);
    p->layer = NO_LAYER;
    p->stack = "visual.blocks";
    p->in_encoder = true;

    Value x = embed_patches(p, m);
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = add_attention(p, n, w, caches[p->layer % 2], tap(p, "hook_resid_pre", x));
        x = add_mlp(p, n, w, x);
    }
    p->layer = NO_LAYER;
    plan_output(p, PORT_RESIDUAL, norm(p, n, "visual.ln_final", m->final_norm, x));

    plan_next_pass(p); /* A token's patches are consecutive, so their rows read as one. */
    x = linear(p, m->merge, plan_input(p, PORT_RESIDUAL, m->joined_width));
    plan_output(p, PORT_EMBEDDINGS, linear(p, m->project, op_activate(p, ACT_GELU_ERF, x)));
    return NO_VALUE;
}

/* ---- Weights ----
 *
 * An error in the tower reaches every token of the image, so no mix gives it fewer than 8 bits. */

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
#define LAYER_NORM(norm, hf, gguf) \
    VECTOR(norm.gain, width, {hf ".weight", gguf ".weight"}, WEIGHT_GAIN), \
    VECTOR(norm.bias, width, {hf ".bias", gguf ".bias"})
#define AFFINE(field, rows, columns, hf, gguf) \
    MATRIX(field.matrix, ROLE_MATRIX, rows, columns, {hf ".weight", gguf ".weight"}, \
           WEIGHT_PRECISE), \
    VECTOR(field.bias, rows, {hf ".bias", gguf ".bias"})
#define FUSED(field) \
    MATRIX(field.matrix, ROLE_MATRIX, width, width, {NULL}, WEIGHT_PRECISE), \
    VECTOR(field.bias, width, {NULL})
/* NOLINTEND(bugprone-macro-parentheses) */
/* NOLINTEND(bugprone-macro-parentheses) */

#define SELF Layer
static const WeightSpec layer_rows[] = {
    LAYER_NORM(attention_norm, "norm1", "ln1"),
    FUSED(q), FUSED(k), FUSED(v),
    AFFINE(out, width, width, "attn.proj", "attn_out"),
    LAYER_NORM(mlp_norm, "norm2", "ln2"),
    AFFINE(up, hidden, width, "mlp.linear_fc1", "ffn_up"),
    AFFINE(down, width, hidden, "mlp.linear_fc2", "ffn_down"),
};

static const Fusion layer_fusions[] = {
    {{"attn.qkv.weight", "attn_qkv.weight"},
     PARTS(FIELD(q.matrix), FIELD(k.matrix), FIELD(v.matrix))},
    {{"attn.qkv.bias", "attn_qkv.bias"}, PARTS(FIELD(q.bias), FIELD(k.bias), FIELD(v.bias))},
};
static const WeightTable layer_weights = {TABLE(layer_rows), TABLE(layer_fusions)};
#undef SELF

#define SELF Tower
#define FRAME(field, gguf) \
    MATRIX(field, ROLE_UNQUANTISED, width, patch_values, {NULL, gguf}, WEIGHT_FILTERS)

static const WeightSpec end_rows[] = {
    FRAME(first_frame, "v.patch_embd.weight"),
    FRAME(second_frame, "v.patch_embd.weight.1"),
    VECTOR(patch_bias, width, {"model.visual.patch_embed.proj.bias", "v.patch_embd.bias"}),
    MATRIX(patching.table, ROLE_UNQUANTISED, table_rows, width,
           {"model.visual.pos_embed.weight", "v.position_embd.weight"}),
    LAYER_NORM(final_norm, "model.visual.merger.norm", "v.post_ln"),
    AFFINE(merge, joined_width, joined_width, "model.visual.merger.linear_fc1", "mm.0"),
    AFFINE(project, patching.out_width, joined_width, "model.visual.merger.linear_fc2", "mm.2"),
};

static const Fusion end_fusions[] = {
    {{"model.visual.patch_embed.proj.weight"}, PARTS(FIELD(first_frame), FIELD(second_frame)),
     IN_GROUPS(2, colours), .side_by_side = true},
};
static const WeightTable end_weights = {TABLE(end_rows), TABLE(end_fusions),
                                        .head_size = SIZE(patching.patch_side)};

static const Layout layouts[] = {
    {"Hugging Face", "model.visual.pos_embed.weight", NAMING_HF,
     .renames = {{"model.layers.", "model.visual.blocks."}}},
    {"Hugging Face (base model)", "visual.pos_embed.weight", NAMING_HF,
     .renames = {{"model.layers.", "model.visual.blocks."}, {"model.", ""}}},
    {"GGUF", "v.post_ln.weight", NAMING_GGUF, .renames = {{"blk.", "v.blk."}}},
};
/* clang-format on */

/* ---- Settings ---- */

/* Qwen3-VL has the same tower, but also adds some of its layers' results to the text model's. */
static gander_status refuse_deepstack(Network *n, gander_error *err)
{
    const char *gguf_key = "vision.is_deepstack_layers";
    const Setting *list = find_setting(n, gguf_key, "vision_config.deepstack_visual_indexes");
    for (size_t i = 0; list && list->kind == SETTING_LIST && i < list->length; i++)
        if (!is_gguf(n) || list->items[i].integer)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "this tower has deepstack layers, as Qwen3-VL's does, which gander cannot "
                        "run; use the tower that was published with the model");
    Setting *flags = arena_alloc(&n->arena, n->n_layers, sizeof *flags);
    if (!flags)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n->n_layers; i++)
        flags[i] = (Setting){SETTING_BOOL};
    note(n, gguf_key, (Setting){SETTING_LIST, n->n_layers, .items = flags});
    return GANDER_OK;
}

static gander_status refuse_variants(Network *n, gander_error *err)
{
    const char *own = "qwen3vl_merger", *projector = own;
    TRY(setting_text(n, "projector_type", NULL, &projector, err));
    if (strcmp(projector, own) != 0)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "this projector is of type \"%s\", but the model needs \"%s\"; use the mmproj "
                    "file that was published with it",
                    projector, own);
    note(n, "has_vision_encoder", (Setting){SETTING_BOOL, .integer = true});
    note(n, "use_gelu", (Setting){SETTING_BOOL, .integer = true});
    TRY(require_text(n, "vision_config.hidden_act", "gelu_pytorch_tanh", err));
    TRY(require_size(n, "vision_config.in_channels", COLOURS, err));
    return require_size(n, "vision_config.temporal_patch_size", 2, err);
}

/* GGUF gives the table's side in pixels, and calls that the size of an image. */
static gander_status read_table_side(Network *n, Patching *patching, gander_error *err)
{
    size_t rows = 2304, pixels = 0;
    TRY(setting_count(n, NULL, "vision_config.num_position_embeddings", &rows, err));
    size_t side = (size_t)sqrt((double)rows);
    if (side * side != rows)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting vision_config.num_position_embeddings is %zu, which is no "
                    "square; " CORRECT_SETTINGS,
                    rows);
    pixels = side * patching->patch_side;
    TRY(setting_count(n, "vision.image_size", NULL, &pixels, err));
    patching->table_side = divide_up(pixels, patching->patch_side);
    return GANDER_OK;
}

/* transformers' default for a size. A GGUF file or a dummy must state it. */
static size_t usual(const Network *n, size_t size)
{
    return is_gguf(n) || n->invented ? 0 : size;
}

static gander_status read_sizes(Network *n, Tower *m, Layer *each, gander_error *err)
{
    enum { LARGEST_PATCH = 256, LARGEST_MERGE = 16 };
    Patching *patching = &m->patching;
    *patching = (Patching){.patch_side = 16, .token_side = 2, .out_width = usual(n, 3584)};
    n->width = usual(n, 1152);
    each->hidden = usual(n, 4304);
    m->heads = usual(n, 16);
    TRY(setting_count(n, "vision.embedding_length", "vision_config.hidden_size", &n->width, err));
    TRY(setting_count(n, "vision.feed_forward_length", "vision_config.intermediate_size",
                      &each->hidden, err));
    TRY(setting_count(n, "vision.attention.head_count", "vision_config.num_heads", &m->heads, err));
    TRY(setting_count(n, "vision.projection_dim", "vision_config.out_hidden_size",
                      &patching->out_width, err));
    TRY(setting_count(n, "vision.patch_size", "vision_config.patch_size", &patching->patch_side,
                      err));
    TRY(setting_count(n, "vision.spatial_merge_size", "vision_config.spatial_merge_size",
                      &patching->token_side, err));
    if (patching->patch_side > LARGEST_PATCH || patching->token_side > LARGEST_MERGE ||
        n->width % (4 * m->heads))
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "no tower has patches of %zu pixels, merged by %zu, and %zu heads in a width of "
            "%zu; " CORRECT_SETTINGS,
            patching->patch_side, patching->token_side, m->heads, n->width);
    TRY(read_table_side(n, patching, err));
    m->width = each->width = n->width;
    m->colours = COLOURS;
    m->patch_values = COLOURS * patching->patch_side * patching->patch_side;
    m->table_rows = patching->table_side * patching->table_side;
    m->joined_width = patching->token_side * patching->token_side * n->width;
    patching->head_size = n->width / m->heads;
    n->epsilon = 1e-6f;
    return setting_positive(n, "vision.attention.layer_norm_epsilon", NULL, &n->epsilon, err);
}

/* Opens the image processor's settings, or leaves *out NULL. transformers has them in a file of
 * their own, or in newer saves within the whole processor's. */
static gander_status open_processor(const char *folder, Checkpoint **out, gander_error *err)
{
    static const char *const names[] = {"processor_config.json", "preprocessor_config.json"};
    gander_status status = GANDER_OK;
    for (size_t i = 0; folder && !status && !*out && i < COUNT_OF(names); i++) {
        char *path = mem_printf("%s/%s", folder, names[i]);
        json_object *file = NULL;
        status = read_optional_json(path, false, &file, err);
        json_object *settings = i == 0 ? json_member(file, "image_processor") : file;
        const char *text = !status && settings ? json_object_to_json_string(settings) : NULL;
        if (!status && settings)
            status = text ? checkpoint_open_config(text, path, out, err) : FAIL_MEMORY(err);
        json_object_put(file);
        free(path);
    }
    return status;
}

/* Reads a number for each colour, and notes them. */
static gander_status read_colours(Network *n, const Checkpoint *processor, const char *gguf_key,
                                  const char *key, float out[COLOURS], gander_error *err)
{
    const Setting *list =
        processor ? checkpoint_setting(processor, key) : find_setting(n, gguf_key, NULL);
    Setting *noted = arena_alloc(&n->arena, COLOURS, sizeof *noted);
    if (!noted)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < COLOURS; i++) {
        const Setting *item =
            list && list->kind == SETTING_LIST && list->length == COLOURS ? &list->items[i] : list;
        out[i] = !item                           ? 0.5f
                 : item->kind == SETTING_REAL    ? (float)item->real
                 : item->kind == SETTING_INTEGER ? (float)item->integer
                                                 : NAN;
        if (!isfinite(out[i]) || (out[i] == 0 && strcmp(key, "image_std") == 0))
            return FAIL(err, GANDER_ERROR_FORMAT,
                        "setting %s does not give a number for each colour; " CORRECT_SETTINGS,
                        key);
        noted[i] = (Setting){SETTING_REAL, .real = out[i]};
    }
    note(n, gguf_key, (Setting){SETTING_LIST, COLOURS, .items = noted});
    return GANDER_OK;
}

/* The processor's "edges" are areas. Published GGUF files state neither, and get those of the
 * published processors. */
static gander_status read_processing(Network *n, const Checkpoint *processor, Patching *patching,
                                     gander_error *err)
{
    patching->min_pixels = 1 << 16;
    patching->max_pixels = 1 << 24;
    if (processor) {
        TRY(checkpoint_size(processor, "size.shortest_edge", &patching->min_pixels, err));
        TRY(checkpoint_size(processor, "size.longest_edge", &patching->max_pixels, err));
        TRY(checkpoint_size(processor, "min_pixels", &patching->min_pixels, err));
        TRY(checkpoint_size(processor, "max_pixels", &patching->max_pixels, err));
    }
    TRY(setting_count(n, "vision.image_min_pixels", NULL, &patching->min_pixels, err));
    TRY(setting_count(n, "vision.image_max_pixels", NULL, &patching->max_pixels, err));
    TRY(read_colours(n, processor, "vision.image_mean", "image_mean", patching->mean, err));
    return read_colours(n, processor, "vision.image_std", "image_std", patching->deviation, err);
}

static gander_status configure_processing(Network *n, Patching *patching, gander_error *err)
{
    Checkpoint *processor = NULL;
    gander_status status =
        is_gguf(n) ? GANDER_OK : open_processor(checkpoint_folder(n->checkpoint), &processor, err);
    if (status == GANDER_OK)
        status = read_processing(n, processor, patching, err);
    checkpoint_close(processor);
    return status;
}

static gander_status load(Network *n, gander_error *err)
{
    enum { MOST_LAYERS = 256 };
    TRY(refuse_variants(n, err));
    n->n_layers = usual(n, 27);
    TRY(setting_count(n, "vision.block_count", "vision_config.depth", &n->n_layers, err));
    if (n->n_layers > MOST_LAYERS)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "its tower has %zu layers, but gander runs up to %d; check its settings",
                    n->n_layers, MOST_LAYERS);
    TRY(refuse_deepstack(n, err));
    Tower *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    Layer each = {0};
    TRY(read_sizes(n, m, &each, err));
    TRY(configure_processing(n, &m->patching, err));

    TRY(bind_block(n, &end_weights, m, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        m->layers[i] = each;
        TRY(bind_block(n, &layer_weights, &m->layers[i], i, err));
    }
    HASH_SETTINGS(n, m->heads, coarse(n->epsilon));
    for (size_t i = 0; i < COLOURS; i++)
        hash_settings(n, (float[]){m->patching.mean[i], m->patching.deviation[i]},
                      2 * sizeof(float));
    return GANDER_OK;
}

const Architecture qwen_tower_architecture = {
    "clip", .layouts = layouts, COUNT_OF(layouts), load, forward, .is_tower = true,
};
