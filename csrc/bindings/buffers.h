// Turns named torch tensors and NumPy arrays into raw pointers, after checking what a kernel relies
// on: element type, element count, contiguity, device and memory. Needs no torch headers.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "bindings/dlpack.h"

namespace pytsm {

namespace py = pybind11;

enum class Device { kCpu = dlpack::kCpu, kCuda = dlpack::kCuda };

// The caller's dictionary owns the buffers and must outlive the pointers. Ask for `const T` to
// read a buffer and for `T` to write it. Hold the GIL.
class Buffers {
 public:
  explicit Buffers(const py::dict& named, Device device = Device::kCpu) : device_(device) {
    entries_.reserve(named.size());
    for (const auto [name, value] : named) {
      Py_ssize_t size = 0;
      const char* const text = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
      if (!text) throw py::error_already_set();
      if (!value.is_none()) entries_.push_back({{text, size_t(size)}, value.ptr()});
    }
  }

  bool has(const char* name) const { return find(name); }

  // Null when the name is absent or None.
  template <class T>
  T* optional(const char* name, int64_t count) const {
    return has(name) ? required<T>(name, count) : nullptr;
  }

  template <class T>
  T* required(const char* name, int64_t count) const {
    using Element = std::remove_const_t<T>;
    PyObject* const buffer = find(name);
    if (!buffer) fail(name, "is missing");
    const View view =
        py::isinstance<py::array>(buffer) ? of_array<Element>(buffer) : of_tensor<Element>(buffer);
    if (!view.typed) fail(name, "must be " + std::string(py::str(py::dtype::of<Element>())));
    if (!view.contiguous) fail(name, "must be contiguous");
    if (view.device != device_) fail(name, "is on the wrong device");
    if (!view.data && view.count) fail(name, "has no memory of its own");
    if (!view.writable && !std::is_const_v<T>) fail(name, "is read-only");
    if (view.count != count) {
      fail(name, "has " + std::to_string(view.count) + " elements, not " + std::to_string(count));
    }
    return static_cast<T*>(view.data);
  }

 private:
  struct Entry {
    std::string_view name;
    PyObject* value;
  };
  struct View {
    void* data;
    int64_t count;
    Device device;
    bool typed, contiguous, writable;
  };

  PyObject* find(std::string_view name) const {
    for (const Entry& entry : entries_) {
      if (entry.name == name) return entry.value;
    }
    return nullptr;
  }

  [[noreturn]] static void fail(const char* name, const std::string& problem) {
    throw py::value_error(std::string("buffer '") + name + "' " + problem);
  }

  template <class Element>
  static View of_array(py::handle buffer) {
    const auto array = py::reinterpret_borrow<py::array>(buffer);
    return {const_cast<void*>(array.data()),
            array.size(),
            Device::kCpu,
            py::isinstance<py::array_t<Element>>(buffer),
            bool(array.flags() & py::array::c_style),
            array.writeable()};
  }

  template <class Element>
  static View of_tensor(py::handle buffer) {
    dlpack::Tensor tensor;
    if (exchange_api(buffer).describe(buffer.ptr(), &tensor) != 0) throw py::error_already_set();
    int64_t count = 1;
    bool contiguous = true;
    for (int axis = tensor.dimensions - 1; axis >= 0; count *= tensor.shape[axis--]) {
      contiguous &= tensor.shape[axis] == 1 || tensor.strides[axis] == count;
    }
    constexpr auto code = std::is_same_v<Element, bool>       ? dlpack::kBool
                          : std::is_floating_point_v<Element> ? dlpack::kFloat
                          : std::is_signed_v<Element>         ? dlpack::kInt
                                                              : dlpack::kUnsigned;
    const bool typed = tensor.type_code == code && tensor.type_bits == 8 * sizeof(Element);
    char* const data = tensor.data ? tensor.data + tensor.byte_offset : nullptr;
    return {data, count, Device(tensor.device_type), typed, contiguous || count == 0, true};
  }

  // The table is torch's for every tensor, and lives as long as the process.
  static const dlpack::ExchangeApi& exchange_api(py::handle tensor) {
    static const dlpack::ExchangeApi* api = nullptr;
    if (!api) {
      const py::capsule capsule = py::type::of(tensor).attr("__dlpack_c_exchange_api__");
      const auto* offered = capsule.get_pointer<const dlpack::ExchangeApi>();
      while (offered && offered->major_version != 1) offered = offered->previous;
      if (!offered) throw py::import_error("this torch offers no DLPack 1.x; upgrade pytsm");
      api = offered;
    }
    return *api;
  }

  std::vector<Entry> entries_;
  Device device_;
};

}  // namespace pytsm
