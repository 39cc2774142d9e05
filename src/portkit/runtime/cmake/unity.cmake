# Compiles the pinned llama.cpp's sources in large groups, so that each header is read a few times and not hundreds.

# Each of the target's sources goes into the group of the first pattern that it matches. Those that match `alone` go
# into none: they have options of their own, or private names that clash with another file's.
function(portkit_group target alone)
    if(NOT TARGET ${target})
        return()
    endif()
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cpp$")
    list(FILTER sources EXCLUDE REGEX "(^|/)(${alone})\\.cpp$")
    foreach(source ${sources})
        get_filename_component(source ${source} ABSOLUTE BASE_DIR ${folder})
        file(RELATIVE_PATH name ${folder} ${source})
        foreach(pattern ${ARGN})
            if(name MATCHES "^${pattern}")
                string(MAKE_C_IDENTIFIER ${pattern} group)
                set_source_files_properties(
                    ${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group} SKIP_UNITY_BUILD_INCLUSION OFF)
                break()
            endif()
        endforeach()
    endforeach()
endfunction()

portkit_group(llama "llama-vocab|llama-kv-cache-dsv4" "models/[a-f]" "models/[g-l]" "models/" "llama")
portkit_group(llama-common "json|chat-tts-norm" "jinja/" "chat|parsers/" ".")
