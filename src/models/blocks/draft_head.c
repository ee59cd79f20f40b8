#include "models/blocks/draft_head.h"

#include "base/text.h"
#include "format/names.h"
#include "models/blocks/decoder.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <string.h>

/* Each stream is projected by itself, with the same matrix. */
static Value project_streams(Plan *p, const DraftHead *w, Value streams, size_t count)
{
    Value joined = NO_VALUE;
    for (size_t i = 0; i < count; i++) {
        Value stream = op_matmul(p, w->from_hidden, op_slice(p, streams, i * w->width, w->width));
        stream = op_scale(p, op_repeat(p, stream, count), w->stream_masks[i]);
        joined = i ? op_add(p, joined, stream) : stream;
    }
    return joined;
}

/* Returns what the output matrix reads, and sets *hidden to the row that a further draft takes.
 *
 * The head's layer has no hook points, since it is no block of the model. The first token has no
 * hidden row before it, so its entry in the cache means nothing, and attention skips it. */
static Value run_head(Plan *p, const Network *n, Value embedded, Value previous, Value *hidden)
{
    const DraftHead *w = n->draft_head;
    p->hides_points = true;
    p->skipped_keys = 1;
    Value token = normalize(p, w->embedding_norm, n->epsilon, embedded), x;
    previous = op_rms_norm(p, previous, w->hidden_norm, n->streams, n->epsilon);
    if (w->has_one_stream) {
        Value context = op_matmul(p, w->from_hidden, previous);
        x = op_add(p, op_matmul(p, w->from_embedding, token), context);
        x = n->architecture->draft_layer->record(p, n, x);
        *hidden = x = normalize(p, w->final_norm, n->epsilon, x);
    } else {
        x = op_repeat(p, op_matmul(p, w->from_embedding, token), n->streams);
        x = op_add(p, x, project_streams(p, w, previous, n->streams));
        *hidden = n->architecture->draft_layer->record(p, n, x);
        x = streams_read(p, &w->final_mixer, "ln_final", *hidden).input;
    }
    p->hides_points = false;
    return x;
}

void draft_head_follow(Plan *p, const Network *n, Value embedded, Value hidden)
{
    if (!n->draft_head)
        return;
    p->layer = n->n_layers;
    Value previous;
    op_shift_mix(p, DRAFT_HIDDEN, hidden, (const Weight *[]){NULL}, 1, &previous);
    Value x = run_head(p, n, embedded, previous, &hidden);
    p->layer = NO_LAYER;
    tap_on_request(p, "draft.hook_logits", op_matmul(p, n->head, x));
}

Value draft_head_step(Plan *p, const Network *n, const Weight *output)
{
    p->layer = n->n_layers;
    p->keeps_no_slot = true;
    Value hidden, previous = plan_input(p, DRAFT_HIDDEN, n->draft_head->hidden_width);
    Value x = run_head(p, n, op_embed(p, n->embedding), previous, &hidden);
    plan_output(p, DRAFT_HIDDEN, hidden);
    p->layer = NO_LAYER;
    return op_matmul(p, output, x);
}

/* A file may also give the head an embedding and an output matrix. Published ones repeat the
 * trunk's, so those serve instead. */
/* clang-format off */
#define SELF DraftHead
#define GAIN(norm, size, hf, gguf, ...) \
    VECTOR(norm.gain, size, {hf ".weight", "nextn." gguf ".weight"}, \
           WEIGHT_GAIN | WEIGHT_CENTERED, __VA_ARGS__)

static const WeightSpec rows[] = {
    GAIN(embedding_norm, width, "enorm", "enorm", ALWAYS),
    GAIN(hidden_norm, hidden_width, "hnorm", "hnorm", ALWAYS),
    MATRIX(from_embedding, ROLE_MATRIX, width, width, {"fc_embedding.weight"}),
    MATRIX(from_hidden, ROLE_MATRIX, width, width, {"fc_hidden.weight"}),
    GAIN(final_norm, width, "shared_head.norm", "shared_head_norm", WHEN(has_final_norm)),
};

#define PROJECTION "eh_proj.weight", "nextn.eh_proj.weight"
static const Fusion fusions[] = {
    {{PROJECTION}, PARTS(FIELD(from_embedding), FIELD(from_hidden)), .side_by_side = true,
     .preferred = true, WHEN(has_one_stream)},
};

