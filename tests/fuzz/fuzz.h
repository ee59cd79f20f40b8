/* What the fuzz targets share. A target aborts where the library breaks a promise. */
#ifndef FUZZ_FUZZ_H
#define FUZZ_FUZZ_H

#include "base/buffer.h"
#include "format/checkpoint.h"
#include "gander/gander.h"

/* Each target defines this, for libFuzzer or for replay.c. */
GANDER_API int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) ((condition) ? (void)0 : broken(__FILE__, __LINE__, #condition))
_Noreturn void broken(const char *file, int line, const char *promise);

/* Calls take `&why`. This tells whether one succeeded, and if not, requires a one-line message. */
extern gander_error why;
bool succeeds(gander_status status);

bool is_utf8(Text text);

/* Takes what comes before the next NUL. That is how one input holds several files. */
Text take_part(Text *input);

/* A folder of the process's own, and a file in it, which an empty text removes. */
const char *scratch_folder(void);
void write_scratch_file(const char *name, Text text);

/* A random model with the sizes of tests/tiny.json. */
gander_model *tiny_model(const char *architecture, size_t context);
gander_model *tiny_model_with_tower(size_t context); /* A Qwen3.5. */

/* padding.c. `start` and then zeros, so that an input need only be the header of a file of weights.
 * The bytes last until the next call. */
enum { N_ZEROS = 512 << 10 };
Text with_zeros(Text start);

/* Appends a little-endian number. */
void append_number(TextBuffer *out, uint64_t value, size_t width);

/* A safetensors file with this header, and zeros for data after those given. */
Text safetensors_file(Text header, Text data);

/* exercise.c: using what a parser has accepted. */
Checkpoint *open_checkpoint(Text file); /* NULL if it is refused. */
void exercise_model(Text file, const char *config);
void exercise_tokenizer(const gander_tokenizer *tokenizer, Text text);

#endif
