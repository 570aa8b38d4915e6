#include <cstring>

#include "pjrt/api.h"

namespace weft::pjrt {

void AddErrorCalls(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) { delete args->error; };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    args->message = args->error->error.what();
    args->message_size = std::strlen(args->message);
  };
  WEFT_CALL(PJRT_Error_GetCode) {
    args.code = static_cast<PJRT_Error_Code>(args.error->error.code());
  };
}

}  // namespace weft::pjrt
