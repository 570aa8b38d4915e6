target_sources(weft_core PRIVATE transport/rdma_absent.cc)
