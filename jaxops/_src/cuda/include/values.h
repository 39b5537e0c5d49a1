// Runs of float32, bfloat16 or float16 values that move in one access.
#pragma once

#include "device.h"

constexpr int bytes_of(int type) { return type == kFloat32 ? 4 : 2; }

// `kCount` is a power of two, and a run in memory must be aligned to its size or to 16 bytes.
template <int kType, int kCount>
struct alignas(kCount* bytes_of(kType) < 16 ? kCount * bytes_of(kType) : 16) Run {
  static constexpr int kWords = kCount * bytes_of(kType) / 4;
  u32 word[kWords];

  DEVICE float operator[](int i) const {
    if constexpr (kType == kFloat32) {
      return __uint_as_float(word[i]);
    } else if constexpr (kType == kBfloat16) {
      return __uint_as_float(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
    } else {
      return from_float16(word[i / 2] >> i % 2 * 16);
    }
  }

  static DEVICE Run of(const float (&v)[kCount]) {
    Run run;
    unrolled<kWords>([&](int i) {
      if constexpr (kType == kFloat32) run.word[i] = __float_as_uint(v[i]);
      if constexpr (kType == kBfloat16) run.word[i] = pack_bfloat16(v[2 * i], v[2 * i + 1]);
      if constexpr (kType == kFloat16) run.word[i] = pack_float16(v[2 * i], v[2 * i + 1]);
    });
    return run;
  }
};

// A run of one 16-bit value, which does not fill a word. Arrays of odd sizes need it.
template <int kType>
struct Half {
  unsigned short bits;

  DEVICE float operator[](int) const { return Run<kType, 2>{{bits}}[0]; }
  static DEVICE Run<kType, 1> of(const float (&v)[1]) {
    return {{(unsigned short)Run<kType, 2>::of({v[0], 0}).word[0]}};
  }
};
template <>
struct Run<kBfloat16, 1> : Half<kBfloat16> {};
template <>
struct Run<kFloat16, 1> : Half<kFloat16> {};
