// What happens to a sum on its way from the registers to memory.
#pragma once

#include "math/functions.h"

namespace jaxops::JAXOPS_ISA {

struct Activation {
  enum Kind { kNone, kClamp, kLeaky, kElu, kSigmoid, kTanh, kSilu, kGeluTanh, kHardswish };
  Kind kind = kNone;
  float first = 0, second = 0;  // the bounds of a clamp, or the slope of a leak

  // Those from kElu on.
  JAXOPS_INLINE Vec curved(Vec z) const {
    if (kind == kElu) return z > 0 ? z : Exponential(negative_abs(z)).minus_one();
    if (kind == kSigmoid) return sigmoid(z);
    if (kind == kTanh) return tanh(z);
    z = at_least(z, splat(-1000));  // The gate is 0 by there, and minus infinity times 0 is NaN.
    if (kind == kSilu) return z * sigmoid(z);
    if (kind == kGeluTanh) return z * sigmoid(z * (1.5957691216f + 0.0713548163f * z * z));
    return z * (at_most(at_least(z + 3, Vec{}), splat(6)) * (1.f / 6));
  }

  // The gradient of the input, from the output, for those up to kTanh.
  JAXOPS_INLINE Vec backward(Vec y, Vec dy) const {
    switch (kind) {
      case kClamp:
        if (second == kInfinity) return y > first ? dy : Vec{};
        return (y > first) & (y < second) ? dy : Vec{};
      case kLeaky: return y > 0 ? dy : dy * first;
      case kElu: return y > 0 ? dy : dy * (y + 1);
      case kSigmoid: return dy * (y * (1 - y));
      case kTanh: return dy * (1 - y * y);
      default: return dy;
    }
  }
};

// out = activation(scale * sum + side_scale * side + bias). `side` is laid out like `out`, and
// may be `out`, to accumulate.
struct Epilogue {
  float* out;
  const float* bias = nullptr;
  const float* side = nullptr;
  float scale = 1, side_scale = 1;
  Activation activation = {};

  // The same, starting from another column.
  Epilogue from(int64_t column) const {
    return {
        out + column, bias ? bias + column : bias, side ? side + column : side, scale, side_scale,
        activation};
  }

  // Finishes a tile whose row i starts at offsets[i] + column, and has `width` real columns.
  // Each step is one branch for the whole tile, so the tile stays in registers.
  template <int Rows, int Vectors>
  JAXOPS_INLINE void finish(Vec (&tile)[Rows][Vectors], const int64_t* offsets, int64_t column,
                            int64_t width) const {
    const auto each = [&](auto step) __attribute__((always_inline)) {
      JAXOPS_UNROLL for (int i = 0; i < Rows; ++i) {
        const int64_t row = offsets[i] + column;
        JAXOPS_UNROLL for (int v = 0; v < Vectors; ++v) {
          const int64_t count = v + 1 < Vectors ? kLanes : width - v * kLanes;
          step(tile[i][v], row + v * kLanes, column + v * kLanes, count);
        }
      }
    };
#define JAXOPS_STEP(statement)                                                    \
  each([&](Vec& z, [[maybe_unused]] int64_t at, [[maybe_unused]] int64_t channel, \
           [[maybe_unused]] int64_t count) __attribute__((always_inline)) { statement; })
    const Epilogue e = *this;  // a copy that the stores cannot alias
    const Vec first = splat(e.activation.first), second = splat(e.activation.second);
    if (e.scale != 1) JAXOPS_STEP(z *= e.scale);
    if (e.bias) JAXOPS_STEP(z += load(e.bias + channel, count));
    if (e.side) JAXOPS_STEP(z += e.side_scale * load(e.side + at, count));
    if (e.activation.kind == Activation::kClamp)
      JAXOPS_STEP(z = at_most(at_least(z, first), second));
    if (e.activation.kind == Activation::kLeaky) JAXOPS_STEP(z = z > 0 ? z : z * first);
    JAXOPS_STEP(store(e.out + at, z, count));
#undef JAXOPS_STEP
    if (e.activation.kind >= Activation::kElu) {
      finish_curved(offsets, Rows, column, std::min<int64_t>(width, Vectors * kLanes));
    }
  }

 private:
  // These need too many registers, so they run on the tile just stored. A row that repeats the
  // one before it is padding.
  __attribute__((noinline)) void finish_curved(const int64_t* offsets, int rows, int64_t column,
                                               int64_t width) const {
    for (int i = 0; i < rows && (i == 0 || offsets[i] != offsets[i - 1]); ++i) {
      for (int64_t c = 0; c < width; c += kLanes) {
        float* at = out + offsets[i] + column + c;
        store(at, activation.curved(load(at, width - c)), width - c);
      }
    }
  }
};

}  // namespace jaxops::JAXOPS_ISA
