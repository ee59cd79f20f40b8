# The mock answers to --device vulkan when GANDER_MODULES names its folder.
set(MOCK_GPU_FOLDER ${CMAKE_CURRENT_BINARY_DIR}/mock CACHE INTERNAL "")
add_library(mock_gpu MODULE mock/driver.c mock/chain.c mock/kernels.c)
target_link_libraries(mock_gpu PRIVATE compute)
set_target_properties(mock_gpu PROPERTIES PREFIX "" OUTPUT_NAME gander-vulkan
  LIBRARY_OUTPUT_DIRECTORY ${MOCK_GPU_FOLDER})

add_executable(check_gpu check_gpu.c)
target_include_directories(check_gpu PRIVATE ../kernels)
target_link_libraries(check_gpu PRIVATE kernel_cases compute)

add_test(NAME check_gpu_mock COMMAND check_gpu vulkan --every 3)
add_test(NAME check_gpu_mock_in_pieces COMMAND check_gpu vulkan --every 7)
set_tests_properties(check_gpu_mock PROPERTIES ENVIRONMENT GANDER_MODULES=${MOCK_GPU_FOLDER})
set_tests_properties(check_gpu_mock_in_pieces PROPERTIES
  ENVIRONMENT "GANDER_MODULES=${MOCK_GPU_FOLDER};GANDER_GPU=separate,block=1")
