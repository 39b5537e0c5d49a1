// JAX's elementwise functions, where CUDA's own are slower or treat NaN differently.
#pragma once

#include "values.h"

constexpr float kLog2E = 1.442695041f;

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }

DEVICE float exponential(float x) { return fast_exp2(kLog2E * x); }

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }

// The formula with an exponential loses its digits near 0, so three terms of the series are used
// there.
DEVICE float hyperbolic_tangent(float x) {
  const float square = x * x;
  const float series = x + x * square * (square * (2.f / 15) - 1.f / 3);
  const float far = 1 - 2 * fast_reciprocal(1 + fast_exp2(2 * kLog2E * x));
  return square < 1.f / 64 ? series : far;
}

// Unlike fmaxf and fminf, these pass a NaN on.
template <typename Number>
DEVICE Number maximum(Number a, Number b) {
  return a > b || a != a ? a : b;
}

template <typename Number>
DEVICE Number minimum(Number a, Number b) {
  return a < b || a != a ? a : b;
}

template <int kType>
DEVICE float rounded_to(float x) {
  return Run<kType, 2>::of({x, x})[0];
}
