pkg_check_modules(CLI REQUIRED IMPORTED_TARGET libedit json-c libxxhash)
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.c)
add_executable(gander_cli ${cli_sources})
target_include_directories(gander_cli PRIVATE .)
set_target_properties(gander_cli PROPERTIES
  OUTPUT_NAME gander RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(gander_cli PRIVATE server gander PkgConfig::CLI m)
gander_embed(gander_cli commands/inspect/page/*
  ${PROJECT_SOURCE_DIR}/server/page/theme.css ${PROJECT_SOURCE_DIR}/server/page/goose.svg)

# The program writes its own man page and completion scripts, so it must be able to run here.
if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  return()
endif()
add_custom_command(OUTPUT gander.1 gander.bash _gander gander.fish
  COMMAND gander_cli manual > gander.1
  COMMAND gander_cli completion bash > gander.bash
  COMMAND gander_cli completion zsh > _gander
  COMMAND gander_cli completion fish > gander.fish
  DEPENDS gander_cli)
add_custom_target(manual ALL DEPENDS gander.1 gander.bash _gander gander.fish)