#define MODULE_LAYOUT(prefix) \
    {"Hugging Face", prefix "pre_fc_norm_hidden.weight", NAMING_HF, .renames = { \
        {"model.layers.#.enorm", prefix "pre_fc_norm_embedding"}, \
        {"model.layers.#.hnorm", prefix "pre_fc_norm_hidden"}, \
        {"model.layers.#.eh_proj", prefix "fc"}, \
        {"model.layers.#.fc_", prefix "fc_"}, \
        {"model.layers.#.hyper_connection_mixer", prefix "hyper_connection_mixer"}, \
        {"model.layers.#.shared_head.norm", prefix "norm"}, \
        {"model.layers.#.", prefix "layers.0."}}}
/* clang-format on */

static const WeightTable head_weights = {TABLE(rows), TABLE(fusions)};
static const Layout module_layouts[] = {MODULE_LAYOUT("mtp."), MODULE_LAYOUT("model.mtp.")};

bool is_draft_head_file(const Checkpoint *checkpoint)
{
    size_t count;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &count);
    bool has_head = false;
    for (size_t i = 0; i < count; i++) {
        const char *name = tensors[i].name;
        if (pattern_matches("blk.0.*", name) ||
            (pattern_matches("*layers.0.*", name) && !strstr(name, "mtp.")))
            return false;
        has_head |=
            pattern_matches("*.eh_proj.weight", name) || pattern_matches("*mtp.fc*.weight", name);
    }
    return has_head;
}

static Layout choose_layout(const Network *n, const Checkpoint *checkpoint)
{
    const Architecture *a = n->architecture;
    bool is_own = checkpoint == n->checkpoint;
    if (checkpoint_container(checkpoint) == CONTAINER_GGUF && !n->invented)
        return is_own ? n->layout : *gguf_layout(a);
    if (!a->draft_layer->is_module)
        return is_own ? n->layout : a->layouts[0];
    Layout layout = module_layouts[checkpoint_tensor(checkpoint, module_layouts[1].marker) != NULL];
    layout.centers_gains = !is_own || n->layout.centers_gains;
    return layout;
}

static gander_status compare_size(const char *what, size_t theirs, size_t ours, gander_error *err)
{
    if (theirs == ours)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_ARGUMENT,
                "this draft head is for a model with %s %zu, but this model has %zu; use the head "
                "that was published with it",
                what, theirs, ours);
}

/* A GGUF of a head alone repeats the settings of the model that it was made for. */
static gander_status check_made_for(Network *n, gander_error *err)
{
    const char *name = n->architecture->name, *stated = name;
    TRY(checkpoint_string(n->checkpoint, "general.architecture", &stated, err));
    if (strcmp(stated, name) != 0)
        return FAIL(
            err, GANDER_ERROR_ARGUMENT,
            "this draft head is for a %s model, but this model is %s; use the head that was "
            "published with it",
            stated, name);
    const Setting *width = find_setting(n, "embedding_length", NULL);
    const Setting *blocks = find_setting(n, "block_count", NULL);
    const Setting *own_blocks = find_setting(n, "nextn_predict_layers", NULL);
    const Tensor *embedding = checkpoint_tensor(n->checkpoint, "token_embd.weight");
    if (width)
        TRY(compare_size("width", (size_t)width->integer, n->width, err));
    if (embedding)
        TRY(compare_size("vocabulary", embedding->shape[0], n->vocabulary, err));
    if (blocks && own_blocks)
        TRY(compare_size("layer count", (size_t)blocks->integer - (size_t)own_blocks->integer,
                         n->n_layers, err));
    return GANDER_OK;
}

static gander_status bind_streams(Network *n, DraftHead *head, gander_error *err)
{
    for (size_t i = 0; i < n->streams; i++) {
        float *mask = bind_computed(n, head->hidden_width, 0, &head->stream_masks[i]);
        if (!mask)
            return FAIL_MEMORY(err);
        for (size_t j = 0; j < n->width; j++)
            mask[i * n->width + j] = 1;
    }
    head->final_mixer = *n->final_mixer;
    return bind_block(n, &draft_mixer_weights, &head->final_mixer, n->n_layers, err);
}

