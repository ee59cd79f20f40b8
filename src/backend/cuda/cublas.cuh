/* cuBLASLt is large and optional, so a device that can use it opens it at run time. */
#ifndef BACKEND_CUDA_CUBLAS_CUH
#define BACKEND_CUDA_CUBLAS_CUH

#include "backend/cuda/queue.cuh"

constexpr uint32_t CUBLAS_ALIGNMENT = 16;

/* F16 weights [rows, columns] times F16 inputs [tokens, columns] give F32 [tokens, rows]. Strides
 * count numbers. Every row of each is aligned to CUBLAS_ALIGNMENT bytes. */
struct CublasShape {
    uint32_t rows, columns, tokens, weight_stride, input_stride, out_stride;
};

/* For the current card. NULL if it is not installed, or cannot start. */
Cublas *cublas_open();
void cublas_close(Cublas *cublas);

bool cublas_serves(Cublas *cublas, const CublasShape &shape);
void start_cublas(Queue &q, const CublasShape &shape, GpuAddress weights, GpuAddress inputs,
                  GpuAddress out);

#endif
