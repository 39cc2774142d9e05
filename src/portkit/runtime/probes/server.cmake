# Builds llama-server and llama-cli. The second runs the first in a thread, so whichever is asked for, the other costs
# little more, and is left in the folder `also`.
set(LLAMA_BUILD_COMMON ON)  # adds cpp-httplib
function(license_add_file)
endfunction()
portkit_add_mtmd()
add_compile_definitions(LLAMA_SUBPROCESS)  # as llama-common has it, whose classes depend on it
list(PREPEND libraries ${found_llama-common} cpp-httplib vendor::hash)

# The web page is left out, because building it takes npm or a download.
set(N_ASSETS 0)
set(USE_GZIP false)
configure_file(${TREE}/ui/apps/chat/ui.h.in ui.h @ONLY)
configure_file(${TREE}/ui/apps/chat/ui.cpp.in ui.cpp @ONLY)

include_directories(${TREE} ${TREE}/tools/server ${CMAKE_CURRENT_BINARY_DIR})
file(GLOB shared ${TREE}/tools/server/server*.cpp)
add_library(server OBJECT ${shared} ${CMAKE_CURRENT_BINARY_DIR}/ui.cpp)
target_compile_features(server PRIVATE cxx_std_17)
target_include_directories(server SYSTEM PRIVATE ${TREE}/src ${TREE}/common ${TREE}/vendor)
target_link_libraries(server PRIVATE ${libraries})
portkit_optimise(server 0)
# Most of the time goes to headers, so the sources are compiled in groups. One has a private name that another has too.
set_target_properties(server PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 9)
set_source_files_properties(${TREE}/tools/server/server-connect.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
list(PREPEND libraries server)

set(llama-server ${TREE}/tools/server/main.cpp)
file(GLOB llama-cli ${TREE}/tools/cli/*.cpp)
set(other llama-cli llama-server)
list(REMOVE_ITEM other ${PROGRAM})
add_executable(program ${${PROGRAM}})
add_executable(${other} ${${other}})
set_target_properties(${other} PROPERTIES RUNTIME_OUTPUT_DIRECTORY $<1:${CMAKE_BINARY_DIR}/also>)
portkit_link(${other} 0)
add_dependencies(program ${other})
