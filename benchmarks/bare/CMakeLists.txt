cmake_minimum_required(VERSION 3.21)
project(weft_bare LANGUAGES CXX)

set(OPEN_MPI "" CACHE PATH "The prefix that Open MPI is installed in")
set(MPICH "" CACHE PATH "The same for MPICH. Intel MPI has its ABI, and runs the same program.")
add_subdirectory(../../plugin core)

function(add_program name source prefix)
  add_executable(${name} ${source} compare.cc main.cc)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON SKIP_BUILD_RPATH ON)
  target_include_directories(${name} SYSTEM PRIVATE ${prefix}/include)
  target_link_libraries(${name} PRIVATE weft_core ${prefix}/lib/libmpi.so)
endfunction()

add_program(accounts accounts.cc ${OPEN_MPI})
add_program(bare bare.cc ${OPEN_MPI})
add_program(bare-mpich bare.cc ${MPICH})
add_program(wire wire.cc ${OPEN_MPI})

find_package(OpenSSL 3 REQUIRED)
target_link_libraries(wire PRIVATE OpenSSL::SSL)
