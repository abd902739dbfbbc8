#pragma once

namespace pytsm {

// Float32 multiply-adds a second that `threads` threads reach in registers alone: the limit that
// the kernels' speed is compared with. Takes some tens of milliseconds.
double multiply_add_rate(int threads);

}  // namespace pytsm
