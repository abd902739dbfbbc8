// Lets Ctrl-C end a long kernel. bindings/interruptible.h sets the flag.
#pragma once

#include <atomic>

namespace pytsm {

// Each thread of a kernel reads it at least every tenth of a second, and returns once it is true.
// The kernel's results are then thrown away.
using StopFlag = std::atomic<bool>;

}  // namespace pytsm
