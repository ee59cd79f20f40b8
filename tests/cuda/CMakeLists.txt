# The CUDA backend, compiled as C++ against the emulator. It is never installed: tests find it with
# GANDER_MODULES=<build>/tests/cuda/modules.
#
# It takes long to compile, so only these two targets build it, and only `ctest -C Emulated` runs its
# own tests.
add_custom_target(cuda_emulator_tests)
add_custom_target(cuda_emulation)
add_dependencies(cuda_emulation cuda_emulator_tests)

find_library(GANDER_BOOST_CONTEXT libboost_context.a)
if(NOT cuda_sources OR NOT GANDER_BOOST_CONTEXT)
  message(STATUS "No CUDA emulator, which needs the CUDA toolkit and Boost.Context")
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
get_directory_property(options COMPILE_OPTIONS)
list(REMOVE_ITEM options -Wstrict-prototypes -Wmissing-prototypes -Wpedantic -g)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options};-g1;-fno-strict-aliasing")

file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(cuda_emulator OBJECT ${emulator_sources})
target_include_directories(cuda_emulator PUBLIC emulator ../../include ../../src)
target_include_directories(cuda_emulator SYSTEM PUBLIC ${GANDER_CUDA_HEADERS})
target_link_libraries(cuda_emulator PUBLIC ${GANDER_BOOST_CONTEXT} ${CMAKE_DL_LIBS})

set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
add_library(emulated_cuda MODULE ${cuda_sources})
target_link_libraries(emulated_cuda PRIVATE cuda_emulator)
target_compile_options(emulated_cuda PRIVATE -xc++)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(emulated_cuda PRIVATE -mfma)
endif()
# The module stands in for cuBLASLt too, and finds itself by its soname.
target_compile_definitions(emulated_cuda PRIVATE CUBLAS_PLACES="cuda-emulator")
target_link_options(emulated_cuda PRIVATE LINKER:-z,nodelete,-Bsymbolic,-soname,cuda-emulator)
set_target_properties(emulated_cuda PROPERTIES PREFIX "" OUTPUT_NAME gander-cuda
  LIBRARY_OUTPUT_DIRECTORY modules EXPORT_COMPILE_COMMANDS OFF)

pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
add_executable(test_emulator test_emulator.cpp)
target_link_libraries(test_emulator PRIVATE cuda_emulator PkgConfig::CMOCKA)
add_test(NAME test_emulator COMMAND test_emulator CONFIGURATIONS Emulated)
set_tests_properties(test_emulator PROPERTIES LABELS extended)

add_dependencies(cuda_emulator_tests test_emulator)
add_dependencies(cuda_emulation emulated_cuda)
