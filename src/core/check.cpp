#include "core/check.h"

namespace warploom {

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return stream << "float32";
    case DType::kFloat16:
      return stream << "float16";
    case DType::kBFloat16:
      return stream << "bfloat16";
    case DType::kInt32:
      return stream << "int32";
    case DType::kInt64:
      return stream << "int64";
    case DType::kBool:
      return stream << "bool";
    case DType::kInt8:
      return stream << "int8";
    case DType::kUInt8:
      return stream << "uint8";
    case DType::kFloat8E4M3:
      return stream << "float8_e4m3fn";
  }
  return stream << "dtype " << static_cast<int>(dtype);
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.kind == Device::Kind::kCuda) return stream << "cuda:" << device.index;
  return device.index == 0 ? stream << "cpu" : stream << "cpu:" << device.index;
}

std::ostream& operator<<(std::ostream& stream, ShapeOf shape) {
  stream << '[';
  for (int axis = 0; axis < shape.tensor.rank; ++axis) {
    stream << (axis == 0 ? "" : ", ") << shape.tensor.shape[axis];
  }
  return stream << ']';
}

}  // namespace warploom
