// Runs a CUDA launch on one CPU thread, each CUDA thread a fiber.
//
// The schedule is as unfair as CUDA allows, to bring races out. A lane runs until it meets a warp
// operation, a warp until it meets a barrier, and a block until it meets a grid barrier or ends;
// only then does the next one start. Of two accesses with no barrier between them, one of the two
// orders therefore runs the wrong one first. Shared memory starts as NaN. A launch past the
// device's limits, a write past the shared memory asked for, and threads that wait at different
// places are errors.
#include "emulator.h"

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <ucontext.h>

#include <map>
#include <memory>

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned char pytsm_shared_bytes[256 * 1024];

namespace emulator {

Settings settings;
std::vector<Launch> launches;

namespace {

constexpr int kWarp = 32;
constexpr size_t kStackBytes = 32 * 1024;
constexpr unsigned char kNanByte = 0xff;

struct Wait {
  enum Kind { kEnd, kWarp, kBlock, kGrid, kPartialWarp, kDiverged } kind;
  int line;
  bool operator==(const Wait&) const = default;
};

// Fibers outlive a launch, since starting one takes system calls and switching takes none.
struct Fiber {
  void* registers[5];
  Wait wait;
  uint64_t value;
  bool started = false;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

std::vector<Fiber> fibers;
Fiber* running;
void* scheduler[5];
std::function<void()> thread_body;
uint64_t lane_values[kWarp];
int current_device;
std::map<void*, size_t> allowed_shared_bytes;

[[gnu::noinline, gnu::no_sanitize_address]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void swap(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(Wait reason) {
  running->wait = reason;
  swap(running->registers, scheduler);
}

void fiber_main() {
  for (;;) {
    thread_body();
    wait({Wait::kEnd, 0});
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Calls `run(0 .. count - 1)` in the chosen order, and returns where they all stopped.
template <class Run>
Wait run_each(int64_t count, Run run) {
  Wait common{};
  for (int64_t i = 0; i < count; ++i) {
    const Wait stopped = run(settings.reversed ? count - 1 - i : i);
    if (i > 0 && stopped != common) return {Wait::kDiverged, std::max(stopped.line, common.line)};
    common = stopped;
  }
  return common;
}

Wait run_warp(Fiber* block, int warp) {
  for (;;) {
    const Wait stopped = run_each(kWarp, [&](int lane) {
      threadIdx = dim3(warp * kWarp + lane, 0, 0);
      running = block + threadIdx.x;
      running->started ? swap(scheduler, running->registers) : start(*running);
      return running->wait;
    });
    if (stopped.kind != Wait::kWarp) return stopped;
    for (int lane = 0; lane < kWarp; ++lane) lane_values[lane] = block[warp * kWarp + lane].value;
  }
}

Wait run_block(Fiber* block) {
  for (;;) {
    const Wait stopped = run_each(blockDim.x / kWarp, [&](int w) { return run_warp(block, w); });
    if (stopped.kind != Wait::kBlock) return stopped;
  }
}

cudaError_t run_grid(size_t shared_bytes, bool cooperative) {
  const int64_t blocks = int64_t(gridDim.x) * gridDim.y;
  const int64_t resident = cooperative ? blocks : 1;
  fibers.resize(std::max<size_t>(fibers.size(), resident * blockDim.x));
  std::vector<unsigned char> kept(resident * shared_bytes, kNanByte);
  std::ranges::fill(pytsm_shared_bytes, kNanByte);

  Wait stopped;
  do {
    stopped = run_each(blocks, [&](int64_t block) {
      const int64_t slot = cooperative ? block : 0;
      blockIdx = dim3(block % gridDim.x, block / gridDim.x, 0);
      std::copy_n(kept.data() + slot * shared_bytes, shared_bytes, pytsm_shared_bytes);
      const Wait reached = run_block(&fibers[slot * blockDim.x]);
      if (reached.kind == Wait::kGrid) {
        std::copy_n(pytsm_shared_bytes, shared_bytes, kept.data() + slot * shared_bytes);
      }
      return reached;
    });
  } while (stopped.kind == Wait::kGrid && cooperative);

  if (stopped.kind != Wait::kEnd) {
    fibers.clear();
    static std::string message;
    message = "threads wait for each other in vain at line " + std::to_string(stopped.line);
    return message.c_str();
  }
  const unsigned char* rest = pytsm_shared_bytes + shared_bytes;
  const bool untouched =
      *rest == kNanByte && !std::memcmp(rest, rest + 1, std::end(pytsm_shared_bytes) - rest - 1);
  return untouched ? cudaSuccess : "a write past the block's shared memory";
}

}  // namespace

void block_barrier(int line) {
  if (line != settings.removed_barrier) wait({Wait::kBlock, line});
}

void grid_barrier(int line) {
  if (line != settings.removed_barrier) wait({Wait::kGrid, line});
}

const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line) {
  running->value = value;
  wait({mask == ~0u ? Wait::kWarp : Wait::kPartialWarp, line});
  return lane_values;
}

cudaError_t allow_shared_bytes(void* kernel, int bytes) {
  if (bytes > settings.shared_bytes) return "more shared memory than the device has";
  allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, void* kernel, std::function<void()> thread) {
  gridDim = config.gridDim, blockDim = config.blockDim;
  const int64_t blocks = int64_t(gridDim.x) * gridDim.y;
  const bool cooperative = config.numAttrs && config.attrs->val.cooperative;
  if (blocks == 0 || gridDim.x > INT32_MAX || gridDim.y > 65535 || gridDim.z != 1) {
    return "the grid is out of range";
  }
  if (blockDim.x == 0 || blockDim.x > 1024 || blockDim.x % kWarp || blockDim.y * blockDim.z != 1) {
    return "a block must be one to 32 whole warps along x";
  }
  if (config.dynamicSmemBytes > std::max<size_t>(48 * 1024, allowed_shared_bytes[kernel]) ||
      config.dynamicSmemBytes > size_t(settings.shared_bytes)) {
    return "more shared memory than the kernel is allowed";
  }
  if (cooperative && blocks > settings.multiprocessors) {
    return "a cooperative launch may not fit on the device at once";
  }
  Dl_info symbol;
  dladdr(kernel, &symbol);
  launches.push_back({symbol.dli_sname ? symbol.dli_sname : "", blocks, blockDim.x,
                      int64_t(config.dynamicSmemBytes), current_device, uintptr_t(config.stream)});
  thread_body = thread;
  return settings.execute ? run_grid(config.dynamicSmemBytes, cooperative) : cudaSuccess;
}

}  // namespace emulator

cudaError_t cudaDriverGetVersion(int* version) {
  *version = emulator::settings.driver;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  emulator::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  const emulator::Settings& device = emulator::settings;
  const int values[] = {device.multiprocessors, device.shared_bytes, device.capability / 10,
                        device.capability % 10};
  *value = values[name];
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* buffer, int byte, size_t count, cudaStream_t stream) {
  emulator::launches.push_back({"memset", 0, 0, 0, emulator::current_device, uintptr_t(stream)});
  if (emulator::settings.execute) std::memset(buffer, byte, count);
  return cudaSuccess;
}
