# What a wheel holds besides Python. pyproject.toml makes the package's folder the prefix.
include(${CMAKE_CURRENT_LIST_DIR}/manual.cmake)

# A wheel cannot hold links, so the library's one name is its soname.
set_property(TARGET gander_shared PROPERTY VERSION)
install(TARGETS gander_shared LIBRARY NAMELINK_SKIP)
install(TARGETS gander_cli)
install(DIRECTORY include/gander TYPE INCLUDE)
install(FILES python/_gander_command.py DESTINATION ${SKBUILD_PLATLIB_DIR})
install_manual(${SKBUILD_DATA_DIR}/share ${SKBUILD_DATA_DIR}/share/man)
