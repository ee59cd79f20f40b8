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
set(headers ${src}/quant/quant.h ${src}/plan/plan.h ${src}/backend/gpu/layout.h
  ${src}/backend/gpu/kernels.h ${CMAKE_CURRENT_SOURCE_DIR}/interface.h)
list(JOIN headers "," joined)
add_custom_command(OUTPUT interface.glsl
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=interface.glsl -DHEADERS=${joined}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/to_glsl.cmake
  DEPENDS ${headers} to_glsl.cmake VERBATIM)
file(GLOB included CONFIGURE_DEPENDS shaders/*.glsl ${src}/backend/gpu/formats.inc)

# Compiles a shader once for each of the given sums of features: 1 for subgroups, 2 for int8 dot
# products and 4 for cooperative matrices, as in vulkan.h.
macro(add_shader name)
  foreach(features ${ARGN})
    math(EXPR subgroups "${features} & 1")
    math(EXPR int8_dot "${features} >> 1 & 1")
    math(EXPR matrices "${features} >> 2")
    set(code ${name}_${features})
    add_custom_command(OUTPUT ${code}.inc
      COMMAND ${GANDER_GLSLC} --target-env=vulkan1.2 -mfmt=c -I . -I ${src} -DSUBGROUPS=${subgroups}
        -DINT8_DOT=${int8_dot} -DMATRICES=${matrices} -o ${code}.inc
        ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${name}.comp
      DEPENDS shaders/${name}.comp ${included} ${CMAKE_CURRENT_BINARY_DIR}/interface.glsl
        ${GANDER_GLSLC}
      VERBATIM)
    list(APPEND compiled ${code}.inc)
    string(APPEND arrays "static const uint32_t ${code}[] =\n#include \"${code}.inc\"\n;\n")
    string(APPEND rows "{\"${name}\", ${features}, ${code}, sizeof ${code}},\n")
  endforeach()
endmacro()

foreach(name attend chain chunks route scan)
  add_shader(${name} 0 1)
endforeach()
add_shader(gemv 0 1 2 3)
add_shader(gemm 0 2)
add_shader(pack 2)
add_shader(group 0)
add_shader(sample 0)

file(CONFIGURE OUTPUT probe.comp
  CONTENT "#version 450\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n")
execute_process(COMMAND ${GANDER_GLSLC} --target-env=vulkan1.2 -o probe.spv probe.comp
  WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} RESULT_VARIABLE too_old ERROR_QUIET)
if(too_old)
  message(STATUS "Vulkan without cooperative matrices: ${GANDER_GLSLC} is too old for them")
else()
  add_shader(gemm 5)
  add_shader(pack 1)
endif()
file(CONFIGURE OUTPUT shaders.inc CONTENT "${arrays}static const Shader shaders[] = {\n${rows}};\n")

add_library(gander_vulkan MODULE
  cards.c dispatches.c driver.c features.c lists.c loader.c memory.c pipelines.c ${compiled})
target_include_directories(gander_vulkan PRIVATE ${PROJECT_SOURCE_DIR}/include ${src})
target_include_directories(gander_vulkan SYSTEM PRIVATE
  ${GANDER_VOLK} ${GANDER_VULKAN_HEADERS} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gander_vulkan PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
gander_module(gander_vulkan vulkan)

# volk's header ends with its licence.
file(READ ${GANDER_VOLK}/volk.h volk)
string(FIND "${volk}" " * Copyright" start REVERSE)
string(SUBSTRING "${volk}" ${start} -1 licence)
string(REGEX REPLACE "\n ?\\*/.*" "\n" licence "${licence}")
file(CONFIGURE OUTPUT volk.txt CONTENT "${licence}")
gander_module_licence(${CMAKE_CURRENT_BINARY_DIR}/volk.txt volk)
