# Builds the planner against a libllama that has been built: -DTREE=its source, -DRUNTIME=the folder of its libraries.
# It then belongs in that folder.
cmake_minimum_required(VERSION 3.14)
project(portkit-planner CXX)

add_executable(probe probe.cpp ${TREE}/tools/quantize/quantize.cpp ${TREE}/common/imatrix-loader.cpp)
set_source_files_properties(${TREE}/tools/quantize/quantize.cpp PROPERTIES COMPILE_DEFINITIONS llama_model_quantize=portkit_plan)
target_compile_features(probe PRIVATE cxx_std_17)
target_include_directories(probe SYSTEM PRIVATE ${TREE}/include ${TREE}/src ${TREE}/ggml/include ${TREE}/common ${TREE}/vendor)
set_target_properties(probe PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
find_package(Threads REQUIRED)
target_link_libraries(probe PRIVATE Threads::Threads)
foreach(name llama ggml ggml-base)
    find_library(found_${name} ${name} PATHS ${RUNTIME} NO_DEFAULT_PATH)
    target_link_libraries(probe PRIVATE ${found_${name}})
endforeach()
