#include "transport/topology.h"

#include "base/error.h"

namespace weft {

std::string Path::Describe() const { return Cat("between ", from.address, " and ", to); }

Topology::Topology(std::vector<Process> processes, int self, std::optional<uint32_t> epoch)
    : processes_(std::move(processes)), self_(self), epoch_(epoch) {
  if (self < 0 || self >= num_processes()) {
    throw Error(Code::kInvalidArgument, "weft: there is no process ", self, " in a job of ",
                num_processes());
  }
  for (int index = 0; index < num_processes(); ++index) {
    if (processes_[index].absence.empty() && num_members_++ == 0) hub_ = index;
    first_devices_.push_back(owners_.size());
    owners_.insert(owners_.end(), processes_[index].num_devices, index);
  }
}

std::string Topology::DescribeProcess(int index) const {
  const Process& p = process(index);
  return Cat("process ", index, " (", p.host,
             p.address.empty() ? "" : ", " + JoinHostPort(p.address, p.port), ")");
}

std::string Topology::DescribeDevice(int device) const {
  const int index = owner(device);
  return (process(index).num_devices > 1 ? Cat("device ", device, " of ") : "") +
         DescribeProcess(index);
}

}  // namespace weft
