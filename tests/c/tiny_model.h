/* Random models with the sizes of tests/tiny.json, for tests that run one thousands of times. */
#ifndef TESTS_TINY_MODEL_H
#define TESTS_TINY_MODEL_H

#include "gander/gander.h"
#include "harness.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* As GGUF if `path` ends in .gguf, and otherwise as a folder. */
static inline void write_tiny_model(const char *architecture, const char *path)
{
    gander_dummy_options options = {sizeof options, .config = TINY_CONFIG, .threads = 1};
    OK(gander_dummy(architecture, path, &options, &err));
}

/* The options under which results are promised to be the same bits. */
static inline gander_model_options reproducible(gander_model_options options)
{
    options.size = sizeof options;
    options.device = options.device ? options.device : "cpu";
    options.threads = 1;
    options.mla = GANDER_MLA_LATENT;
    return options;
}

/* A group's setup and teardown, between which it works in a folder of its own. */
static char scratch_folder[] = "scratch-XXXXXX";

static inline int enter_scratch_folder(void **unused)
{
    (void)unused;
    return !mkdtemp(scratch_folder) || chdir(scratch_folder);
}

static inline int remove_entry(const char *path, const struct stat *status, int kind,
                               struct FTW *at)
{
    (void)status, (void)kind, (void)at;
    return remove(path);
}

static inline int remove_scratch_folder(void **unused)
{
    (void)unused;
    return chdir("..") || nftw(scratch_folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

#endif
