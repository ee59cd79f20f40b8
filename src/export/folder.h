/* A dummy as a Hugging Face folder. */
#ifndef EXPORT_FOLDER_H
#define EXPORT_FOLDER_H

#include "base/buffer.h"
#include "export/stream.h"

#define DUMMY_MARK                                                                \
    "gander_dummy" /* A key of config.json. A folder that has it may be replaced. \
                    */

enum { TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, CONFIG_FILE, N_TEXT_FILES };

gander_status write_folder(const Manifest *manifest, const Text texts[N_TEXT_FILES], const Job *job,
                           const char *path, gander_error *err);

#endif
