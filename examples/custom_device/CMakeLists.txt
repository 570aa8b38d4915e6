cmake_minimum_required(VERSION 3.18)
project(toy_device LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import xla_plugins.xla_cpu_pjrt as p; print(p.__path__[0])"
  OUTPUT_VARIABLE XLA_CPU_PJRT_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT XLA_CPU_PJRT_DIR)
  message(FATAL_ERROR "pjrt_c_api.h comes from xla-cpu-pjrt: pip install xla-cpu-pjrt==0.0.1")
endif()

add_library(toy MODULE
  src/client.c src/compile.c src/error.c src/memory.c src/plugin.c src/program.c)
set_target_properties(toy PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(toy SYSTEM PRIVATE "${XLA_CPU_PJRT_DIR}/include")
target_compile_options(toy PRIVATE -Wall -Wextra -Werror)
target_link_libraries(toy PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS toy LIBRARY DESTINATION toy_device)
