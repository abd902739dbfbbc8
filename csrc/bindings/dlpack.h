// The part of the DLPack 1.x ABI through which a tensor describes itself. One call to it costs a
// tenth of asking for the same facts through Python.
#pragma once

#include <cstdint>

namespace pytsm::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2 };
enum TypeCode : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBool = 6 };

struct Tensor {
  char* data;
  int32_t device_type, device_index;
  int32_t dimensions;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// Stands in a capsule in the tensor class's attribute __dlpack_c_exchange_api__.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const ExchangeApi* previous;
  void (*unused[3])();
  int (*describe)(void* python_object, Tensor* out);  // not 0: a Python error is set
};

}  // namespace pytsm::dlpack
