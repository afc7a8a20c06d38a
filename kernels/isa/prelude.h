// What every instruction set's file starts with.
#pragma once

#include <math.h>
#include <string.h>

#include "../layout.h"

#if defined(TOKENLOOM_SANITIZED)  // instrumenting every inlined copy would take the compiler many minutes
#define TL_INLINE [[maybe_unused]] inline
#define TL_UNROLL
#elif defined(_MSC_VER) && !defined(__clang__)
#define TL_INLINE __forceinline
#define TL_UNROLL
#else
#define TL_INLINE [[maybe_unused]] inline __attribute__((always_inline))
#define TL_UNROLL _Pragma("GCC unroll 16")
#endif

// Unrolling pays only where a tile lives in registers. Elsewhere it just makes the build slow.
#ifdef TL_NO_UNROLLING
#undef TL_UNROLL
#define TL_UNROLL
#endif

namespace tokenloom {
namespace {

TL_INLINE int32_t word_at(const void* address) {
  int32_t word;
  memcpy(&word, address, sizeof word);
  return word;
}

}  // namespace
}  // namespace tokenloom
