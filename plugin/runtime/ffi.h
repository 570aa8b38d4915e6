// The XLA FFI handlers through which a compiled program calls its collectives.
#pragma once

namespace weft {

// An XLA_FFI_Handler. Its attribute `index` is as LaunchContext::Run takes it. Its first operand is
// the chain: that context's address as two 32-bit words, handed on as its first result so that
// calls keep their order.
void* CollectiveHandler();

// Runs a collective in the background, behind the one with the index `after`, and gives XLA a
// future. In place of the chain it has a ticket, a copy of the address that it clears if it has
// run.
void* BackgroundHandler();

// Takes the chain, that ticket, the results, and the operands unless they are the results. It hands
// on the chain and the results, and first runs the collective if the ticket wasn't cleared. XLA may
// start background calls in any order, or drop one when another call fails, so they can't insist.
void* WaitHandler();

// One for a call that is never made, but that XLA must not remove.
void* UnreachableHandler();

}  // namespace weft
