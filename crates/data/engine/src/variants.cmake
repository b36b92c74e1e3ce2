# libggml is declared to depend on every CPU back end, though it only loads one at run time.
# Without those dependencies, we can ask for just the back ends that this host needs.
function(add_dependencies target)
  if(NOT (target STREQUAL "ggml" AND ARGV1 MATCHES "^ggml-cpu-"))
    _add_dependencies(${target} ${ARGN})
  endif()
endfunction()
