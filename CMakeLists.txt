cmake_minimum_required(VERSION 3.18)
file(STRINGS include/gander/base.h version REGEX "^#define GANDER_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(gander VERSION ${version} LANGUAGES C)

option(GANDER_HUB "Download models by name (needs libcurl and libcrypto)" ON)
option(GANDER_IMAGES "Read images (needs libspng, libjpeg-turbo, libwebp and libcrypto)" ON)
option(GANDER_PROGRAM "Build the gander command (needs libedit and libevent)" ON)
option(GANDER_MARKDOWN "Give the chat page marked, DOMPurify and KaTeX, if they are installed" ON)
option(GANDER_GPU "Build the GPU modules whose toolkits are installed" ON)
option(GANDER_HWLOC "Tell kinds of core apart, if hwloc is installed" ON)
option(GANDER_TESTS "Build the tests (needs cmocka)" OFF)
option(GANDER_KERNELS_ONLY "Build only the backends and their tests" OFF)
option(GANDER_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(GANDER_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(GANDER_FUZZ "Link tests/fuzz with libFuzzer (needs clang and GANDER_SANITIZE)" OFF)
option(GANDER_WERROR "Treat warnings as errors" OFF)

include(cmake/embed.cmake)
if(CMAKE_INSTALL_PREFIX) # `make install PREFIX=out` means the checkout's.
  get_filename_component(CMAKE_INSTALL_PREFIX "${CMAKE_INSTALL_PREFIX}" ABSOLUTE)
endif()
include(GNUInstallDirs)
include(cmake/flags.cmake)
include(cmake/isa.cmake)
include(cmake/modules.cmake)

# The plan and the backends need only libc, and can do without hwloc, so their tests cross-compile easily.
file(GLOB compute_sources CONFIGURE_DEPENDS
  src/base/*.c src/base/os/*.c src/quant/*.c src/plan/*.c src/backend/*.c
  src/backend/cpu/*.c src/backend/ref/*.c src/backend/gpu/*.c)
list(FILTER compute_sources EXCLUDE REGEX "/base/(json[a-z_]*|os/program).c$")
add_library(compute OBJECT ${compute_sources} ${isa_sources})
target_include_directories(compute PUBLIC include src)
find_package(Threads REQUIRED)
target_link_libraries(compute PUBLIC Threads::Threads m ${CMAKE_DL_LIBS})

if(GANDER_TESTS)
  enable_testing()
  add_subdirectory(tests/kernels)
endif()
if(GANDER_KERNELS_ONLY)
  return()
endif()

if(GANDER_GPU)
  add_subdirectory(src/backend/vulkan)
  add_subdirectory(src/backend/cuda)
endif()

set(packages json-c libpcre2-8 libutf8proc libxxhash>=0.8)
if(GANDER_HUB)
  list(APPEND packages libcurl libcrypto)
endif()
if(GANDER_IMAGES)
  list(APPEND packages spng>=0.7 libjpeg libwebp libwebpdemux libcrypto)
endif()
list(REMOVE_DUPLICATES packages)
find_package(PkgConfig REQUIRED)
pkg_check_modules(HWLOC QUIET IMPORTED_TARGET hwloc>=2.4)
if(GANDER_HWLOC AND HWLOC_FOUND)
  list(APPEND packages hwloc>=2.4)
  target_compile_definitions(compute PUBLIC GANDER_HWLOC=1)
  target_link_libraries(compute PUBLIC PkgConfig::HWLOC)
endif()
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET ${packages})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/base/json*.c
  src/format/*.c src/image/*.c src/hub/*.c src/text/*.c src/models/*.c
  src/hooks/*.c src/runtime/*.c src/export/*.c src/generate/*.c src/cache/*.c src/schedule/*.c
  src/jinja/*.c src/grammar/*.c src/chat/*.c src/gradient/*.c)
if(NOT GANDER_IMAGES)
  list(FILTER sources EXCLUDE REGEX "/src/image/(png|jpeg|webp).c$")
endif()

if(GANDER_FUZZ) # Only from here on: tracing the kernels would be slow, and they parse nothing.
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
add_library(engine OBJECT ${sources})
target_compile_definitions(engine PRIVATE GANDER_HUB=$<BOOL:${GANDER_HUB}>
  GANDER_IMAGES=$<BOOL:${GANDER_IMAGES}>)
target_link_libraries(engine PUBLIC compute PkgConfig::LIBRARIES)

include(cmake/libraries.cmake)
if(GANDER_PROGRAM)
  add_library(program_calls OBJECT src/base/os/program.c)
  target_include_directories(program_calls PRIVATE src)
  # The library hides these, so the program gets a copy of its own. None of them has any state.
  add_library(utilities STATIC src/base/base64.c src/base/buffer.c src/base/error.c src/base/json.c
    src/base/json_field.c src/base/json_text.c src/base/json_write.c src/base/memory.c
    src/base/text.c src/base/utf8.c src/base/os/core_kinds.c src/base/os/file.c
    src/base/os/machine.c
    src/base/os/process.c src/base/os/thread.c $<TARGET_OBJECTS:program_calls>)
  # Listed twice, a file would be linted twice in one run, which confuses clang-tidy 14.
  set_target_properties(utilities PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(utilities PUBLIC include src)
  target_link_libraries(utilities PUBLIC PkgConfig::LIBRARIES Threads::Threads ${CMAKE_DL_LIBS})
  add_subdirectory(server)
  add_subdirectory(cli)
endif()
if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  include(cmake/install.cmake)
endif()

foreach(example complete tools)
  add_executable(${example} examples/${example}.c)
  target_link_libraries(${example} PRIVATE gander::static)
endforeach()

if(GANDER_TESTS)
  add_subdirectory(tests/gpu)
  add_subdirectory(tests/c)
  add_subdirectory(tests/cuda EXCLUDE_FROM_ALL)
  add_subdirectory(tests/fuzz)
endif()
if(GANDER_TESTS AND TARGET gander_vulkan)
  add_subdirectory(tests/vulkan)
endif()
