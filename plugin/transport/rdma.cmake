# RDMA needs only the verbs headers to build: the library is loaded at run time.
option(WEFT_RDMA "Build the RDMA transport if the verbs headers are installed" ON)
# find_path looks again after it found nothing, but never after it found something.
if(NOT EXISTS "${WEFT_VERBS_INCLUDE_DIR}/infiniband/verbs.h")
  unset(WEFT_VERBS_INCLUDE_DIR CACHE)
endif()
find_path(WEFT_VERBS_INCLUDE_DIR infiniband/verbs.h)

target_sources(weft_core PRIVATE transport/rdma/choice.cc transport/rdma/host.cc
                                 transport/rdma/path.cc)
if(WEFT_RDMA AND WEFT_VERBS_INCLUDE_DIR)
  target_include_directories(weft_core SYSTEM PRIVATE ${WEFT_VERBS_INCLUDE_DIR})
  target_sources(
    weft_core
    PRIVATE transport/rdma/port.cc
            transport/rdma/queue_pair.cc
            transport/rdma/rdma_link.cc
            transport/rdma/rings.cc
            transport/rdma/survey.cc
            transport/rdma/verbs.cc)
else()
  if(WEFT_RDMA)
    message(STATUS "weft: building without RDMA, since infiniband/verbs.h is missing. "
                   "It is in libibverbs-dev (Debian, Ubuntu) or rdma-core-devel (Fedora, RHEL).")
  else()
    message(STATUS "weft: building without RDMA, since WEFT_RDMA is off")
  endif()
  target_sources(weft_core PRIVATE transport/rdma_absent.cc)
endif()
