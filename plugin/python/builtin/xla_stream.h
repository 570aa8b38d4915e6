// Launches that XLA:CPU runs in order, and the news of their ends.
//
// They run with no GIL, but jaxlib tells of their ends only to a thread that has it. So whoever
// launches the next one looks at those before it, and a watcher looks when someone is waiting, or
// else now and then.
#pragma once

#include <deque>

#include "base/queue.h"
#include "python/builtin/jaxlib.h"

namespace weft::python {

// All but the constructor and Stop need the GIL.
class XlaStream {
 public:
  struct Launch {
    nb::object token;
    nb::object probe;  // One of its results, if it has any.
    // It may be set by the program's own last call, a moment before XLA has finished.
    EventPtr done;
    std::vector<std::shared_ptr<void>> in_use;
  };

  explicit XlaStream(const Jaxlib& jaxlib) : jaxlib_(jaxlib) {}

  // jaxlib's name for it.
  int64_t id() const { return reinterpret_cast<intptr_t>(this); }
  bool idle() const { return launches_.empty(); }

  // Takes a launch that was just handed over, and returns its `done`, which it makes if need be.
  EventPtr Add(Launch launch);
  // Ends those that XLA has finished. It never waits for one.
  void CatchUp();
  // Waits for them all, and ends the watcher.
  void Stop() { watcher_.Stop(); }

 private:
  // Wakes the watcher. Events hold it, and may outlive the stream.
  struct Alarm {
    std::mutex mutex;
    std::condition_variable rung;
    bool ringing = false;
  };

  bool HasFinished(const Launch& launch) const;
  // XLA can free a result as soon as its last reader ends, with no GIL, unless it is held here.
  // A later launch's end then tells of that one's.
  void DropUnusedProbes();
  // Waits for the first launch, and ends it. Returns whether it succeeded.
  bool EndFirst(bool known_finished);
  void Watch();

  const Jaxlib& jaxlib_;
  const std::shared_ptr<Alarm> alarm_ = std::make_shared<Alarm>();
  // Any call to jaxlib may let go of the GIL, and let another thread change these.
  std::deque<std::shared_ptr<Launch>> launches_;
  uint64_t ended_ = 0;
  bool watched_ = false;
  Queue watcher_{"weft-watcher"};
};

}  // namespace weft::python
