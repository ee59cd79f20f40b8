/* The server's API keys: those of --api-key and --api-key-file, or else GANDER_API_KEY's. */
#ifndef CLI_KEYS_H
#define CLI_KEYS_H

#include "cli.h"

typedef struct Keys {
    TextList list; /* No key comes twice. */
    Prompt file;
} Keys;

/* Even after a failure, the caller calls keys_free(). */
int keys_read(const Arguments *arguments, Keys *keys);
void keys_free(Keys *keys);

#endif
