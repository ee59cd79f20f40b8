/* The messages of a chat, as JSON for a turn and for a state file's note. */
#ifndef CHAT_TRANSCRIPT_H
#define CHAT_TRANSCRIPT_H

#include "base/buffer.h"

typedef struct Exchange {
    TextBuffer message, thought, answer;
} Exchange;

/* A zeroed Transcript is empty. */
typedef struct Transcript {
    char *system; /* Or NULL. */
    Exchange *exchanges;
    size_t count, capacity;
    /* If the chat began from a state that held no conversation: its tokens come before every
     * prompt's. After saving and loading, only the saved state has what that one contributed, so
     * the first n_fixed exchanges can no longer be taken back. */
    bool has_own_start;
    size_t n_start_tokens, n_fixed;
} Transcript;

gander_status transcript_add(Transcript *transcript, Text message, gander_error *err);
void transcript_drop_last(Transcript *transcript);
void transcript_free(Transcript *transcript);

/* Writes an object with the first `count` exchanges as "messages", then `question` if it is set. */
gander_status transcript_write(const Transcript *transcript, size_t count, const Text *question,
                               TextBuffer *out, gander_error *err);

/* Reads what that wrote without a question. GANDER_ERROR_NOT_FOUND means that `note` is some other
 * text. The caller frees `out`, even after a failure. */
gander_status transcript_read(const char *note, Transcript *out, gander_error *err);

#endif
