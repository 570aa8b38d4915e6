// A link between processes of one machine.
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "transport/shm/cell_link.h"
#include "transport/shm/memory_links.h"

namespace weft {
namespace {

constexpr size_t kMappingSize = sizeof(CellLink::Memory);

class ShmLink final : public CellLink {
 public:
  ShmLink(const Fd& memory, int side, Fd socket)
      : CellLink(Map(memory.get()), side), socket_(std::move(socket)) {}

  Transport transport() const override { return Transport::kShm; }

  bool BeginWait(bool to_send, std::vector<pollfd>& fds) override {
    fds.push_back({socket_.get(), POLLIN, 0});
    return CellLink::BeginWait(to_send, fds);
  }

  void EndWait() override {
    CellLink::EndWait();
    std::byte rings[64];
    try {
      ReceiveSome(socket_, rings);
    } catch (const LinkError&) {
      peer_gone_ = true;  // What it wrote before it went is still to be read.
    }
  }

 private:
  void WakePeer() override { send(socket_.get(), "", 1, MSG_NOSIGNAL); }

  Fd socket_;
};

}  // namespace

std::unique_ptr<Link> OfferShmLink(Fd socket) {
  const Fd memory(memfd_create("weft-link", MFD_CLOEXEC), "shared memory");
  if (fchmod(memory.get(), 0600) != 0 || ftruncate(memory.get(), kMappingSize) != 0) {
    throw Error(Code::kResourceExhausted, "cannot size shared memory: ", ErrnoText(errno));
  }
  SendFd(socket, memory);
  return std::make_unique<ShmLink>(memory, 0, std::move(socket));
}

std::unique_ptr<Link> AcceptShmLink(Fd socket, const DeadlineCheck& check_deadline) {
  const Fd memory = ReceiveFd(socket, check_deadline);
  struct stat status{};
  if (fstat(memory.get(), &status) != 0 || static_cast<size_t>(status.st_size) != kMappingSize) {
    throw LinkError(LinkError::Kind::kProtocol, "offered shared memory of the wrong size");
  }
  return std::make_unique<ShmLink>(memory, 1, std::move(socket));
}

}  // namespace weft
