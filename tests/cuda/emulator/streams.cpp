/* Streams, graphs and launches, with the limits and the rules of capture that CUDA has. */
#include "inside.h"
#include "launch.h"

#include <map>
#include <set>
#include <thread>
#include <vector>

using namespace emulator;

struct CUgraph_st {
    std::vector<Work> work;
};

struct CUgraphExec_st {
    std::vector<Work> work;
};

struct CUstream_st {
    int device;
    std::vector<Work> waiting;
    CUgraph_st *capture;
    bool ruined;
    cudaStreamCaptureMode mode;
    std::thread::id capturer;
};

namespace emulator
{
namespace
{

constexpr size_t DEFAULT_SHARED = 48 << 10, MOST_PARAMETER_BYTES = 4096;

std::set<cudaStream_t> streams;
std::map<std::pair<int, const void *>, size_t> shared_limits;

/* The default stream would make all runners wait for each other, so it counts as a mistake. */
cudaError_t check_stream(cudaStream_t stream)
{
    if (!streams.count(stream) || stream->device != current_device())
        return refuse(cudaErrorInvalidResourceHandle, "not a stream of the current device");
    return device_status();
}

cudaError_t finish(cudaStream_t stream)
{
    int caller = current_device();
    cudaSetDevice(stream->device);
    if (!stream->waiting.empty()) {
        expose_device_memory(true);
        for (const Work &work : stream->waiting)
            if (!device_status())
                lose_device(stream->device, work());
        expose_device_memory(false);
        stream->waiting.clear();
    }
    cudaError_t error = device_status();
    cudaSetDevice(caller);
    return error;
}

cudaError_t ruin(cudaStream_t stream)
{
    stream->ruined = true;
    return refuse(cudaErrorStreamCaptureUnsupported, "a call that capture does not permit");
}

cudaError_t check_shape(const cudaLaunchConfig_t &c, const void *kernel, size_t parameter_bytes)
{
    dim3 grid = c.gridDim, block = c.blockDim;
    size_t threads = size_t{block.x} * block.y * block.z;
    if (!threads || threads > MOST_THREADS || block.z > 64)
        return refuse(cudaErrorInvalidConfiguration, "a block is empty or too large");
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        return refuse(cudaErrorInvalidConfiguration, "a grid is empty or too large");
    auto raised = shared_limits.find({current_device(), kernel});
    if (c.dynamicSmemBytes > (raised == shared_limits.end() ? DEFAULT_SHARED : raised->second))
        return refuse(cudaErrorInvalidValue, "a launch asks for too much shared memory");
    if (parameter_bytes > MOST_PARAMETER_BYTES)
        return refuse(cudaErrorInvalidValue, "a kernel's parameters are too large");
    for (unsigned i = 0; i < c.numAttrs; i++)
        if (c.attrs[i].id != cudaLaunchAttributeProgrammaticStreamSerialization ||
            settings().capability < 90)
            return refuse(cudaErrorNotSupported, "this card lacks a launch attribute");
    return cudaSuccess;
}

} // namespace

cudaError_t enqueue(cudaStream_t stream, Work work)
{
    if (cudaError_t error = check_stream(stream))
        return error;
    if (stream->ruined)
        return cudaErrorStreamCaptureInvalidated;
    (stream->capture ? stream->capture->work : stream->waiting).push_back(std::move(work));
    return cudaSuccess;
}

cudaError_t finish_all_streams()
{
    for (cudaStream_t stream : streams)
        finish(stream);
    return device_status();
}

cudaError_t check_not_capturing()
{
    for (cudaStream_t stream : streams)
        if (stream->capture && stream->mode != cudaStreamCaptureModeRelaxed &&
            (stream->mode == cudaStreamCaptureModeGlobal ||
             stream->capturer == std::this_thread::get_id()))
            return ruin(stream);
    return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, size_t parameter_bytes,
                   const std::function<void()> &call)
{
    Lock lock(mutex());
    if (cudaError_t error = check_stream(config.stream))
        return error;
    if (cudaError_t error = check_shape(config, kernel, parameter_bytes)) {
        config.stream->ruined = config.stream->capture;
        return error;
    }
    counts().direct_kernels += !config.stream->capture;
    return enqueue(config.stream, [=] {
        if (long(++counts().kernels) == settings().fail_at)
            return cudaErrorLaunchFailure;
        if (is_idle())
            return cudaSuccess;
        return run_grid(config.gridDim, config.blockDim, config.dynamicSmemBytes, call);
    });
}

} // namespace emulator

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value)
{
    Lock lock(mutex());
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize || size_t(value) > most_shared_memory())
        return refuse(cudaErrorInvalidValue, "this card has less shared memory");
    shared_limits[{current_device(), func}] = value;
    return device_status();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned /* flags */)
{
    Lock lock(mutex());
    if (cudaError_t error = device_status())
        return error;
    *pStream = new CUstream_st{current_device()};
    streams.insert(*pStream);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    Lock lock(mutex());
    if (!streams.erase(stream))
        return refuse(cudaErrorInvalidResourceHandle, "not a stream");
    cudaError_t error = finish(stream);
    delete stream->capture;
    delete stream;
    return error;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    Lock lock(mutex());
    if (cudaError_t error = check_stream(stream))
        return error;
    return stream->capture ? ruin(stream) : finish(stream);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode)
{
    Lock lock(mutex());
    if (cudaError_t error = check_stream(stream))
        return error;
    if (stream->capture)
        return refuse(cudaErrorIllegalState, "the stream is being captured already");
    stream->capture = new CUgraph_st;
    stream->mode = mode;
    stream->capturer = std::this_thread::get_id();
    counts().captures++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
    Lock lock(mutex());
    if (!streams.count(stream) || !stream->capture)
        return refuse(cudaErrorIllegalState, "the stream is not being captured");
    if (stream->mode != cudaStreamCaptureModeRelaxed &&
        stream->capturer != std::this_thread::get_id())
        return refuse(cudaErrorStreamCaptureWrongThread, "another thread began the capture");
    bool ruined = stream->ruined;
    if (ruined)
        delete stream->capture;
    *pGraph = ruined ? nullptr : stream->capture;
    stream->capture = nullptr;
    stream->ruined = false;
    return ruined ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long /* flags */)
{
    Lock lock(mutex());
    if (cudaError_t error = graph ? device_status() : cudaErrorInvalidValue)
        return error;
    *pGraphExec = new CUgraphExec_st{graph->work};
    if (settings().wrong_graphs && !graph->work.empty())
        (*pGraphExec)->work.pop_back();
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream)
{
    Lock lock(mutex());
    if (cudaError_t error = check_stream(stream))
        return error;
    if (stream->capture)
        return ruin(stream);
    counts().graph_launches++;
    stream->waiting.insert(stream->waiting.end(), graphExec->work.begin(), graphExec->work.end());
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    delete graph;
    return graph ? cudaSuccess : refuse(cudaErrorInvalidValue, "not a graph");
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec)
{
    delete graphExec;
    return graphExec ? cudaSuccess : refuse(cudaErrorInvalidValue, "not a graph");
}
