#pragma once

#include "runtime/client.h"
#include "runtime/launch_context.h"

namespace weft {

struct PlanSetting {
  Client& client;
  const Program& program;
  const DeviceProgram& loaded;
  int device;
  LaunchContext* context;  // Null unless the program has collectives.
};

// Follows a program's plan on one device, and replaces its arguments with its results, each an
// array of its own. It returns when the last step is with the driver, with the event of its end.
//
// Stages are queued without a wait. This thread waits only for what the host must read, and moves
// the bytes of the collectives that aren't in the background. A value stays where it was made, on
// the device or on the host, until a step needs it on the other side.
EventPtr RunPlan(const PlanSetting& setting, std::vector<ArrayPtr>& arrays);

}  // namespace weft
