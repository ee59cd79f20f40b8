pkg_check_modules(CLI REQUIRED IMPORTED_TARGET libedit json-c libxxhash)
file(GLOB cli_sources CONFIGURE_DEPENDS *.c)
add_executable(gander_cli ${cli_sources})
set_target_properties(gander_cli PROPERTIES
  OUTPUT_NAME gander RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(gander_cli PRIVATE server gander PkgConfig::CLI m)
