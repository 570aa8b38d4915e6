# The layers that need no JAX, PJRT or Python. Configure this folder alone to build their tests.
cmake_minimum_required(VERSION 3.21)
project(weft_core LANGUAGES CXX)

option(WEFT_WERROR "Treat warnings as errors" OFF)
set(WEFT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

find_package(Threads REQUIRED)

add_library(weft_options INTERFACE)
target_compile_features(weft_options INTERFACE cxx_std_20)
target_include_directories(weft_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
# Designated initializers leave fields to their defaults on purpose.
target_compile_options(weft_options INTERFACE -Wall -Wextra -Wno-missing-field-initializers
                                              $<$<BOOL:${WEFT_WERROR}>:-Werror>)
target_link_libraries(weft_options INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
# GCC would copy a header or a label with `rep movs`, which takes longer to start than memcpy to end.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mstringop-strategy=libcall WEFT_HAS_STRINGOP)
target_compile_options(weft_options
                       INTERFACE $<$<BOOL:${WEFT_HAS_STRINGOP}>:-mstringop-strategy=libcall>)
if(WEFT_SANITIZE)
  target_compile_options(weft_options INTERFACE -fsanitize=${WEFT_SANITIZE}
                                                -fno-sanitize-recover=all -g1)
  # ThreadSanitizer ignores fences. The one that weft has orders a wake-up, and guards no data.
  target_compile_options(weft_options INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  target_link_options(weft_options INTERFACE -fsanitize=${WEFT_SANITIZE})
endif()

add_library(
  weft_core STATIC
  base/crc32c.cc
  base/crew.cc
  base/error.cc
  base/fork.cc
  base/hmac.cc
  base/log.cc
  base/queue.cc
  base/spinner.cc
  base/thread.cc
  collectives/accounts.cc
  collectives/algorithms.cc
  collectives/all_gather.cc
  collectives/all_reduce.cc
  collectives/all_to_all.cc
  collectives/broadcast.cc
  collectives/channel.cc
  job/blame.cc
  job/diagnosis.cc
  job/device_launch.cc
  job/epochs.cc
  job/flight.cc
  job/hub.cc
  job/launch_order.cc
  job/membership.cc
  job/notice.cc
  collectives/history.cc
  job/node.cc
  collectives/operation.cc
  collectives/engine.cc
  collectives/ragged_all_to_all.cc
  collectives/reduce.cc
  collectives/reduce_scatter.cc
  collectives/trees.cc
  job/status.cc
  job/vote.cc
  job/watchdog.cc
  transport/admission.cc
  transport/connection.cc
  transport/fabric.cc
  transport/fd.cc
  transport/shm/cell_link.cc
  transport/shm/local_link.cc
  transport/shm/shm_link.cc
  transport/socket.cc
  transport/listener.cc
  transport/resumer.cc
  transport/tcp/checked.cc
  transport/tcp/outbox.cc
  transport/tcp/striped.cc
  transport/tcp/wire.cc
  transport/topology.cc)
target_link_libraries(weft_core PUBLIC weft_options)
set_target_properties(weft_core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                                           UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
# A fused multiply-add would make a complex product depend on the order of its operands.
set_source_files_properties(collectives/reduce.cc PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off")
include(transport/rdma.cmake)
include(transport/tls.cmake)

# The runtime is apart, so that programs that need only collectives don't have to build it.
add_library(
  weft_runtime STATIC
  device/event.cc
  device/forked.cc
  device/gate.cc
  device/host_memory.cc
  device/shape.cc
  runtime/background.cc
  runtime/backlog.cc
  runtime/buffer.cc
  runtime/client.cc
  runtime/copies.cc
  runtime/launch.cc
  runtime/launch_context.cc
  runtime/library.cc
  runtime/plan_runner.cc
  runtime/task.cc
  runtime/transfers.cc
  runtime/value.cc)
target_link_libraries(weft_runtime PUBLIC weft_core)
target_include_directories(weft_runtime PUBLIC ../jax_plugins/weft/include)
set_target_properties(weft_runtime PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                                              UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(tests)
endif()
