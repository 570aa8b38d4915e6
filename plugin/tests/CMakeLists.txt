find_package(doctest QUIET)
if(NOT doctest_FOUND)
  message(STATUS "weft: not building the C++ tests, which need doctest (doctest-dev on Debian)")
  return()
endif()

add_executable(
  weft_tests
  main.cc
  cluster.cc
  fake_device.cc
  reference.cc
  relay.cc
  accounts_test.cc
  algorithms_test.cc
  blame_test.cc
  channel_test.cc
  control_test.cc
  digest_test.cc
  epochs_test.cc
  failure_test.cc
  link_test.cc
  plan_test.cc
  process_test.cc
  rdma_choice_test.cc
  rdma_test.cc
  reduce_test.cc
  runtime_test.cc
  scale_test.cc
  status_test.cc
  striped_test.cc
  wire_test.cc
  listener_test.cc)
target_link_libraries(weft_tests PRIVATE weft_runtime doctest::doctest)
target_compile_definitions(weft_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
if(WEFT_SANITIZE MATCHES thread)
  target_compile_definitions(weft_tests PRIVATE WEFT_THREAD_SANITIZER)
endif()
# The headers take longer to compile than the tests do.
set_target_properties(weft_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
set_source_files_properties(main.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(weft_tests PRIVATE -O0)
set_source_files_properties(reference.cc PROPERTIES COMPILE_OPTIONS -O2)
