// What the tests set and read. The state is global: run one launch at a time.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

struct Settings {
  int multiprocessors = 1;
  int shared_bytes = 48 * 1024;  // the most a block may opt in to
  int capability = 75;
  int driver = 13000;
  bool reversed = false;    // the order of blocks, warps and lanes
  bool execute = true;      // false: launches are only checked and recorded
  int removed_barrier = 0;  // barriers on this source line do nothing
};

struct Launch {
  std::string kernel;  // mangled, or "memset"
  int64_t blocks, threads, shared_bytes;
  int device;
  uintptr_t stream;
};

extern Settings settings;
extern std::vector<Launch> launches;

}  // namespace emulator
