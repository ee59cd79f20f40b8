/* Filling in a gander_error. Every `err` may be NULL. */
#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include "gander/base.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Returns from the caller if `call` fails. For functions that hold nothing to release. */
#define TRY(call)                      \
    do {                               \
        gander_status tried_ = (call); \
        if (tried_ != GANDER_OK)       \
            return tried_;             \
    } while (0)

/* Records a failure and evaluates to `status`. A macro, so that analysers see that it fails. */
#define FAIL(err, status, ...) (error_set(err, status, __VA_ARGS__), (status))
#define FAIL_MEMORY(err) \
    FAIL(err, GANDER_ERROR_MEMORY, "out of memory; free some, or use a smaller model or --type")
#define FAIL_CANCELLED(err) FAIL(err, GANDER_ERROR_CANCELLED, "interrupted")

/* Records that a file contradicts itself, and what to do. FAIL_DAMAGED is for weights, which only a
 * bad download damages. FAIL_MISWRITTEN is for a config, a vocabulary or any other text, which
 * somebody may have edited. */
#define FAIL_DAMAGED(err, ...) FAIL_ADVISING(err, "download it again", __VA_ARGS__)
#define FAIL_MISWRITTEN(err, ...) FAIL_ADVISING(err, CORRECT_IT, __VA_ARGS__)
#define CORRECT_IT "correct it, or restore the original"
#define CORRECT_SETTINGS "correct the model's settings, or restore the originals"

#define FAIL_ADVISING(err, advice, ...)                                           \
    (error_set(err, GANDER_ERROR_FORMAT, __VA_ARGS__), error_advise(err, advice), \
     GANDER_ERROR_FORMAT)
void error_advise(gander_error *err, const char *advice);

/* Records "cannot VERB PATH: " and errno's text, with advice where there is some. */
#define FAIL_ERRNO(err, verb, path) error_is_failure(error_from_errno(err, verb, path))

/* Control characters and bytes that are not UTF-8 become '?': names from files must not break the
 * line, drive a terminal or upset a caller's decoder. */
void error_set(gander_error *err, gander_status status, const char *format, ...) PRINTF_LIKE(3);
gander_status error_from_errno(gander_error *err, const char *verb, const char *path);

static inline gander_status error_is_failure(gander_status status)
{
    return status == GANDER_OK ? GANDER_ERROR_IO : status;
}

/* If `status` is a failure, puts "PLACE: " before the message. Returns `status`. */
gander_status error_at(gander_error *err, gander_status status, const char *place);

/* Copies the caller's options, of any release's size or NULL, over the zeroed `own`. Fields from
 * a later release must be zero. */
gander_status options_read(void *own, size_t own_size, const void *given, gander_error *err);

/* Fills the fields of the caller's struct that both its release and this one have, and keeps its
 * `size`. */
void options_write(void *given, const void *own, size_t own_size);

/* Calls `progress`, which may be NULL or empty, and fails if it asks to stop. */
gander_status progress_report(const gander_progress *progress, const char *task, uint64_t done,
                              uint64_t total, gander_error *err);

#endif
