# Builds the probe against a llama.cpp that has been built: -DTREE=its source, -DRUNTIME=the folder of its libraries.
# It then belongs in that folder.
cmake_minimum_required(VERSION 3.14)
project(portkit-probe CXX)

add_executable(probe probe.cpp)
target_compile_features(probe PRIVATE cxx_std_17)
target_include_directories(probe SYSTEM PRIVATE ${TREE}/include ${TREE}/src ${TREE}/ggml/include ${TREE}/common ${TREE}/vendor)
set_target_properties(probe PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
foreach(name llama-common llama ggml ggml-base)
    find_library(found_${name} ${name} PATHS ${RUNTIME} NO_DEFAULT_PATH)
    target_link_libraries(probe PRIVATE ${found_${name}})
endforeach()
