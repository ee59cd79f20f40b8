#include "backend/cuda/list.cuh"

namespace
{

void start_copy(Queue &q, const GpuCopy &copy)
{
    if (q.rehearsal || q.error || !copy.bytes)
        return;
    q.follows_kernel = false;
    q.error = copy.from ? cudaMemcpyAsync(pointer_to(copy.to), pointer_to(copy.from), copy.bytes,
                                          cudaMemcpyDefault, q.device->stream)
                        : cudaMemsetAsync(pointer_to(copy.to), 0, copy.bytes, q.device->stream);
}

void start_launch(Queue &q, const GpuLaunch &launch)
{
    q.scratch = launch.scratch;
    switch (launch.kernel) {
    case GPU_COPY:
        return start_copy(q, launch.copy);
    case GPU_CHAIN:
        return start_chain(q, launch.chain);
    case GPU_GEMV:
        return start_gemv(q, launch.gemv);
    case GPU_GEMM:
        return start_gemm(q, launch.gemm);
    case GPU_GROUP:
        return start_group(q, launch.group);
    case GPU_ROUTE:
        return start_route(q, launch.route);
    case GPU_ATTEND:
    case GPU_ATTEND_TILED:
        return start_attention(q, launch.attend);
    case GPU_SCORE_BLOCKS:
        return start_score_blocks(q, launch.choose);
    case GPU_CHOOSE_BLOCKS:
        return start_choose_blocks(q, launch.choose);
    case GPU_SCAN:
    case GPU_SCAN_CHUNKED:
        return start_scan(q, launch.scan, launch.kernel == GPU_SCAN_CHUNKED);
    case GPU_SAMPLE:
        return start_sample(q, launch.sample);
    default:
        q.error = cudaErrorNotSupported;
    }
}

} // namespace

/* One stream keeps everything in order, so barriers need no attention. */
Queue issue(GpuDevice *device, const GpuLaunch *launches, size_t n_launches, bool rehearsal)
{
    Queue q = {device, rehearsal};
    for (size_t i = 0; i < n_launches; i++)
        start_launch(q, launches[i]);
    return q;
}

/* A capture that is local to the thread leaves other threads free to allocate meanwhile. */
cudaError_t capture(GpuDevice *device, GpuList *list)
{
    if (cudaError_t error =
            cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeThreadLocal))
        return error;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaError_t issued = issue(device, list->launches, list->n_launches, false).error;
    cudaError_t ended = cudaStreamEndCapture(device->stream, &graph);
    cudaError_t error = issued  ? issued
                        : ended ? ended
                                : cudaGraphInstantiate(&executable, graph, 0);
    if (graph)
        cudaGraphDestroy(graph);
    list->graph = error ? nullptr : executable;
    return error;
}

/* It waits even after a failure, so that nothing is still running when memory is released. */
cudaError_t run_list(GpuDevice *device, const GpuList &list)
{
    cudaError_t started = list.graph ? cudaGraphLaunch(list.graph, device->stream)
                                     : issue(device, list.launches, list.n_launches, false).error;
    cudaError_t finished = cudaStreamSynchronize(device->stream);
    return started ? started : finished;
}
