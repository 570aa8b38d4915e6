// What this process knows of the job's health, kept current by a thread that talks to the hub.
// Any thread may call it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <set>

#include "base/thread.h"
#include "job/notice.h"
#include "transport/topology.h"

namespace weft {

class Membership {
 public:
  enum class Ending { kRunning, kFailed, kAllLeft, kAllLeftExplicitly };
  enum class Closing { kNo, kAsked, kUrgent };

  // `wake` rouses every sleeping device, so that it sees the news.
  Membership(const Topology& topology, std::function<void()> wake);
  ~Membership() { Disconnect(); }

  // Starts talking to the hub. A job of one process has none.
  void Connect(ConnectionPtr connection);

  // Stops, once what was posted is on its way.
  void Disconnect();

  // Changes whenever there is news. One load tells the data path that there is none.
  uint64_t news() const { return news_.load(std::memory_order_acquire); }

  // Ends the job everywhere. Only the first cause is kept.
  void Fail(const Error& cause);
  // Ends one launch everywhere.
  void Abort(LaunchId launch, const std::string& cause);
  // In a job that outlives its processes: ends the launches that include one, now and later.
  void Lose(int process, const std::string& cause);
  // Takes in what the coordinator says. It tells every process itself.
  void Learn(const Notice& notice);
  void Leave(bool explicitly);
  // Asks the other processes of a failed job to exit.
  void Close();

  std::optional<Error> failure() const;
  std::optional<std::string> WhyAborted(LaunchId launch) const;
  // Why nothing more can be done with that process, or on that clique.
  std::optional<Error> WhyUnreachable(int process) const;
  std::optional<Error> WhyBroken(const Clique& clique);
  // Whether that has found a lost process in the clique.
  bool IsBroken(uint64_t clique) const;
  bool HasLeft(int process) const;
  // The processes that are not known to be lost or to have left.
  int CountMembers() const;

  // A device reports its long waits, and learns whose fault they are.
  void SetStall(Stall stall);
  void ClearStall(int device);
  std::optional<Blame> BlameFor(int device) const;
  bool HubIsSilent() const;
  // Whether the hub would have told this process of a death.
  bool HearsHub() const;

  // A device says when it gives its program an error. A program that has had none may not know
  // that the job has failed.
  void NoteError();
  bool ProgramKnows() const;

  // Whether every process has connected. Throws if the job failed before that.
  bool WaitUntilFormed(Duration limit);
  Ending WaitForEnding(Duration limit);
  // Returns how far the job is in closing, once that is at least `least` or the hub has gone.
  Closing WaitForClosing(Closing least, Duration limit);
  // Waits, briefly, until everything posted is on its way.
  void Flush();

 private:
  void Run();
  void WarnOfClosing();
  void Apply(const Notice& notice, bool from_hub);
  void Publish(const Notice& notice);

  const Topology& topology_;
  const std::function<void()> wake_;
  std::atomic<uint64_t> news_{0};
  const std::shared_ptr<Waker> waker_ = std::make_shared<Waker>();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<NoticeStream> hub_;
  Time heard_ = Clock::now();
  std::optional<Error> failure_;
  std::map<LaunchId, std::string> aborted_;
  std::deque<LaunchId> aborted_order_;
  std::set<int> left_;
  std::map<int, std::string> lost_;
  std::set<uint64_t> broken_;
  std::map<int, Stall> stalls_;
  std::vector<Blame> blames_;
  Ending ending_ = Ending::kRunning;
  Closing closing_ = Closing::kNo;
  bool formed_ = false;
  bool was_closed_ = false;
  Time knows_until_;
  bool stopping_ = false;
  Thread thread_;
};

}  // namespace weft
