#pragma once

#include <cstdint>

namespace warploom {

enum class Activation : std::uint8_t {
  kNone,
  kRelu,
  kLeakyRelu,    ///< Its slope below zero is 0.01.
  kSquaredRelu,  ///< relu(x)^2
  kStarRelu,     ///< 0.8944 relu(x)^2 - 0.4472
  kGelu,         ///< x times the normal distribution function.
  kGeluTanh,     ///< The approximation of GELU by tanh.
  kSmelu,        ///< 0 below -2, x above 2, and (x + 2)^2 / 8 between.
  kSilu,
};

}  // namespace warploom
