# Installs the man page and the completion scripts, where man and the shells look for them.
function(install_manual data_folder man_folder)
  if(NOT TARGET manual)
    return()
  endif()
  set(made ${PROJECT_BINARY_DIR}/cli)
  install(FILES ${made}/gander.1 DESTINATION ${man_folder}/man1)
  install(FILES ${made}/gander.bash DESTINATION ${data_folder}/bash-completion/completions
    RENAME gander)
  install(FILES ${made}/_gander DESTINATION ${data_folder}/zsh/site-functions)
  install(FILES ${made}/gander.fish DESTINATION ${data_folder}/fish/vendor_completions.d)
endfunction()
