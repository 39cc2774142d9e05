# Argument parsing, chat templates and HTTP take most of the compile time and none of the run time.
function(portkit_optimise_less)
    foreach(target llama-common cpp-httplib)
        if(TARGET ${target})
            target_compile_options(${target} PRIVATE -O0)
        endif()
    endforeach()
    target_compile_options(llama PRIVATE -O1)
endfunction()

if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
    cmake_language(DEFER CALL portkit_optimise_less)
endif()
