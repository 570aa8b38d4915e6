# Builds the Python package's generated parts. `pip install .` runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.21)
project(weft LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Copies `folder` of an installed Python package to `imported/name` in the build folder. pip installs
# build requirements under a new path each time, which would defeat ccache.
set(IMPORTED ${CMAKE_CURRENT_BINARY_DIR}/imported)
function(import_from_python name package folder)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(REMOVE_RECURSE ${IMPORTED}/${name})
  file(COPY ${root}/${folder}/ DESTINATION ${IMPORTED}/${name} NO_SOURCE_PERMISSIONS)
endfunction()

import_from_python(nanobind nanobind .)
import_from_python(ffi jaxlib include)
import_from_python(pjrt xla_plugins.xla_cpu_pjrt include)
set(nanobind_DIR ${IMPORTED}/nanobind/cmake)
find_package(nanobind CONFIG REQUIRED)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()
add_compile_options(-ffile-prefix-map=${PROJECT_SOURCE_DIR}=.)

add_subdirectory(plugin)

nanobind_add_module(
  _native NB_STATIC NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN weft
  plugin/device/pjrt/interposer.cc
  plugin/device/pjrt/named_values.cc
  plugin/device/pjrt/pjrt_device.cc
  plugin/device/pjrt/plugin.cc
  plugin/pjrt/api.cc
  plugin/pjrt/buffer.cc
  plugin/pjrt/client.cc
  plugin/pjrt/device.cc
  plugin/pjrt/error.cc
  plugin/pjrt/event.cc
  plugin/pjrt/executable.cc
  plugin/pjrt/layouts.cc
  plugin/pjrt/loaded_executable.cc
  plugin/pjrt/memory.cc
  plugin/pjrt/profiler.cc
  plugin/pjrt/topology.cc
  plugin/pjrt/transfers.cc
  plugin/pjrt/xspace.cc
  plugin/python/arrays.cc
  plugin/python/bind_collectives.cc
  plugin/python/bind_node.cc
  plugin/python/bind_recovery.cc
  plugin/python/bind_status.cc
  plugin/python/bind_vendor.cc
  plugin/python/builtin/jaxlib.cc
  plugin/python/builtin/xla_array.cc
  plugin/python/builtin/xla_device.cc
  plugin/python/builtin/xla_stream.cc
  plugin/python/compiler.cc
  plugin/python/gil.cc
  plugin/python/module.cc
  plugin/python/printed.cc
  plugin/python/stacks.cc
  plugin/runtime/ffi.cc)
target_link_libraries(_native PRIVATE weft_runtime)
target_include_directories(_native SYSTEM PRIVATE ${IMPORTED}/ffi ${IMPORTED}/pjrt)
target_link_options(_native PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin/python/exports.map)
# Headers take most of the compile time, so files are compiled together. These three declare
# foreign ABIs under short names, and stay apart.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
set_source_files_properties(plugin/pjrt/layouts.cc plugin/pjrt/profiler.cc plugin/pjrt/transfers.cc
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
install(TARGETS _native LIBRARY DESTINATION jax_plugins/weft)

# Generates the Python stubs of `root`/`proto` and installs them beside it. Any further arguments
# are the suffixes of other stubs to install.
function(add_proto root proto)
  set(out ${CMAKE_CURRENT_BINARY_DIR}/generated)
  string(REGEX REPLACE "\\.proto$" "" stem ${proto})
  set(stubs _pb2.py _pb2.pyi ${ARGN})
  list(TRANSFORM stubs PREPEND ${out}/${stem})
  add_custom_command(
    OUTPUT ${stubs}
    COMMAND ${Python_EXECUTABLE} -m grpc_tools.protoc -I${root} --python_out=${out} --pyi_out=${out}
            --grpc_python_out=${out} ${root}/${proto}
    DEPENDS ${root}/${proto})
  cmake_path(GET stem FILENAME name)
  cmake_path(GET stem PARENT_PATH package)
  add_custom_target(${name}_stubs ALL DEPENDS ${stubs})
  install(FILES ${stubs} DESTINATION ${package})
endfunction()

add_proto(${CMAKE_CURRENT_SOURCE_DIR}/coordinator weft_coordinator/coordinator.proto _pb2_grpc.py)
add_proto(${CMAKE_CURRENT_SOURCE_DIR} jax_plugins/weft/compat/xla.proto)
add_proto(${CMAKE_CURRENT_SOURCE_DIR} jax_plugins/weft/compiler/artifact.proto)

# pjrt_inspect's ctypes declarations of the C API.
set(generator ${CMAKE_CURRENT_SOURCE_DIR}/jax_plugins/weft/inspect/plugin/generate.py)
set(declarations ${CMAKE_CURRENT_BINARY_DIR}/_header.py)
add_custom_command(
  OUTPUT ${declarations}
  COMMAND ${Python_EXECUTABLE} -P ${generator} ${CMAKE_CXX_COMPILER} ${IMPORTED}/pjrt/pjrt_c_api.h
          ${declarations}
  DEPENDS ${generator} ${IMPORTED}/pjrt/pjrt_c_api.h)
add_custom_target(ctypes_declarations ALL DEPENDS ${declarations})
install(FILES ${declarations} DESTINATION jax_plugins/weft/inspect/plugin)
