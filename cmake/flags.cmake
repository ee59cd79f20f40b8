# How every C file is compiled.
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # objcopy cannot hide the symbols of LTO objects.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE)
# Without contraction, only the code decides where a sum is rounded: reproducibility rests on it.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-trapping-math
  -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion -Wstrict-prototypes
  -Wmissing-prototypes -Wvla -Wno-missing-field-initializers)
if(GANDER_WERROR)
  add_compile_options(-Werror)
endif()
if(GANDER_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g -O1)
  add_compile_definitions(COMPACT_KERNELS)
  set_source_files_properties(src/base/memory.c src/base/slabs.c
    PROPERTIES COMPILE_DEFINITIONS SANITIZES_ADDRESSES)
  add_link_options(-fsanitize=address,undefined)
endif()
if(GANDER_SANITIZE_THREADS)
  add_compile_options(-fsanitize=thread -g1 -O1)
  add_compile_definitions(COMPACT_KERNELS)
  add_link_options(-fsanitize=thread)
endif()
