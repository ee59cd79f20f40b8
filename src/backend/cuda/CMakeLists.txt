# The CUDA module. It is built where there is a card, or with -DGANDER_CUDA=ON, if nvcc is found.
# GANDER_CUDA_ARCHITECTURES lists compute capabilities, such as 75,90.
find_program(GANDER_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
  PATH_SUFFIXES bin)
if(NOT DEFINED GANDER_CUDA AND (EXISTS /dev/nvidiactl OR EXISTS /usr/lib/wsl/lib/libcuda.so.1))
  set(GANDER_CUDA ON)
endif()

set(release 0)
if(GANDER_NVCC AND (GANDER_CUDA OR GANDER_TESTS))
  execute_process(COMMAND ${GANDER_NVCC} --version OUTPUT_VARIABLE banner)
  if(banner MATCHES "release ([0-9.]+)")
    set(release ${CMAKE_MATCH_1})
  endif()
  get_filename_component(toolkit ${GANDER_NVCC} REALPATH)
  get_filename_component(toolkit ${toolkit}/../.. ABSOLUTE)
  set(places ${toolkit} ${toolkit}/targets/${CMAKE_SYSTEM_PROCESSOR}-linux ${toolkit}/targets/sbsa-linux)
  find_path(GANDER_CUDA_HEADERS cublasLt.h HINTS ${places} PATH_SUFFIXES include)
  find_library(GANDER_CUDA_RUNTIME cudart_static HINTS ${places} PATH_SUFFIXES lib64 lib)
endif()
# 12.3 is the first to capture kernels that overlap.
if(release VERSION_LESS 12.3 OR NOT GANDER_CUDA_HEADERS OR NOT GANDER_CUDA_RUNTIME)
  if(GANDER_CUDA)
    message(NOTICE "Building without CUDA, which needs nvcc 12.3 or later and cuBLAS's headers")
  endif()
  return()
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS *.cu)
set(cuda_sources ${cuda_sources} PARENT_SCOPE)
if(NOT GANDER_CUDA)
  return()
endif()

# By default, this machine's cards; or with none, the oldest and one that has every feature.
string(REPLACE "," ";" architectures "${GANDER_CUDA_ARCHITECTURES}")
if(NOT architectures)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND ${GANDER_NVCC} --list-gpu-arch OUTPUT_VARIABLE known)
  string(REPLACE "." "" cards "${cards}")
  string(REGEX MATCHALL "[0-9]+" cards "${cards}")
  foreach(card IN LISTS cards)
    if(card GREATER_EQUAL 75 AND known MATCHES "compute_${card}\n")
      list(APPEND architectures ${card})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
endif()
if(NOT architectures)
  set(architectures 75 90)
endif()

# Only the code fuses a multiply with an add, so that folding ops together changes no bit.
set(flags -std=c++17 -O2 --fmad=false -Xfatbin=-compress-all -I${PROJECT_SOURCE_DIR}/include
  -I${PROJECT_SOURCE_DIR}/src -Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions)
foreach(a IN LISTS architectures) # Later cards compile the PTX for themselves.
  list(APPEND flags -gencode=arch=compute_${a},code=sm_${a} -gencode=arch=compute_${a},code=compute_${a})
endforeach()
if(GANDER_WERROR)
  list(APPEND flags -Werror=all-warnings -Xptxas=-warn-spills,-warn-lmem-usage,-Werror)
endif()

# CMake's own support for the language would stop the whole build where a toolkit is unusable.
file(GLOB headers CONFIGURE_DEPENDS *.cuh ../gpu/*.inc ../gpu/driver.h ../gpu/kernels.h
  ../gpu/layout.h ../../plan/op.h ../../quant/quant.h ../../quant/codebooks.h
  ../../../include/gander/base.h)
foreach(source IN LISTS cuda_sources)
  get_filename_component(name ${source} NAME_WE)
  add_custom_command(OUTPUT ${name}.o COMMAND ${GANDER_NVCC} ${flags} -c ${source} -o ${name}.o
    DEPENDS ${source} ${headers} COMMENT "Compiling ${name}.cu" VERBATIM)
  list(APPEND objects ${name}.o)
endforeach()

# The runtime is linked in, and opens the driver by itself, so the module loads without one.
find_package(Threads REQUIRED)
add_library(gander_cuda MODULE ${objects})
set_target_properties(gander_cuda PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(gander_cuda PRIVATE ${GANDER_CUDA_RUNTIME} stdc++ Threads::Threads rt
  ${CMAKE_DL_LIBS})
target_link_options(gander_cuda PRIVATE LINKER:--exclude-libs,ALL,--no-undefined,-z,nodelete)
gander_module(gander_cuda cuda)
file(GLOB licence ${toolkit}/EULA.txt ${toolkit}/dist-info/nvidia_cuda_runtime-*/licenses/License.txt)
if(licence)
  list(GET licence 0 licence)
  gander_module_licence(${licence} cuda-runtime)
endif()
