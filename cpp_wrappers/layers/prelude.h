// The library's headers. They come before an instruction set is switched on, or the linker could
// give a processor that lacks it a copy of, say, std::vector's code that needs it.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "../rounding.h"
#include "layers.h"

#ifdef KPCONV_X86
#include <immintrin.h>
#endif

#define KPCONV_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define KPCONV_BEGIN_TARGET(set) \
    KPCONV_PRAGMA(clang attribute push(__attribute__((target(set))), apply_to = function))
#define KPCONV_END_TARGET _Pragma("clang attribute pop")
#elif defined(__GNUC__)
#define KPCONV_BEGIN_TARGET(set) _Pragma("GCC push_options") KPCONV_PRAGMA(GCC target(set))
#define KPCONV_END_TARGET _Pragma("GCC pop_options")
#else  // Microsoft's compiler takes any intrinsic anywhere.
#define KPCONV_BEGIN_TARGET(set)
#define KPCONV_END_TARGET
#endif
