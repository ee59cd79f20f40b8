/* Writing safetensors whose data is not all in memory at once. */
#ifndef FORMAT_SAFETENSORS_SAVE_H
#define FORMAT_SAFETENSORS_SAVE_H

#include "format/checkpoint.h"

/* The JSON that follows a file's first 8 bytes. Released with free(); NULL when out of memory. */
char *safetensors_header(const Tensor *tensors, size_t count, const char *metadata);

/* Writes all that comes before the data of `tensors`, which is to follow in their order, without
 * padding. `metadata` is the text of a JSON object, or NULL. */
gander_status safetensors_write_header(const Tensor *tensors, size_t count, const char *metadata,
                                       OutputFile *file, gander_error *err);

#endif
