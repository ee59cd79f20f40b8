/* A network as a GGUF file. */
#ifndef EXPORT_GGUF_FILE_H
#define EXPORT_GGUF_FILE_H

#include "export/stream.h"
#include "gander/tokenizer.h"

/* Without a `tokenizer`, a network from GGUF keeps that file's, and any other has none. */
gander_status write_gguf_file(const Manifest *manifest, const gander_tokenizer *tokenizer,
                              const Job *job, const char *path, gander_error *err);

#endif
