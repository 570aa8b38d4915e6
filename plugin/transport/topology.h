// The processes of a job, as the coordinator announced them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "transport/socket.h"

namespace weft {

// A way from this process to another: an interface of each.
struct Path {
  Interface from;
  std::string to;

  std::string Describe() const;
};

struct Process {
  std::string host;     // For messages only.
  std::string address;  // Numeric. Empty in a job of one process, which listens nowhere.
  int port = 0;
  std::string unix_name;
  int machine = 0;  // Processes with the same number can share memory.
  bool has_rdma = false;
  int num_devices = 1;
  // The machine that it had when the job formed. Algorithms go by this, since loaded programs keep
  // them, and a replacement on another machine must choose the same.
  int home = machine;
  // Why it is not a member, as a sentence. Empty if it is one.
  std::string absence{};

  // The ways to it, which it has in the same order. Empty if `address` is the only one.
  std::vector<Path> paths{};
  // The most that a TCP link to it may have. It has the same number for this process.
  int connections = 1;

  Path path(size_t index) const { return index < paths.size() ? paths[index] : Path{{}, address}; }
};

// Device ids are dense, by process and then by local index.
class Topology {
 public:
  // A job that outlives its processes numbers its memberships, and any other has no `epoch`.
  Topology(std::vector<Process> processes, int self, std::optional<uint32_t> epoch = {});

  int self() const { return self_; }
  bool recoverable() const { return epoch_.has_value(); }
  uint32_t epoch() const { return epoch_.value_or(0); }
  // The process that has the hub: the first member.
  int hub() const { return hub_; }
  int num_members() const { return num_members_; }
  int num_processes() const { return processes_.size(); }
  int num_devices() const { return owners_.size(); }
  const Process& process(int index) const { return processes_.at(index); }
  int first_device(int process) const { return first_devices_.at(process); }
  int owner(int device) const { return owners_.at(device); }
  bool has_device(int device) const { return device >= 0 && device < num_devices(); }
  bool is_local(int device) const { return has_device(device) && owner(device) == self_; }

  // "process 2 (node-c, 10.0.0.7:41822)"
  std::string DescribeProcess(int index) const;
  // The same for the device's process, with "device 5 of " in front if it has several.
  std::string DescribeDevice(int device) const;

 private:
  std::vector<Process> processes_;
  int self_;
  std::optional<uint32_t> epoch_;
  int hub_ = 0;
  int num_members_ = 0;
  std::vector<int> first_devices_;
  std::vector<int> owners_;
};

}  // namespace weft
