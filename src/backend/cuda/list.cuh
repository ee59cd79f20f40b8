/* Lists of launches, and the checks that decide which fast paths they may take. */
#ifndef BACKEND_CUDA_LIST_CUH
#define BACKEND_CUDA_LIST_CUH

#include "backend/cuda/queue.cuh"

/* A graph, or else launches to start one by one. */
struct GpuList {
    cudaGraphExec_t graph;
    const GpuLaunch *launches;
    size_t n_launches;
};

Queue issue(GpuDevice *device, const GpuLaunch *launches, size_t n_launches, bool rehearsal);
cudaError_t capture(GpuDevice *device, GpuList *list);
cudaError_t run_list(GpuDevice *device, const GpuList &list);

/* Compares each fast path that is on with the plain one. One that differs is turned off, and named
 * in the notice. It fails if a plain one cannot run, or if the one named in *fatal leaves the card
 * unusable, as a kernel's fault does. */
cudaError_t check_paths(GpuDevice *device, GpuInfo *info, const char **fatal);
size_t check_bytes(); /* Of device memory. */

#endif
