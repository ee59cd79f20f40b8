/* Reads the image parts of every API. Nothing is decoded here; see turns/images.h for that. */
#ifndef CHAT_CONVERSATION_IMAGE_PARTS_H
#define CHAT_CONVERSATION_IMAGE_PARTS_H

#include "chat/conversation/builder.h"

gander_status check_given_images(const gander_turn_options *options, gander_error *err);

/* Adds an image to the open message. To a model without a vision tower, the part is unreadable. */
void conversation_add_image(ConversationBuilder *b, Field part);

/* Puts each image's `note` in its place, if it has one. Such an image must not have been loaded. */
gander_status conversation_replace_images(Conversation *conversation, gander_error *err);

#endif
