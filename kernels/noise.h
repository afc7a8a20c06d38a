// The random number that a draw gives each token. backends/torch_sampling.py computes the same.
#pragma once

#include <cstdint>

namespace tokenloom {
namespace {  // each instruction set needs its own copy: see loops.h

// MurmurHash3's finalizer.
inline uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// The key has to be a hash itself: two that differ in few bits give related numbers.
inline uint32_t noise_of(uint64_t key, uint32_t token) {
  return scramble(scramble(token ^ static_cast<uint32_t>(key)) ^ static_cast<uint32_t>(key >> 32));
}

}  // namespace
}  // namespace tokenloom
