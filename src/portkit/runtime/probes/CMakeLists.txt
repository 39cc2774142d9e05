# Builds one program against llama.cpp's libraries: -DPROGRAM=its name, -DTREE=llama.cpp's source, -DRUNTIME=the folder
# of the libraries. The program then belongs in that folder.
cmake_minimum_required(VERSION 3.19)
project(portkit-program C CXX)

find_package(Threads REQUIRED)
foreach(name llama-common llama ggml ggml-base)
    find_library(found_${name} ${name} PATHS ${RUNTIME} NO_DEFAULT_PATH)
endforeach()
include_directories(SYSTEM ${TREE}/include ${TREE}/ggml/include)
set(libraries ${found_llama} ${found_ggml} ${found_ggml-base} Threads::Threads)

# Adds libmtmd, with what llama.cpp's top-level file gives it.
macro(portkit_add_mtmd)
    add_library(ggml INTERFACE)
    add_library(llama INTERFACE)
    target_link_libraries(ggml INTERFACE ${found_ggml} ${found_ggml-base})
    target_link_libraries(llama INTERFACE ${found_llama})
    function(llama_add_compile_flags)
    endfunction()
    set(LLAMA_VERSION_BASE 0)
    set(LLAMA_VERSION_MAJOR 0)
    add_subdirectory(${TREE}/vendor vendor EXCLUDE_FROM_ALL)
    add_subdirectory(${TREE}/tools/mtmd mtmd EXCLUDE_FROM_ALL)
    list(PREPEND libraries mtmd)
endmacro()

function(portkit_link target level)
    target_compile_features(${target} PRIVATE cxx_std_17)
    target_include_directories(${target} SYSTEM PRIVATE ${TREE}/src ${TREE}/common ${TREE}/vendor)
    target_link_libraries(${target} PRIVATE ${libraries} $<$<PLATFORM_ID:Windows>:ws2_32>)
    set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
    portkit_optimise(${target} ${level})
    portkit_use_utf8(${target})
endfunction()

if(PROGRAM STREQUAL portkit-probe)
    add_executable(program probe.cpp)
    list(PREPEND libraries ${found_llama-common})
elseif(PROGRAM STREQUAL portkit-planner)  # it needs no llama-common
    add_executable(program planner.cpp ${TREE}/tools/quantize/quantize.cpp ${TREE}/common/imatrix-loader.cpp)
    set_source_files_properties(${TREE}/tools/quantize/quantize.cpp PROPERTIES COMPILE_DEFINITIONS llama_model_quantize=portkit_plan)
elseif(PROGRAM STREQUAL portkit-vision-probe)
    portkit_add_mtmd()
    add_executable(program vision.cpp)
elseif(PROGRAM MATCHES "^llama-(cli|server)$")
    include(server.cmake)
else()  # one of llama.cpp's other programs
    string(REGEX REPLACE "^(llama|ggml)-|-server$" "" tool ${PROGRAM})
    file(GLOB sources ${TREE}/tools/${tool}/*.cpp ${TREE}/examples/${tool}/*.cpp)
    add_executable(program ${sources})
    list(PREPEND libraries ${found_llama-common})
endif()

if(PROGRAM MATCHES "^llama-(imatrix|perplexity|quantize)$|^ggml")  # these compute on activations and logits themselves
    portkit_link(program 2)
else()
    portkit_link(program 0)
endif()
