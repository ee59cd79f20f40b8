# The page's files become rows of a table in page.c. Changing one configures the build again.
file(GLOB page_files CONFIGURE_DEPENDS page/*.html page/*.css page/*.js page/*.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
foreach(path IN LISTS page_files)
  get_filename_component(name ${path} NAME)
  file(SIZE ${path} size)
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND rows "{\"${name}\", (const unsigned char[]){${bytes}}, ${size}},\n")
endforeach()
file(CONFIGURE OUTPUT page_files.inc CONTENT "${rows}")

pkg_check_modules(SERVING REQUIRED IMPORTED_TARGET
  libevent>=2.1 libevent_pthreads json-c libutf8proc)
file(GLOB server_sources CONFIGURE_DEPENDS *.c)
add_library(server STATIC ${server_sources})
target_include_directories(server INTERFACE . PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(server PUBLIC gander PRIVATE PkgConfig::SERVING Threads::Threads m)
