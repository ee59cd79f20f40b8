pkg_check_modules(SERVING REQUIRED IMPORTED_TARGET
  libevent>=2.1 libevent_pthreads json-c libxxhash)
file(GLOB_RECURSE server_sources CONFIGURE_DEPENDS *.c)
add_library(server STATIC ${server_sources})
target_include_directories(server PUBLIC .)
target_link_libraries(server PUBLIC gander utilities PRIVATE PkgConfig::SERVING Threads::Threads m)
include(${PROJECT_SOURCE_DIR}/cmake/page.cmake)
gander_embed(server page/*.html page/*.css page/*.js page/*.svg
  ${page_libraries}/*.* ${page_libraries}/fonts/*)
