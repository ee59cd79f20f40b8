cmake_minimum_required(VERSION 3.18)
project(gander VERSION 0.1.0 LANGUAGES C)

option(GANDER_HUB "Download models by name (needs libcurl and libcrypto)" ON)
option(GANDER_TESTS "Build the tests (needs cmocka)" OFF)
option(GANDER_KERNELS_ONLY "Build only the backends and their tests" OFF)
option(GANDER_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(GANDER_WERROR "Treat warnings as errors" OFF)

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
  add_link_options(-fsanitize=address,undefined)
endif()

# Only an ISA's own file gets its flags, so one binary serves every CPU of its family.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(isa_sources src/backend/cpu/x86/avx2.c src/backend/cpu/x86/avx512.c
    src/backend/cpu/x86/avxvnni.c)
  set_source_files_properties(src/backend/cpu/x86/avx2.c PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(src/backend/cpu/x86/avx512.c PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni;-mfma")
  set_source_files_properties(src/backend/cpu/x86/avxvnni.c PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mavxvnni")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(isa_sources src/backend/cpu/arm/neon.c src/backend/cpu/arm/i8mm.c)
  # GCC's first scheduling pass hoists loads until the tiles spill.
  set(keep_order $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  set_source_files_properties(src/backend/cpu/arm/neon.c PROPERTIES
    COMPILE_OPTIONS "-march=armv8.2-a+dotprod;${keep_order}")
  set_source_files_properties(src/backend/cpu/arm/i8mm.c PROPERTIES
    COMPILE_OPTIONS "-march=armv8.2-a+dotprod+i8mm;${keep_order}")
endif()

# The plan and the backends need nothing but libc, so their tests cross-compile easily.
file(GLOB compute_sources CONFIGURE_DEPENDS
  src/base/*.c src/quant/*.c src/plan/*.c src/backend/*.c src/backend/*/*.c)
list(FILTER compute_sources EXCLUDE REGEX "/base/json.c$")
add_library(compute OBJECT ${compute_sources} ${isa_sources})
target_include_directories(compute PUBLIC include src)
find_package(Threads REQUIRED)
target_link_libraries(compute PUBLIC Threads::Threads m)

if(GANDER_TESTS)
  enable_testing()
  add_subdirectory(tests/kernels)
endif()
if(GANDER_KERNELS_ONLY)
  return()
endif()

set(packages json-c libpcre2-8 libutf8proc libxxhash>=0.8)
if(GANDER_HUB)
  list(APPEND packages libcurl libcrypto)
endif()
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET ${packages})

file(GLOB sources CONFIGURE_DEPENDS src/base/json.c
  src/format/*.c src/hub/*.c src/text/*.c src/models/*.c src/models/blocks/*.c
  src/runtime/*.c src/export/*.c src/generate/*.c src/cache/*.c src/schedule/*.c
  src/jinja/*.c src/grammar/*.c src/chat/*.c)

add_library(engine OBJECT ${sources})
target_compile_definitions(engine PRIVATE GANDER_HUB=$<BOOL:${GANDER_HUB}>)
target_link_libraries(engine PUBLIC compute PkgConfig::LIBRARIES)

# The library is one object whose inner symbols are local, so none clashes with a program's own.
set(objects $<TARGET_OBJECTS:compute> $<TARGET_OBJECTS:engine>)
add_custom_command(OUTPUT gander.o
  COMMAND ${CMAKE_LINKER} -r -o gander.o ${objects}
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden gander.o
  DEPENDS compute engine ${objects} COMMAND_EXPAND_LISTS VERBATIM)
add_library(gander STATIC ${CMAKE_CURRENT_BINARY_DIR}/gander.o)
set_target_properties(gander PROPERTIES LINKER_LANGUAGE C)
target_include_directories(gander PUBLIC include)
target_link_libraries(gander PRIVATE PkgConfig::LIBRARIES Threads::Threads m)

add_subdirectory(server)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(gander_cli ${cli_sources})
set_target_properties(gander_cli PROPERTIES OUTPUT_NAME gander)
pkg_check_modules(CLI REQUIRED IMPORTED_TARGET libedit json-c libxxhash)
target_link_libraries(gander_cli PRIVATE server gander PkgConfig::CLI m)

add_executable(complete examples/complete.c)
target_link_libraries(complete PRIVATE gander)

if(GANDER_TESTS)
  add_subdirectory(tests/c)
endif()
