// What every instruction set's file starts with.
#pragma once

#include <math.h>
#include <string.h>

#include "../layout.h"
#include "../noise.h"

#if defined(TOKENLOOM_SANITIZED)  // instrumenting every inlined copy would take the compiler many minutes
#define TL_INLINE [[maybe_unused]] inline
#define TL_LAMBDA
#define TL_UNROLL
#elif defined(_MSC_VER) && !defined(__clang__)
#define TL_INLINE __forceinline
#define TL_LAMBDA
#define TL_UNROLL
#else
#define TL_INLINE [[maybe_unused]] inline __attribute__((always_inline))
#define TL_LAMBDA __attribute__((always_inline))  // after the parameters of one that is called in many places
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

// What is read again after this is loaded again, where the compiler would have kept it in a register.
TL_INLINE void forget_loads() {
#ifdef __GNUC__
  __asm__ volatile("" ::: "memory");
#endif
}

}  // namespace
}  // namespace tokenloom
