# Much of llama.cpp's build goes to parsers of arguments, templates and HTTP, which no timed code calls. This leaves
# those unoptimized. ggml, the llama library and common.cpp, which fills llama-bench's batches, keep their flags.
function(leave_parsers_unoptimized)
    target_compile_options(cpp-httplib PRIVATE -O0)
    target_compile_options(llama-common PRIVATE -O0)
    set_source_files_properties(common/common.cpp TARGET_DIRECTORY llama-common PROPERTIES COMPILE_OPTIONS -O3)
endfunction()

cmake_language(DEFER CALL leave_parsers_unoptimized)
