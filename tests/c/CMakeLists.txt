pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# test_* programs stand alone. check_* programs need a model, so pytest runs them.
file(GLOB tests CONFIGURE_DEPENDS test_*.c check_*.c)
foreach(source IN LISTS tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_compile_definitions(${name} PRIVATE TINY_CONFIG="${PROJECT_SOURCE_DIR}/tests/tiny.json")
  target_link_libraries(${name} PRIVATE engine compute PkgConfig::CMOCKA)
  if(name MATCHES "^test_")
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()
# So that LeakSanitizer sees who called its malloc().
target_compile_options(test_faults PRIVATE -fno-omit-frame-pointer)
target_link_options(test_cache_groups PRIVATE LINKER:--wrap=op_attention)
