/* AMX's instructions, for a CPU without them, as Intel's Software Developer's Manual defines them.
 * Each thread has its own registers. */
#ifndef EMULATED_TILES_H
#define EMULATED_TILES_H

#include "backend/cpu/kernels.h"

/* Called where the hardware would raise an exception. By default it prints why, and aborts. */
extern void (*on_tile_fault)(const char *why);

/* As under Linux, touching a register's data is a fault until this has been called. */
bool emulated_ask_for_amx(void);

void emulated_ldtilecfg(const void *given);
void emulated_sttilecfg(void *out);
void emulated_tilezero(int tile);
void emulated_tileloadd(int tile, const void *from, size_t stride);
void emulated_tilestored(int tile, void *to, size_t stride);
void emulated_tdpbssd(int sums, int a, int b);
void emulated_tdpbf16ps(int sums, int a, int b);

/* The products that this thread has made, of bytes and of BF16. */
extern _Thread_local size_t emulated_byte_products, emulated_bf16_products;

extern const Kernels kernels_avx512_emulated;
void extend_amx_emulated(Kernels *kernels);

#endif
