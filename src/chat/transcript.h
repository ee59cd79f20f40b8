/* The messages of a chat. Their JSON is both the request for a turn and a state file's note. */
#ifndef CHAT_TRANSCRIPT_H
#define CHAT_TRANSCRIPT_H

#include "chat/conversation/conversation.h"
#include "gander/chat.h"

/* A message that owns its text. The results of tools follow a reply in the order of its calls. */
typedef struct ChatEntry {
    Role role;
    TextBuffer content, thought;
    gander_image **images; /* They come before the content. */
    size_t n_images, images_capacity;
    gander_tool_call *calls;
    size_t n_calls, calls_capacity;
} ChatEntry;

/* A zeroed Transcript is empty. */
typedef struct Transcript {
    char *system; /* Or NULL. */
    ChatEntry *entries;
    size_t count, capacity;
    /* Set if the chat began from a state that held no conversation. That state's tokens then come
     * before every prompt's. Once such a chat is saved and loaded, its first n_fixed entries exist
     * only in the saved state, and cannot be taken back. */
    bool has_own_start;
    size_t n_start_tokens, n_fixed;
} Transcript;

gander_status transcript_add(Transcript *transcript, Role role, Text content, gander_error *err);
void transcript_truncate(Transcript *transcript, size_t count);
void transcript_free(Transcript *transcript);

/* How many of the first `count` entries there are up to and with the last reply among them. */
size_t transcript_through_reply(const Transcript *transcript, size_t count);

/* Adds a part of a reply as it is read. */
gander_status entry_add_delta(ChatEntry *entry, const gander_delta *delta, gander_error *err);

gander_status entry_add_images(ChatEntry *entry, const gander_image *const *images, size_t count,
                               gander_error *err);
void entry_clear(ChatEntry *entry);

/* Begins a JSON object, whose "messages" are the first `count` entries. The caller ends it. An
 * image is a part with no data. `images` gets them in order, as an array of pointers. */
void transcript_write(const Transcript *transcript, size_t count, TextBuffer *out,
                      TextBuffer *images);

/* Writes such an object whole, with the pixels of each image. */
gander_status transcript_write_note(const Transcript *transcript, TextBuffer *out,
                                    gander_error *err);

/* Reads such a note. GANDER_ERROR_NOT_FOUND means that `note` is some other text. The caller
 * frees `out`, even after a failure. */
gander_status transcript_read(const char *note, const gander_model *model, Transcript *out,
                              gander_error *err);

#endif
