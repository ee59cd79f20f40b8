/* A draft head, or multi-token-prediction (MTP) head, is one more layer that guesses the token
 * after next. Its row for a token joins that token's embedding with the trunk's final hidden row
 * for the token before. (DeepSeek-AI, 2024, arXiv:2412.19437, section 2.2.)
 *
 * The head attends to its own earlier rows. So every step of the trunk also writes the head's KV
 * cache, and keeps the last hidden row in the slot. Both are then part of the state, and follow it
 * through forks, rewinds and the prefix cache with no code of their own.
 *
 * Where the residual is several streams, the hidden row is all of them, before the final mixer. */
#ifndef MODELS_BLOCKS_DRAFT_HEAD_H
#define MODELS_BLOCKS_DRAFT_HEAD_H

#include "models/blocks/streams.h"

#define DRAFT_HIDDEN "draft_hidden" /* The name of the first of a head's tensors in the slot. */

/* What a family supplies: the head's layer, which is like one of its own. */
struct DraftLayer {
    const char *count_key; /* The setting of config.json by which `dummy` knows to make one. */
    bool is_module;        /* Safetensors have it under "mtp.", and not as one more layer. */
    gander_status (*bind)(Network *network, gander_error *err); /* As layer n_layers. */
    Value (*record)(Plan *p, const Network *network, Value x);
};

struct DraftHead {
    const Checkpoint *checkpoint; /* While loading. */
    Layout layout;
    size_t width, hidden_width;
    Presence has_one_stream;
    Presence has_final_norm; /* Without one, the trunk's serves. */
    Norm embedding_norm, hidden_norm, final_norm;
    const Weight *from_embedding, *from_hidden; /* The two halves of one matrix in the file. */
    StreamMixer final_mixer;                    /* With several streams, in place of a norm. */
    const Weight *stream_masks[MAX_STREAMS];    /* Each is 1 in its stream, and 0 in the others. */
};

/* Whether the checkpoint holds a draft head and no model. */
bool is_draft_head_file(const Checkpoint *checkpoint);

/* Binds the head that `checkpoint` holds, which is the network's own or a file of the head alone.
 * GANDER_ERROR_NOT_FOUND means that it holds none. After any failure the network is as it was. */
gander_status draft_head_bind(Network *network, const Checkpoint *checkpoint, gander_error *err);

/* The same for the head in the network's own checkpoint, or else in an mtp- file beside it. That
 * file is left open in *file, even after a failure. */
gander_status draft_head_find(Network *network, Checkpoint **file, gander_error *err);

/* Ends a forward pass, given its embeddings and its rows after the final norm. Unless the hook
 * point draft.hook_logits is in use, the passes drop all that the head's cache does not need. */
void draft_head_follow(Plan *p, const Network *network, Value embedded, Value hidden);

/* Records the plan that drafts one token. It leaves the slot alone. Instead it has an input for
 * each of the head's tensors there, and an output of the same name with that tensor's next row. It
 * returns the logits for the rows of `output`. */
Value draft_head_step(Plan *p, const Network *network, const Weight *output);

#endif
