/* How text travels through the stages of encoding. */
#ifndef TEXT_STAGE_H
#define TEXT_STAGE_H

#include "base/buffer.h"

/* A part of the text that is being encoded. */
typedef struct Piece {
    Text text;
    bool is_first;      /* Nothing comes before it. */
    const uint8_t *own; /* As for tokenizer_encode_chat(); NULL where that is not known. */
} Piece;

/* A stage of encoding. It takes pieces in order, and hands what it makes of them to the next. */
typedef struct Stage {
    gander_status (*take)(void *self, Piece piece, gander_error *err);
    void *self;
} Stage;

/* Hands bytes [start, end) of `piece` to `stage`, unless there are none. */
static inline gander_status stage_give(Stage stage, Piece piece, size_t start, size_t end,
                                       gander_error *err)
{
    if (start >= end)
        return GANDER_OK;
    Piece part = {text_slice(piece.text, start, end), piece.is_first && start == 0,
                  piece.own ? piece.own + start : NULL};
    return stage.take(stage.self, part, err);
}

/* Refuses a valid tokenizer because of the feature that the arguments name. */
#define FAIL_UNSUPPORTED(err, ...)                                                       \
    (error_set(err, GANDER_ERROR_UNSUPPORTED, __VA_ARGS__), advise_other_tokenizer(err), \
     GANDER_ERROR_UNSUPPORTED)

static inline void advise_other_tokenizer(gander_error *err)
{
    if (err)
        error_set(err, err->status,
                  "%s is not supported; pass another form of this tokenizer with --tokenizer FILE",
                  err->message);
}

#endif
