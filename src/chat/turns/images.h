/* The images of a turn. A template writes one token for each, so prompts are rendered and compared
 * in that short form. Only what goes to the scheduler has all of an image's tokens. */
#ifndef CHAT_TURNS_IMAGES_H
#define CHAT_TURNS_IMAGES_H

#include "base/buffer.h"
#include "chat/conversation/conversation.h"

/* Decodes the conversation's inline images, and leaves it with at most GANDER_MAX_IMAGES. Unless it
 * `truncates`, this stops as soon as the images alone pass its context. */
gander_status images_load(Conversation *c, const gander_turn_options *options, gander_error *err);

/* It borrows from a conversation. */
typedef struct ImageList {
    const gander_model *model;
    const gander_image *items[GANDER_MAX_IMAGES];
    size_t count;
} ImageList;

/* The images of the messages that the conversation has now, after any truncation. */
ImageList images_list(const Conversation *c);

size_t images_count_tokens(const Conversation *c, const Message *message);

/* How many tokens the first `count` of a prompt become, once each image has all of its own. */
size_t images_expanded_count(const ImageList *images, const int32_t *tokens, size_t count);

/* For a list that is not empty: copies a prompt's tokens, with all of each image's. The caller
 * frees out->ids. */
gander_status images_expand(const ImageList *images, const int32_t *tokens, size_t count,
                            IdList *out, gander_error *err);

#endif
