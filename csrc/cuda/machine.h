#pragma once

#include <string>

namespace pytsm::cuda {

// Why the kernels cannot run on this machine's GPUs. Empty if they can, or if it has no driver.
std::string machine_problem();

}  // namespace pytsm::cuda
