/* The functions behind the table of types: one file for each family. */
#ifndef QUANT_CODECS_H
#define QUANT_CODECS_H

#include <stddef.h>

void f32_decode(float *out, const void *blocks, size_t n);
void f32_encode(void *blocks, const float *values, size_t n);
void f16_decode(float *out, const void *blocks, size_t n);
void f16_encode(void *blocks, const float *values, size_t n);
void bf16_decode(float *out, const void *blocks, size_t n);
void bf16_encode(void *blocks, const float *values, size_t n);
void e4m3_decode(float *out, const void *blocks, size_t n);

void q8_0_decode(float *out, const void *blocks, size_t n);
void q8_0_encode(void *blocks, const float *values, size_t n);
void q4_0_decode(float *out, const void *blocks, size_t n);
void q4_0_encode(void *blocks, const float *values, size_t n);
void q4_1_decode(float *out, const void *blocks, size_t n);
void q5_0_decode(float *out, const void *blocks, size_t n);
void q5_0_encode(void *blocks, const float *values, size_t n);
void q5_1_decode(float *out, const void *blocks, size_t n);
void q5_1_encode(void *blocks, const float *values, size_t n);

void q2_k_decode(float *out, const void *blocks, size_t n);
void q3_k_decode(float *out, const void *blocks, size_t n);
void q4_k_decode(float *out, const void *blocks, size_t n);
void q4_k_encode(void *blocks, const float *values, size_t n);
void q5_k_decode(float *out, const void *blocks, size_t n);
void q5_k_encode(void *blocks, const float *values, size_t n);
void q6_k_decode(float *out, const void *blocks, size_t n);
void q6_k_encode(void *blocks, const float *values, size_t n);

void iq4_nl_decode(float *out, const void *blocks, size_t n);
void iq4_xs_decode(float *out, const void *blocks, size_t n);
void mxfp4_decode(float *out, const void *blocks, size_t n);
void nvfp4_decode(float *out, const void *blocks, size_t n);

void iq1_s_decode(float *out, const void *blocks, size_t n);
void iq1_m_decode(float *out, const void *blocks, size_t n);
void iq2_xxs_decode(float *out, const void *blocks, size_t n);
void iq2_xs_decode(float *out, const void *blocks, size_t n);
void iq2_s_decode(float *out, const void *blocks, size_t n);
void iq3_xxs_decode(float *out, const void *blocks, size_t n);
void iq3_s_decode(float *out, const void *blocks, size_t n);

void tq1_0_decode(float *out, const void *blocks, size_t n);
void tq2_0_decode(float *out, const void *blocks, size_t n);
void q1_0_decode(float *out, const void *blocks, size_t n);
void q2_0_decode(float *out, const void *blocks, size_t n);

#endif
