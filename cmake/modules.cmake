# Device backends that are loaded at run time: where they are built, installed and sought.
set(module_destination ${CMAKE_INSTALL_LIBDIR}/gander)

# Makes a MODULE library the backend of `device`, which installs and wheels then carry.
function(gander_module target device)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME gander-${device}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/modules)
  install(TARGETS ${target} LIBRARY DESTINATION ${module_destination})
endfunction()

# Installs the licence of others' code that is compiled into a module or the program.
function(gander_module_licence file name)
  set(destination ${CMAKE_INSTALL_DOCDIR})
  if(SKBUILD)
    set(destination ${SKBUILD_METADATA_DIR}/licenses/compiled-in)
  endif()
  install(FILES ${file} DESTINATION ${destination} RENAME ${name}.txt)
endfunction()

# Relative folders start from the file that holds the engine, so an install can be moved. In order,
# they serve the build folder, the shared library, the program, and others' static programs.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(folders modules gander ${bin_to_lib}/gander)
if(NOT SKBUILD) # A wheel's prefix is a temporary folder, which anyone could make again.
  list(APPEND folders ${CMAKE_INSTALL_FULL_LIBDIR}/gander)
endif()
list(JOIN folders "\",\"" folders)
set_property(SOURCE src/backend/gpu/module.c APPEND PROPERTY
  COMPILE_DEFINITIONS "GANDER_MODULE_FOLDERS=\"${folders}\"")
