cmake_minimum_required(VERSION 3.21)
project(weft_bare LANGUAGES CXX)

find_path(MPI_INCLUDE mpi.h REQUIRED)
find_library(MPI_LIBRARY mpi REQUIRED)
add_subdirectory(../../plugin core)

add_executable(bare bare.cc)
target_include_directories(bare SYSTEM PRIVATE ${MPI_INCLUDE})
target_link_libraries(bare PRIVATE weft_core ${MPI_LIBRARY})
