cmake_minimum_required(VERSION 3.18)
project(gander VERSION 0.1.0 LANGUAGES C)

option(GANDER_HUB "Download models by name (needs libcurl)" ON)
option(GANDER_TESTS "Build the tests (needs cmocka)" OFF)
option(GANDER_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(GANDER_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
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
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET json-c libpcre2-8 libutf8proc libzip)

file(GLOB sources CONFIGURE_DEPENDS src/*/*.c)
add_library(gander STATIC ${sources})
target_include_directories(gander PUBLIC include PRIVATE src)
target_link_libraries(gander PRIVATE PkgConfig::LIBRARIES Threads::Threads m)
