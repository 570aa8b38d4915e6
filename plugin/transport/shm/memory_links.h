// Links through memory.
#pragma once

#include <memory>
#include <utility>

#include "transport/fd.h"
#include "transport/link.h"
#include "transport/socket.h"

namespace weft {

// The two ends of a link between devices of this process. Each waker belongs to that end's thread.
std::pair<std::unique_ptr<Link>, std::unique_ptr<Link>> MakeLocalLinks(
    std::shared_ptr<Waker> first, std::shared_ptr<Waker> second);

// The two ends of a link between processes, over a connected, authenticated Unix socket. Its memory
// is a memfd that is passed over it, so it has no name, takes no room in /dev/shm and goes when
// the processes do. The socket stays open as a doorbell, and to notice a dead peer.
std::unique_ptr<Link> OfferShmLink(Fd socket);
std::unique_ptr<Link> AcceptShmLink(Fd socket, const DeadlineCheck& check_deadline);

}  // namespace weft
