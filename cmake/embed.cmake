# Gives `target` an embedded.h, which declares TARGET_files: a row of {name, bytes, size} for each file
# that the patterns match, and then one with no name. A NUL follows the bytes. Changing a file
# configures the build again.
function(gander_embed target)
  file(GLOB paths CONFIGURE_DEPENDS ${ARGN})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  set(rows "")
  foreach(path IN LISTS paths)
    get_filename_component(name ${path} NAME)
    file(SIZE ${path} size)
    file(READ ${path} hex HEX)
    string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
    string(APPEND rows "{\"${name}\", (const unsigned char[]){${bytes}0}, ${size}},\n")
  endforeach()
  file(CONFIGURE OUTPUT embedded.h CONTENT [[
#include <stddef.h>

typedef struct EmbeddedFile {
    const char *name;
    const unsigned char *bytes;
    size_t size;
} EmbeddedFile;

extern const EmbeddedFile @target@_files[];
]])
  file(CONFIGURE OUTPUT embedded.c CONTENT
    "#include \"embedded.h\"\nconst EmbeddedFile ${target}_files[] = {\n${rows}{0}};\n")
  # It holds only numbers, on which clang-tidy would spend a minute.
  add_library(${target}_files OBJECT ${CMAKE_CURRENT_BINARY_DIR}/embedded.c)
  set_target_properties(${target}_files PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_files>)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
