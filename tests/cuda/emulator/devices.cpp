/* The cards that the emulator pretends to have, and their errors. */
#include "inside.h"

#include <cstdio>
#include <cstdlib>
#include <string>

namespace emulator
{
namespace
{

constexpr int MOST_DEVICES = 16;

thread_local int current;
cudaError_t faults[MOST_DEVICES];

Settings read_settings()
{
    Settings s;
    const std::pair<const char *, long *> fields[] = {{"DRIVER", &s.driver},
                                                      {"DEVICES", &s.devices},
                                                      {"CAPABILITY", &s.capability},
                                                      {"PROCESSORS", &s.processors},
                                                      {"MEMORY", &s.memory},
                                                      {"REVERSED", &s.reversed},
                                                      {"FAIL_AT", &s.fail_at},
                                                      {"WRONG_MMA", &s.wrong_mma},
                                                      {"CUBLAS", &s.cublas},
                                                      {"WRONG_CUBLAS", &s.wrong_cublas},
                                                      {"KERNEL_IMAGE", &s.kernel_image},
                                                      {"IDLE", &s.idle},
                                                      {"REPORT", &s.report},
                                                      {"WRONG_GRAPHS", &s.wrong_graphs}};
    for (const auto &[name, field] : fields)
        if (const char *text = getenv(("CUDA_EMULATOR_" + std::string(name)).c_str()))
            *field = strtol(text, nullptr, 0);
    return s;
}

[[gnu::destructor]] void report()
{
    const Counts &c = counts();
    if (settings().report)
        fprintf(stderr,
                "emulator: {\"kernels\": %zu, \"direct_kernels\": %zu, \"graph_launches\": %zu, "
                "\"captures\": %zu, \"mma\": %zu, \"cublas\": %zu, \"peak_memory\": %zu}\n",
                c.kernels, c.direct_kernels, c.graph_launches, c.captures, c.mma, c.cublas,
                c.peak_memory);
}

/* Within a major version, an older driver runs a newer runtime. */
cudaError_t driver_status()
{
    if (settings().driver / 1000 < CUDART_VERSION / 1000)
        return cudaErrorInsufficientDriver;
    return settings().devices ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t check_device(int device)
{
    if (cudaError_t error = driver_status())
        return error;
    return device >= 0 && device < settings().devices && device < MOST_DEVICES
               ? cudaSuccess
               : cudaErrorInvalidDevice;
}

} // namespace

Settings &settings()
{
    static Settings s = read_settings();
    return s;
}

Counts &counts()
{
    static Counts c;
    return c;
}

std::recursive_mutex &mutex()
{
    static std::recursive_mutex m;
    return m;
}

cudaError_t refuse(cudaError_t error, const char *why)
{
    fprintf(stderr, "CUDA emulator: %s\n", why);
    return error;
}

int current_device()
{
    return current;
}

cudaError_t device_status()
{
    return driver_status() ? driver_status() : faults[current];
}

void lose_device(int device, cudaError_t error)
{
    faults[device] = error;
}

size_t most_shared_memory()
{
    long c = settings().capability;
    return size_t{c < 80 ? 64u : c == 80 || c == 87 ? 163u : c < 90 || c >= 120 ? 99u : 227u} << 10;
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = int(settings().driver);
    return cudaSuccess;
}

/* Like the real one, it leaves the count unset when it fails. */
cudaError_t cudaGetDeviceCount(int *count)
{
    if (!driver_status())
        *count = int(settings().devices);
    return driver_status();
}

cudaError_t cudaSetDevice(int device)
{
    if (!check_device(device))
        current = device;
    return check_device(device);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attr, const void * /* func */)
{
    *attr = {};
    attr->ptxVersion = attr->binaryVersion = int(settings().capability);
    return settings().kernel_image ? driver_status() : cudaErrorNoKernelImageForDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
    if (cudaError_t error = check_device(device))
        return error;
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "CUDA emulator");
    prop->major = int(settings().capability / 10);
    prop->minor = int(settings().capability % 10);
    prop->multiProcessorCount = int(settings().processors);
    prop->totalGlobalMem = settings().memory;
    prop->sharedMemPerBlockOptin = most_shared_memory();
    prop->warpSize = WARP;
    return cudaSuccess;
}

cudaError_t cudaDeviceReset()
{
    Lock lock(mutex());
    faults[current] = cudaSuccess;
    return driver_status();
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorIllegalAddress:
        return "an illegal memory access was encountered";
    case cudaErrorLaunchFailure:
        return "unspecified launch failure";
    default:
        return "refused by the emulator";
    }
}
