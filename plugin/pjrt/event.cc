#include "pjrt/objects.h"

namespace weft::pjrt {

void AddEventCalls(PJRT_Api& api) {
  WEFT_CALL(PJRT_Event_Destroy) { delete args.event; };
  WEFT_CALL(PJRT_Event_IsReady) { args.is_ready = args.event->event->ready(); };
  WEFT_CALL(PJRT_Event_Error) {
    if (!args.event->event->ready()) {
      throw Error(Code::kFailedPrecondition, "weft: PJRT_Event_Error needs a ready event");
    }
    args.event->event->Await();
  };
  WEFT_CALL(PJRT_Event_Await) { args.event->event->Await(); };
  WEFT_CALL(PJRT_Event_OnReady) {
    // The callback may destroy the PJRT_Event.
    const std::shared_ptr<Event> event = args.event->event;
    event->OnReady([callback = args.callback, argument = args.user_arg](const auto& error) {
      callback(ToPjrt(error), argument);
    });
  };
}

}  // namespace weft::pjrt
