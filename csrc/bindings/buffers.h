// Turns named torch tensors and NumPy arrays into raw pointers, after checking what a kernel relies
// on: element type, element count, contiguity and device. Needs no torch headers.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <type_traits>

namespace pytsm {

namespace py = pybind11;

enum class Device { kCpu, kCuda };

// The name that torch and NumPy share for an element type. Specialise it for further types.
template <class T>
inline constexpr const char* kDtypeName = nullptr;
template <>
inline constexpr const char* kDtypeName<float> = "float32";
template <>
inline constexpr const char* kDtypeName<double> = "float64";
template <>
inline constexpr const char* kDtypeName<bool> = "bool";
template <>
inline constexpr const char* kDtypeName<uint8_t> = "uint8";
template <>
inline constexpr const char* kDtypeName<int32_t> = "int32";
template <>
inline constexpr const char* kDtypeName<uint32_t> = "uint32";
template <>
inline constexpr const char* kDtypeName<int64_t> = "int64";
template <>
inline constexpr const char* kDtypeName<uint64_t> = "uint64";

// The caller's dictionary owns the buffers and must outlive the pointers. Ask for `const T` to
// read a buffer and for `T` to write it. Hold the GIL.
class Buffers {
 public:
  explicit Buffers(const py::dict& named, Device device = Device::kCpu)
      : named_(named), device_(device) {}

  bool has(const char* name) const { return bool(find(name)); }

  // Null when the name is absent or None.
  template <class T>
  T* optional(const char* name, int64_t count) const {
    const py::handle buffer = find(name);
    return buffer ? pointer<T>(buffer, name, count) : nullptr;
  }

  template <class T>
  T* required(const char* name, int64_t count) const {
    const py::handle buffer = find(name);
    if (!buffer) fail(name, "is missing");
    return pointer<T>(buffer, name, count);
  }

 private:
  py::handle find(const char* name) const {
    const py::handle buffer = PyDict_GetItemString(named_.ptr(), name);
    return buffer && !buffer.is_none() ? buffer : py::handle();
  }

  [[noreturn]] static void fail(const char* name, const std::string& problem) {
    throw py::value_error(std::string("buffer '") + name + "' " + problem);
  }

  // Interned and never freed: a small call cannot afford to build these strings each time.
  static py::handle intern(const char* text) { return PyUnicode_InternFromString(text); }

  static py::object call(py::handle object, py::handle method) {
    PyObject* const result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  template <class T>
  T* pointer(py::handle buffer, const char* name, int64_t count) const {
    using Element = std::remove_const_t<T>;
    constexpr const char* dtype_name = kDtypeName<Element>;
    const auto require = [&](bool dtype, bool contiguous, bool on_device, int64_t size) {
      if (!dtype) fail(name, std::string("must be ") + dtype_name);
      if (!contiguous) fail(name, "must be contiguous");
      if (!on_device) fail(name, "is on the wrong device");
      if (size != count) {
        fail(name, "has " + std::to_string(size) + " elements, not " + std::to_string(count));
      }
    };

    if constexpr (std::is_arithmetic_v<Element>) {
      if (py::isinstance<py::array>(buffer)) {
        const auto array = py::reinterpret_borrow<py::array>(buffer);
        require(py::isinstance<py::array_t<Element>>(buffer), array.flags() & py::array::c_style,
                device_ == Device::kCpu, array.size());
        if (!std::is_const_v<T> && !array.writeable()) fail(name, "is read-only");
        return static_cast<T*>(const_cast<void*>(array.data()));
      }
    }

    static const py::handle torch_dtype = torch_attribute(dtype_name), dtype = intern("dtype"),
                            is_contiguous = intern("is_contiguous"), is_cpu = intern("is_cpu"),
                            is_cuda = intern("is_cuda"), numel = intern("numel"),
                            data_ptr = intern("data_ptr");
    require(torch_dtype.is(py::getattr(buffer, dtype)), call(buffer, is_contiguous).ptr() == Py_True,
            buffer.attr(device_ == Device::kCpu ? is_cpu : is_cuda).cast<bool>(),
            call(buffer, numel).cast<int64_t>());
    return reinterpret_cast<T*>(call(buffer, data_ptr).cast<uintptr_t>());
  }

  // Whoever holds a tensor has imported torch. A real import here could release the GIL inside a
  // static initialiser and deadlock.
  static py::handle torch_attribute(const char* name) {
    const py::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!torch) throw py::type_error("a buffer must be a torch tensor or a NumPy array");
    return py::object(torch.attr(name)).release();
  }

  const py::dict& named_;
  Device device_;
};

}  // namespace pytsm
