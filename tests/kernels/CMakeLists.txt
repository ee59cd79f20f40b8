add_library(kernel_cases OBJECT check.c check_ops.c rig.c)
target_link_libraries(kernel_cases PRIVATE compute)

add_executable(check_kernels main.c check_definitions.c check_rows.c check_views.c
  check_words.c timing.c)
target_link_libraries(check_kernels PRIVATE kernel_cases compute)
add_test(NAME check_kernels COMMAND check_kernels)

# On a CPU without AVX-512, its kernels are checked with SIMDe standing in for the instructions.
# AMX's also need emulated/tiles.c.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(emulated_avx512 OBJECT emulated/avx512.c emulated/amx.c)
  target_include_directories(emulated_avx512 BEFORE PRIVATE emulated)
  target_compile_options(emulated_avx512 PRIVATE -DCOMPACT_KERNELS -O1 -Wno-psabi -fno-sanitize=all)
  target_link_libraries(emulated_avx512 PRIVATE compute)
  add_library(emulated_tiles OBJECT emulated/tiles.c)
  target_link_libraries(emulated_tiles PRIVATE compute)
  target_sources(check_kernels PRIVATE check_tiles.c)
  target_link_libraries(check_kernels PRIVATE emulated_avx512 emulated_tiles)

  # A program that links to this finds itself on a Xeon with AMX.
  add_library(xeon_calls OBJECT emulated/xeon.c)
  target_link_libraries(xeon_calls PRIVATE compute)
  add_library(emulated_xeon INTERFACE)
  target_include_directories(emulated_xeon INTERFACE .)
  target_sources(emulated_xeon INTERFACE $<TARGET_OBJECTS:xeon_calls>
    $<TARGET_OBJECTS:emulated_avx512> $<TARGET_OBJECTS:emulated_tiles>)
  target_link_options(emulated_xeon INTERFACE
    LINKER:--wrap=cpu_has_avx512,--wrap=cpu_has_amx,--wrap=ask_for_amx
    LINKER:--wrap=kernels_avx512,--defsym=__wrap_kernels_avx512=kernels_avx512_emulated
    LINKER:--wrap=extend_amx,--defsym=__wrap_extend_amx=extend_amx_emulated)

  # AVX-VNNI adds one instruction to AVX2, and only that is emulated.
  add_library(emulated_avxvnni OBJECT emulated/avxvnni.c)
  target_compile_options(emulated_avxvnni PRIVATE
    -DCOMPACT_KERNELS -O1 -mavx2 -mfma -mf16c -fno-sanitize=all)
  target_link_libraries(emulated_avxvnni PRIVATE compute)
  target_link_libraries(check_kernels PRIVATE emulated_avxvnni)
endif()
