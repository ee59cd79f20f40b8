# What `make install` installs. Its files find each other by relative paths, so it can be moved.
include(CMakePackageConfigHelpers)
include(${CMAKE_CURRENT_LIST_DIR}/manual.cmake)

if(GANDER_PROGRAM)
  install(TARGETS gander_cli)
endif()
install_manual(${CMAKE_INSTALL_DATADIR} ${CMAKE_INSTALL_MANDIR})
install(TARGETS gander_shared EXPORT gander-shared INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS gander EXPORT gander-static INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/gander TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(made ${PROJECT_BINARY_DIR}/package)
list(JOIN packages ", " requires)
string(REPLACE ">=" " >= " requires "${requires}")

# For find_package(gander).
set(destination ${CMAKE_INSTALL_LIBDIR}/cmake/gander)
configure_file(${CMAKE_CURRENT_LIST_DIR}/gander-config.cmake.in ${made}/gander-config.cmake @ONLY)
write_basic_package_version_file(${made}/gander-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${made}/gander-config.cmake ${made}/gander-config-version.cmake
  DESTINATION ${destination})
install(EXPORT gander-shared NAMESPACE gander:: DESTINATION ${destination})
install(EXPORT gander-static NAMESPACE gander:: DESTINATION ${destination})

# For pkg-config.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
foreach(name gander gander-static)
  configure_file(${CMAKE_CURRENT_LIST_DIR}/${name}.pc.in ${made}/${name}.pc @ONLY)
  install(FILES ${made}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()
