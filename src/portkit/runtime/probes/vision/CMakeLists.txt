# Builds libmtmd into the vision probe, against a llama.cpp that has been built: -DTREE=its source, -DRUNTIME=the folder
# of its libraries. It then belongs in that folder. libmtmd only lays out graphs, so it is not optimised.
cmake_minimum_required(VERSION 3.14)
project(portkit-vision-probe C CXX)

foreach(name llama ggml ggml-base)
    find_library(found_${name} ${name} PATHS ${RUNTIME} NO_DEFAULT_PATH)
endforeach()
add_library(ggml INTERFACE)
add_library(llama INTERFACE)
target_link_libraries(ggml INTERFACE ${found_ggml} ${found_ggml-base})
target_link_libraries(llama INTERFACE ${found_llama})
include_directories(SYSTEM ${TREE}/include ${TREE}/ggml/include)

# What llama.cpp's top-level file provides.
function(llama_add_compile_flags)
endfunction()
set(LLAMA_VERSION_BASE 0)
set(LLAMA_VERSION_MAJOR 0)
add_subdirectory(${TREE}/vendor vendor EXCLUDE_FROM_ALL)
add_subdirectory(${TREE}/tools/mtmd mtmd EXCLUDE_FROM_ALL)

add_executable(probe probe.cpp)
target_compile_features(probe PRIVATE cxx_std_17)
target_link_libraries(probe PRIVATE mtmd)
set_target_properties(probe PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
