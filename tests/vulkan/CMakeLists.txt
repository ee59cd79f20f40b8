# Programs for tests/python/gpu/test_vulkan*.py.
add_executable(check_driver check_driver.c)
target_include_directories(check_driver PRIVATE ../../include ../../src)
target_link_libraries(check_driver PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(check_driver gander_vulkan)

add_library(idle_vulkan MODULE idle_device.c)
target_link_libraries(idle_vulkan PRIVATE vulkan_pipelines)
set_target_properties(idle_vulkan PROPERTIES PREFIX "" OUTPUT_NAME gander-vulkan
  LIBRARY_OUTPUT_DIRECTORY idle)

find_library(GANDER_VULKAN_LOADER NAMES libvulkan.so.1)
if(GANDER_VULKAN_LOADER)
  add_library(faulty_loader MODULE faulty_loader.c)
  target_include_directories(faulty_loader SYSTEM PRIVATE ${GANDER_VULKAN_HEADERS})
  target_compile_definitions(faulty_loader PRIVATE REAL_LOADER="${GANDER_VULKAN_LOADER}")
  target_link_libraries(faulty_loader PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(faulty_loader PROPERTIES OUTPUT_NAME vulkan SUFFIX .so.1
    LIBRARY_OUTPUT_DIRECTORY faulty)
endif()
