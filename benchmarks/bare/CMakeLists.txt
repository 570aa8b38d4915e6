cmake_minimum_required(VERSION 3.21)
project(weft_bare LANGUAGES CXX)

find_path(MPI_INCLUDE mpi.h REQUIRED)
find_library(MPI_LIBRARY mpi REQUIRED)
add_subdirectory(../../plugin core)

foreach(program accounts bare wire)
  add_executable(${program} ${program}.cc)
  target_include_directories(${program} SYSTEM PRIVATE ${MPI_INCLUDE})
  target_link_libraries(${program} PRIVATE weft_core ${MPI_LIBRARY})
endforeach()

find_package(OpenSSL 3 REQUIRED)
target_link_libraries(wire PRIVATE OpenSSL::SSL)
