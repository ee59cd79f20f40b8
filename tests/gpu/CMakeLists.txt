# The mock answers to --device vulkan when GANDER_MODULES names its folder.
set(mock_folder ${CMAKE_CURRENT_BINARY_DIR}/mock)
add_library(mock_gpu MODULE mock/driver.c mock/chain.c mock/kernels.c)
target_link_libraries(mock_gpu PRIVATE compute)
set_target_properties(mock_gpu PROPERTIES PREFIX "" OUTPUT_NAME gander-vulkan
  LIBRARY_OUTPUT_DIRECTORY ${mock_folder})

add_executable(check_gpu check_gpu.c large_cases.c)
target_include_directories(check_gpu PRIVATE ../c ../kernels)
target_link_libraries(check_gpu PRIVATE kernel_cases compute)

pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
foreach(name barriers decoding faults states)
  add_executable(test_gpu_${name} test_${name}.c)
  target_include_directories(test_gpu_${name} PRIVATE ../c)
  target_link_libraries(test_gpu_${name} PRIVATE engine compute PkgConfig::CMOCKA)
endforeach()
target_link_options(test_gpu_states PRIVATE LINKER:--wrap=op_cache)

add_custom_target(gpu_check_programs DEPENDS check_gpu test_matrix test_gpu_decoding test_gpu_states)
foreach(program gander_cli gander_vulkan gander_cuda)
  if(TARGET ${program})
    add_dependencies(gpu_check_programs ${program})
  endif()
endforeach()

function(on_the_mock name switches)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "GANDER_MODULES=${mock_folder};GANDER_GPU=${switches}")
endfunction()

add_test(NAME gpu_barriers COMMAND test_gpu_barriers)
on_the_mock(gpu_ops "" check_gpu vulkan --every 5)
on_the_mock(gpu_ops_in_pieces separate,block=1,no-fusion check_gpu vulkan --every 13)
on_the_mock(gpu_decoding "" test_gpu_decoding vulkan)
on_the_mock(gpu_plans "" test_plans vulkan vulkan,cpu cpu,vulkan)
on_the_mock(gpu_faults "" test_gpu_faults)
on_the_mock(gpu_states block=40000,submit-work=500000 test_gpu_states vulkan)
if(NOT GANDER_SANITIZE) # The others have met all of this code.
  on_the_mock(gpu_matrix "" test_matrix vulkan F32)
  set_tests_properties(gpu_matrix PROPERTIES LABELS extended)
endif()
