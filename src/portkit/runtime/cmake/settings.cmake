# Every build of llama.cpp or of a probe includes this after project(), when CMake has identified the compiler.
include_guard(GLOBAL)
set(PORTKIT_CMAKE ${CMAKE_CURRENT_LIST_DIR})
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)  # a wheel can't hold the symbolic links

# Fused multiply-adds would make K-quants depend on the processor. Visual Studio 2022 makes none unless it is asked to.
if(NOT MSVC)
    add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-ffp-contract=off>)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:/clang:-ffp-contract=off>)
endif()

# The planner calls functions that llama.cpp doesn't mark for export.
if(MINGW)
    string(APPEND CMAKE_SHARED_LINKER_FLAGS " -Wl,--export-all-symbols")
else()
    set(CMAKE_WINDOWS_EXPORT_ALL_SYMBOLS ON)
endif()

# On Windows a program gets its arguments in a code page, and llama.cpp takes them for UTF-8. A manifest makes them so.
if(WIN32)
    enable_language(RC)
endif()
function(portkit_use_utf8 target)
    if(MSVC)
        target_sources(${target} PRIVATE ${PORTKIT_CMAKE}/utf8.manifest)
    elseif(WIN32)
        target_sources(${target} PRIVATE ${PORTKIT_CMAKE}/utf8.rc)
    endif()
endfunction()

set(PORTKIT_LEVEL_0 $<IF:$<BOOL:${MSVC}>,/Od,-O0>)
set(PORTKIT_LEVEL_1 $<IF:$<BOOL:${MSVC}>,/O1,-O1>)
set(PORTKIT_LEVEL_2 $<IF:$<BOOL:${MSVC}>,/O2,-O2>)
function(portkit_optimise target level)
    if(TARGET ${target})
        target_compile_options(${target} PRIVATE ${PORTKIT_LEVEL_${level}})
    endif()
endfunction()

function(portkit_adjust_targets)
    # Almost all of the run time is in ggml and in the tokenizer, and almost all of the compile time is elsewhere.
    foreach(target llama-common cpp-httplib ggml-rpc mtmd)
        portkit_optimise(${target} 0)
    endforeach()
    if(PROJECT_NAME STREQUAL llama.cpp)
        portkit_optimise(llama 0)
        set_source_files_properties(
            src/unicode.cpp src/llama-vocab.cpp TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS ${PORTKIT_LEVEL_1})
    endif()
    foreach(target llama-perplexity llama-quantize llama-tokenize)
        if(TARGET ${target})
            portkit_use_utf8(${target})
        endif()
    endforeach()
    if(PORTKIT_UNITY)
        include(${PORTKIT_CMAKE}/unity.cmake)
    endif()
endfunction()
cmake_language(DEFER CALL portkit_adjust_targets)
