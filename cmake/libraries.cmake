# libgander.a and libgander.so, from the same objects.

# They are joined into one whose inner symbols are local, so none clashes with a program's own.
set(objects $<TARGET_OBJECTS:compute> $<TARGET_OBJECTS:engine>)
add_custom_command(OUTPUT gander.o
  COMMAND ${CMAKE_LINKER} -r -o gander.o ${objects}
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden gander.o
  DEPENDS compute engine ${objects} COMMAND_EXPAND_LISTS VERBATIM)
add_library(gander STATIC ${CMAKE_CURRENT_BINARY_DIR}/gander.o)

add_library(gander_shared SHARED ${objects})
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(gander_shared PRIVATE LINKER:--version-script=${exports})
set_target_properties(gander_shared PROPERTIES OUTPUT_NAME gander LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

foreach(library gander gander_shared)
  set_target_properties(${library} PROPERTIES LINKER_LANGUAGE C)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE Threads::Threads m ${CMAKE_DL_LIBS}
    $<BUILD_INTERFACE:PkgConfig::LIBRARIES> $<INSTALL_INTERFACE:PkgConfig::gander_needs>)
endforeach()

# The same names serve add_subdirectory() and find_package().
set_target_properties(gander_shared PROPERTIES EXPORT_NAME gander)
set_target_properties(gander PROPERTIES EXPORT_NAME static)
add_library(gander::gander ALIAS gander_shared)
add_library(gander::static ALIAS gander)
