/* Stands in for the one template of cuda_runtime.h that the backend uses. */
#ifndef EMULATOR_LAUNCH_H
#define EMULATOR_LAUNCH_H

#include "emulator.h"

#include <functional>

namespace emulator
{
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, size_t parameter_bytes,
                   const std::function<void()> &call);
}

template <typename Kernel, typename Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, Kernel *kernel,
                               const Parameters &parameters)
{
    return emulator::launch(*config, reinterpret_cast<const void *>(kernel), sizeof parameters,
                            [=] { kernel(parameters); });
}

#endif
