// What the processes of a job tell each other outside their links, through the hub.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/types.h"
#include "collectives/frame.h"
#include "transport/connection.h"

namespace weft {

// A device that has waited for a while with no progress.
struct Stall {
  int32_t device = 0;
  int32_t waited_ms = 0;
  Tag tag;
  std::string label;
  std::vector<int32_t> peers;     // Those it waits for.
  std::vector<LaunchId> started;  // Its latest launch on each clique.
};

// The device at the end of a chain of waits.
struct Blame {
  int32_t device = 0;
  int32_t culprit = 0;
  int32_t silent = 0;  // The culprit's process sends no heartbeats.
};

namespace notice {

// A process's heartbeat, and the hub's.
struct Beat {
  std::vector<Stall> stalls;
};
struct Verdict {
  std::vector<Blame> blames;
};
// The job is over: every collective fails from now on.
struct Failure {
  Code code = Code::kAborted;
  std::string cause;
};
// One launch has failed. Later ones are unaffected.
struct Abort {
  LaunchId launch;
  std::string cause;
};
// A job that outlives its processes has lost one. Only launches that include it fail.
struct Lost {
  int32_t process = 0;
  std::string cause;
};
// A process has finished its work. `explicitly` is true if it called jax.distributed.shutdown().
struct Left {
  int32_t process = 0;
  int32_t explicitly = 0;
};
struct AllLeft {
  int32_t explicitly = 0;
};
// Every process has connected to the hub.
struct Formed {
  int32_t unused = 0;
};
// A process is exiting after a failure, and the others should follow. It is `urgent` when that is
// process 0 and it will wait no longer, since JAX aborts whoever remains.
struct Closing {
  int32_t urgent = 0;
};

}  // namespace notice

using Notice =
    std::variant<notice::Beat, notice::Verdict, notice::Failure, notice::Abort, notice::Left,
                 notice::AllLeft, notice::Formed, notice::Closing, notice::Lost>;

inline constexpr Duration kBeatInterval = 250ms;
// A process that sends nothing for this long is frozen or cut off.
inline constexpr Duration kSilentAfter = 1500ms;
inline constexpr size_t kMaxNoticeSize = 4 << 20;
inline constexpr size_t kMaxCause = 16 << 10;

std::vector<std::byte> Encode(Notice notice);
// Throws LinkError on anything that Encode could not have made.
Notice Decode(Bytes bytes);

// Notices over a connection. No call blocks. Flush and Next throw LinkError when the connection
// ends.
class NoticeStream {
 public:
  // `waker` tells of what polling can't show: the end of a wait for a new socket.
  NoticeStream(ConnectionPtr connection, std::shared_ptr<Waker> waker);

  bool has_output() const { return !output_.empty() || !connection_->flushed(); }
  pollfd Watch() const;
  // Whether Next has something to give or to throw, whatever polling shows.
  bool has_news() const { return connection_->wire()->has_news(); }
  // The exception being handled, which Next or Flush threw, given when the peer was last heard.
  static LinkError WhyEnded(Time heard);
  // Why its connection is being resumed, if it is.
  std::optional<LinkError> fault() const { return connection_->wire()->fault(); }
  void CheckHealth() { connection_->CheckHealth(); }

  void Post(const Notice& notice);
  void Flush();
  std::optional<Notice> Next();
  // Sends what it can at once, on a connection that may be of no more use.
  void TryToFlush();

 private:
  ConnectionPtr connection_;
  std::vector<std::byte> output_;
  std::vector<std::byte> input_;
};

}  // namespace weft
