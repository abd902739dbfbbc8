// Runs a kernel without the GIL, so that Ctrl-C or another signal's exception can end it.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <future>

#include "cpu/stop.h"

namespace pytsm {

namespace py = pybind11;

// Calls kernel(const StopFlag&). Hold the GIL.
//
// Python handles signals only in its main thread, so a kernel that `may_be_long` runs in a thread
// of its own while this one watches. Starting that thread and its OpenMP team is not free, so pass
// true only for work that can take a twentieth of a second or more.
template <class Kernel>
void run_interruptibly(bool may_be_long, const Kernel& kernel) {
  StopFlag stop = false;
  {
    const py::gil_scoped_release release;
    if (!may_be_long) {
      kernel(stop);
      return;
    }
    std::future<void> done = std::async(std::launch::async, [&] { kernel(stop); });
    while (!stop && done.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
      const py::gil_scoped_acquire acquire;
      stop = PyErr_CheckSignals() != 0;
    }
    done.wait();
    if (!stop) done.get();  // throws what the kernel threw
  }
  if (stop) throw py::error_already_set();
}

}  // namespace pytsm
