#ifndef RUNTIME_MODEL_H
#define RUNTIME_MODEL_H

#include "backend/device.h"
#include "base/inputs.h"
#include "models/loading/mix.h"
#include "runtime/tower_source.h"

enum { MAX_ENDS = 1024, MAX_OWN_STOPS = 64, LONGEST_DRAFT = 15 };

typedef struct Fingerprint Fingerprint;

struct gander_model {
    Network network;
    Device device;
    Plan plan; /* The plan without hooks. It lists the hook points, and what a state holds. */
    size_t page_bytes;   /* The size of one page from every cache group. */
    size_t block_tokens; /* A context shift moves whole blocks of an indexer: so many tokens. */
    size_t n_source_caches;
    bool context_shift;
    size_t context_keep;
    Checkpoint *file;    /* Kept open if some weights stay in it, or if it has the tower. */
    bool is_from_memory; /* Its checkpoint's bytes are the caller's, and end with the load. */
    uint8_t *weights;    /* The other weights, in one block. NULL with `describe_only`. */
    size_t weights_size;
    Inputs inputs;
    Fingerprint *fingerprint; /* NULL with `describe_only`. */
    DataType main_type;
    /* Cache folders of format 1 are named by the type and size that the model has if its FP8 and
     * scaled matrices are widened. */
    struct {
        DataType type;
        uint64_t weight_bytes;
    } widened;
    gander_tokenizer *tokenizer;
    gander_error no_tokenizer;       /* Why there is none. */
    struct Lexicon *_Atomic lexicon; /* For grammars, once one has needed it. */
    gander_sampling sampling;
    int64_t ends[MAX_ENDS]; /* The settings' end-of-text ids, which hold without a tokenizer too. */
    size_t n_ends;
    const char *stops[MAX_OWN_STOPS]; /* The settings' stop strings, which also end a text. */
    size_t n_stops;
    int32_t *suppressed; /* The tokens that the settings say never to generate. */
    size_t n_suppressed;
    int32_t turn_end; /* The token with which its chat template ends a reply, or -1. */
    struct {
        bool uses_ngrams;
        gander_model *model;             /* A smaller model, which this one owns; or NULL. */
        size_t n_tokens;                 /* A fixed length, or 0. */
        size_t n_caches, n_slot_tensors; /* A head's. */
    } draft;                             /* A head is part of the network. */
    TowerSource *tower;                  /* NULL only in a model that is itself a tower. */
    gander_model_info info;
};

static inline bool has_encoder(const gander_model *model)
{
    return model->network.architecture->encode != NULL;
}

/* The caches of a source come last in the plan, and are not among the trunk's.
 *
 * A draft head adds the plan's last caches and its last slot tensors. No result depends on those,
 * so the public API leaves them out, and a state may lack them. */
static inline size_t trunk_caches(const gander_model *model)
{
    return model->plan.n_caches - model->n_source_caches - model->draft.n_caches;
}

static inline size_t trunk_slot_tensors(const gander_model *model)
{
    return model->plan.n_slot_tensors - model->draft.n_slot_tensors;
}

static inline gander_status check_takes_tokens(const gander_model *model, gander_error *err)
{
    if (model->network.architecture->is_tower)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a vision tower takes no tokens, and has no states; use the model that it "
                    "belongs to, or gander_image_encode()");
    return GANDER_OK;
}

static inline gander_status check_has_head(const gander_model *model, gander_error *err)
{
    if (model->network.lacks_head)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "this model has no output head (lm_head.weight), so it gives embeddings but no "
                    "logits; use another model to generate");
    return GANDER_OK;
}

/* This is gander_model_info.state_bytes, and any draft head's tensors. */
static inline size_t slot_bytes(const gander_model *model)
{
    return model->plan.slot_floats * sizeof(float);
}

static inline size_t tokens_per_entry(const Cache *cache)
{
    return max_size(cache->block_size, 1);
}

/* How many entries the tokens before `position` write. Where blocks start at position 1, position 0
 * writes an entry too, which nothing reads. */
