/* Errors, progress and the conventions that every other header follows.
 *
 * The library never prints, exits or aborts. A call that can fail returns a gander_status and,
 * if `err` is not NULL, says why in it. After a failure, a handle that it would have made is NULL.
 *
 * An options struct starts with its own size, so that later releases can append to it:
 *
 *     gander_model_options options = {.size = sizeof options, .type = "q8_0"};
 *
 * Unless its comment says otherwise, a zero field means the default, and NULL means all defaults.
 * A field named `padding` is never read.
 */
#ifndef GANDER_BASE_H
#define GANDER_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GANDER_VERSION "0.2.0"

#ifdef __cplusplus
#define GANDER_API extern "C" __attribute__((visibility("default")))
#else
#define GANDER_API __attribute__((visibility("default")))
#endif

typedef enum gander_status {
    GANDER_OK = 0,
    GANDER_ERROR_ARGUMENT,    /* The caller passed something that cannot be right. */
    GANDER_ERROR_MEMORY,      /* An allocation failed. */
    GANDER_ERROR_IO,          /* A file could not be read or written. */
    GANDER_ERROR_NOT_FOUND,   /* No such file, repository or hook point. */
    GANDER_ERROR_FORMAT,      /* A file is damaged or inconsistent. */
    GANDER_ERROR_UNSUPPORTED, /* A file is sound, but needs something that gander lacks. */
    GANDER_ERROR_NETWORK,     /* The hub is out of reach, or refuses. */
    GANDER_ERROR_CONTEXT,     /* The tokens do not fit the context. */
    GANDER_ERROR_STATE,       /* The state is invalid, or cannot be rewound so far. */
    GANDER_ERROR_CANCELLED,   /* A callback asked to stop. */
    GANDER_ERROR_BUSY,        /* A queue is full. */
    GANDER_ERROR_DEVICE,      /* A GPU is missing, lacks a feature, or was lost. */
    GANDER_ERROR_NOT_FINITE,  /* The model has computed a NaN or an infinity. */
} gander_status;

typedef struct gander_error {
    gander_status status;
    char message[1020]; /* One line: where, what was found, and what to do. */
} gander_error;

/* Long work calls `report` on the calling thread, to say that `done` of the `total` bytes or tokens
 * of `task` are finished. A total of 0 is unknown. Returning false cancels the work. */
typedef struct gander_progress {
    bool (*report)(void *user, const char *task, uint64_t done, uint64_t total);
    void *user;
} gander_progress;

/* The version of the library in use, which may be later than GANDER_VERSION. */
GANDER_API const char *gander_version(void);

/* Fails if a file could not be saved as `path`, so that this shows before long work. It leaves
 * nothing behind. */
GANDER_API gander_status gander_check_writable(const char *path, gander_error *err);

/* Writes a file, whole or not at all: after a failure `path` is as it was. */
GANDER_API gander_status gander_file_save(const char *path, const void *bytes, size_t size,
                                          gander_error *err);

/* Frees memory that a call handed to the caller. */
GANDER_API void gander_free(void *memory);

#endif
