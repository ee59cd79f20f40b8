add_library(kernel_cases OBJECT check.c check_ops.c rig.c)
target_link_libraries(kernel_cases PRIVATE compute)

add_executable(check_kernels main.c check_rows.c timing.c)
target_link_libraries(check_kernels PRIVATE kernel_cases compute)
add_test(NAME check_kernels COMMAND check_kernels)

# On a CPU without AVX-512, its kernels are checked with SIMDe standing in for the instructions.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_library(emulated_avx512 OBJECT emulated/avx512.c)
  target_include_directories(emulated_avx512 BEFORE PRIVATE emulated)
  target_compile_options(emulated_avx512 PRIVATE -DCOMPACT_KERNELS -O1 -Wno-psabi -fno-sanitize=all)
  target_link_libraries(emulated_avx512 PRIVATE compute)
  target_link_libraries(check_kernels PRIVATE emulated_avx512)

  # AVX-VNNI adds one instruction to AVX2, and only that is emulated.
  add_library(emulated_avxvnni OBJECT emulated/avxvnni.c)
  target_compile_options(emulated_avxvnni PRIVATE
    -DCOMPACT_KERNELS -O1 -mavx2 -mfma -mf16c -fno-sanitize=all)
  target_link_libraries(emulated_avxvnni PRIVATE compute)
  target_link_libraries(check_kernels PRIVATE emulated_avxvnni)
endif()
