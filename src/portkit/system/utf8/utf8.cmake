# On Windows a program gets its arguments in a code page, and llama.cpp takes them for UTF-8. This manifest makes them so.
include_guard(GLOBAL)
enable_language(RC)
set(PORTKIT_UTF8 ${CMAKE_CURRENT_LIST_DIR}/utf8)

function(portkit_use_utf8)
    foreach(target probe llama-perplexity llama-quantize llama-tokenize)
        if(TARGET ${target} AND MSVC)
            target_sources(${target} PRIVATE ${PORTKIT_UTF8}.manifest)
        elseif(TARGET ${target})
            target_sources(${target} PRIVATE ${PORTKIT_UTF8}.rc)
        endif()
    endforeach()
endfunction()

cmake_language(DEFER CALL portkit_use_utf8)
