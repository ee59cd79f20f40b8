# cmake -DOUTPUT=FILE -DHEADERS=A,B -P to_glsl.cmake
# Writes the headers' enums, and their structs named Gpu..., as GLSL. Under std430 those structs
# have their C layout. A field whose name GLSL reserves gets an underscore after it.
set(glsl "")
string(REPLACE "," ";" headers "${HEADERS}")
foreach(header IN LISTS headers)
  file(READ ${header} text)
  string(REGEX REPLACE "/\\*[^*]*\\*+([^*/][^*]*\\*+)*/" "" text "${text}")
  string(REPLACE ";" "@" text "${text}") # CMake's lists would split there.

  string(REGEX MATCHALL "enum [A-Za-z ]*{[^}]*}" enums "${text}")
  foreach(enum IN LISTS enums)
    string(REGEX REPLACE "^[^{]*{|}|[ \n]" "" members "${enum}")
    string(REGEX MATCHALL "[^,]+" members "${members}")
    set(next 0)
    foreach(member IN LISTS members)
      if(NOT member MATCHES "=")
        string(APPEND member "=${next}")
      endif()
      string(APPEND glsl "const uint ${member}@\n")
      string(REGEX REPLACE "=.*" "+1" next "${member}")
    endforeach()
  endforeach()

  string(REGEX MATCHALL "struct Gpu[A-Za-z]+ {[^{}]*}" structs "${text}")
  foreach(struct IN LISTS structs)
    string(REPLACE "GpuAddress" "uint64_t" struct "${struct}")
    string(REPLACE "int32_t" "int" struct "${struct}")
    string(REGEX REPLACE " (in|out|input|output|uniform|sample|shared)([[,@])" " \\1_\\2"
      struct "${struct}")
    string(APPEND glsl "${struct}@\n")
  endforeach()
endforeach()
string(REPLACE "@" ";" glsl "${glsl}")
file(WRITE ${OUTPUT} "${glsl}")
