#include "backend/cuda/cublas.cuh"

#include <cublasLt.h>
#include <dlfcn.h>
#include <stdlib.h>

#define TEXT(x) #x
#define TEXT_OF(x) TEXT(x)
#define CUBLAS_FILE "libcublasLt.so." TEXT_OF(CUBLAS_VER_MAJOR)
#ifndef CUBLAS_PLACES
#define CUBLAS_PLACES CUBLAS_FILE, "/usr/local/cuda/lib64/" CUBLAS_FILE
#endif

/* clang-format off */
#define EACH_FUNCTION(X) \
    X(Create) X(Destroy) X(Matmul) X(MatmulAlgoGetHeuristic) \
    X(MatmulDescCreate) X(MatmulDescSetAttribute) X(MatmulDescDestroy) \
    X(MatrixLayoutCreate) X(MatrixLayoutDestroy) \
    X(MatmulPreferenceCreate) X(MatmulPreferenceSetAttribute) X(MatmulPreferenceDestroy)
/* clang-format on */

namespace
{

constexpr uint64_t WORKSPACE_BYTES = 32 << 20; /* What its manual advises from Hopper on. */
constexpr uint32_t KEPT_CHOICES = 128;

struct Choice {
    CublasShape shape;
    bool found;
    cublasLtMatmulAlgo_t algorithm;
};

} // namespace

struct Cublas {
#define DECLARE(name) decltype(&cublasLt##name) name;
    EACH_FUNCTION(DECLARE)
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatmulPreference_t preference;
    void *workspace;
    Choice choices[KEPT_CHOICES];
    size_t n_choices; /* How many were ever made. New ones replace the oldest. */
};

namespace
{

/* Its matrices are column-major, so each of ours is its transpose: out^T = weights inputs^T. */
struct Layouts {
    const Cublas &c;
    cublasLtMatrixLayout_t weights = nullptr, inputs = nullptr, out = nullptr;
    bool made;

    Layouts(const Cublas &cublas, const CublasShape &s) : c(cublas)
    {
        made = !c.MatrixLayoutCreate(&weights, CUDA_R_16F, s.columns, s.rows, s.weight_stride) &&
               !c.MatrixLayoutCreate(&inputs, CUDA_R_16F, s.columns, s.tokens, s.input_stride) &&
               !c.MatrixLayoutCreate(&out, CUDA_R_32F, s.rows, s.tokens, s.out_stride);
    }
    ~Layouts()
    {
        const cublasLtMatrixLayout_t all[] = {weights, inputs, out};
        for (cublasLtMatrixLayout_t layout : all)
            if (layout)
                c.MatrixLayoutDestroy(layout);
    }
};

const Choice &choose(Cublas &c, const CublasShape &shape)
{
    for (size_t i = 0; i < lesser<size_t>(c.n_choices, KEPT_CHOICES); i++)
        if (memcmp(&c.choices[i].shape, &shape, sizeof shape) == 0)
            return c.choices[i];
    Layouts l(c, shape);
    cublasLtMatmulHeuristicResult_t best = {};
    int count = 0;
    bool found = l.made &&
                 !c.MatmulAlgoGetHeuristic(c.handle, c.operation, l.weights, l.inputs, l.out, l.out,
                                           c.preference, 1, &best, &count) &&
                 count && !best.state;
    return c.choices[c.n_choices++ % KEPT_CHOICES] = {shape, found, best.algo};
}

/* The library stays loaded, since it leaves work for the program's exit. */
bool find_functions(Cublas &c)
{
    const char *const places[] = {CUBLAS_PLACES};
    void *library = nullptr;
    for (const char *place : places)
        library = library ? library : dlopen(place, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return false;
    bool found = true;
#define FIND(name)                                                                              \
    found &= (c.name = reinterpret_cast<decltype(c.name)>(dlsym(library, "cublasLt" #name))) != \
             nullptr;
    EACH_FUNCTION(FIND)
    dlclose(library);
    return found;
}

bool describe_product(Cublas &c)
{
    const int32_t transposed = CUBLAS_OP_T;
    const cublasLtMatmulPreferenceAttributes_t alignments[] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    if (c.MatmulDescCreate(&c.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) ||
        c.MatmulDescSetAttribute(c.operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                 sizeof transposed) ||
        c.MatmulPreferenceCreate(&c.preference))
        return false;
    for (cublasLtMatmulPreferenceAttributes_t attribute : alignments)
        if (c.MatmulPreferenceSetAttribute(c.preference, attribute, &CUBLAS_ALIGNMENT,
                                           sizeof CUBLAS_ALIGNMENT))
            return false;
    return !c.MatmulPreferenceSetAttribute(c.preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                           &WORKSPACE_BYTES, sizeof WORKSPACE_BYTES);
}

} // namespace

Cublas *cublas_open()
{
    Cublas *c = static_cast<Cublas *>(calloc(1, sizeof *c));
    if (c && find_functions(*c) && !c->Create(&c->handle) && describe_product(*c) &&
        !cudaMalloc(&c->workspace, WORKSPACE_BYTES))
        return c;
    cublas_close(c);
    return nullptr;
}

void cublas_close(Cublas *c)
{
    if (!c)
        return;
    cudaFree(c->workspace);
    if (c->preference)
        c->MatmulPreferenceDestroy(c->preference);
    if (c->operation)
        c->MatmulDescDestroy(c->operation);
    if (c->handle)
        c->Destroy(c->handle);
    free(c);
}

bool cublas_serves(Cublas *cublas, const CublasShape &shape)
{
    return choose(*cublas, shape).found;
}

void start_cublas(Queue &q, const CublasShape &shape, GpuAddress weights, GpuAddress inputs,
                  GpuAddress out)
{
    q.n_kernels++;
    q.follows_kernel = false;
    if (q.rehearsal || q.error)
        return;
    Cublas &c = *q.device->cublas;
    const float one = 1, zero = 0;
    Layouts l(c, shape);
    if (!l.made)
        q.error = cudaErrorMemoryAllocation;
    else if (c.Matmul(c.handle, c.operation, &one, pointer_to(weights), l.weights,
                      pointer_to(inputs), l.inputs, &zero, pointer_to(out), l.out, pointer_to(out),
                      l.out, &choose(c, shape).algorithm, c.workspace, WORKSPACE_BYTES,
                      q.device->stream))
        q.error = CUBLAS_FAILED;
}
