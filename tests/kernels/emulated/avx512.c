/* The AVX-512 kernels, compiled against the immintrin.h beside this file. */
#define kernels_avx512 kernels_avx512_emulated
#include "backend/cpu/x86/avx512.c" /* NOLINT(bugprone-suspicious-include) */
