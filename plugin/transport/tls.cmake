# TLS needs only OpenSSL's headers to build: the library is loaded at run time.
option(WEFT_TLS "Build with TLS if the headers of OpenSSL 3 are installed" ON)
# find_path looks again after it found nothing, but never after it found something.
if(NOT EXISTS "${WEFT_OPENSSL_INCLUDE_DIR}/openssl/core.h")
  unset(WEFT_OPENSSL_INCLUDE_DIR CACHE)
endif()
# Versions before 3 lack this header.
find_path(WEFT_OPENSSL_INCLUDE_DIR openssl/core.h)

if(WEFT_TLS AND WEFT_OPENSSL_INCLUDE_DIR)
  target_include_directories(weft_core SYSTEM PRIVATE ${WEFT_OPENSSL_INCLUDE_DIR})
  target_sources(weft_core PRIVATE transport/tls/openssl.cc transport/tls/tls_connection.cc)
else()
  if(WEFT_TLS)
    message(STATUS "weft: building without TLS, since the headers of OpenSSL 3 are missing. "
                   "They are in libssl-dev (Debian, Ubuntu) or openssl-devel (Fedora, RHEL).")
  else()
    message(STATUS "weft: building without TLS, since WEFT_TLS is off")
  endif()
  target_sources(weft_core PRIVATE transport/tls_absent.cc)
endif()
