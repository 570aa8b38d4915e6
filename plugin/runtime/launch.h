// Running programs: asynchronously, and in order on each device.
#pragma once

#include <span>

#include "runtime/buffer.h"
#include "runtime/client.h"

namespace weft {

// One device's part in a launch.
struct Shard {
  int device;
  std::vector<Buffer*> arguments;

  // Filled in by Launch.
  std::vector<ContentsPtr> results;
  std::shared_ptr<Event> done;
};

// `kept` lists arguments that must not be donated even if the program asks for them. Throws if the
// arguments are unusable; any later error goes to `done` and the results.
void Launch(Client& client, const std::shared_ptr<Program>& program, std::span<Shard> shards,
            std::span<const int64_t> kept);

// Marks this thread as running a host callback, and returns the mark it had. The callback's own
// launch holds the device's queue, so the work that it starts can't wait its turn there.
bool SetInCallback(bool in_callback);

}  // namespace weft
