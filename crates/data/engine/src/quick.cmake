# Shortens llama.cpp's build, and changes none of its source. It is included by the top CMakeLists.txt.

if(CMAKE_VERSION VERSION_LESS 3.19)
  message(FATAL_ERROR "nearmetal needs CMake 3.19 or later, and this is ${CMAKE_VERSION}; upgrade it")
endif()

# libggml is declared to depend on every CPU back end, though it only loads one at run time.
# Without those dependencies, we can ask for just the back ends that this host needs.
function(add_dependencies target)
  if(NOT (target STREQUAL "ggml" AND ARGV1 MATCHES "^ggml-cpu-"))
    _add_dependencies(${target} ${ARGN})
  endif()
endfunction()

# Compiles the sources of `target` whose paths match `pattern` as one unit, so that the headers and the
# templates that they share are compiled once. A later call takes its sources out of an earlier unit.
function(compile_together target unit level pattern)
  get_target_property(root ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  string(REPLACE "${root}/" "" sources "${sources}")
  list(FILTER sources INCLUDE REGEX "^(${pattern})\\.cpp$")
  list(TRANSFORM sources PREPEND ${root}/)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${sources} TARGET_DIRECTORY ${target}
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP ${unit})
  # The driver replaces some of llama.cpp's functions, so clang must not inline them. GCC never does.
  set(options ${level} $<$<PLATFORM_ID:Linux>:-fsemantic-interposition>)
  get_target_property(out ${target} BINARY_DIR)
  set_source_files_properties(${out}/CMakeFiles/${target}.dir/Unity/unity_${unit}_cxx.cxx
    TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

# This build is also the native baseline, so the code that computes, samples, parses and serves keeps llama.cpp's own
# optimisation. Code that sets up, describes a model's graph or is never called gets -Og, which takes 40% of the time.
# Other units are apart because their private names would clash.
function(shorten_build)
  compile_together(ggml-base unused -Og "ggml-(backend-meta|opt)")

  compile_together(llama core "" "llama.*|unicode")
  compile_together(llama dsv4 "" "llama-kv-cache-dsv4|llama-mmap")
  compile_together(llama setup -Og "llama-(model.*|arch|quant|adapter|chat)|unicode-data")
  compile_together(llama models -Og "models/.*")
  compile_together(llama more_models -Og "models/(glm5-next|modern-bert)")

  compile_together(llama-common core "" ".*")
  compile_together(llama-common json "" "json")
  compile_together(llama-common chat "" "chat|parsers/.*|chat-.*|peg-parser")
  compile_together(llama-common jinja "" "jinja/.*")
  compile_together(llama-common speech -Og "chat-tts-norm")
  compile_together(llama-common setup -Og "arg|download|hf-cache|preset|console|imatrix-loader|debug|fit")

  compile_together(mtmd models -Og ".*")
  compile_together(mtmd media "" "mtmd-(image|audio)")
  compile_together(mtmd decoders "" "mtmd-helper.*")
  compile_together(mtmd unused -Og "mtmd-helper-gen")

  compile_together(server-context core "" ".*")
  compile_together(server-context unused -Og "server-(tools|mcp|realtime|decision)")
  compile_together(llama-server-impl setup -Og ".*")
  compile_together(llama-server-impl http "" "server-http")

  # A guest needs this back end, but computes next to nothing on it.
  if(TARGET ggml-cpu-x64)
    target_compile_options(ggml-cpu-x64 PRIVATE -Og)
    compile_together(ggml-cpu-x64 all "" "ggml-cpu/(ggml-cpu|traits|hbm|repack|vec|ops|binary-ops|unary-ops|amx/.*)")
  endif()
endfunction()
cmake_language(DEFER CALL shorten_build)