/* Fine-tunes often keep the setting but lose the head, so in a file only the tensors count. */
static gander_status bind_head(Network *n, DraftHead *head, bool is_own, gander_error *err)
{
    const DraftLayer *layer = n->architecture->draft_layer;
    if (!is_own && is_gguf(n))
        TRY(check_made_for(n, err));
    const Setting *count = find_setting(n, NULL, layer->count_key);
    bool is_in_file = LAYER_TENSOR(n, n->n_layers, PROJECTION) ||
                      LAYER_TENSOR(n, n->n_layers, "fc_hidden.weight");
    if (n->invented ? !count || count->integer <= 0 : !is_in_file)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "it has no draft head for this model");
    TRY(bind_block(n, &head_weights, head, n->n_layers, err));
    if (!head->final_norm.gain)
        head->final_norm = n->final_norm;
    if (!head->has_one_stream)
        TRY(bind_streams(n, head, err));
    return layer->bind(n, err);
}

gander_status draft_head_bind(Network *n, const Checkpoint *checkpoint, gander_error *err)
{
    if (!n->architecture->draft_layer)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "%s models have no draft head",
                    n->architecture->name);
    size_t n_tensors;
    checkpoint_tensors(checkpoint, &n_tensors);
    DraftHead *head = arena_alloc(&n->arena, 1, sizeof *head);
    bool *is_used = arena_alloc(&n->arena, n_tensors + 1, sizeof *is_used);
    if (!head || !is_used)
        return FAIL_MEMORY(err);
    *head = (DraftHead){checkpoint, choose_layout(n, checkpoint), n->width, n->streams * n->width,
                        n->streams == 1};
    head->has_final_norm = n->streams > 1 ? ABSENT : n->invented ? PRESENT : IF_IN_FILE;

    /* The head is bound through a copy of the network that looks at the head's file. */
    Network with_head = *n;
    with_head.checkpoint = checkpoint;
    with_head.layout = head->layout;
    with_head.tensor_is_used = is_used;
    gander_status status = bind_head(&with_head, head, checkpoint == n->checkpoint, err);
    n->arena = with_head.arena;
    if (status != GANDER_OK) {
        n->last_binding->next = NULL;
        n->last_block->next = NULL;
        return status;
    }
    /* States must load with or without the head, so it has no part in the fingerprint. */
    for (Binding *b = n->last_binding->next; b; b = b->next)
        b->identifies = false;
    with_head.checkpoint = n->checkpoint;
    with_head.layout = n->layout;
    with_head.draft_head = head;
    *n = with_head;
    note_size(n, "block_count", n->n_layers + 1);
    note_size(n, "nextn_predict_layers", 1);
    return GANDER_OK;
}

/* The file beside the model's that is named as its head, or NULL. */
static const char *neighbour_of(const Checkpoint *model, Arena *arena)
{
    const char *own_name = path_file_name(checkpoint_name(model)), *best = NULL;
    size_t best_affinity = 0;
    for (int in_subfolder = 0; in_subfolder < 2 && checkpoint_folder(model); in_subfolder++) {
        char *folder =
            mem_printf("%s/%s", checkpoint_folder(model), in_subfolder ? DRAFT_HEAD_FOLDER : "");
        const FolderEntry *entry;
        if (folder && folder_list(in_subfolder ? folder : checkpoint_folder(model), arena, &entry,
                                  NULL) == GANDER_OK)
            for (; entry->path; entry++) {
                size_t affinity = draft_head_affinity(own_name, entry->name);
                best = affinity > best_affinity ? entry->path : best;
                best_affinity = max_size(affinity, best_affinity);
            }
        free(folder);
    }
    return best;
}

gander_status draft_head_find(Network *n, Checkpoint **file, gander_error *err)
{
    gander_status status = draft_head_bind(n, n->checkpoint, err);
    if (status != GANDER_ERROR_NOT_FOUND || !n->architecture->draft_layer || n->invented)
        return status;
    Arena arena = {0};
    const char *path = neighbour_of(n->checkpoint, &arena);
    status = path ? checkpoint_open(path, file, err)
                  : FAIL(err, GANDER_ERROR_NOT_FOUND,
                         "it has no draft head, and no mtp- file lies beside it; name a head or a "
                         "smaller model with --draft, or leave that out");
    if (status == GANDER_OK)
        status = error_at(err, draft_head_bind(n, *file, err), path);
    arena_free(&arena);
    return status;
}
