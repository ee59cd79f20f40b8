/* Making a manifest's tensors on all threads, and writing them one after another. */
#ifndef EXPORT_STREAM_H
#define EXPORT_STREAM_H

#include "export/manifest.h"

/* What every export is asked. */
typedef struct Job {
    Mix mix;
    uint64_t seed; /* For an invented network. */
    size_t threads;
    gander_progress progress;
} Job;

/* Checks the options, and fills in their defaults. */
gander_status job_make(Job *job, const char *type, size_t threads, gander_progress progress,
                       gander_error *err);

/* Pads each tensor to `alignment`. Refuses values that are not finite, or would not stay so. */
gander_status stream_tensors(const Manifest *manifest, const Job *job, size_t alignment,
                             OutputFile *file, gander_error *err);

#endif
