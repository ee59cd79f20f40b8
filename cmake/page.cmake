# The libraries with which the chat page shows Markdown and maths. They come from the system, and are
# copied into one folder under the names that the page uses.
set(javascript /usr/local/share/javascript /usr/share/javascript)
find_file(GANDER_MARKED marked/marked.min.js PATHS ${javascript} DOC "marked 4, for the chat page")
find_file(GANDER_DOMPURIFY NAMES dompurify/purify.min.js dompurify/dist/purify.min.js
  PATHS ${javascript} /usr/share/nodejs DOC "DOMPurify, for the chat page")
find_file(GANDER_KATEX katex/katex.min.js PATHS ${javascript}
  DOC "KaTeX, with its style sheet and fonts beside it, for the chat page")

set(page_libraries ${CMAKE_CURRENT_BINARY_DIR}/page-libraries)
if(NOT GANDER_MARKDOWN OR NOT EXISTS "${GANDER_MARKED}" OR NOT EXISTS "${GANDER_DOMPURIFY}"
    OR NOT EXISTS "${GANDER_KATEX}")
  if(GANDER_MARKDOWN)
    message(WARNING "marked, DOMPurify or KaTeX is missing, so the chat page will show replies as "
      "plain text. docs/install.md says how to get them; -DGANDER_MARKDOWN=OFF does without.")
  endif()
  # The page asks for these in any case.
  foreach(name marked.js purify.js katex.js katex.css)
    file(CONFIGURE OUTPUT ${page_libraries}/${name} CONTENT "")
  endforeach()
  file(REMOVE_RECURSE ${page_libraries}/fonts)
  return()
endif()

get_filename_component(katex ${GANDER_KATEX} DIRECTORY)
configure_file(${GANDER_MARKED} ${page_libraries}/marked.js COPYONLY)
configure_file(${GANDER_DOMPURIFY} ${page_libraries}/purify.js COPYONLY)
configure_file(${GANDER_KATEX} ${page_libraries}/katex.js COPYONLY)
configure_file(${katex}/katex.min.css ${page_libraries}/katex.css COPYONLY)
# Browsers take the first format that the style sheet offers, so the others are left out.
file(GLOB fonts ${katex}/fonts/*.woff2)
foreach(font IN LISTS fonts)
  get_filename_component(name ${font} NAME)
  configure_file(${font} ${page_libraries}/fonts/${name} COPYONLY)
endforeach()

foreach(package libjs-marked node-dompurify libjs-katex fonts-katex)
  if(EXISTS /usr/share/doc/${package}/copyright)
    gander_module_licence(/usr/share/doc/${package}/copyright ${package})
  endif()
endforeach()
