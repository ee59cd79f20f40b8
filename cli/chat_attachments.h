/* What /read and /image have put before a chat's next message. */
#ifndef CLI_CHAT_ATTACHMENTS_H
#define CLI_CHAT_ATTACHMENTS_H

#include "cli.h"

typedef struct Attachments {
    TextBuffer files; /* Each has its name, and is in a code fence. */
    gander_image *images[GANDER_MAX_IMAGES];
    size_t n_images;
    TextBuffer paths; /* Of all that were ever attached, each ended by a NUL. */
} Attachments;

int attach_text(Attachments *attachments, const char *path);
int attach_image(Attachments *attachments, const gander_model *model, const char *path);

/* Fails if `output` is a file that was ever attached. */
int check_spares_attachments(const Attachments *attachments, const char *output);

bool has_attachments(const Attachments *attachments);
void drop_images(Attachments *attachments);
void attachments_free(Attachments *attachments);

#endif
