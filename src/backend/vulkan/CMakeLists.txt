# The Vulkan module. Without its tools the rest still builds.
option(GANDER_VULKAN "Build the Vulkan module, if glslc, volk and Vulkan's headers are found" ON)
if(NOT GANDER_VULKAN)
  return()
endif()
find_program(GANDER_GLSLC glslc HINTS ENV VULKAN_SDK PATH_SUFFIXES bin)
find_path(GANDER_VOLK volk.c HINTS ENV VULKAN_SDK PATH_SUFFIXES include include/volk)
find_path(GANDER_VULKAN_HEADERS vulkan/vulkan.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include)
if(NOT GANDER_GLSLC OR NOT GANDER_VOLK OR NOT GANDER_VULKAN_HEADERS)
  message(STATUS "No Vulkan module: it needs glslc, volk and Vulkan's headers")
  return()
endif()

set(src ${PROJECT_SOURCE_DIR}/src)
set(headers ${src}/quant/quant.h ${src}/quant/codebooks.h ${src}/plan/op.h
  ${src}/backend/gpu/layout.h ${src}/backend/gpu/kernels.h ${CMAKE_CURRENT_SOURCE_DIR}/interface.h)
list(JOIN headers "," joined)
add_custom_command(OUTPUT interface.glsl
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=interface.glsl -DHEADERS=${joined}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/to_glsl.cmake
  DEPENDS ${headers} to_glsl.cmake VERBATIM)
file(GLOB included CONFIGURE_DEPENDS shaders/*.glsl ${src}/backend/gpu/formats.inc)

# Compiles a shader once for each variant, which has a letter for each of its features.
macro(add_shader name)
  foreach(variant ${ARGN})
    set(definitions "")
    set(features 0)
    foreach(feature SUBGROUPS INT8_DOT MATRICES BLOCKS)
      string(SUBSTRING ${feature} 0 1 letter)
      set(has 0)
      if("${variant}" MATCHES "${letter}")
        set(has 1)
        string(APPEND features " | WITH_${feature}")
      endif()
      list(APPEND definitions -D${feature}=${has})
    endforeach()
    set(code ${name}_${variant})
    add_custom_command(OUTPUT ${code}.inc
      COMMAND ${GANDER_GLSLC} --target-env=vulkan1.2 -mfmt=c -I . -I ${src} ${definitions}
        -o ${code}.inc ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${name}.comp
      DEPENDS shaders/${name}.comp ${included} ${CMAKE_CURRENT_BINARY_DIR}/interface.glsl
        ${GANDER_GLSLC}
      VERBATIM)
    list(APPEND compiled ${code}.inc)
    string(APPEND arrays "static const uint32_t ${code}[] =\n#include \"${code}.inc\"\n;\n")
    string(APPEND rows "{\"${name}\", ${features}, ${code}, sizeof ${code}},\n")
  endforeach()
endmacro()

foreach(name attend choose_blocks chunks route scan)
  add_shader(${name} plain S)
endforeach()
add_shader(chain plain S B SB)
add_shader(gemv plain S B SB IB SIB)
add_shader(gemm plain B IB)
add_shader(pack I)
add_shader(group plain)
add_shader(sample plain)
add_shader(score_blocks plain)

file(CONFIGURE OUTPUT probe.comp
  CONTENT "#version 450\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n")
execute_process(COMMAND ${GANDER_GLSLC} --target-env=vulkan1.2 -o probe.spv probe.comp
  WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} RESULT_VARIABLE too_old ERROR_QUIET)
if(too_old)
  message(STATUS "Vulkan without cooperative matrices: ${GANDER_GLSLC} is too old for them")
else()
  add_shader(gemm SM SMB)
  add_shader(pack S)
endif()
file(CONFIGURE OUTPUT shaders.inc CONTENT "${arrays}static const Shader shaders[] = {\n${rows}};\n")

add_custom_target(vulkan_shaders DEPENDS ${compiled}) # All that `make lint` has to build.

# All that needs no memory. A test links it to a device that only compiles.
add_library(vulkan_pipelines OBJECT
  dispatches.c driver.c loader.c physical_devices.c pipelines.c ${compiled})
target_include_directories(vulkan_pipelines PUBLIC ${PROJECT_SOURCE_DIR}/include ${src})
target_include_directories(vulkan_pipelines SYSTEM PUBLIC
  ${GANDER_VOLK} ${GANDER_VULKAN_HEADERS} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(vulkan_pipelines PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(gander_vulkan MODULE lists.c memory.c)
target_link_libraries(gander_vulkan PRIVATE vulkan_pipelines)
gander_module(gander_vulkan vulkan)

# volk's header ends with its licence.
file(READ ${GANDER_VOLK}/volk.h volk)
string(FIND "${volk}" " * Copyright" start REVERSE)
string(SUBSTRING "${volk}" ${start} -1 licence)
string(REGEX REPLACE "\n ?\\*/.*" "\n" licence "${licence}")
file(CONFIGURE OUTPUT volk.txt CONTENT "${licence}")
gander_module_licence(${CMAKE_CURRENT_BINARY_DIR}/volk.txt volk)
