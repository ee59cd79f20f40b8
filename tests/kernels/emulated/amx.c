/* The AMX kernels, compiled against the immintrin.h and tiles.h beside this file. */
#include "tiles.h"

#define BACKEND_CPU_X86_TILES_H /* These take that header's place. */
#define TILE_LOAD_CONFIG(config) emulated_ldtilecfg(&(config))
#define TILE_STORE_CONFIG(config) emulated_sttilecfg(&(config))
#define TILE_ZERO emulated_tilezero
#define TILE_LOAD emulated_tileloadd
#define TILE_STREAM emulated_tileloadd
#define TILE_STORE emulated_tilestored
#define TILE_DOT_BYTES emulated_tdpbssd
#define TILE_DOT_BF16 emulated_tdpbf16ps

#define kernels_avx512 kernels_avx512_emulated
#define extend_amx extend_amx_emulated
#include "backend/cpu/x86/amx.c" /* NOLINT(bugprone-suspicious-include) */