static inline size_t entries_before(const Cache *cache, size_t position)
{
    size_t each = tokens_per_entry(cache);
    return (position + cache->block_start * (each - 1)) / each;
}

/* The cache's window, or 0 if it holds the whole context. */
static inline size_t sliding_window(const gander_model *model, const Cache *cache)
{
    return cache->window < model->info.context ? cache->window : 0;
}

/* Whether a state of `n_tokens` can be cut at any earlier token. Recurrences overwrite their past,
 * and windows free theirs, so those need a mark or a snapshot where they are to be cut. */
static inline bool can_truncate(const gander_model *model, size_t n_tokens)
{
    return !model->info.state_bytes && (!model->info.window || n_tokens <= model->info.window);
}

/* The floats at the end of a slot that are a draft head's, from its hidden row on. */
static inline size_t head_floats(const gander_model *model)
{
    return model->plan.slot_floats - model->info.state_bytes / sizeof(float);
}

/* Loads the tower that model->tower has found. */
gander_status load_tower(const gander_model *model, gander_model **out, gander_error *err);

/* draft_source.c. `named` is the checkpoint that the option `draft` names, or NULL. If the head is
 * in a file beside the model, that is left open in *head_file, even after a failure. */
gander_status check_draft_options(const gander_model_options *options, gander_error *err);
gander_status choose_draft_source(gander_model *model, const gander_model_options *options,
                                  Checkpoint *named, Checkpoint **head_file, gander_error *err);
gander_status check_draft_model(const gander_model *model, const gander_model *draft,
                                gander_error *err);

/* Reads what the files say about generating: sampling settings, and what ends a text. Call it once
 * the tokenizer is loaded. */
gander_status read_generation_config(gander_model *model, gander_error *err);

/* The end-of-text ids in a model's own settings. Returns how many there are. */
size_t read_stated_ends(const Network *network, int64_t ends[MAX_ENDS]);

/* The stop strings in a model's own settings, which last as long as the checkpoint. GGUF has no key
 * for them, so gander uses its own. */
#define KEY_STOP_STRINGS "general.sampling.stop_strings"
size_t read_stated_stops(const Checkpoint *checkpoint, const char *stops[MAX_OWN_STOPS]);

/* The list of tokens that a model's own settings suppress, or NULL. Its items are not checked. */
const Setting *read_stated_suppressed(const Checkpoint *checkpoint);

bool model_is_end(const gander_model *model, int32_t token);

/* Opens any GPUs, and decides each weight's type and where it will live. `mix` may be NULL. */
gander_status lay_out_weights(gander_model *model, const gander_model_options *options,
                              const Mix *mix, gander_error *err);

/* random_weights.c. `scratch` has room for a group of rows as floats, twice. */
gander_status open_shape(const char *name, Checkpoint **out, gander_error *err);
gander_status invent_network(Network *network, const Checkpoint *settings, gander_error *err);
gander_status fill_at_random(const gander_model *model, const struct Binding *b, uint64_t *n_drawn,
                             float *scratch, gander_error *err);

/* files.c. Counts the tokenizer's files among the inputs, even if it is not loaded. */
gander_status note_unread_files(const Checkpoint *checkpoint, gander_error *err);

/* Copies the weights into the backend's layout, letting go of the file's pages as it goes. */
gander_status load_weights(gander_model *model, const gander_progress *progress, gander_error *err);

/* fingerprint.c. Takes the sample, before the weights load and while the checkpoint is open. */
gander_status fingerprint_begin(gander_model *model, gander_error *err);
void fingerprint_free(Fingerprint *fingerprint);

/* Hashes rows that are converted as they load, as the file's values cannot be read back later. It
 * overwrites `values`. Threads may call it at the same time. */
void fingerprint_add_rows(Fingerprint *fingerprint, const Binding *b, size_t entry,
                          size_t first_row, size_t n_rows, float *values);

/* If loading has hashed nearly every row, finishes and remembers the fingerprint, so that the next
 * load hashes none. A failure shows only once someone asks for it. */
void fingerprint_end_load(const gander_model *model);

#endif
