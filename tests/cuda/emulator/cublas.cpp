/* The part of cuBLASLt that the backend uses: column-major F16 operands and an F32 result. */
#include "inside.h"
#include "quant/half.h"

#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

#include <vector>

using namespace emulator;

struct cublasLtContext {
};

namespace
{

constexpr uint64_t CHOSEN = 0x600d;

struct Layout {
    cudaDataType type;
    uint64_t rows, columns, stride;

    bool holds(const void *data, cudaDataType expected, uint64_t alignment) const
    {
        size_t size = type == CUDA_R_32F ? 4 : 2;
        return type == expected && stride >= rows &&
               (uintptr_t(data) | stride * size) % alignment == 0 &&
               is_device_range(data, ((columns - 1) * stride + rows) * size, current_device());
    }
};

Layout layout_of(cublasLtMatrixLayout_t l)
{
    return {cudaDataType(l->data[0]), l->data[1], l->data[2], l->data[3]};
}

template <typename T> cublasStatus_t set(uint64_t &field, const void *buf, size_t size)
{
    if (size != sizeof(T))
        return CUBLAS_STATUS_INVALID_VALUE;
    field = *static_cast<const T *>(buf);
    return CUBLAS_STATUS_SUCCESS;
}

template <typename T> cublasStatus_t create(T **out, T value)
{
    *out = new T(value);
    return CUBLAS_STATUS_SUCCESS;
}

template <typename T> cublasStatus_t destroy(T *object)
{
    delete object;
    return CUBLAS_STATUS_SUCCESS;
}

/* The rows of op(X), each dense. */
std::vector<float> rows_of(const void *data, const Layout &l, bool transposed)
{
    std::vector<float> rows(l.rows * l.columns);
    for (size_t j = 0; j < l.columns; j++)
        for (size_t i = 0; i < l.rows; i++)
            rows[transposed ? j * l.rows + i : i * l.columns + j] =
                f16_to_float(static_cast<const uint16_t *>(data)[j * l.stride + i]);
    return rows;
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle)
{
    Lock lock(mutex());
    if (!settings().cublas || check_not_capturing())
        return CUBLAS_STATUS_NOT_INITIALIZED;
    return create(lightHandle, {});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle)
{
    return destroy(lightHandle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType)
{
    if (computeType != CUBLAS_COMPUTE_32F || scaleType != CUDA_R_32F)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    return create(matmulDesc, {});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes)
{
    return attr == CUBLASLT_MATMUL_DESC_TRANSA ? set<int32_t>(matmulDesc->data[0], buf, sizeInBytes)
                                               : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc)
{
    return destroy(matmulDesc);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld)
{
    return create(matLayout, {{uint64_t(type), rows, cols, uint64_t(ld)}});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout)
{
    return destroy(matLayout);
}

/* It holds the workspace's size, and then the alignments of A to D. */
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *pref)
{
    return create(pref, {{0, 256, 256, 256, 256}});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes)
{
    unsigned matrix = attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return set<uint64_t>(pref->data[0], buf, sizeInBytes);
    return matrix < 4 ? set<uint32_t>(pref->data[1 + matrix], buf, sizeInBytes)
                      : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref)
{
    return destroy(pref);
}

/* The algorithm needs all that the preference allows. As with the real one, some shapes have none.
 */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t,
    cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t preference, int,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int *returnAlgoCount)
{
    const uint64_t *p = preference->data;
    *returnAlgoCount = layout_of(Adesc).rows % 2 == 0;
    heuristicResultsArray[0] = {{{p[0], p[1], p[2], p[3], p[4], CHOSEN}}, p[0]};
    return *returnAlgoCount ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t computeDesc, const void *alpha,
                              const void *A, cublasLtMatrixLayout_t Adesc, const void *B,
                              cublasLtMatrixLayout_t Bdesc, const void *beta, const void *C,
                              cublasLtMatrixLayout_t Cdesc, void *D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t *algo, void *workspace,
                              size_t workspaceSizeInBytes, cudaStream_t stream)
{
    Lock lock(mutex());
    Layout a = layout_of(Adesc), b = layout_of(Bdesc), d = layout_of(Ddesc);
    bool transposed = computeDesc->data[0] == CUBLAS_OP_T;
    const uint64_t *needs = algo->data;
    if (needs[5] != CHOSEN || workspaceSizeInBytes < needs[0] || uintptr_t(workspace) % 256 ||
        !is_device_range(workspace, workspaceSizeInBytes, current_device()) ||
        !a.holds(A, CUDA_R_16F, needs[1]) || !b.holds(B, CUDA_R_16F, needs[2]) ||
        !layout_of(Cdesc).holds(C, CUDA_R_32F, needs[3]) || !d.holds(D, CUDA_R_32F, needs[4]) ||
        (transposed ? a.rows : a.columns) != b.rows ||
        (transposed ? a.columns : a.rows) != d.rows || b.columns != d.columns ||
        *static_cast<const float *>(beta) != 0) {
        refuse(cudaErrorInvalidValue, "cuBLASLt is given operands that do not fit");
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    float factor = *static_cast<const float *>(alpha) * (settings().wrong_cublas ? 2.0f : 1.0f);
    cudaError_t error = enqueue(stream, [=] {
        counts().cublas++;
        if (is_idle())
            return cudaSuccess;
        std::vector<float> left = rows_of(A, a, transposed), right = rows_of(B, b, true);
        for (size_t j = 0; j < d.columns; j++) {
            for (size_t i = 0; i < d.rows; i++) {
                float sum = 0;
                for (size_t k = 0; k < b.rows; k++)
                    sum += left[i * b.rows + k] * right[j * b.rows + k];
                static_cast<float *>(D)[j * d.stride + i] = factor * sum;
            }
        }
        return cudaSuccess;
    });
    return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
